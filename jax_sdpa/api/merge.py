"""`merge`, which combines attention over disjoint sets of keys."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_sdpa.api import checks
from jax_sdpa.api.checks import describe
from jax_sdpa.api.context_parallel import bound_size, names_of
from jax_sdpa.context_parallel import Ranks
from jax_sdpa.context_parallel.transports import MeshAxes
from jax_sdpa.core.merging import merge_results
from jax_sdpa.core.operands import Results, Shaped


def merge(
    outputs: Sequence[ArrayLike] | ArrayLike,
    residuals: Sequence[ArrayLike] | ArrayLike,
    *,
    axis_name: Hashable | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The attention over all keys, from the attention over each of some disjoint parts of them.

    Differentiable. A part whose residual is -inf counts for nothing, whatever its output holds. A
    row that is -inf in every part gives output 0 and residual -inf.

    Args:
      outputs: Each part's output [B, T, N, V], in a list or along an array's first axis.
      residuals: Each part's logsumexp [B, T, N], likewise.
      axis_name: A bound axis, or a tuple of them. Each device along it then gives one part, with no
        list around it, and gets the merged results.

    Returns:
      The output, in the dtype that the parts' outputs promote to, and the float32 logsumexp.
    """
    axes = () if axis_name is None else names_of(axis_name)
    if axes:
        if not bound_size(axes):
            raise ValueError(
                f"axis_name={axis_name!r} is not bound: call this inside a shard_map, pmap or "
                "vmap over that axis"
            )
        outputs, residuals = (
            [checks.floats("outputs", outputs)],
            [checks.floats("residuals", residuals)],
        )
    outs, rows = _check_parts("outputs", outputs), _check_parts("residuals", residuals)
    if len(outs) != len(rows):
        raise ValueError(
            f"outputs and residuals must be equally many, got {len(outs)} and {len(rows)}"
        )
    if not outs[0].shape or rows[0].shape != outs[0].shape[:-1]:
        raise ValueError(
            'residuals must have the "BTN" layout: the shape of outputs without its last axis. '
            f"Got outputs {describe(outs[0])} and residuals {describe(rows[0])}"
        )
    return _merge(axes, [Results(*part) for part in zip(outs, rows, strict=True)])


def _check_parts(name: str, parts: Any) -> list[Shaped]:
    if getattr(parts, "ndim", 0):
        parts = list(parts)
    if not isinstance(parts, Sequence):
        raise TypeError(
            f"{name} must be a list or tuple of arrays, or a stack of them, got {describe(parts)}"
        )
    if not parts:
        raise ValueError(f"{name} must hold at least one array, got none")
    arrays = [checks.floats(f"{name}[{index}]", x) for index, x in enumerate(parts)]
    if len({x.shape for x in arrays}) > 1:
        raise ValueError(f"{name} must have one shape, got {', '.join(map(describe, arrays))}")
    return arrays


@functools.partial(jax.jit, static_argnums=0)
def _merge(axes: tuple[Hashable, ...], parts: list[Results]) -> tuple[jax.Array, jax.Array]:
    peers = Ranks(MeshAxes(axes), np.arange(jax.lax.axis_size(axes))[None]) if axes else None
    out, residual, *_ = merge_results(parts, peers)
    return out, residual.astype(jnp.float32)
