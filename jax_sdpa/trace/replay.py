"""Runs a traced function's steps in JAX, rounding as written and keeping branches apart.

JAX's own `vmap` of a `lax.cond` copies every array that a branch reads, once for each score. Here
all branches run on the arrays as they are, and each step passes derivatives only where it counts.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend import core

from jax_sdpa.trace import rounding, steps
from jax_sdpa.trace.graph import postorder
from jax_sdpa.trace.steps import Kind, Step, Term

# A cotangent of 0 stays 0 through these, whatever their operands hold.
_PASSING = (*steps.EXACT, "add", "add_any", "sub", "reduce_sum", "convert_element_type")


def deciding(results: Sequence[Term]) -> set[Term]:
    """The terms whose last bit can make a large difference to the results."""
    jumps = [
        x
        for x in postorder(results, lambda x: x.inputs)
        if x.step and (steps.is_jump(x.step) or any(core.jaxprs_in_params(x.step.equation.params)))
    ]
    return set(postorder(jumps, lambda x: x.inputs))


def compute(
    results: Sequence[Term], given: Mapping[Term, Any], decisive: set[Term], counts: Any = None
) -> list[Any]:
    """The results, which have derivatives only where the bool `counts` is true."""
    values = dict(given)
    for term in postorder(results, lambda x: () if x in values else x.inputs):
        if term in values:
            continue
        if not term.step:
            values[term] = steps.value_of(term)
            continue
        step, inputs = term.step, [values[x] for x in term.inputs]
        if step.name == "cond" and term.kind == Kind.VARYING:
            outputs = _cond(step, inputs, counts)
        else:
            # Some of jax.random's functions run on a mesh of their own, whose axes are Auto.
            with step.equation.ctx.manager:
                if counts is not None and step.name not in _PASSING:
                    own = _on_current_mesh(counts)
                    inputs = [_cut(step, x, inputs, own) for x in inputs]
                outputs = _bind(step, inputs, term in decisive)
        values.update(zip(step.outputs, outputs, strict=True))
    return [values[term] for term in results]


def _on_current_mesh(x: Any) -> Any:
    own, current = jax.typeof(x).sharding.mesh, jax.sharding.get_abstract_mesh()
    return jax.reshard(x, jax.P()) if own.explicit_axes and current.auto_axes else x


def _cond(step: Step, inputs: Sequence[Any], counts: Any) -> Sequence[Any]:
    which, *operands = inputs
    terms = [Term(x.shape, x.dtype, Kind.VARYING) for x in step.inputs[1:]]
    given = dict(zip(terms, operands, strict=True))
    cases = []
    for number, branch in enumerate(step.equation.params["branches"]):
        taken = which == number if counts is None else (which == number) & counts
        results = steps.flatten(branch, terms)
        # What follows the branch is out of sight, so any last bit may matter.
        decisive = set(postorder(results, lambda x: x.inputs))
        cases.append(compute(results, given, decisive, taken))
    return [lax.select_n(which, *values) for values in zip(*cases, strict=True)]


def _cut(step: Step, x: Any, inputs: Sequence[Any], counts: Any) -> Any:
    """An operand with no derivative where the step does not count, in no more memory than it takes.

    A large operand is cut only where it counts for none of the scores that share it.
    """
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    is_product = step.name == "dot_general"
    is_large = is_product or x.size > max(math.prod(y.shape) for y in step.outputs)
    keep = _anywhere(counts, lax.stop_gradient([x] if is_large else inputs))
    # Each factor of a product is the other's derivative, so it must not be NaN.
    return jnp.where(keep, x, 0 if is_product else lax.stop_gradient(x))


@custom_vmap
def _anywhere(counts: jax.Array, shared: Sequence[Any]) -> jax.Array:
    """Under a `vmap` that maps none of `shared`, whether `counts` is true anywhere along it."""
    return counts


@_anywhere.def_vmap
def _anywhere_mapped(size: int, mapped: Any, counts: jax.Array, shared: Any) -> tuple[Any, bool]:
    if mapped[0] and not any(mapped[1]):
        return _anywhere(counts.any(0), shared), False
    return _anywhere(counts, shared), mapped[0]


def _bind(step: Step, operands: Sequence[Any], is_decisive: bool) -> Sequence[Any]:
    dtype = step.outputs[0].dtype
    if step.name in steps.EXACT or not any(steps.is_float(x.dtype) for x in step.outputs):
        return steps.bind(step.equation, operands)
    if is_decisive and step.name in ("div", "sqrt") and dtype.itemsize >= 4:
        return [rounding.pinned(_EXACTLY[step.name](*operands))]
    outputs = steps.bind(step.equation, operands)
    # A product that XLA fuses into a sum in one pass only would move a huge logit.
    pins = is_decisive or step.name not in _PASSING
    return [_as_written(x, pins) for x in outputs]


def _as_written(x: Any, pins: bool) -> Any:
    if x.dtype in (jnp.bfloat16, jnp.float16):
        return rounding.narrowed(x.astype(jnp.float32), x.dtype).astype(x.dtype)
    return rounding.pinned(x) if pins and x.dtype in (jnp.float32, jnp.float64) else x


_EXACTLY: dict[str, Any] = {"div": rounding.divide, "sqrt": rounding.sqrt}
