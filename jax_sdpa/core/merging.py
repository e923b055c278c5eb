"""Combines the results of attention over disjoint sets of keys."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_sdpa.core.operands import Results
from jax_sdpa.core.problem import accumulator_dtype, result_dtype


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


def split_out(results: Results, dtype: Any, keeps_error: bool) -> Results:
    """Rounds a wide output to `dtype`."""
    out = results.out.astype(dtype)
    if not keeps_error:
        return results._replace(out=out)
    # Or XLA would skip the rounding, and find no error.
    out = jax.lax.optimization_barrier(out)
    error = results.out - out.astype(results.out.dtype)
    return results._replace(out=out, out_error=error.astype(result_dtype("out_error", dtype)))


def join_out(results: Results) -> Results:
    """The inverse of `split_out`."""
    out = results.out.astype(accumulator_dtype(results.out.dtype))
    if results.out_error is not None:
        out += results.out_error.astype(out.dtype)
    return results._replace(out=out, out_error=None)
