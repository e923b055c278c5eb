"""Combines attention over disjoint sets of keys."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_sdpa import checks
from jax_sdpa.checks import describe
from jax_sdpa.problem import Results, Shaped, accumulator_dtype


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
    out, residual, _ = merge_results(parts)
    return out, residual.astype(jnp.float32)


def merge_results(parts: Sequence[Results]) -> Results:
    """`merge` on a back end's results. It has a residual error if they all have one."""
    dtype = jnp.result_type(*(part.out for part in parts))
    wide = accumulator_dtype(dtype)
    residuals = [part.residual.astype(wide) for part in parts]
    largest = jax.lax.stop_gradient(functools.reduce(jnp.maximum, residuals))
    empty = largest == -jnp.inf
    largest = jnp.where(empty, 0, largest)
    exponents = [x - largest for x in residuals]
    has_errors = all(part.residual_error is not None for part in parts)
    if has_errors:
        exponents = [x + part.residual_error for x, part in zip(exponents, parts, strict=True)]
    weights = [jnp.exp(x) for x in exponents]
    total = jnp.where(empty, 1, sum(weights))
    out = sum(
        (weight / total)[..., None] * jnp.where(x[..., None] == -jnp.inf, 0, part.out.astype(wide))
        for part, x, weight in zip(parts, residuals, weights, strict=True)
    )
    residual = largest + jnp.log(total)
    return Results(
        jnp.where(empty[..., None], 0, out).astype(dtype),
        jnp.where(empty, -jnp.inf, residual),
        (largest - residual) + jnp.log(total) if has_errors else None,
    )
