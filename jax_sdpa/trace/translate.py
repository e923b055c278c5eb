"""Turns a traced function's steps into a program, and finds what can be computed outside it."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sdpa.trace import arrays, scalars, steps
from jax_sdpa.trace.arrays import Array, Index
from jax_sdpa.trace.builder import Builder
from jax_sdpa.trace.graph import postorder
from jax_sdpa.trace.program import FLOAT, INT, Node, Unsupported, needed
from jax_sdpa.trace.scalars import type_of
from jax_sdpa.trace.steps import Kind, Step, Term

_IDIOM_OPERATIONS = {"floor_divide": "floor_divide", "remainder": "modulo"}


def translate(result: Term, arguments: Mapping[str, Term]) -> tuple[tuple[Node, ...], list[Term]]:
    """The program's nodes, and the terms that are its captures. Raises Unsupported."""
    translator = _Translator()
    build = translator.build
    for name, term in arguments.items():
        translator.arrays[term] = _scalar(build.argument(name), term.dtype)
    # A custom rule usually calls its own function, so the orders of derivative must end somewhere.
    (array,) = translator.arrays_of([result], orders=2 if "score" in arguments else 0)
    order = needed(build.nodes, [array.at(())])
    if translator.scalars.truncated.intersection(order):
        raise Unsupported(scalars.INT64)

    # Numbering by first use makes equal computations equal.
    positions = {old: new for new, old in enumerate(order)}
    captures: dict[int, int] = {}
    nodes = []
    for node in (build.nodes[old] for old in order):
        value = captures.setdefault(node.value, len(captures)) if node.op == "load" else node.value
        nodes.append(Node(node.op, node.type, tuple(positions[x] for x in node.operands), value))
    return tuple(nodes), [translator.hoisted[old] for old in captures]


def _scalar(node: int, dtype: Any) -> Array:
    return Array((), dtype, lambda index: node)


def _is_hoisted(term: Term) -> bool:
    """A mere view of a capture is not, so that all its views share the one capture."""
    if term.kind != Kind.FIXED or not term.step:
        return term.kind == Kind.FIXED
    if term.step.name == "convert_element_type":
        source = term.inputs[0].dtype
        families = (jnp.floating, jnp.signedinteger)
        is_alike = any(all(jnp.issubdtype(x, y) for x in (source, term.dtype)) for y in families)
        return not (is_alike and term.dtype.itemsize >= 4)
    return term.step.name not in ("pvary", "stage", "squeeze", "broadcast_in_dim")


@functools.cache
def _idiom(name: str) -> Any:
    scalar = jax.ShapeDtypeStruct((), np.int32)
    (call,) = jax.make_jaxpr(getattr(jnp, name))(scalar, scalar).eqns
    return call.params["jaxpr"]


class _Translator:
    def __init__(self) -> None:
        self.build = Builder()
        self.scalars = scalars.Scalars(self.build)
        self.arrays: dict[Term, Array] = {}
        self.hoisted: list[Term] = []

    def arrays_of(self, terms: Sequence[Term], orders: int) -> list[Array]:
        """`orders` is how many derivatives must follow custom rules."""
        for term in postorder(terms, lambda x: () if _is_hoisted(x) else x.inputs):
            if term in self.arrays:
                continue
            if _is_hoisted(term):
                self.arrays[term] = self._hoist(term)
            elif not term.step:
                self.arrays[term] = _scalar(
                    self.scalars.literal(term.value, term.dtype), term.dtype
                )
            else:
                try:
                    outputs = self._outputs(term.step, orders)
                except Unsupported:
                    if term.kind == Kind.VARYING:
                        raise
                    outputs = [self._hoist(x) for x in term.step.outputs]
                self.arrays.update(zip(term.step.outputs, outputs, strict=True))
        return [self.arrays[term] for term in terms]

    def _hoist(self, term: Term) -> Array:
        number = len(self.hoisted)
        self.hoisted.append(term)

        def at(index: Index) -> int:
            flat = arrays.flat_index(self.build, term.shape, index)
            return self.build.load(number, type_of(term.dtype), math.prod(term.shape), flat)

        return Array(term.shape, term.dtype, at)

    def _outputs(self, step: Step, orders: int) -> list[Array]:
        inputs, params = [self.arrays[x] for x in step.inputs], step.equation.params
        match step.name:
            case "jit" | "pjit":
                return self._idiom(params["name"], params["jaxpr"], inputs, orders)
            case "cond":
                return self._cond(params["branches"], inputs, orders)
            case "custom_jvp_call" if orders and step.outputs[0].kind != Kind.LITERAL:
                return self._custom_jvp(step, inputs, orders)
            case "custom_jvp_call":
                return self._call(params["call_jaxpr"], inputs, 0)
            case "custom_vjp_call" if not orders:
                return self._call(params["call_jaxpr"], inputs, 0)
        return [
            arrays.Application(self.scalars, step.name, inputs, params, n, x.shape, x.dtype).array()
            for n, x in enumerate(step.outputs)
        ]

    def _call(self, jaxpr: Any, inputs: Sequence[Array], orders: int) -> list[Array]:
        terms = [Term(x.shape, x.dtype, Kind.VARYING) for x in inputs]
        self.arrays.update(zip(terms, inputs, strict=True))
        return self.arrays_of(steps.flatten(jaxpr, terms), orders)

    def _idiom(self, name: str, jaxpr: Any, inputs: Sequence[Array], orders: int) -> list[Array]:
        """One operation for jax.numpy's // or % on integers."""
        outputs = self._call(jaxpr, inputs, orders)
        every = [*inputs, *outputs]
        if (len(inputs), len(outputs)) != (2, 1) or any(type_of(x.dtype) != INT for x in every):
            return outputs
        (output,) = outputs

        def at(index: Index) -> int:
            operands = [arrays.broadcast_at(self.build, x, index) for x in inputs]
            # Anyone may give a function that name. Equal computations are the same node.
            (real,) = self._call(_idiom(name), [_scalar(x, np.dtype("int32")) for x in operands], 0)
            if real.at(()) != output.at(index):
                return output.at(index)
            return self.scalars.operate(_IDIOM_OPERATIONS[name], output.dtype, *operands)

        if any(x.shape not in ((), output.shape) for x in inputs) or output.dtype == np.uint32:
            return outputs
        if not output.shape:
            return [_scalar(at(()), output.dtype)]
        return [Array(output.shape, output.dtype, functools.cache(at))]

    def _cond(self, branches: Sequence[Any], inputs: Sequence[Array], orders: int) -> list[Array]:
        """Every branch is computed, as under `vmap`."""
        which = inputs[0].at(())

        def chosen(cases: Sequence[Array], index: Index) -> int:
            return self.scalars.choose(which, [x.at(index) for x in cases])

        results = [self._call(branch, inputs[1:], orders) for branch in branches]
        return [
            Array(cases[0].shape, cases[0].dtype, functools.partial(chosen, cases))
            for cases in zip(*results, strict=True)
        ]

    def _custom_jvp(self, step: Step, inputs: Sequence[Array], orders: int) -> list[Array]:
        params = step.equation.params
        outputs = self._call(params["call_jaxpr"], inputs, 0)
        if any(x.shape for x in (*inputs[params["num_consts"] :], *outputs)):
            raise Unsupported("custom_jvp on arrays")
        floats = [n for n, x in enumerate(outputs) if type_of(x.dtype) == FLOAT]
        nodes = {n: self.build("stop_gradient", outputs[n].at(())) for n in floats}
        for number in range(params["num_consts"], len(inputs)):
            x = inputs[number].at(())
            if type_of(inputs[number].dtype) == FLOAT and self.build.value_of(x) is None:
                slopes = self._call(_slopes(step.equation, number, floats), inputs, orders - 1)
                for n, slope in zip(floats, slopes, strict=True):
                    nodes[n] = self.build("custom_slope", nodes[n], x, slope.at(()))
        return [_scalar(nodes[n], x.dtype) if n in nodes else x for n, x in enumerate(outputs)]


def _slopes(equation: Any, number: int, outputs: Sequence[int]) -> Any:
    """A jaxpr of the derivatives of some outputs by one input, by the equation's own rule."""

    def slopes(*values: Any) -> list[Any]:
        def of_one(x: Any) -> Sequence[Any]:
            return steps.bind(equation, (*values[:number], x, *values[number + 1 :]))

        _, tangents = jax.jvp(of_one, (values[number],), (jnp.ones_like(values[number]),))
        return [tangents[n] for n in outputs]

    try:
        return jax.make_jaxpr(slopes)(*(atom.aval for atom in equation.invars))
    except Exception as error:
        # The rule is the user's code. JAX will report its fault if the call is differentiated.
        raise Unsupported("a custom_jvp whose rule cannot be traced") from error
