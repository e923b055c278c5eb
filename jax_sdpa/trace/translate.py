"""Turns a traced function's steps into a program, and finds what can be computed outside it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sdpa.trace import arrays, custom_rules, reductions, scalars, steps, widths
from jax_sdpa.trace.arrays import Array, Index
from jax_sdpa.trace.builder import Builder
from jax_sdpa.trace.graph import postorder
from jax_sdpa.trace.program import FLOAT, INT, Node, Unsupported, needed
from jax_sdpa.trace.scalars import type_of
from jax_sdpa.trace.steps import Kind, Step, Term

_IDIOM_OPERATIONS = {"floor_divide": "floor_divide", "remainder": "modulo"}
_RULES = arrays.RULES | reductions.RULES
_LONGEST_LOOP = 16
_LARGEST_JACOBIAN = 16  # elements of an input to a custom rule that is not elementwise

# The element of an input that an output's element has a slope by, and each float output's slopes.
_Slopes = tuple[Callable[[Index], int], list[Array]]


def translate(
    result: Term, arguments: Mapping[str, Term], longest_unrolled: int
) -> tuple[tuple[Node, ...], list[Term]]:
    """The program's nodes, and the terms that are its captures. Raises Unsupported.

    A reduction of more than `longest_unrolled` elements becomes a loop.
    """
    translator = _Translator(longest_unrolled)
    build = translator.build
    for name, term in arguments.items():
        if term.dtype == np.float64:
            raise Unsupported("float64 scores")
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
        if not is_alike or term.dtype.itemsize < 4:
            return True
        return term.dtype.itemsize < source.itemsize and not widths.fits(term.inputs[0])
    return term.step.name not in ("pvary", "stage", "squeeze", "broadcast_in_dim")


@functools.cache
def _idiom(name: str) -> Any:
    scalar = jax.ShapeDtypeStruct((), np.int32)
    (call,) = jax.make_jaxpr(getattr(jnp, name))(scalar, scalar).eqns
    return call.params["jaxpr"]


class _Translator:
    def __init__(self, longest_unrolled: int) -> None:
        self.longest_unrolled = longest_unrolled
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
                self.arrays[term] = self._literal(term)
            else:
                try:
                    outputs = self._outputs(term.step, orders)
                except Unsupported:
                    if term.kind == Kind.VARYING:
                        raise
                    outputs = [self._hoist(x) for x in term.step.outputs]
                self.arrays.update(zip(term.step.outputs, outputs, strict=True))
        return [self.arrays[term] for term in terms]

    def _literal(self, term: Term) -> Array:
        array = _scalar(self.scalars.literal(term.value, term.dtype), term.dtype)
        if term.dtype != np.float64:
            return array
        return dataclasses.replace(array, fidelity=widths.of_values(term.value))

    def _hoist(self, term: Term) -> Array:
        fidelity, known = widths.of_capture(term)
        number = len(self.hoisted)
        self.hoisted.append(term)

        def at(index: Index) -> int:
            flat = arrays.flat_index(self.build, term.shape, index)
            return self.build.load(number, type_of(term.dtype), math.prod(term.shape), flat, known)

        return Array(term.shape, term.dtype, at, fidelity)

    def _outputs(self, step: Step, orders: int) -> list[Array]:
        inputs, params = [self.arrays[x] for x in step.inputs], step.equation.params
        match step.name:
            case "jit" | "pjit":
                return self._idiom(params["name"], params["jaxpr"], inputs, orders)
            case "cond":
                return self._cond(params["branches"], inputs, orders)
            case "scan":
                return self._loop(step, inputs, orders)
            case "custom_jvp_call" | "custom_vjp_call" | "call_hi_primitive":
                return self._with_rule(step, inputs, orders)
        if step.name not in _RULES:
            raise Unsupported(step.name)
        apply = functools.partial(arrays.Application, self.scalars, step.name, inputs, params)
        outputs = [
            apply(n, x.shape, x.dtype, self.longest_unrolled).array(_RULES[step.name])
            for n, x in enumerate(step.outputs)
        ]
        fidelity = widths.of_step(step, [x.fidelity for x in inputs])
        return [dataclasses.replace(x, fidelity=fidelity) for x in outputs]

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

        def chosen(cases: Sequence[Array]) -> Array:
            op = "branch" if orders and type_of(cases[0].dtype) == FLOAT else "select"
            return dataclasses.replace(
                cases[0],
                at=lambda index: self.scalars.choose(which, [x.at(index) for x in cases], op),
                fidelity=max(x.fidelity for x in cases),
            )

        results = [self._call(branch, inputs[1:], orders) for branch in branches]
        return [chosen(cases) for cases in zip(*results, strict=True)]

    def _loop(self, step: Step, inputs: Sequence[Array], orders: int) -> list[Array]:
        """Unrolls a scan that only carries values, as in `fori_loop` and `searchsorted`."""
        body, length = step.equation.params["jaxpr"], step.equation.params["length"]
        shapes = [x.shape for x in (*body.in_avals, *body.out_avals)]
        if shapes != [x.shape for x in (*step.inputs, *step.outputs)]:
            raise Unsupported("scan over arrays")
        if length > _LONGEST_LOOP:
            raise Unsupported(f"scan of more than {_LONGEST_LOOP} steps")
        first = len(inputs) - len(step.outputs)
        carry = list(inputs[first:])
        for _ in range(length):
            carry = self._call(body, [*inputs[:first], *carry], orders)
        return carry

    def _with_rule(self, step: Step, inputs: Sequence[Array], orders: int) -> list[Array]:
        """A call whose derivative is a rule of its own, and not that of its body."""
        outputs = self._call(_body(step.equation), inputs, 0)
        floats = [n for n, x in enumerate(outputs) if type_of(x.dtype) == FLOAT]
        if not orders or not floats or step.outputs[0].kind == Kind.LITERAL:
            return outputs
        find = self._pulled if step.name == "custom_vjp_call" else self._pushed
        slopes = [
            slope
            for number in range(step.equation.params.get("num_consts", 0), len(inputs))
            if type_of(inputs[number].dtype) == FLOAT
            for slope in find(step, inputs, number, floats, orders - 1)
        ]

        def at(n: int, index: Index) -> int:
            node = self.build("stop_gradient", outputs[n].at(index))
            for source, by_output in slopes:
                slope = by_output[floats.index(n)].at(index)
                if not outputs[n].shape or self.build.value_of(slope) != 0:
                    node = self.build("custom_slope", node, source(index), slope)
            return node

        def ruled(n: int, x: Array) -> Array:
            rule = functools.cache(functools.partial(at, n))
            if not x.shape:
                rule(())  # now, or a long function would be a deep recursion
            return dataclasses.replace(x, at=rule)

        return [ruled(n, x) if n in floats else x for n, x in enumerate(outputs)]

    def _pushed(
        self, step: Step, inputs: Sequence[Array], number: int, floats: Sequence[int], orders: int
    ) -> Iterator[_Slopes]:
        """The slopes by each element of one input that is not a constant."""
        build, array = self.build, inputs[number]
        rule = functools.cache(lambda: custom_rules.pushforward(step.equation, number, floats))
        size = math.prod(array.shape)
        if size > self.longest_unrolled and (
            slopes := self._elementwise_slopes(rule(), inputs, array, orders)
        ):
            yield functools.partial(arrays.broadcast_at, build, array), slopes
            return
        if size > _LARGEST_JACOBIAN:
            raise Unsupported(f"a custom_jvp that mixes more than {_LARGEST_JACOBIAN} elements")

        def one_at(place: int, index: Index) -> int:
            flat = arrays.flat_index(build, array.shape, index)
            is_it = build("equal", flat, build.integer(place))
            return build("select", is_it, build.real(1), build.real(0))

        for place, index in enumerate(np.ndindex(array.shape)):
            x = array.at(tuple(map(build.integer, index)))
            if build.value_of(x) is None:
                tangent = Array(array.shape, array.dtype, functools.partial(one_at, place))
                yield _scalar(x, array.dtype).at, self._call(rule(), [*inputs, tangent], orders)

    def _elementwise_slopes(
        self, rule: Any, inputs: Sequence[Array], array: Array, orders: int
    ) -> list[Array] | None:
        """The slopes by one input, if each element of an output has a slope by its own alone."""
        build = self.build
        read: set[Index] = set()

        def one_at(index: Index) -> int:
            read.add(index)
            return build.real(1)

        slopes = self._call(rule, [*inputs, Array(array.shape, array.dtype, one_at)], orders)
        shape = slopes[0].shape
        if len(shape) != len(array.shape) or any(x.shape != shape for x in slopes):
            return None
        if any(own not in (1, size) for own, size in zip(array.shape, shape, strict=True)):
            return None
        # Counters stand for any index. No loop has a negative depth, so none can count with them.
        counters = [build.counter(size, -1 - axis) for axis, size in enumerate(shape)]
        index = arrays.broadcast_index(build, shape, counters)
        for slope in slopes:
            slope.at(index)
        return slopes if read <= {arrays.broadcast_index(build, array.shape, index)} else None

    def _pulled(
        self, step: Step, inputs: Sequence[Array], number: int, floats: Sequence[int], orders: int
    ) -> Iterator[_Slopes]:
        """The slope by one input, from a `custom_vjp`."""
        build, (output, *others) = self.build, step.outputs
        if others or output.shape or inputs[number].shape:
            raise Unsupported("custom_vjp on arrays")
        if build.value_of(inputs[number].at(())) is not None:
            return
        rule = custom_rules.pullback(step.equation, number)
        (general,) = self._call(rule, [*inputs, _scalar(build.given("cotangent"), output.dtype)], 0)
        if not custom_rules.is_linear(build, general.at(()), build.given("cotangent")):
            raise Unsupported("a custom_vjp that is not linear in its cotangent")
        slopes = self._call(rule, [*inputs, _scalar(build.real(1), output.dtype)], orders)
        yield inputs[number].at, slopes


def _body(equation: Any) -> Any:
    if "call_jaxpr" in equation.params:
        return equation.params["call_jaxpr"]
    # JAX 0.12 keeps some functions of jax.numpy whole until it lowers them.
    expand = functools.partial(equation.primitive.to_lojax, **equation.params)
    return jax.make_jaxpr(expand)(*(atom.aval for atom in equation.invars))
