"""The passes that JAX's forward mode derives from the first two, loop for loop.

Each finds the results again, unrounded.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_sdpa.core.merging import split_out
from jax_sdpa.core.operands import Operands, Results, map_present, present
from jax_sdpa.core.problem import Problem, accumulator_dtype
from jax_sdpa.xla.selected import backward, forward


def of_forward(
    problem: Problem,
    on_accelerator: bool,
    operands: Operands,
    results: Results,
    *directions: Operands,
) -> Results:
    is_full = problem.full_precision or problem.is_precise
    plain = dataclasses.replace(problem, residual_error_layout=None, full_precision=is_full)
    function: Any = functools.partial(forward, plain, on_accelerator)
    found = functools.reduce(_derivative, directions, function)(operands)
    dtype = operands.query.dtype
    return split_out(found, dtype, problem.precise_tangent and dtype.itemsize == 2)


def of_backward(
    problem: Problem,
    on_accelerator: bool,
    operands: Operands,
    results: Results,
    cotangents: Results,
    *directions: Operands,
) -> Operands:
    function: Any = functools.partial(_gradients, problem, on_accelerator)
    return _rounded(
        functools.reduce(_derivative, directions, function)(operands, cotangents), operands
    )


def hessian(
    problem: Problem,
    on_accelerator: bool,
    operands: Operands,
    results: Results,
    cotangents: Results,
    tangents: Operands,
    result_tangents: Results,
    cotangent_tangents: Results,
) -> Operands:
    function = functools.partial(_gradients, problem, on_accelerator)
    return _rounded(
        _derivative(function, tangents, cotangent_tangents)(operands, cotangents), operands
    )


def _gradients(
    problem: Problem, on_accelerator: bool, operands: Operands, cotangents: Results
) -> Operands:
    results = forward(problem, on_accelerator, operands)
    return backward(problem, on_accelerator, operands, results, cotangents)


def _rounded(gradients: Operands, operands: Operands) -> Operands:
    return map_present(lambda name, x: x.astype(getattr(operands, name).dtype), gradients)


def _derivative(function: Callable[..., Any], *tangents: Any) -> Callable[..., Any]:
    """As its first tables move along `tangents`. The function gets wide queries, so that it rounds
    nothing to 16 bits."""

    def derivative(*tables: Any) -> Any:
        point, direction = {}, {}
        for number, table in enumerate(tangents):
            for name, x in present(table):
                own, x = jnp.broadcast_arrays(getattr(tables[number], name), x)
                point[number, name], direction[number, name] = own, x.astype(own.dtype)

        def at(point: dict[tuple[int, str], jax.Array]) -> Any:
            moved = list(tables)
            for (number, name), x in point.items():
                moved[number] = moved[number]._replace(**{name: x})
            operands, *others = moved
            wide = operands.query.astype(accumulator_dtype(operands.query.dtype))
            return function(operands._replace(query=wide), *others)

        return jax.jvp(at, (point,), (direction,))[1]

    return derivative
