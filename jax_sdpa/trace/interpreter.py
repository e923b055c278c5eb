"""Evaluates a Mod on a block of scores, in plain JAX."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_sdpa.trace import rounding, slopes
from jax_sdpa.trace.branches import Branches
from jax_sdpa.trace.loops import Loops, length
from jax_sdpa.trace.opaque import Opaque
from jax_sdpa.trace.program import (
    ARGUMENTS,
    FLOAT,
    FUNCTIONS,
    REDUCTIONS,
    ROUNDINGS,
    Mod,
    Node,
    deciding,
    dependencies,
    needed,
)

# Float operations that have no rounding for XLA to change.
_UNROUNDED = (*ROUNDINGS, "select", "branch", "min", "max", "abs", "negate", "float_from_bits")
# Those that may end in a product. XLA would fuse that into the next sum in one pass only, and a
# huge logit would miss its own logsumexp.
_PRODUCTS = ("multiply", "divide", "pow", "atan2", *FUNCTIONS)


def evaluate(
    mod: Mod,
    captures: Sequence[jax.Array],
    score: Any,
    b: Any,
    h: Any,
    q: Any,
    kv: Any,
    live: Any = None,
) -> jax.Array:
    """The function's results, in an array of full rank that broadcasts to the block.

    The arguments have the rank of `[*batch, N, rows, keys]` and broadcast to it; `score` is None
    for a mask. Each capture is `[*batch, size]`, where a batch axis may have size 1. Captures get
    gradients only from where `live` is true: elsewhere the function need not have a derivative.
    """
    arguments = dict(zip(ARGUMENTS, (score, b, h, q, kv), strict=True))
    rank = jnp.ndim(kv)
    if mod.opaque:
        used = {name: arguments[name] for name in mod.uses}
        return _mapped(mod.opaque, used, captures, live, rank)
    nodes, last = mod.nodes, len(mod.nodes) - 1
    run = _Run(nodes, Loops(nodes), deciding(nodes, last), captures, arguments, live, {})
    values = run.values(last, {})
    if any(node.op == "branch" for node in nodes):
        # A node may come before the condition that it counts under, hence the second run.
        branches = Branches(nodes, values.__getitem__, lambda op, *x: _OPERATIONS[op](*x))
        taken = {x: branches.taken(x) for x in range(len(nodes)) if branches.needs_cut(x)}
        values = dataclasses.replace(run, taken=taken).values(last, {})
    return _with_rank(values[last], rank)


@dataclasses.dataclass(frozen=True)
class _Run:
    """One run of a program on a block."""

    nodes: Sequence[Node]
    loops: Loops
    decisive: set[int]
    captures: Sequence[jax.Array]
    arguments: Mapping[str, Any]
    live: Any
    taken: Mapping[int, Any]  # where a node that lies in a branch counts

    @property
    def rank(self) -> int:
        return jnp.ndim(self.arguments["kv"])

    def values(
        self, result: int, known: Mapping[int, Any], counter: int | None = None
    ) -> dict[int, Any]:
        """`known` has the value of each open counter, and in a loop those from outside it."""
        values = dict(known)
        for position in self.loops.order([result], counter):
            if self.nodes[position].op != "counter":
                values[position] = self._value(position, values)
        return values

    def _value(self, position: int, values: Mapping[int, Any]) -> Any:
        node = self.nodes[position]
        if node.op in ARGUMENTS:
            return self.arguments[node.op]
        if node.op == "constant":
            return node.constant
        if node.op in REDUCTIONS:
            return self._reduction(position, values)
        operands = [_cut(values[x], self.taken.get(position)) for x in node.operands]
        if node.op == "load":
            return _cut(_load(self.captures[node.value], operands[0], self.rank), self.live)
        return self._apply(position, node.op, *operands)

    def _apply(self, position: int, op: str, *operands: Any) -> jax.Array:
        is_float = self.nodes[position].type == FLOAT
        if is_float and position in self.decisive:
            return _as_written(op, *operands)
        result = _OPERATIONS[op](*operands)
        return rounding.pinned(result) if is_float and op in _PRODUCTS else result

    def _reduction(self, position: int, values: Mapping[int, Any]) -> jax.Array:
        if not self._is_matmul(position):
            return self._loop(position, values)
        product = self._matmul(position, values)
        if position not in self.decisive:
            return product
        # A matmul adds in an order of its own, so here it gives only the derivative.
        return slopes.replaced(product, self._loop(position, values))

    def _loop(self, position: int, values: Mapping[int, Any]) -> jax.Array:
        """One element at a time, in the kernels' order and in the memory of one block."""
        node = self.nodes[position]
        counter, element = node.operands
        run = dataclasses.replace(self, live=self._anywhere(self.live, position))

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def at(step: Any) -> jax.Array:
            return jnp.asarray(run.values(element, {**values, counter: step}, counter)[element])

        def join(total: jax.Array, step: jax.Array) -> tuple[jax.Array, None]:
            return self._apply(position, REDUCTIONS[node.op], total, at(step)), None

        start = jnp.full_like(jax.eval_shape(at, jnp.int32(0)), node.identity.constant)
        return _cut(lax.scan(join, start, self._steps(counter))[0], self.live)

    def _is_matmul(self, position: int) -> bool:
        """Whether it is a dot product of a row's vector with a key's."""
        nodes = self.nodes
        op, kind, (_, element), _ = nodes[position]
        if (op, kind, nodes[element].op) != ("reduce_add", FLOAT, "multiply"):
            return False
        uses = dependencies(nodes)
        return not (
            any("score" in uses[x] or {"q", "kv"} <= uses[x] for x in nodes[element].operands)
            or any(nodes[x].op == "branch" for x in needed(nodes, [element]))
        )

    def _matmul(self, position: int, values: Mapping[int, Any]) -> jax.Array:
        counter, element = self.nodes[position].operands
        conditions = [x for x in (self.live, self.taken.get(position)) if x is not None]
        counts = functools.reduce(jnp.logical_and, conditions) if conditions else None
        outer = {x: values[x] for x in self.loops.counters[position]}
        factors = [self._factor(x, counter, outer, counts) for x in self.nodes[element].operands]
        return _cut(jnp.einsum("k...,k...->...", *factors, precision="highest"), counts)

    def _factor(self, x: int, counter: int, outer: Mapping[int, Any], counts: Any) -> jax.Array:
        """A factor's elements, along a new first axis.

        It is computed afresh, since a value that was cut for each score has the shape of the block.
        """
        counts = self._anywhere(counts, x)
        run = dataclasses.replace(self, live=counts, taken={})

        def at(step: jax.Array) -> jax.Array:
            value = _with_rank(run.values(x, {**outer, counter: step})[x], self.rank)
            # Each factor is the other's derivative, so it must not be NaN where no score counts.
            return value if counts is None else jnp.where(counts, value, 0)

        return jax.vmap(at)(self._steps(counter))

    def _anywhere(self, counts: Any, x: int) -> Any:
        """Where a node counts for any of the scores that share it, as heads often do.

        Cutting its loads by that does not repeat its work for each of them.
        """
        if counts is None:
            return None
        shapes = [jnp.shape(self.arguments[name]) for name in dependencies(self.nodes)[x]]
        shapes += [(*capture.shape[:-1], 1, 1, 1) for capture in self.captures]
        shape = jnp.broadcast_shapes((1,) * self.rank, *shapes)
        shared = [axis for axis, size in enumerate(shape) if size == 1]
        return _with_rank(counts, self.rank).any(shared, keepdims=True)

    def _steps(self, counter: int) -> jax.Array:
        return lax.iota(jnp.int32, length(self.nodes, counter))


def _cut(x: Any, counts: Any) -> Any:
    """`x`, with a derivative only where it counts."""
    if counts is None or x.dtype != jnp.float32:
        return x
    return jnp.where(counts, x, lax.stop_gradient(x))


def _as_written(op: str, *operands: Any) -> jax.Array:
    operation: Any = {"divide": rounding.divide, "sqrt": rounding.sqrt}.get(op, _OPERATIONS[op])
    return operation(*operands) if op in _UNROUNDED else rounding.pinned(operation(*operands))


def _with_rank(x: Any, rank: int) -> jax.Array:
    return jnp.asarray(x) if jnp.ndim(x) else jnp.reshape(x, (1,) * rank)


def _load(capture: jax.Array, index: Any, rank: int) -> jax.Array:
    table = jnp.expand_dims(capture, (-3, -2))
    if table.shape[-1] == 1:
        return table
    return jnp.take_along_axis(table, _with_rank(index, rank), -1, mode="clip")


def _mapped(
    function: Opaque,
    arguments: Mapping[str, Any],
    captures: Sequence[jax.Array],
    live: Any,
    rank: int,
) -> jax.Array:
    """Maps each axis over just the operands that vary along it, so that nothing is broadcast."""

    def over(axes: int, operands: Any) -> jax.Array:
        if not axes:
            return function(*operands)
        in_axes = jax.tree.map(lambda x: None if x.shape[0] == 1 else 0, operands)
        operands = jax.tree.map(lambda x: x[0] if x.shape[0] == 1 else x, operands)
        if not jax.tree.leaves(in_axes):
            return over(axes - 1, operands)[None]
        return jax.vmap(functools.partial(over, axes - 1), (in_axes,))(operands)

    return over(rank, (arguments, [jnp.expand_dims(x, (-4, -3, -2)) for x in captures], live))


def _unsigned(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def on_bits(*operands: Any) -> jax.Array:
        words = (lax.bitcast_convert_type(x, jnp.uint32) for x in operands)
        return lax.bitcast_convert_type(function(*words), jnp.int32)

    return on_bits


_OPERATIONS: dict[str, Callable[..., jax.Array]] = {
    # In JAX 0.10, only jax.numpy has log2.
    **{name: getattr(jnp if name == "log2" else lax, name) for name in FUNCTIONS},
    **{name: getattr(lax, name) for name in ("floor", "ceil", "abs", "min", "max")},
    **{name: getattr(lax, name) for name in ("add", "pow", "atan2", "shift_left", "stop_gradient")},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "subtract": lax.sub,
    "multiply": lax.mul,
    "divide": lax.div,
    "remainder": lax.rem,
    "floor_divide": jnp.floor_divide,
    "modulo": jnp.remainder,
    "divide_unsigned": _unsigned(lax.div),
    "remainder_unsigned": _unsigned(lax.rem),
    "wrap_index": lambda x, n: jnp.where(x < 0, x + n, x),
    "shift_right": lax.shift_right_arithmetic,
    "shift_right_unsigned": lax.shift_right_logical,
    "negate": lax.neg,
    "count_ones": lax.population_count,
    "count_leading_zeros": lax.clz,
    "less": lax.lt,
    "less_equal": lax.le,
    "equal": lax.eq,
    "not_equal": lax.ne,
    "select": jnp.where,
    "branch": jnp.where,
    "to_float": lambda x: lax.convert_element_type(x, jnp.float32),
    "to_int": lambda x: lax.convert_element_type(x, jnp.int32),
    "float_from_bits": lambda x: lax.bitcast_convert_type(x, jnp.float32),
    "bits_of_float": lambda x: lax.bitcast_convert_type(x, jnp.int32),
    "round_even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "round_away": lambda x: lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO),
    "round_to_bfloat16": lambda x: rounding.narrowed(x, jnp.bfloat16),
    "round_to_float16": lambda x: rounding.narrowed(x, jnp.float16),
    "custom_slope": slopes.custom_slope,
}
