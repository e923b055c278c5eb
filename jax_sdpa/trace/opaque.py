"""A function that the kernels cannot run, kept as JAX's own operations for the XLA path."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import AbstractMesh

from jax_sdpa.trace import replay, steps, storage
from jax_sdpa.trace.graph import postorder
from jax_sdpa.trace.steps import Kind, Step, Term


def frontier(result: Term) -> list[Term]:
    """The result's terms, in order, as far back as those that can be computed outside."""
    return postorder([result], lambda term: () if term.kind == Kind.FIXED else term.inputs)


class Opaque:
    """A function of scalars and flat captures. Two are equal if they do the same operations."""

    def __init__(self, result: Term, arguments: Mapping[str, Term]) -> None:
        terms = frontier(result)
        self.uses = frozenset(name for name, term in arguments.items() if term in terms)
        self.dtype = result.dtype
        # A copy that ends at the captures, so that it keeps no array or tracer alive.
        copies: dict[Term, Term] = {}
        for term in terms:
            if term.kind == Kind.FIXED:
                copies[term] = Term(term.shape, term.dtype, term.kind)
            elif not term.step:
                copies[term] = term
            elif term not in copies:
                step = Step(term.step.equation, [copies[x] for x in term.inputs])
                step.outputs = [Term(x.shape, x.dtype, x.kind, step) for x in term.step.outputs]
                copies.update(zip(term.step.outputs, step.outputs, strict=True))
        self._result = copies[result]
        self._arguments = dict(arguments)
        self._captures = [copies[term] for term in terms if term.kind == Kind.FIXED]
        self._mesh = _mesh_of(terms)
        self._digest = self._describe()

    def __call__(
        self, arguments: Mapping[str, Any], captures: Sequence[jax.Array], live: Any
    ) -> jax.Array:
        """The result for one score. It has derivatives only if `live` is true or None."""
        here, there = jax.sharding.get_abstract_mesh(), self._mesh
        if there is None or there == here:
            return self._replay(arguments, captures, live)
        # A back end may run in a shard_map of our own, but the operations' types and inner
        # jaxprs name the mesh that they were traced on. So the values take that type meanwhile.
        with jax.sharding.use_abstract_mesh(there):
            result = self._replay(*jax.reshard((arguments, captures, live), jax.P()))
        return result if here.empty else jax.reshard(result, jax.P())

    def _replay(
        self, arguments: Mapping[str, Any], captures: Sequence[jax.Array], live: Any
    ) -> jax.Array:
        given = {self._arguments[name]: arguments[name] for name in self.uses}
        for term, flat in zip(self._captures, captures, strict=True):
            given[term] = storage.restored(flat, term.shape, term.dtype)
        results = [self._result]
        return jnp.asarray(replay.compute(results, given, replay.deciding(results), live)[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def _describe(self) -> str:
        terms = frontier(self._result)
        numbers = {term: number for number, term in enumerate(terms)}
        names = {term: name for name, term in self._arguments.items()}
        parts: list[object] = [self._mesh]
        for term in terms:
            parts += [term.shape, str(term.dtype), names.get(term)]
            if term.step:
                parts += [[numbers[x] for x in term.inputs], term.step.outputs.index(term)]
                parts += _equation_parts(term.step.equation)
            elif term.kind == Kind.LITERAL:
                parts.append(_bytes_of(term.value))
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def _mesh_of(terms: Sequence[Term]) -> AbstractMesh | None:
    """The mesh on which these terms were traced, if it had axes that are not Manual."""
    equations = (term.step.equation for term in terms if term.step)
    types = (atom.aval for x in equations for atom in (*x.invars, *x.outvars))
    meshes = (jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in types))
    return next((mesh for mesh in meshes if mesh.explicit_axes or mesh.auto_axes), None)


def _equation_parts(equation: Any, with_rules: bool = True) -> Iterator[object]:
    yield equation.primitive.name
    is_custom = equation.primitive.name.startswith(("custom_jvp", "custom_vjp"))
    for key, parameter in sorted(equation.params.items()):
        for item in parameter if isinstance(parameter, tuple) else (parameter,):
            if isinstance(item, core.Jaxpr | core.ClosedJaxpr):
                yield from _jaxpr_parts(item, with_rules)
            elif not is_custom and key != "name":
                yield key, repr(item)
    # A custom rule is a new object in every trace, so what it computes stands for it.
    if is_custom and with_rules:
        yield from _rule_parts(equation)


def _jaxpr_parts(closed: Any, with_rules: bool) -> Iterator[object]:
    jaxpr = getattr(closed, "jaxpr", closed)
    numbers = {x: number for number, x in enumerate((*jaxpr.constvars, *jaxpr.invars))}

    def name(atom: Any) -> object:
        is_literal = isinstance(atom, core.Literal)
        return str(atom.aval), _bytes_of(atom.val) if is_literal else numbers[atom]

    yield from map(_bytes_of, getattr(closed, "consts", ()))
    for equation in jaxpr.eqns:
        yield from map(name, equation.invars)
        yield from _equation_parts(equation, with_rules)
        numbers.update({x: len(numbers) + n for n, x in enumerate(equation.outvars)})
    yield from map(name, jaxpr.outvars)


def _rule_parts(equation: Any) -> list[object]:
    def pulled_back(*values: Any) -> Any:
        fixed = equation.params.get("num_consts", 0)
        outputs, pull = jax.vjp(
            lambda *rest: steps.bind(equation, (*values[:fixed], *rest)), *values[fixed:]
        )
        return [x for x in pull(outputs) if x.dtype != jax.dtypes.float0]

    try:
        jaxpr = jax.make_jaxpr(pulled_back)(*(atom.aval for atom in equation.invars))
        return list(_jaxpr_parts(jaxpr, with_rules=False))
    except Exception:
        # The rule is the user's code, and may fail as long as nothing is differentiated.
        return [id(equation)]


def _bytes_of(value: Any) -> bytes:
    if storage.is_key(jax.typeof(value).dtype):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    return hashlib.sha256(np.asarray(value).tobytes()).digest()
