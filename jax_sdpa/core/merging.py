"""Combines the results of attention over disjoint sets of keys."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jax_sdpa.core.operands import Results
from jax_sdpa.core.problem import accumulator_dtype, result_dtype


class Peers(Protocol):
    """Devices that each have some of the parts."""

    def maximum(self, x: jax.Array) -> jax.Array: ...

    def sum(self, x: jax.Array) -> jax.Array: ...


def merge_results(parts: Sequence[Results], peers: Peers | None = None) -> Results:
    """The results over all the parts' keys. They have what the first part has, but an out_error."""

    def maximum(terms: Sequence[jax.Array]) -> jax.Array:
        own = jax.lax.stop_gradient(functools.reduce(jnp.maximum, terms))
        return peers.maximum(own) if peers else own

    def add(terms: Sequence[jax.Array]) -> jax.Array:
        own = functools.reduce(jnp.add, terms)
        return peers.sum(own) if peers else own

    dtype = jnp.result_type(*(part.out for part in parts))
    wide = accumulator_dtype(dtype)
    residuals = [part.residual.astype(wide) for part in parts]
    largest = maximum(residuals)
    largest = jnp.where(largest == -jnp.inf, 0, largest)
    exponents = [x - largest for x in residuals]
    has_errors = parts[0].residual_error is not None
    if has_errors:
        exponents = [x + part.residual_error for x, part in zip(exponents, parts, strict=True)]
    weights = [jnp.exp(x) for x in exponents]
    total = add(weights)
    # Not by the maximum, from which a collective may drop a NaN.
    empty = total == 0
    total = jnp.where(empty, 1, total)
    out = add(
        [
            (weight / total)[..., None]
            * jnp.where(x[..., None] == -jnp.inf, 0, part.out.astype(wide))
            for part, x, weight in zip(parts, residuals, weights, strict=True)
        ]
    )
    residual = largest + jnp.log(total)
    return Results(
        jnp.where(empty[..., None], 0, out).astype(dtype),
        jnp.where(empty, -jnp.inf, residual),
        (largest - residual) + jnp.log(total) if has_errors else None,
        max_logit=None if parts[0].max_logit is None else maximum([x.max_logit for x in parts]),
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
