"""Says how a call would run, without running it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from jax_sdpa.api.arguments import Arguments, abstract_operands
from jax_sdpa.api.paged import check_paged_call
from jax_sdpa.api.validation import check_call
from jax_sdpa.core.problem import Problem
from jax_sdpa.core.task import Placement
from jax_sdpa.dispatch import description
from jax_sdpa.sharding import description as sharded


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """The plan of a call, for printing.

    Attributes:
      backend: "cuda" or "xla".
      details: The kernel, tile, packing, splits, scratch bytes and why, as far as they apply, and
        each refusal of another entry. They are for people to read, and their names may change.
    """

    backend: str
    details: Mapping[str, object]

    def __repr__(self) -> str:
        details: dict[str, Any] = dict(self.details)
        refusals = {f"not {entry}": reason for entry, reason in details.pop("refusals").items()}
        rows = {name.replace("_", " "): value for name, value in details.items()}
        rows = {"back end": self.backend, **rows, **refusals}
        width = max(map(len, rows))
        return "\n".join(f"{name:<{width}}  {value}" for name, value in rows.items())


def explain(*args: Any, **kwargs: Any) -> Explanation:
    """The plan that `attention` would follow with these arguments. Nothing is compiled or run.

    `jax.ShapeDtypeStruct`s may stand for the arrays. It raises whatever the call would raise.
    Given `page_table=`, it describes `paged_attention`, with the pools as `key` and `value`. Where
    the queries' or keys' sequence is sharded, it names the strategy and the bytes that a device
    sends in the forward pass.
    """
    check: Any = _check_paged if "page_table" in kwargs else check_call
    problem, arguments = check(*args, **kwargs)
    operands = abstract_operands(problem, arguments)
    platform = "cuda" if problem.config.target else platform_of(device_of(arguments))
    is_xla, details = description.describe(problem, operands, Placement(platform))
    of_devices = sharded.describe(problem, operands, arguments.arrays)
    return Explanation("xla" if is_xla else "cuda", of_devices | details)


def _check_paged(query: Any, key: Any, value: Any, **options: Any) -> tuple[Problem, Arguments]:
    return check_paged_call(query, key, value, **options)


def device_of(arguments: Arguments) -> Any:
    """Where the call would run: beside its placed arrays, or else on the default device."""
    placed = [
        x
        for x in jax.tree.leaves(arguments)
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed
    ]
    device = next(iter(placed[0].devices())) if placed else jax.config.values["jax_default_device"]
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return device


def platform_of(device: Any) -> str:
    # NVIDIA and AMD cards both call their platform "gpu".
    return "cuda" if "cuda" in device.client.platform_version.lower() else device.platform
