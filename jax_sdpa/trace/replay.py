"""Runs a traced function's steps in JAX, rounding as written and keeping branches apart.

JAX's own `vmap` of a `lax.cond` copies every array that a branch reads, once for each score. Here
all branches run on the arrays as they are, and each step passes derivatives only where it counts.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jax_sdpa.trace import rounding, steps
from jax_sdpa.trace.graph import postorder
from jax_sdpa.trace.steps import Kind, Step, Term

# A cotangent of 0 stays 0 through these, whatever their operands hold.
_PASSING = (*steps.EXACT, "add", "add_any", "sub", "reduce_sum", "convert_element_type")


class Mapped(NamedTuple):
    """A value, and the names of the enclosing `vmap`s along which it varies."""

    value: Any
    axes: frozenset[str] = frozenset()


def deciding(results: Sequence[Term]) -> set[Term]:
    """The terms whose last bit can make a large difference to the results."""
    jumps = [
        x
        for x in postorder(results, lambda x: x.inputs)
        if x.step and (steps.is_jump(x.step) or any(core.jaxprs_in_params(x.step.equation.params)))
    ]
    return set(postorder(jumps, lambda x: x.inputs))


def compute(
    results: Sequence[Term],
    given: Mapping[Term, Mapped],
    decisive: set[Term],
    counts: Mapped | None = None,
) -> list[Mapped]:
    """The results, which have derivatives only where the bool `counts` is true."""
    values = dict(given)
    for term in postorder(results, lambda x: () if x in values else x.inputs):
        if term in values:
            continue
        if not term.step:
            values[term] = Mapped(steps.value_of(term))
            continue
        step, inputs = term.step, [values[x] for x in term.inputs]
        axes = frozenset().union(*(x.axes for x in inputs))
        if step.name == "cond" and term.kind == Kind.VARYING:
            outputs = _cond(step, inputs, counts)
        else:
            operands = [x.value for x in inputs]
            if counts is not None and step.name not in _PASSING:
                operands = [_cut(step, x, axes, counts) for x in inputs]
            outputs = _bind(step, operands, term in decisive)
        values.update(zip(step.outputs, (Mapped(x, axes) for x in outputs), strict=True))
    return [values[term] for term in results]


def _cond(step: Step, inputs: Sequence[Mapped], counts: Mapped | None) -> Sequence[Any]:
    which, *operands = inputs
    terms = [Term(x.shape, x.dtype, Kind.VARYING) for x in step.inputs[1:]]
    given = dict(zip(terms, operands, strict=True))
    cases = []
    for number, branch in enumerate(step.equation.params["branches"]):
        taken = Mapped(which.value == number, which.axes)
        if counts is not None:
            taken = Mapped(taken.value & counts.value, taken.axes | counts.axes)
        results = steps.flatten(branch, terms)
        # What follows the branch is out of sight, so any last bit may matter.
        decisive = set(postorder(results, lambda x: x.inputs))
        cases.append([x.value for x in compute(results, given, decisive, taken)])
    return [lax.select_n(which.value, *values) for values in zip(*cases, strict=True)]


def _cut(step: Step, x: Mapped, axes: frozenset[str], counts: Mapped) -> Any:
    """An operand with no derivative where the step does not count, in no more memory than it takes.

    A large operand is cut only where it counts for none of the scores that share it.
    """
    if not jnp.issubdtype(x.value.dtype, jnp.inexact):
        return x.value
    is_product = step.name == "dot_general"
    if is_product or x.value.size > max(math.prod(y.shape) for y in step.outputs):
        axes = x.axes
    keep = counts.value
    if shared := tuple(sorted(counts.axes - axes)):
        keep = lax.psum(keep.astype(jnp.int32), shared) > 0
    # Each factor of a product is the other's derivative, so it must not be NaN.
    return jnp.where(keep, x.value, 0 if is_product else lax.stop_gradient(x.value))


def _bind(step: Step, operands: Sequence[Any], is_decisive: bool) -> Sequence[Any]:
    dtype = step.outputs[0].dtype
    if step.name in steps.EXACT or not any(steps.is_float(x.dtype) for x in step.outputs):
        return steps.bind(step.equation, operands)
    if is_decisive and step.name in ("div", "sqrt") and dtype.itemsize >= 4:
        return [rounding.pinned(_EXACTLY[step.name](*operands))]
    outputs = steps.bind(step.equation, operands)
    return list(map(functools.partial(_as_written, is_decisive=is_decisive), outputs))


def _as_written(x: Any, is_decisive: bool) -> Any:
    if x.dtype in (jnp.bfloat16, jnp.float16):
        return rounding.narrowed(x.astype(jnp.float32), x.dtype).astype(x.dtype)
    return rounding.pinned(x) if is_decisive and x.dtype in (jnp.float32, jnp.float64) else x


_EXACTLY: dict[str, Any] = {"div": rounding.divide, "sqrt": rounding.sqrt}
