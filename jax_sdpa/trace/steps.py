"""A jaxpr as a flat graph, in which each value knows whether it depends on the arguments."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

# Calls that mean the same as their bodies, and the parameter that holds the body.
_CALLS = {
    **dict.fromkeys(("jit", "pjit", "checkpoint", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "core_call"), "call_jaxpr"),
}
# The names of jax.numpy's functions that stay whole, since each can become one operation.
IDIOMS = ("floor_divide", "remainder")
IDENTITIES = ("copy", "stage", "name", "pvary", "reshard", "sharding_constraint", "device_put")
# Primitives that round nothing: each element of the result is one of an operand, or its negative.
EXACT = (
    *IDENTITIES,
    *("broadcast_in_dim", "squeeze", "reshape", "transpose", "rev", "slice", "dynamic_slice"),
    *("split", "stack", "unstack", "concatenate", "gather", "select_n", "stop_gradient"),
    *("neg", "abs", "min", "max", "clamp", "reduce_min", "reduce_max"),
)
# JAX builds an index from literals as a short array.
_LARGEST_LITERAL = 8


class Kind(enum.IntEnum):
    LITERAL = 0  # made of Python scalars alone
    FIXED = 1  # the same for every score: it can be computed outside
    VARYING = 2


@dataclasses.dataclass(eq=False)
class Term:
    """A value: the output of a step, or else a given `value` or an argument."""

    shape: tuple[int, ...]
    dtype: Any
    kind: Kind
    step: "Step | None" = None
    value: Any = None

    @property
    def inputs(self) -> Sequence["Term"]:
        return self.step.inputs if self.step else ()


@dataclasses.dataclass(eq=False)
class Step:
    equation: Any
    inputs: Sequence[Term]
    outputs: Sequence[Term] = ()

    @property
    def name(self) -> str:
        return self.equation.primitive.name


def is_float(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating)


def is_jump(step: Step) -> bool:
    """Whether it can turn the last bit of a float into a large difference."""
    if step.name in ("floor", "ceil", "round", "rem", "sign"):
        return True
    return not all(is_float(x.dtype) for x in step.outputs)


def flatten(jaxpr: Any, inputs: Sequence[Term]) -> list[Term]:
    """The outputs of an open or closed jaxpr, with the calls in it replaced by their bodies."""
    consts = getattr(jaxpr, "consts", ())
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    terms = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, consts, strict=True):
        terms[variable] = Term(variable.aval.shape, variable.aval.dtype, Kind.FIXED, value=value)

    def read(atom: Any) -> Term:
        if not isinstance(atom, core.Literal):
            return terms[atom]
        aval: Any = atom.aval
        kind = Kind.FIXED if aval.shape or isinstance(atom.val, jax.Array) else Kind.LITERAL
        return Term(aval.shape, aval.dtype, kind, value=atom.val)

    for equation in jaxpr.eqns:
        outputs = _outputs(equation, [read(atom) for atom in equation.invars])
        terms.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _outputs(equation: Any, inputs: list[Term]) -> Sequence[Term]:
    name = equation.primitive.name
    if name in _CALLS and equation.params.get("name") not in IDIOMS:
        return flatten(equation.params[_CALLS[name]], inputs)
    kind = max((term.kind for term in inputs), default=Kind.FIXED)
    # Which of shard_map's axes an argument varies over is not known yet, so `bind` sees to it.
    if name == "pvary" and kind != Kind.FIXED:
        return inputs
    if kind == Kind.VARYING:
        inputs = [_before_pvary(term) for term in inputs]
    shapes = [getattr(variable.aval, "shape", ()) for variable in equation.outvars]
    if kind == Kind.LITERAL and any(math.prod(shape) > _LARGEST_LITERAL for shape in shapes):
        kind = Kind.FIXED
    step = Step(equation, inputs)
    step.outputs = [
        Term(shape, getattr(variable.aval, "dtype", None), kind, step)
        for shape, variable in zip(shapes, equation.outvars, strict=True)
    ]
    return step.outputs


def _before_pvary(term: Term) -> Term:
    while term.step and term.step.name == "pvary":
        term = term.inputs[0]
    return term


def bind(equation: Any, values: Sequence[Any]) -> Sequence[Any]:
    """The equation's outputs for these inputs, under whatever trace is active."""
    present = [jax.typeof(x).manual_axis_type.varying for x in values]
    every = frozenset().union(*present)
    # Inside shard_map an operation's inputs must vary alike, and a call's as when it was traced.
    is_call = any(core.jaxprs_in_params(equation.params))
    values = list(values)
    for n, atom in enumerate(equation.invars):
        wanted = every & atom.aval.manual_axis_type.varying if is_call else every
        if missing := wanted - present[n]:
            values[n] = jax.lax.pcast(values[n], tuple(missing), to="varying")
    primitive = equation.primitive
    with equation.ctx.manager:
        outputs = primitive.bind(*values, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


def value_of(term: Term) -> Any:
    """That of a literal or a capture."""
    return np.asarray(term.value, term.dtype) if term.kind == Kind.LITERAL else term.value
