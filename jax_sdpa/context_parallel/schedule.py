"""Which shards a rank of the ring must meet, and the kernel calls that each meeting takes."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_sdpa.context_parallel import sequence
from jax_sdpa.context_parallel.sequence import Ranks
from jax_sdpa.core.problem import Problem


class Visit(NamedTuple):
    """One call of a pass, on a rank's queries and some rank's keys."""

    problem: Problem
    extra: dict[str, jax.Array]  # operands, without their leading batch axes
    crossed: bool = False  # whether the keys' two chunks trade places first
    needed: jax.Array | None = None  # whether this rank sees any of the keys; None if all ranks do


class Sweep(NamedTuple):
    """Keys go this many steps round the ring, to the next rank (+1) or the previous one (-1)."""

    direction: int
    steps: int


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The plan of a ring whose shards have this length. There are three kinds.

    Contiguous shards take one call for each meeting, with a query offset.

    Causal zigzag shards take one call with no mask. Both query chunks see only the first chunk of
    an earlier rank's keys, and only the second query chunk sees a later rank's keys. With the query
    chunks swapped, either case is a pair of sequence lengths.

    Zigzag shards with a window, or with a mod of positions, have their chunks on a batch axis. One
    call pairs like chunks, and another the crossed ones.
    """

    ranks: Ranks
    problem: Problem
    length: int  # of the queries
    key_length: int

    @property
    def swaps_rows(self) -> bool:
        """Whether other ranks' keys are visited with the query chunks swapped."""
        bounds = (self.problem.window_left, self.problem.window_right)
        is_plain = not sequence.mods_use_positions(self.problem)
        return self.ranks.is_zigzag and bounds == (None, 0) and is_plain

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

    def crossed_own_visits(self, rank: jax.Array) -> list[Visit]:
        """The calls on a rank's own keys that remain after the plain one."""
        own = np.eye(self.ranks.count, dtype=bool)
        return self._chunk_visits(rank, rank, own, True) if self.chunks_are_batch else []

    def visits(self, rank: jax.Array, source: jax.Array) -> list[Visit]:
        """The calls on the keys of another rank, `source`."""
        if not sequence.uses_positions(self.problem):
            return [Visit(self.problem, {})]
        if self.swaps_rows:
            half = self.length // 2
            lengths = jnp.where(source < rank, jnp.int32(half), self.length)
            extra = {"key_lengths": lengths, "query_lengths": self.length + half - lengths}
            return [Visit(dataclasses.replace(self.problem, window_right=None), extra)]
        others = ~np.eye(self.ranks.count, dtype=bool)
        pairings = (False, True) if self.chunks_are_batch else (False,)
        return [visit for x in pairings for visit in self._chunk_visits(rank, source, others, x)]

    def origins(
        self, rank: jax.Array, source: jax.Array, order: slice = slice(None)
    ) -> dict[str, jax.Array]:
        """The operands that give mods the positions of a meeting's chunks."""
        if not sequence.mods_use_positions(self.problem):
            return {}
        return {
            "query_origin": jnp.asarray(self.ranks.starts(self.length))[rank],
            "key_origin": jnp.asarray(self.ranks.starts(self.key_length))[source][order],
        }

    def _chunk_visits(
        self, rank: jax.Array, source: jax.Array, meetings: np.ndarray, crossed: bool
    ) -> list[Visit]:
        """The call for one pairing of chunks, unless it is empty in all these meetings."""
        order = slice(None, None, -1 if crossed else 1)
        sees: Any = self._sees[..., order].diagonal(0, 2, 3).any(-1)
        if not sees[meetings].any():
            return []
        starts = jnp.asarray(self.ranks.starts(self.length))
        extra = {"query_offset": starts[rank] - starts[source][order]}
        extra |= self.origins(rank, source, order)
        needed = None if sees[meetings].all() else jnp.asarray(sees)[rank, source]
        return [Visit(self.problem, extra, crossed, needed)]

    @functools.cached_property
    def _sees(self) -> np.ndarray:
        """Bool [rank, source, query chunk, key chunk]: whether any row sees any key."""
        starts = self.ranks.starts(self.length).astype(np.int64)
        reach = self.length // starts.shape[1] - 1
        ahead = starts[None, :, None, :] - starts[:, None, :, None]
        left, right = self.problem.window_left, self.problem.window_right
        nearest = ahead - reach if left is None else np.maximum(ahead - reach, -left)
        farthest = ahead + reach if right is None else np.minimum(ahead + reach, right)
        return nearest <= farthest
