"""Explicit mesh axes: the types say how arrays are split, so the call goes into a shard_map."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_sdpa.context_parallel import plans
from jax_sdpa.context_parallel.ranks import widen
from jax_sdpa.core.passes import Outputs, Pass
from jax_sdpa.core.problem import Problem, Sizes
from jax_sdpa.core.shards import Shards
from jax_sdpa.sharding import labels, shard
from jax_sdpa.sharding.labels import GROUP, HEADS, KEY_HEADS, KEYS, ROWS, SEQUENCE

MeshAxes = tuple[Hashable, ...]


def mesh_of(arguments: Pass) -> AbstractMesh | None:
    """The mesh, if any of these arrays has an Explicit axis in its type."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arguments))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def run(
    run_pass: Callable[[Problem, Pass], Outputs],
    problem: Problem,
    arguments: Pass,
    mesh: AbstractMesh,
) -> Outputs:
    """Runs a pass on each device's batch entries, heads and tokens. Other axes are gathered."""
    sizes, types = Sizes.of(arguments.operands), jax.tree.map(jax.typeof, arguments)
    output_types = types.output_types(problem)
    wanted = jax.tree.map(lambda leaf: NamedSharding(mesh, leaf.sharding.spec), output_types)
    if problem.unsupported_mod and mesh.auto_axes:
        # Beside Auto axes, such a mod's operations name the Explicit ones, which a shard_map bars.
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.reshard(run_pass(problem, jax.reshard(arguments, PartitionSpec())), wanted)
    shards, argument_labels, axes = assign_axes(problem, types, mesh)
    output_labels = labels.of(problem, arguments.operands, output_types)
    output_labels = labels.settled(output_labels, shards.split if shards else None)
    run_shards = functools.partial(
        run_pass, dataclasses.replace(problem, shards=shards or problem.shards)
    )

    def mesh_axes(label: str) -> MeshAxes:
        return tuple(name for factor in labels.factors(label) for name in axes[factor])

    def spec(label: str) -> PartitionSpec:
        return PartitionSpec(*(mesh_axes(letter) or None for letter in label))

    def complete(partial: jax.Array, label: str) -> jax.Array:
        shared = mesh_axes(labels.summed(output_labels, label, sizes))
        if not shared:
            return partial
        return jax.lax.psum(widen(partial), shared).astype(partial.dtype)

    def on_device(own: Pass, key_head_of: jax.Array) -> Outputs:
        sharers = jax.lax.axis_size(axes[GROUP])
        outputs = shard.run(run_shards, own, key_head_of, sharers)
        return jax.tree.map(complete, outputs, output_labels)

    in_specs = jax.tree.map(spec, (argument_labels, HEADS))
    with jax.sharding.use_abstract_mesh(mesh):
        inputs = jax.reshard((arguments, shard.key_head_table(sizes)), in_specs)
        outputs = jax.shard_map(
            on_device,
            in_specs=in_specs,
            out_specs=jax.tree.map(spec, output_labels),
            axis_names=frozenset(mesh.explicit_axes),
            check_vma=False,
        )(*inputs)
        return jax.reshard(outputs, wanted)


def assign_axes(
    problem: Problem, types: Pass, mesh: AbstractMesh
) -> tuple[Shards | None, Pass, dict[str, MeshAxes]]:
    """How the sequence stays split, the settled labels, and the mesh axes of each letter."""
    open_labels = labels.of(problem, types.operands, types)
    rows, keys = (
        dict(_wishes(types.operands[i], open_labels.operands[i])).get(letter, ())
        for i, letter in enumerate((ROWS, KEYS))
    )
    row_parts, key_parts = (math.prod(mesh.shape[x] for x in names) for names in (rows, keys))
    split = plans.split_for(problem, types, row_parts, key_parts)
    if split == "both" and types.operands.key.shape[-3] % row_parts:
        split = "rows"
    shards = split and (
        Shards(key_parts, keys, split) if split == "keys" else Shards(row_parts, rows, split)
    )
    settled = labels.settled(open_labels, split)
    return shards, settled, _axes_beside(shards.axes if shards else (), types, settled)


def _wishes(types: Any, their_labels: Any) -> list[tuple[str, MeshAxes]]:
    return [
        (letter, entry if isinstance(entry, tuple) else (entry,))
        for x, label in zip(jax.tree.leaves(types), jax.tree.leaves(their_labels), strict=True)
        for letter, entry in zip(label, x.sharding.spec, strict=False)
        if entry is not None and letter != labels.WHOLE
    ]


def _axes_beside(sequence: MeshAxes, types: Pass, argument_labels: Pass) -> dict[str, MeshAxes]:
    """The mesh axes that split each batch axis, the key heads and the groups."""
    wishes, sizes = _wishes(types, argument_labels), Sizes.of(types.operands)
    # Where arrays disagree, the earlier one decides.
    found = {SEQUENCE: sequence}
    for letter, names in wishes:
        if not any(name in taken for name in names for taken in found.values()):
            found.setdefault(HEADS if letter == KEY_HEADS else letter, names)

    # Keys are split only as far as they come split: otherwise their gradient would need a gather.
    heads = found.get(HEADS, ())
    of_keys = next((names for letter, names in wishes if letter == KEY_HEADS), ())
    common = sum(heads[: index + 1] == of_keys[: index + 1] for index in range(len(heads)))
    batch = {letter: found.get(letter, ()) for letter in labels.batch_letters(sizes)}
    return {**batch, KEY_HEADS: heads[:common], GROUP: heads[common:], SEQUENCE: sequence}
