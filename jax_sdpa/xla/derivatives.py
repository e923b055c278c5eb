"""The passes that JAX's forward mode derives from the first two, loop for loop."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_sdpa.core.operands import Operands, Results, map_present, present
from jax_sdpa.core.problem import Problem, accumulator_dtype
from jax_sdpa.xla.selected import backward, forward


def tangent(
    problem: Problem, on_accelerator: bool, operands: Operands, results: Results, tangents: Operands
) -> Results:
    """It finds the results again, unrounded."""
    return _rounded(_derivative(_outputs(problem, on_accelerator), tangents)(operands), operands)


def curvature(
    problem: Problem, on_accelerator: bool, operands: Operands, tangents: Operands, others: Operands
) -> Results:
    first = _derivative(_outputs(problem, on_accelerator), tangents)
    return _rounded(_derivative(first, others)(operands), operands)


def hessian(
    problem: Problem,
    on_accelerator: bool,
    operands: Operands,
    cotangents: Results,
    tangents: Operands,
) -> Operands:
    def gradients(point: Operands) -> Operands:
        return backward(
            problem, on_accelerator, point, forward(problem, on_accelerator, point), cotangents
        )

    products = _derivative(gradients, tangents)(operands)
    return map_present(lambda name, x: x.astype(getattr(operands, name).dtype), products)


def _outputs(problem: Problem, on_accelerator: bool) -> Callable[[Operands], Results]:
    is_full = problem.full_precision or problem.is_precise
    plain = dataclasses.replace(problem, residual_error_layout=None, full_precision=is_full)
    return lambda point: forward(plain, on_accelerator, point)


def _rounded(results: Results, operands: Operands) -> Results:
    return results._replace(out=results.out.astype(operands.query.dtype))


def _derivative(
    function: Callable[[Operands], Any], tangents: Operands
) -> Callable[[Operands], Any]:
    """Along `tangents`. The function gets wide queries, so that it rounds nothing to 16 bits."""

    def derivative(operands: Operands) -> Any:
        point, direction = {}, {}
        for name, x in present(tangents):
            point[name], direction[name] = jnp.broadcast_arrays(getattr(operands, name), x)

        def at(point: dict[str, jax.Array]) -> Any:
            moved = operands._replace(**point)
            wide = moved.query.astype(accumulator_dtype(moved.query.dtype))
            return function(moved._replace(query=wide))

        return jax.jvp(at, (point,), (direction,))[1]

    return derivative
