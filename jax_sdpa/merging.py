"""Combines attention over disjoint sets of keys."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_sdpa import checks
from jax_sdpa.checks import describe
from jax_sdpa.problem import Shaped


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
    return _merge(outs, rows)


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
def _merge(outputs: list[jax.Array], residuals: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    dtype = jnp.result_type(*outputs)
    wide = jnp.float64 if dtype == jnp.float64 else jnp.float32
    residuals = [x.astype(wide) for x in residuals]
    largest = jax.lax.stop_gradient(functools.reduce(jnp.maximum, residuals))
    empty = largest == -jnp.inf
    largest = jnp.where(empty, 0, largest)
    weights = [jnp.exp(x - largest) for x in residuals]
    total = jnp.where(empty, 1, sum(weights))
    out = sum(
        (weight / total)[..., None] * jnp.where(residual[..., None] == -jnp.inf, 0, x.astype(wide))
        for x, residual, weight in zip(outputs, residuals, weights, strict=True)
    )
    out = jnp.where(empty[..., None], 0, out)
    residual = jnp.where(empty, -jnp.inf, largest + jnp.log(total))
    return out.astype(dtype), residual.astype(jnp.float32)
