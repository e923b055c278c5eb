"""Combines the results of attention over disjoint sets of keys."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_sdpa.core.operands import Results
from jax_sdpa.core.problem import accumulator_dtype


def merge_results(parts: Sequence[Results]) -> Results:
    """The results over all the parts' keys. They have a residual error if they all have one."""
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
