"""Which shards a rank of the ring must meet, and the kernel calls that each meeting takes."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_sdpa.context_parallel import positions
from jax_sdpa.context_parallel.ranks import Ranks
from jax_sdpa.core.operands import Operands
from jax_sdpa.core.problem import FAR, Problem


class Visit(NamedTuple):
    """One call of a pass, on a rank's queries and some rank's keys."""

    problem: Problem
    corner: tuple[jax.Array, jax.Array] | None = None  # where its rows and keys start, by chunk
    lengths: tuple[jax.Array, jax.Array] | None = None  # of its rows and keys
    crossed: bool = False  # whether the keys' two chunks trade places first
    needed: jax.Array | None = None  # whether this rank sees any of the keys; None if all ranks do


class Sweep(NamedTuple):
    """Keys go this many steps round the ring, to the next rank (+1) or the previous one (-1)."""

    direction: int
    steps: int


@dataclasses.dataclass(frozen=True, eq=False)
class Schedule:
    """The plan of a ring. There are three kinds.

    Contiguous shards take one call for each meeting, with a query offset.

    Causal zigzag shards take one call with no mask. Both query chunks see only the first chunk of
    an earlier rank's keys, and only the second query chunk sees a later rank's keys. With the query
    chunks swapped, either case is a pair of sequence lengths.

    Any other zigzag shards have their chunks on a batch axis. One call pairs like chunks, and
    another the crossed ones.
    """

    ranks: Ranks
    problem: Problem
    operands: Operands  # a rank's own

    @property
    def lengths(self) -> tuple[int, int]:
        """Of a shard's rows and keys."""
        return self.operands.query.shape[-3], self.operands.key.shape[-3]

    @property
    def swaps_rows(self) -> bool:
        """Whether other ranks' keys are visited with the query chunks swapped."""
        is_causal = positions.static_band(self.problem, self.operands) == (-FAR, 0)
        is_plain = not positions.reads_positions(self.problem, self.operands)
        return self.ranks.is_zigzag and is_causal and is_plain and len(set(self.lengths)) == 1

    @property
    def chunks_are_batch(self) -> bool:
        return self.ranks.is_zigzag and not self.swaps_rows

    def sweeps(self) -> list[Sweep]:
        """The fewest steps that bring every rank all the keys that it sees."""
        count = self.ranks.count
        rank, source = np.nonzero(self._sees.any((2, 3)))
        distances = np.union1d((rank - source) % count, [0, count])
        # The two sweeps leave out the widest run of distances that nobody needs.
        gap = len(distances) - 2 - np.diff(distances)[::-1].argmax()
        both = Sweep(1, int(distances[gap])), Sweep(-1, count - int(distances[gap + 1]))
        return [sweep for sweep in both if sweep.steps]

    def own_visit(self, rank: jax.Array) -> Visit:
        """The first call, which pairs a rank's rows and keys as they lie."""
        if self.swaps_rows:
            return Visit(self.problem)
        rows, keys = self._corner(rank, rank, slice(None))
        return Visit(self.problem, (rows, rows if len(set(self.lengths)) == 1 else keys))

    def crossed_own_visits(self, rank: jax.Array) -> list[Visit]:
        """The calls on a rank's own keys that remain after the plain one."""
        own = np.eye(self.ranks.count, dtype=bool)
        return self._chunk_visits(rank, rank, own, True) if self.chunks_are_batch else []

    def visits(self, rank: jax.Array, source: jax.Array) -> list[Visit]:
        """The calls on the keys of another rank, `source`."""
        if self.swaps_rows:
            length = self.lengths[0]
            keys = jnp.where(source < rank, jnp.int32(length // 2), length)
            unmasked = dataclasses.replace(self.problem, window_left=None, window_right=None)
            return [Visit(unmasked, lengths=(length + length // 2 - keys, keys))]
        others = ~np.eye(self.ranks.count, dtype=bool)
        pairings = (False, True) if self.chunks_are_batch else (False,)
        return [visit for x in pairings for visit in self._chunk_visits(rank, source, others, x)]

    def _corner(
        self, rank: jax.Array, source: jax.Array, order: slice
    ) -> tuple[jax.Array, jax.Array]:
        rows, keys = (jnp.asarray(self.ranks.starts(x)) for x in self.lengths)
        return rows[rank], keys[source][order]

    def _chunk_visits(
        self, rank: jax.Array, source: jax.Array, meetings: np.ndarray, crossed: bool
    ) -> list[Visit]:
        """The call for one pairing of chunks, unless it is empty in all these meetings."""
        order = slice(None, None, -1 if crossed else 1)
        sees: Any = self._sees[..., order].diagonal(0, 2, 3).any(-1)
        if not sees[meetings].any():
            return []
        needed = None if sees[meetings].all() else jnp.asarray(sees)[rank, source]
        return [Visit(self.problem, self._corner(rank, source, order), None, crossed, needed)]

    @functools.cached_property
    def _sees(self) -> np.ndarray:
        """Bool [rank, source, query chunk, key chunk]: whether any row sees any key."""
        rows, keys = (self.ranks.starts(x).astype(np.int64) for x in self.lengths)
        height, width = (x // rows.shape[1] for x in self.lengths)
        ahead = keys[None, :, None, :] - rows[:, None, :, None]
        low, high = positions.static_band(self.problem, self.operands)
        return np.maximum(ahead - (height - 1), low) <= np.minimum(ahead + width - 1, high)
