"""Evaluates a Mod on a block of scores, in plain JAX."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_sdpa.trace import rounding
from jax_sdpa.trace.branches import Branches
from jax_sdpa.trace.opaque import Opaque
from jax_sdpa.trace.program import ARGUMENTS, FLOAT, FUNCTIONS, ROUNDINGS, Mod, deciding

# Float operations that have no rounding for XLA to change.
_UNROUNDED = (*ROUNDINGS, "select", "branch", "min", "max", "abs", "negate", "float_from_bits")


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
    decisive = deciding(mod.nodes, len(mod.nodes) - 1)

    def run(branches: Branches[Any] | None) -> list[Any]:
        values: list[Any] = []
        for position, node in enumerate(mod.nodes):
            operands = [values[x] for x in node.operands]
            if branches and operands and branches.needs_cut(position):
                operands = [_cut(x, branches.taken(position)) for x in operands]
            if node.op in ARGUMENTS:
                values.append(arguments[node.op])
            elif node.op == "constant":
                values.append(node.constant)
            elif node.op == "load":
                values.append(_cut(_load(captures[node.value], operands[0], rank), live))
            elif node.type == FLOAT and position in decisive:
                values.append(_as_written(node.op, *operands))
            else:
                values.append(_OPERATIONS[node.op](*operands))
        return values

    values = run(None)
    if any(node.op == "branch" for node in mod.nodes):
        # A node may come before the condition that it counts under, hence the second run.
        values = run(Branches(mod.nodes, values.__getitem__, lambda op, *x: _OPERATIONS[op](*x)))
    return _with_rank(values[-1], rank)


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


@jax.custom_jvp
def _custom_slope(y: jax.Array, x: jax.Array, slope: jax.Array) -> jax.Array:
    return jnp.broadcast_arrays(y, x, slope)[0]


@_custom_slope.defjvp
def _custom_slope_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _custom_slope(*primals), tangents[0] + primals[2] * tangents[1]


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
    "custom_slope": _custom_slope,
}
