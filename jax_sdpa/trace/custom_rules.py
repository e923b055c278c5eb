"""The derivatives that a `custom_jvp` or a `custom_vjp` defines, as jaxprs to translate."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_sdpa.trace import steps
from jax_sdpa.trace.builder import Builder
from jax_sdpa.trace.program import NARROWINGS, Unsupported, needed


def pushforward(equation: Any, number: int, outputs: Sequence[int]) -> Any:
    """Takes the equation's inputs and a tangent of one, and gives the tangents of some outputs."""

    def tangents(*values: Any) -> list[Any]:
        *inputs, tangent = values
        found = jax.jvp(_of_one(equation, inputs, number), (inputs[number],), (tangent,))[1]
        return [found[n] for n in outputs]

    return _traced(tangents, equation, equation.invars[number].aval)


def pullback(equation: Any, number: int) -> Any:
    """Takes the equation's inputs and its one output's cotangent, and gives one input's."""

    def cotangent(*values: Any) -> Any:
        *inputs, given = values
        return jax.vjp(lambda x: _of_one(equation, inputs, number)(x)[0], inputs[number])[1](given)

    return _traced(cotangent, equation, equation.outvars[0].aval)


def is_linear(build: Builder, result: int, cotangent: int) -> bool:
    """Whether a pullback only scales its cotangent. One that clips it has no slope."""
    moving, linear = {cotangent}, {cotangent}
    for x in needed(build.nodes, [result]):
        op, _, operands, _ = build.nodes[x]
        if build.value_of(x) == 0:
            linear.add(x)
        if not (moved := [y for y in operands if y in moving]):
            continue
        moving.add(x)
        if op in ("add", "subtract", "negate", *NARROWINGS):
            scaled = operands
        elif op in ("select", "branch"):
            scaled = operands[1:]
        elif op in ("multiply", "divide") and len(moved) == 1:
            scaled = operands[:1] if op == "divide" else tuple(moved)
        else:
            continue
        if linear.issuperset((*scaled, *moved)):
            linear.add(x)
    return result in linear


def _of_one(equation: Any, inputs: Sequence[Any], number: int) -> Callable[[Any], Sequence[Any]]:
    return lambda x: steps.bind(equation, (*inputs[:number], x, *inputs[number + 1 :]))


def _traced(function: Callable[..., Any], equation: Any, last: Any) -> Any:
    try:
        return jax.make_jaxpr(function)(*(atom.aval for atom in equation.invars), last)
    except Exception as error:
        # The rule is the user's code. JAX will report its fault if the call is differentiated.
        raise Unsupported("a custom derivative whose rule cannot be traced") from error
