"""Where a shard's arrays have their tokens, and the call on a part of a longer one's scores."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jax_sdpa.core import dropout, selection
from jax_sdpa.core.operands import SPECS, Operands, Shaped, map_present, present
from jax_sdpa.core.passes import Pass
from jax_sdpa.core.problem import FAR, Problem

_INT32 = jnp.iinfo(jnp.int32)
# They have an entry for each score. Their key axis is whole on every device.
PAIRWISE = tuple(name for name, spec in SPECS.items() if {"T", "S"} <= set(spec.axes))


class RunPass(Protocol):
    """Runs a pass on arrays that are all on this device. See Placement for the last argument."""

    def __call__(self, problem: Problem, arrays: Pass, spare_multiprocessors: int = 0) -> Any: ...


def axis_of(letter: str, operands: Operands, name: str, x: Shaped) -> int | None:
    """Where an array has the axis T, S, N or K of a call, from its end. None if it broadcasts."""
    axes = SPECS[name].axes
    if letter not in axes or (letter == "S" and name in PAIRWISE):
        return None
    model = operands.query if letter in "TN" else operands.key
    axis, length = axes.index(letter) - len(axes), model.shape[-3 if letter in "TS" else -2]
    return axis if x.shape[axis] == length else None


def along(
    letters: str, operands: Operands, function: Callable[[jax.Array, int], Any]
) -> Callable[[str, jax.Array], Any]:
    """For `map_present`: applies `function(array, axis)` to the arrays with one of these axes."""

    def apply(name: str, x: jax.Array) -> Any:
        axis = next(filter(None, (axis_of(letter, operands, name, x) for letter in letters)), None)
        return x if axis is None else function(x, axis)

    return apply


def padded(x: jax.Array, axis: int, before: int, after: int) -> jax.Array:
    """With zeros on both sides of an axis that counts from the end."""
    return jnp.pad(x, [(before, after) if i == x.ndim + axis else (0, 0) for i in range(x.ndim)])


def has_columns(name: str, x: Shaped) -> bool:
    """Whether it is a bias or a mask that differs from key to key."""
    return name in PAIRWISE and x is not None and x.shape[-1] > 1


def has_window(problem: Problem) -> bool:
    return problem.window_left is not None or problem.window_right is not None


def reads_positions(problem: Problem, operands: Operands) -> bool:
    """Whether anything but a static window depends on where a query or a key lies."""
    placed = (operands.band, operands.query_lengths, operands.key_lengths, operands.dropout_seeds)
    return (
        any(x is not None for x in (*placed, operands.query_offset, selection.lists_of(operands)))
        or any(has_columns(name, x) for name, x in present(operands))
        or problem.weights == "all"
        or bool(problem.mod_arguments & {"q", "kv"})
    )


def static_band(problem: Problem, operands: Operands) -> tuple[int, int]:
    """Bounds on `key - row`, over all the keys that a row sees, that are known while tracing."""
    left, right, offset = problem.window_left, problem.window_right, problem.query_offset
    if operands.query_offset is not None:
        return -FAR, FAR
    bounds = -FAR if left is None else offset - left, FAR if right is None else offset + right
    low, high = (min(max(x, -FAR), FAR) for x in bounds)
    return low, high


def moved(problem: Problem, arrays: Pass, first_row: Any, first_key: Any) -> Any:
    """The arrays of a call whose rows and keys lie from these places on in a longer one's.

    Each place is a number, or has the last batch axis.
    """
    operands = arrays.operands
    row, key = (
        jax.lax.broadcast_to_rank(jnp.int32(x), operands.query.ndim - 3)
        for x in (first_row, first_key)
    )
    changes = {}
    for name, start in (("query_lengths", row), ("key_lengths", key)):
        if (lengths := getattr(operands, name)) is not None:
            changes[name] = jnp.maximum(lengths, 0) - start
    for name, index, start in (("query_origin", "q", row), ("key_origin", "kv", key)):
        if index in problem.mod_arguments:
            origin = getattr(operands, name)
            changes[name] = start if origin is None else origin + start
    if operands.dropout_seeds is not None:
        changes["dropout_seeds"] = dropout.moved(operands.dropout_seeds, row, key)
    # On the diagonal, a static window stays static.
    if first_row is not first_key:
        ahead = row - key
        if operands.band is not None:
            changes["band"] = operands.band + ahead[..., None]
        if has_window(problem):
            changes["query_offset"] = _saturating_add(operands.query_offset, ahead)
    return arrays._replace(operands=selection.moved(problem, operands._replace(**changes), key))


def _saturating_add(x: jax.Array | None, y: jax.Array) -> jax.Array:
    if x is None:
        return y
    return jnp.clip(x, _INT32.min - jnp.minimum(y, 0), _INT32.max - jnp.maximum(y, 0)) + y


def columns_from(first: jax.Array, count: int) -> Callable[[str, jax.Array], jax.Array]:
    """For `map_present`: cuts a bias or a mask down to those keys."""
    return lambda name, x: (
        jax.lax.dynamic_slice_in_dim(x, first, count, -1) if has_columns(name, x) else x
    )


def with_all_columns(outputs: Any, first: jax.Array, operands: Operands, keys: int) -> Any:
    """Undoes `columns_from` on a bias's gradient, or on the weights of a sequence of such keys."""

    def widened(name: str, x: jax.Array) -> jax.Array:
        if name != "all_weights" and not (name == "bias" and has_columns(name, operands.bias)):
            return x
        zeros = jnp.zeros((*x.shape[:-1], keys), x.dtype)
        return jax.lax.dynamic_update_slice_in_dim(zeros, x, first, -1)

    return map_present(widened, outputs)
