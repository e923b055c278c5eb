"""Where the arrays that a `score_mod` and a `mask_mod` read lie among the operands.

They are flat and end to end in three operands, by type. So however many there are, batching,
sharding and derivatives see nothing new. A float64, which only the XLA path reads, widens all of
`float_captures`.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_sdpa import trace
from jax_sdpa.core.operands import Operands
from jax_sdpa.core.problem import Problem

# `capture_bounds` has the least and greatest value of each cell of this many elements, and then of
# each this many cells. From those the kernels bound what a mask can read for a whole block.
CELL = 32


class Place(NamedTuple):
    operand: str
    start: int
    capture: trace.Capture
    first_cell: int | None  # in capture_bounds, if it is there


@functools.lru_cache(maxsize=256)
def _places(score: trace.Mod | None, mask: trace.Mod | None) -> tuple[list[Place], list[Place]]:
    bounded = trace.bounded_captures(mask) if mask and not mask.unsupported else frozenset()
    ends = dict.fromkeys(("float_captures", "word_captures", "bool_captures", "cells"), 0)
    found: tuple[list[Place], list[Place]] = [], []
    for is_mask, mod in enumerate((score, mask)):
        for index, capture in enumerate(mod.captures if mod else ()):
            operand = "bool_captures" if capture.dtype == bool else "word_captures"
            if capture.dtype == jnp.float64 or (capture.dtype == jnp.float32 and not is_mask):
                operand = "float_captures"
            has_cells = is_mask and index in bounded and capture.size > CELL
            first_cell = ends["cells"] if has_cells else None
            found[is_mask].append(Place(operand, ends[operand], capture, first_cell))
            ends[operand] += capture.size
            ends["cells"] += has_cells * (-(-capture.size // CELL) - (-capture.size // CELL**2))
    for operand, size in ends.items():
        if size >= 2**31:
            raise ValueError(
                f"the {operand.replace('_', ' ')} of score_mod and mask_mod have {size} elements "
                "in all, and the limit is 2**31 - 1: pass one as `bias` or `mask`"
            )
    return found


def places(problem: Problem) -> tuple[list[Place], list[Place]]:
    """Those of the score_mod's captures, and of the mask_mod's."""
    return _places(problem.score_mod, problem.mask_mod)


def pack(problem: Problem, values: Sequence[jax.Array]) -> dict[str, jax.Array]:
    """The operands, with no batch axes, for the score_mod's captures and then the mask_mod's."""
    parts: dict[str, list[jax.Array]] = {}
    of_score, of_mask = places(problem)
    for place, x in zip(of_score + of_mask, values, strict=True):
        if place.operand != "float_captures":
            x = jax.lax.stop_gradient(x)
        parts.setdefault(place.operand, []).append(x if x.dtype == bool else _as(x, place.operand))
        if place.first_cell is not None:
            parts.setdefault("capture_bounds", []).extend(_bounds(x))
    return {name: _joined(arrays) for name, arrays in parts.items()}


def unpack(own: Sequence[Place], operands: Operands) -> list[jax.Array]:
    """One function's captures, each as [*batch, size]."""

    def take(place: Place) -> jax.Array:
        x = getattr(operands, place.operand)[..., place.start : place.start + place.capture.size]
        dtype = place.capture.dtype
        return x.view(dtype) if x.dtype == jnp.int32 != dtype else x.astype(dtype)

    return [take(place) for place in own]


def _joined(arrays: Sequence[jax.Array]) -> jax.Array:
    widest = max((x.dtype for x in arrays), key=lambda dtype: dtype.itemsize)
    return jnp.concatenate([x.astype(widest) for x in arrays])


def _as(x: jax.Array, operand: str) -> jax.Array:
    return x if operand == "float_captures" else jax.lax.bitcast_convert_type(x, jnp.int32)


def _bounds(x: jax.Array) -> list[jax.Array]:
    """Pairs of words for each level of cells. A cell that holds NaN is unbounded."""
    low = high = x.astype(jnp.int32) if x.dtype == bool else x
    if x.dtype == jnp.float32:
        low, high = jnp.where(jnp.isnan(x), -jnp.inf, x), jnp.where(jnp.isnan(x), jnp.inf, x)

    def cells(values: jax.Array) -> jax.Array:
        return jnp.pad(values, (0, -values.size % CELL), mode="edge").reshape(-1, CELL)

    levels = []
    for _ in range(2):
        # Or XLA would find the second level from the elements, in a few threads.
        low, high = jax.lax.optimization_barrier((cells(low).min(1), cells(high).max(1)))
        levels.append(_as(jnp.stack([low, high], 1).reshape(-1), "capture_bounds"))
    return levels
