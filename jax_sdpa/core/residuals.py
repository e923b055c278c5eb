"""Moves one number a row between [*batch, T, N] and a result's layout, in plain JAX."""

import dataclasses
import functools

import jax
import numpy as np

from jax_sdpa.core.operands import Results
from jax_sdpa.core.problem import Problem


def store(
    problem: Problem, rows: jax.Array, buffer: jax.Array | None = None, name: str = "residual"
) -> jax.Array:
    """`rows` in the layout of the named result, written into `buffer` if there is one."""
    residual = rows.transpose(problem.row_axes(name, rows.ndim - 2))
    if buffer is None:
        return residual
    update = functools.partial(
        jax.lax.dynamic_update_slice, start_indices=corner(problem, rows.ndim, name)
    )
    if (sharding := jax.typeof(buffer).sharding).mesh.explicit_axes:
        # The window need not be sharded like the buffer.
        update = jax.sharding.auto_axes(update, out_sharding=sharding)
    return update(buffer, residual)


def load(
    problem: Problem, residual: jax.Array, shape: tuple[int, ...], name: str = "residual"
) -> jax.Array:
    """The inverse of `store`: the rows, whose shape [*batch, T, N] is given."""
    axes = problem.row_axes(name, len(shape) - 2)
    starts = corner(problem, len(shape), name)
    limits = [start + shape[axis] for start, axis in zip(starts, axes, strict=True)]
    return jax.lax.slice(residual, starts, limits).transpose(np.argsort(axes).tolist())


def from_buffer(problem: Problem, results: Results) -> Results:
    """Results, or their cotangents, with the residual as [*batch, T, N] and not in residual_out."""
    out = jax.typeof(results.out)
    read = functools.partial(load, problem, shape=out.shape[:-1])
    if out.sharding.mesh.explicit_axes:
        rows = out.sharding.update(spec=jax.P(*out.sharding.spec[:-1]))
        read = jax.sharding.auto_axes(read, out_sharding=rows)
    return results._replace(residual=jax.tree.map(read, results.residual))


def plain(problem: Problem) -> Problem:
    """The problem with a residual of its own, not one in a buffer."""
    layout = problem.residual_layout if problem.residual_start is None else "BTN"
    return dataclasses.replace(problem.of_derivative(), residual_layout=layout, residual_start=None)


def unbuffered(problem: Problem, results: Results) -> Results:
    """Results or cotangents as `plain(problem)` has them."""
    if problem.residual_start is not None:
        results = from_buffer(problem, results)
    return results.for_derivatives()


def corner(problem: Problem, rank: int, name: str) -> tuple[int, ...]:
    """Where the rows start in the named result."""
    start = problem.residual_start if name == "residual" and problem.residual_start else ()
    return (0,) * (rank - len(start)) + start
