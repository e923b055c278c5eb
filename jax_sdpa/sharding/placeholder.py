"""Auto mesh axes, while lowering: a call that stands for a pass until XLA has chosen shardings.

Its configuration is the Problem as JSON, and partitioner.py replaces it while XLA compiles.
`jax.experimental.custom_partitioning` works alike, but names its callback by a memory address, so
its programs miss the persistent compilation cache and cannot be exported.
"""

import dataclasses
import functools
import hashlib
import json
import typing
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_sdpa.core import passes, selection
from jax_sdpa.core.config import Config
from jax_sdpa.core.operands import Shaped, present
from jax_sdpa.core.passes import Outputs, Pass
from jax_sdpa.core.problem import Problem, Sizes
from jax_sdpa.core.shards import Shards, Split
from jax_sdpa.core.task import Placement, Task
from jax_sdpa.cuda.runtime import compiler, device
from jax_sdpa.dispatch import autotune_cache
from jax_sdpa.sharding import labels, shard
from jax_sdpa.sharding.labels import HEADS, KEY_HEADS, WHOLE
from jax_sdpa.trace import Mod

# Exported programs hold the JSON and the order of the operands. A field may be added, with a
# default; any other change needs a new name here.
TARGET_NAME = "jax_sdpa_partition_v1"

_RULER = "r"
# The format keeps these fields of the Placement among the Problem's.
_PLACED = ("self_contained", "spare_multiprocessors")
_MODS = ("score_mod", "mask_mod")


@dataclasses.dataclass(frozen=True)
class Placeholder:
    """A call with no arrays. Its operands are `arguments`, the key head table, and any ruler.

    Inside a shard_map, XLA describes shardings for one group of devices only, and numbers them in
    an order of its own. The ruler is an array with one element on each device of the group, in
    mesh order, so its sharding translates those numbers.
    """

    problem: Problem
    placement: Placement
    arguments: Pass
    output_labels: Outputs
    device_groups: list[list[int]] | None  # the devices in mesh order, for each manual position
    sequence_groups: list[list[int]] | None = None  # those that share a sequence on bound axes
    # Whether the labels still leave open which tokens stay split. Then `split` says which.
    is_open: bool = True
    split: Split | None = None

    @property
    def input_labels(self) -> list[str]:
        ruler = [] if self.device_groups is None else [_RULER]
        own = labels.of(self.problem, self.arguments.operands, self.arguments)
        own = own if self.is_open else labels.settled(own, self.split)
        return [*jax.tree.leaves(own), HEADS, *ruler]

    def settled(self, split: Split | None) -> "Placeholder":
        outputs = labels.settled(self.output_labels, split)
        return dataclasses.replace(self, output_labels=outputs, is_open=False, split=split)

    def to_json(self) -> str:
        mods = {name: x.to_json() for name in _MODS if (x := getattr(self.problem, name))}
        # An axis's name need not be a string, and XLA has no use for it.
        shards = self.problem.shards and dataclasses.replace(self.problem.shards, axes=())
        plain = dataclasses.replace(self.problem, score_mod=None, mask_mod=None, shards=shards)
        placed = {name: getattr(self.placement, name) for name in _PLACED}
        return json.dumps(
            {
                "problem": dataclasses.asdict(plain) | mods | placed,
                "platform": self.placement.platform,
                "pass": passes.name_of(self.arguments),
                **{
                    field: [name for name, _ in present(table)]
                    for field, table in self.arguments._asdict().items()
                },
                "outputs": self.output_labels._asdict(),
                "device_groups": self.device_groups,
                "sequence_groups": self.sequence_groups,
                # Never read. It keeps JAX's compilation cache from serving stale kernels.
                "build": [_source_digest(), *self._kernel_facts()],
            }
        )

    def _kernel_facts(self) -> tuple[str, ...]:
        if self.placement.platform != "cuda":
            return ()
        try:
            card = device.target_named(self.problem.config.target)
        except device.Unavailable as error:
            return (str(error),)
        arrays = selection.compact_types(self.problem, self.arguments)
        task = Task(dataclasses.replace(self.problem, shards=None), arrays, self.placement, card)
        return repr(card), compiler.fingerprint(), autotune_cache.digest(task)

    @classmethod
    def from_json(cls, text: bytes, arrays: Iterator[Shaped]) -> "Placeholder":
        fields = json.loads(text)
        if "pass" not in fields:
            fields = _from_first_release(fields)
        problem = fields["problem"]
        placed = {name: problem.pop(name) for name in _PLACED if name in problem}
        placement = Placement(fields["platform"], **placed)
        problem.pop("on_accelerator", None)  # release 326b7a3 wrote what follows from the platform
        problem.update({name: tuple(x) for name, x in problem.items() if isinstance(x, list)})
        problem.update(config=Config(**problem["config"]))
        problem.update({name: Mod.from_json(x) for name in _MODS if (x := problem.get(name))})
        if shards := problem.get("shards"):
            problem.update(shards=Shards(**shards | {"axes": (), "mapped": ()}))
        kind = passes.stored_kind(fields["pass"], fields)
        tables = (
            table(**{name: next(arrays) for name in fields[field]})
            for field, table in typing.get_type_hints(kind).items()
        )
        outputs = typing.get_type_hints(kind.output_types)["return"](**fields["outputs"])
        groups = fields["device_groups"], fields.get("sequence_groups")
        # Earlier releases wrote outputs whose tokens are whole.
        is_open = "sequence_groups" in fields
        return cls(Problem(**problem), placement, kind(*tables), outputs, *groups, is_open)


def _from_first_release(fields: dict[str, Any]) -> dict[str, Any]:
    """Adds the fields that release 490aa71 left to be inferred."""
    error_layout = "BTN" if "bias" in fields["operands"] else None
    config = fields["problem"]["config"] | {"precise_gradients": False}
    return fields | {
        "pass": "backward" if fields["results"] else "forward",
        "cotangents": ["out", "residual"][: 1 + fields["d_residual"]],
        "problem": fields["problem"] | {"residual_error_layout": error_layout, "config": config},
    }


def run(problem: Problem, placement: Placement, arguments: Pass) -> Outputs:
    """Traces the placeholder of a pass."""
    types = jax.tree.map(jax.typeof, arguments).output_types(problem)
    mesh = jax.sharding.get_abstract_mesh()
    sizes = Sizes.of(arguments.operands)
    inputs = [*jax.tree.leaves(arguments), shard.key_head_table(sizes)]
    groups = None
    if mesh.manual_axes:
        free = [name for name in mesh.axis_names if name not in mesh.manual_axes]
        groups = _devices_along(mesh, free)
        one_each = NamedSharding(mesh, PartitionSpec(tuple(free)))
        inputs.append(jax.lax.with_sharding_constraint(jnp.arange(len(groups[0])), one_each))
    output_labels = labels.of(problem, arguments.operands, types)
    sequence = _devices_along(mesh, problem.shards.axes) if problem.shards else None
    call = Placeholder(problem, placement, arguments, output_labels, groups, sequence)
    flat_types, structure = jax.tree.flatten(types)
    rule = _sharding_rule(
        sizes, [(inputs, call.input_labels), (flat_types, jax.tree.leaves(output_labels))]
    )
    outputs = _placeholder_p.bind(*inputs, text=call.to_json(), rule=rule, types=tuple(flat_types))
    return jax.tree.unflatten(structure, outputs)


def _devices_along(mesh: AbstractMesh, names: Sequence[Hashable]) -> list[list[int]]:
    """The ids of each set of devices that differ only along these axes."""
    order = [mesh.axis_names.index(name) for name in names]
    ids = np.moveaxis(np.arange(mesh.size).reshape(mesh.axis_sizes), order, range(-len(order), 0))
    return ids.reshape(-1, np.prod(ids.shape[-len(order) :])).tolist()


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _sharding_rule(sizes: Sizes, sides: list[tuple[list[Shaped], list[str]]]) -> str:
    """Shardy's rule, which carries a sharding along the axes that bear the same letter."""
    factors: dict[object, tuple[str, int]] = {}

    def factor(letter: str, length: int) -> str:
        # With groups, key heads stay apart from query heads. Shardy would split them over part of
        # a mesh axis, which no caller's array is, and then gather them.
        if letter == KEY_HEADS and sizes.group == 1:
            letter = HEADS
        index = len(factors)
        name = chr(ord("i") + index) if index < 18 else f"z_{index - 17}"
        return factors.setdefault(index if letter == WHOLE else letter, (name, length))[0]

    def mapping(array: Shaped, label: str) -> str:
        return f"[{', '.join(map(factor, label, array.shape))}]"

    inputs, outputs = (", ".join(map(mapping, *side)) for side in sides)
    lengths = ", ".join(f"{name}={length}" for name, length in factors.values())
    whole = ", ".join(name for key, (name, _) in factors.items() if isinstance(key, int))
    return (
        f"#sdy.op_sharding_rule<({inputs})->({outputs}) {{{lengths}}} "
        f"need_replication={{{whole}}}, custom>"
    )


def _lower(
    ctx: mlir.LoweringRuleContext, *values: ir.Value, text: str, rule: str, types: Any
) -> Any:
    return jax.ffi.ffi_lowering(
        TARGET_NAME,
        api_version=2,
        backend_config=text,
        skip_ffi_layout_processing=True,
        extra_attributes={"sdy.sharding_rule": ir.Attribute.parse(rule)},
    )(ctx, *values)


_placeholder_p = Primitive("jax_sdpa_partition")
_placeholder_p.multiple_results = True
_placeholder_p.def_abstract_eval(lambda *_, types, **__: types)
mlir.register_lowering(_placeholder_p, _lower)
