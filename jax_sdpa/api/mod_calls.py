"""Tells ready-made mods about the call that traces them, so that they can check their tables.

A mod is a plain function of indices, and may be called from inside a user's own. So the call is
found in a context variable. A check applies only to an index that reaches the mod unchanged: one
that the user has computed, such as a global head inside a shard_map, has a range of its own.
"""

import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_sdpa.api import checks
from jax_sdpa.core import ragged
from jax_sdpa.core.operands import Operands, Shaped
from jax_sdpa.core.problem import Sizes


class Arrangement(NamedTuple):
    """Where a call's queries and keys lie, beyond what `attention`'s arguments say."""

    shards: int = 1  # the arrays are one of this many shards of the sequence
    is_paged: bool = False  # the queries are each sequence's last positions
    query_starts: Shaped = None
    is_context_parallel: bool = False  # rows may be a shard's, or in zigzag order


@dataclasses.dataclass(frozen=True)
class Extent:
    """What a call's indices range over. Of `arrays`, only those that place or pad tokens count."""

    sizes: Sizes
    static_offset: int
    arrays: Operands
    arrangement: Arrangement

    @property
    def queries(self) -> int:
        return self.sizes.queries * self.arrangement.shards

    @property
    def keys(self) -> int:
        return self.sizes.keys * self.arrangement.shards

    @property
    def known_offset(self) -> np.ndarray | None:
        """The position of row 0, as [1] or flat [B], unless only the device knows it."""
        offset = self.arrays.query_offset
        if self.arrangement.is_paged or checks.is_on_device(offset):
            return None
        return np.ravel(self.static_offset if offset is None else offset.astype(np.int64))

    @property
    def may_pad_keys(self) -> bool:
        a = self.arrays
        return any(x is not None for x in (a.key_lengths, a.key_segments, a.mask))

    def position_minus_row(self) -> jax.Array:
        """Int32 [] or flat [B]. The rows of a ragged call count through all its sequences."""
        if not self.arrangement.is_paged:
            offset = _as_int32(self.arrays.query_offset)
            return offset.reshape(-1) if offset.ndim else offset
        ends: Any = self.queries
        if (starts := self.arrangement.query_starts) is not None:
            rows = Operands(self.arrays.query, query_starts=_as_int32(starts)[None])
            ends = jnp.add(*ragged.rows_of(rows))
        lengths = jnp.broadcast_to(_as_int32(self.arrays.key_lengths), self.sizes.batch)
        return (lengths - ends).reshape(-1)


def _as_int32(x: Shaped) -> jax.Array:
    if isinstance(x, jax.ShapeDtypeStruct):  # the call is only being planned
        return jnp.zeros(x.shape, jnp.int32)
    return checks.replicated(checks.to_int32(jnp.asarray(x)))


class Call:
    """The checks that a call offers to its mods, and what the mods have said of themselves."""

    def __init__(self, extent: Extent | None = None) -> None:
        self._extent = extent
        self._own: dict[str, Any] = {}
        self.look_aheads: list[str] = []  # the masks that let a query see later keys
        self.causal_results: list[Any] = []  # results that are false for every later key
        self.distance_counters: list[str] = []  # the mods that take a slot for a position
        self.has_branching_draft = False

    def watch(self, function: Any) -> Any:
        """`function`, with this call current while it runs. What is no function stays as it is."""
        if not callable(function):
            return function
        call = self

        # A partial shows the function's own signature, which tracing checks.
        class Watched(functools.partial[Any]):
            def __call__(self, /, *arguments: Any, **_: Any) -> Any:
                call._own = dict(zip(("b", "h", "q", "kv"), arguments[-4:], strict=True))
                token = _current.set(call)
                try:
                    return function(*arguments)
                finally:
                    _current.reset(token)

        return Watched(function)

    def _extent_of(self, letter: str, index: Any) -> Extent | None:
        return self._extent if index is self._own.get(letter) else None

    def check_batch(self, table: str, size: int, b: Any) -> None:
        if extent := self._extent_of("b", b):
            _check_axis(table, size, math.prod(extent.sizes.batch), "batch rows")

    def check_heads(self, table: str, size: int, h: Any) -> None:
        if extent := self._extent_of("h", h):
            _check_axis(table, size, extent.sizes.heads, "query heads")

    def check_keys(self, table: str, count: int, kv_idx: Any, *, but_padding: bool = False) -> None:
        """Checks that `count` positions cover the keys."""
        extent = self._extent_of("kv", kv_idx)
        if extent and _is_below(count, extent.keys) and not (but_padding and extent.may_pad_keys):
            raise ValueError(
                f"{table} covers {count} key positions, but the call has {extent.keys}. With pages "
                "that is the page table's capacity, and with context parallelism the whole sequence"
            )

    def covers_queries(self, table: str, count: int, q_idx: Any) -> Any:
        """Whether `0 <= q_idx < count`. Where that is known, it is True or a ValueError."""
        extent = self._extent_of("q", q_idx)
        if extent is None:
            return True
        if extent.known_offset is None and _is_below(count, extent.keys):
            raise ValueError(
                f"{table} covers {count} query positions, but with a traced offset the queries may "
                f"be at any of the {extent.keys} keys' positions"
            )
        span = self.query_span(q_idx)
        if span and isinstance(count, int):
            if span[0].min() >= 0 and span[1].max() < count:
                return True
            if extent.arrays.query_lengths is None:
                raise ValueError(
                    f"{table} covers the query positions 0 to {count - 1}, but the call's are "
                    f"{span[0].min()} to {span[1].max()}: each row's number plus query_offset"
                )
        return (q_idx >= 0) & (
            q_idx < (checks.INT32.max if _is_below(checks.INT32.max, count) else count)
        )

    def ends_before(self, table: str, end: np.ndarray | None, q_idx: Any) -> bool:
        """Whether all queries are known to lie before `end`. If known not to, it is an error."""
        extent, span = self._extent_of("q", q_idx), self.query_span(q_idx)
        if extent is None:
            return True
        if span is None or end is None or len(end) not in (1, math.prod(extent.sizes.batch)):
            return False
        if (span[1] >= end).any() and extent.arrays.query_lengths is None:
            raise ValueError(
                f"{table} ends at position {(end - 1).tolist()}, but the call's queries go on to "
                f"{span[1].tolist()}"
            )
        return bool((span[1] < end).all())

    def query_span(self, q_idx: Any) -> tuple[np.ndarray, np.ndarray] | None:
        """The first and the last `q_idx` of the batch rows, where they are known."""
        extent = self._extent_of("q", q_idx)
        if extent is None or not isinstance(extent.queries, int):
            return None
        first = extent.known_offset
        if first is None or not first.size or not extent.queries:
            return None
        return first, first + extent.queries - 1

    def row(self, table: str, shape: tuple[int, ...], q_idx: Any) -> Any:
        """The query's row, as an index into a table of this shape, [B, T]."""
        if (extent := self._extent) is None:
            return q_idx
        known = extent.known_offset
        is_shifted = known is None or known.any()
        if q_idx is not self._own["q"]:
            if is_shifted:
                raise ValueError(
                    f"{table} is indexed by row, which under an offset only the call's own q_idx "
                    "tells: pass q_idx on unchanged, and not through jit, cond or vmap"
                )
            return q_idx
        is_ragged = extent.arrangement.query_starts is not None
        # Under an offset, a longer table was probably meant to be indexed by position.
        misfits = shape[1] != extent.queries if is_shifted else _is_below(shape[1], extent.queries)
        if misfits or (is_ragged and shape[0] != 1):
            wanted = "[total] = [{}]" if is_ragged else "[B, T], where T is {}"
            raise ValueError(
                f"{table} has an entry for each row of the query, so it must have the shape "
                f"{wanted.format(extent.queries)}, but has {list(shape)}"
            )
        if not is_shifted:
            return q_idx
        if known is not None and extent.arrays.query_offset is None:
            return q_idx - extent.static_offset
        shift = extent.position_minus_row()
        return q_idx - (shift[self._own["b"]] if shift.ndim else shift)

    def counts_distance(self, name: str, q_idx: Any) -> None:
        if q_idx is self._own.get("q"):
            self.distance_counters.append(name)

    def is_causal(self, result: Any) -> bool:
        return any(result is x for x in self.causal_results)

    def check_draft(self, has_window: bool) -> None:
        """Siblings in a draft tree share a position, but not a slot."""
        names = ["local_window_size"] * has_window + self.distance_counters
        if self.has_branching_draft and names:
            mod = "mods.sliding_window(left)" if has_window else f"mods.{names[0]}(...)"
            raise ValueError(
                f"{names[0]} counts slots, but a draft_tree's tokens lie at their depth: in its "
                f"place, use mods.by_depth({mod}, parents, start). Join masks with mods.all_of"
            )


_current: contextvars.ContextVar[Call] = contextvars.ContextVar("jax_sdpa_call")


def current() -> Call:
    """The call that is tracing a mod. Outside any, one that checks nothing."""
    return _current.get(None) or Call()


def look_ahead_mask(mask_mod: Callable[..., Any] | None) -> str | None:
    """The name of a ready-made mask through which a checked `mask_mod` shows a query later keys."""
    if mask_mod is None:
        return None
    call = Call()
    jax.eval_shape(call.watch(mask_mod), *[jax.ShapeDtypeStruct((), jnp.int32)] * 4)
    return next(iter(call.look_aheads), None)


def _check_axis(table: str, size: int, wanted: int, what: str) -> None:
    if size not in (1, wanted):
        raise ValueError(
            f"{table} has entries for {size} {what}, but the call has {wanted}. Under vmap, "
            "shard_map or pmap, map the table as the queries are mapped"
        )


def _is_below(size: Any, other: Any) -> bool:
    """False for the symbolic sizes of an export, which have no order."""
    return isinstance(size, int) and isinstance(other, int) and size < other
