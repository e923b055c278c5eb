"""`merge`, which combines attention over disjoint sets of keys."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_sdpa.api import checks
from jax_sdpa.api.checks import describe
from jax_sdpa.core.merging import merge_results
from jax_sdpa.core.operands import Results, Shaped


def merge(
    outputs: Sequence[ArrayLike], residuals: Sequence[ArrayLike]
) -> tuple[jax.Array, jax.Array]:
    """The attention over all keys, from the attention over each of some disjoint parts of them.

    Differentiable. A part whose residual is -inf counts for nothing, whatever its output holds. A
    row that is -inf in every part gives output 0 and residual -inf.

    Args:
      outputs: Each part's output [B, T, N, V].
      residuals: Each part's logsumexp [B, T, N].

    Returns:
      The output, in the dtype that the parts' outputs promote to, and the float32 logsumexp.
    """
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
    return _merge([Results(*part) for part in zip(outs, rows, strict=True)])


def _check_parts(name: str, parts: Any) -> list[Shaped]:
    if not isinstance(parts, Sequence):
        raise TypeError(f"{name} must be a list or tuple of arrays, got {describe(parts)}")
    if not parts:
        raise ValueError(f"{name} must hold at least one array, got none")
    arrays = [checks.floats(f"{name}[{index}]", x) for index, x in enumerate(parts)]
    if len({x.shape for x in arrays}) > 1:
        raise ValueError(f"{name} must have one shape, got {', '.join(map(describe, arrays))}")
    return arrays


@jax.jit
def _merge(parts: list[Results]) -> tuple[jax.Array, jax.Array]:
    out, residual, *_ = merge_results(parts)
    return out, residual.astype(jnp.float32)
