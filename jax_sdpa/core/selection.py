"""The forms of a selection: the lists of blocks of keys that a call's rows may see.

Back ends get it compact, as [*batch, ceil(T / selection_rows), G, picks]. While a call is split
over devices it is spread: its axes are then the call's own, and are split as those are.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_sdpa.core.operands import Operands, Shaped, map_present, present
from jax_sdpa.core.passes import Outputs, Pass
from jax_sdpa.core.problem import Problem

NAMES = ("selection", "key_head_selection")
_NOTHING = jnp.iinfo(jnp.int32).max


def lists_of(operands: Operands) -> Shaped:
    """The lists in either form, or None."""
    return operands.key_head_selection if operands.selection is None else operands.selection


def pack_of(operands: Operands) -> int:
    """How many neighbouring heads share both a list and a key head."""
    heads = operands.query.shape[-2]
    return int(heads // math.lcm(operands.selection.shape[-2], operands.key.shape[-2]))


def spread(problem: Problem, operands: Operands) -> Operands:
    """With a list for each row, and for all heads, for each key head or for each head."""
    if (lists := operands.selection) is None:
        return operands
    (rows, heads), key_heads = operands.query.shape[-3:-1], operands.key.shape[-2]
    if lists.shape[-3] != rows:
        lists = _repeat(lists, problem.selection_rows, -3)[..., :rows, :, :]
    count = lists.shape[-2]
    if count in (1, heads):
        return operands._replace(selection=lists)
    if key_heads % count:
        return operands._replace(selection=_repeat(lists, heads // count, -2))
    lists = _repeat(lists, key_heads // count, -2)
    return operands._replace(selection=None, key_head_selection=lists)


def compact(problem: Problem, operands: Operands) -> Operands:
    """Undoes `spread`."""
    if (lists := lists_of(operands)) is None:
        return operands
    if problem.selection_rows > 1 and lists.shape[-3] == operands.query.shape[-3]:
        lists = jax.lax.slice_in_dim(lists, 0, None, problem.selection_rows, lists.ndim - 3)
    return operands._replace(selection=lists, key_head_selection=None)


def compact_types(problem: Problem, arrays: Pass) -> Pass:
    """A pass's arrays, as a back end would plan for them."""
    if lists_of(arrays.operands) is None:
        return arrays
    return arrays._replace(operands=jax.eval_shape(lambda x: compact(problem, x), arrays.operands))


def for_cuts(
    problem: Problem, operands: Operands, rows: int, keys: int
) -> tuple[Problem, Operands]:
    """The same spread selection, in blocks that no multiple of these lengths cuts."""
    block = math.gcd(problem.selection_block, keys)
    parts = problem.selection_block // block

    def refine(lists: jax.Array) -> jax.Array:
        first = jnp.clip(lists, -1, _NOTHING // parts - 1)[..., None] * parts
        finer = first + jax.lax.broadcast_to_rank(jnp.arange(parts, dtype=jnp.int32), first.ndim)
        return jax.lax.collapse(finer, -2)

    sharers = math.gcd(problem.selection_rows, rows)
    problem = dataclasses.replace(problem, selection_block=block, selection_rows=sharers)
    return problem, operands if parts == 1 else _changed(operands, refine)


def moved(problem: Problem, operands: Operands, first_key: jax.Array) -> Operands:
    """For a call on the keys from the start of a block on. `first_key` has the batch's axes."""
    block = problem.selection_block
    return _changed(
        operands, lambda x: jnp.maximum(x, -1) - first_key[..., None, None, None] // block
    )


def weights_like(problem: Problem, outputs: Outputs, operands: Operands) -> Any:
    """Brings any weights of lists, which were found for another form of them, to that of these."""
    names = [f"{name}_weights" for name in NAMES]
    if not (given := [x for name, x in present(outputs) if name in names]):
        return outputs
    (x,), (rows, count, picks) = given, lists_of(operands).shape[-3:]
    sharers, found = problem.selection_rows, x.shape[-3]
    if found != rows:
        padding = [(0, 0, 0)] * x.ndim
        between = (0, rows - 1 - (found - 1) * sharers, sharers - 1)
        padding[-3] = between if found < rows else (0, rows * sharers - found, 0)
        x = jax.lax.pad(x, jnp.zeros((), x.dtype), padding)
    for axis, length in ((-1, picks), (-2, count), (-3, rows)):
        if x.shape[axis] != length:
            at = x.ndim + axis
            x = x.reshape(*x.shape[:at], length, -1, *x.shape[at + 1 :]).sum(axis)
    return outputs._replace(**dict.fromkeys(names) | {names[operands.selection is None]: x})


def in_order(lists: jax.Array, blocks: int) -> tuple[jax.Array, jax.Array]:
    """Each list's entries in rising order, and the place that each came from.

    A repeat, and an entry that is not below `blocks`, becomes -1. Of equal ones the first counts.
    """
    places = jax.lax.broadcasted_iota(jnp.int32, lists.shape, lists.ndim - 1)
    lists, places = jax.lax.sort_key_val(jnp.where(lists < 0, _NOTHING, lists), places)
    before = jnp.concatenate([jnp.full_like(lists[..., :1], -1), lists[..., :-1]], -1)
    return jnp.where((lists < blocks) & (lists != before), lists, -1), places


def _changed(operands: Operands, change: Any) -> Operands:
    return map_present(lambda name, x: change(x) if name in NAMES else x, operands)


def _repeat(x: jax.Array, times: int, axis: int) -> jax.Array:
    """Unlike jnp.repeat, it keeps a sharding of the axis."""
    axis %= x.ndim
    shape = (*x.shape[: axis + 1], times, *x.shape[axis + 1 :])
    return jax.lax.collapse(jnp.broadcast_to(jnp.expand_dims(x, axis + 1), shape), axis, axis + 2)
