"""How the tiles of a kernel that owns keys (sm90/key_walk.h) go out to its CTAs."""

import dataclasses
import enum

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import scheduler
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Struct, Value, divisor
from jax_sdpa.cuda.kernels.sm90 import dq_order, key_tilings, memory
from jax_sdpa.cuda.kernels.sm90.key_config import KeyTiling
from jax_sdpa.cuda.kernels.sparse.inverted import Inversion
from jax_sdpa.cuda.kernels.tiling import ceil_div, round_up

# In steps: the start and end of a tile that stores its gradients, and of one that adds them to
# sums; and clearing and converting those sums.
_WHOLE_ENDS, _SPLIT_ENDS, _SUM_STEPS = 1.5, 3.0, 0.03
_LEAST_PART_STEPS = 12  # of a split tile whose length is not known
# Clearing is paced. Where a query sees fewer keys, it would outlast the tile.
_LEAST_KEYS_TO_CLEAR = 512
_SMALL_PART_BYTES = 64 << 10
_ORDERED_BYTES = 32 << 20  # of queries, dO and dQ's sum in a section


class Sweep(enum.IntEnum):
    """In which order a tile visits its blocks of queries.

    The aim is that tiles running at the same time are at the same queries, whose data then comes
    from L2.
    """

    DOWN = 0
    # For causal calls. The longer half of the tiles go down from the last query together. Each is
    # followed by a short one, which goes up and so joins those that started before it.
    DOWN_THEN_UP = 1
    # For windows. At its nth step every tile is at a block whose index is n modulo their number.
    AROUND = 2


@dataclasses.dataclass(frozen=True)
class KeySchedule:
    job: Job
    tiling: KeyTiling

    @property
    def head_tiles(self) -> int:
        """How many tiles a key head has."""
        return ceil_div(self.job.sizes.keys, self.tiling.block_kv)

    @property
    def split_heads(self) -> int:
        """The batch's key heads, each counted once for each split of the rows that see it."""
        return self.job.batch_heads * self.tiling.splits

    @property
    def query_splits(self) -> int:
        return key_tilings.query_splits(self.job, self.tiling.splits)

    @property
    def heads(self) -> int:
        """How many query heads each split has."""
        return self.job.sizes.group * self.query_splits // self.tiling.splits

    @property
    def sharers(self) -> int:
        """How many splits add to one sum of dK and dV."""
        return 1 if self.job.problem.config.deterministic else self.tiling.splits

    @property
    def orders_dq(self) -> bool:
        return self.tiling.fused_dq and dq_order.is_fixed(self.job, self.tiling.splits)

    @property
    def sweep(self) -> Sweep:
        if self.orders_dq:  # each tile follows the one before it
            return Sweep.DOWN
        if memory.is_triangular(self.job):
            return Sweep.DOWN_THEN_UP
        return Sweep.DOWN if self.job.band_width is None else Sweep.AROUND

    @property
    def stagger(self) -> int:
        """Among how many blocks, a power of two, neighbouring tiles spread their starts.

        Tiles in step would all add to the same part of dQ's sum at once, and L2 makes such
        additions one after another. At narrower heads the exponentials set the pace instead.
        """
        are_in_step = key_tilings.are_even(self.job) and not self.orders_dq
        return 8 if self.tiling.fused_dq and are_in_step and self.job.sizes.head_dim > 96 else 1

    @property
    def width(self) -> int:
        """How many split heads share a section of the tickets (common/scheduler.h)."""
        if self.orders_dq:
            # A head's tiles should start well apart, as far as L2 holds the heads between them.
            sizes = self.job.sizes
            rows = sizes.queries * sizes.group // self.tiling.splits
            in_cache = _ORDERED_BYTES // (rows * (6 * sizes.head_dim + 2 * sizes.value_dim))
            return max(in_cache, 2 * self.job.multiprocessors // self.head_tiles, 1)
        is_paired = self.sweep == Sweep.DOWN_THEN_UP
        return max(2 * self.job.multiprocessors // self.head_tiles, 1) if is_paired else 1

    @property
    def _blocks(self) -> int:
        return ceil_div(self.job.sizes.queries, self.tiling.block_q)

    @property
    def tail(self) -> tuple[int, int]:
        """How many of the last tiles are split by queries, and into how many parts each.

        They are those of a last wave that would leave CTAs idle. Only fused dQ splits them, since
        it runs finish.cu anyway.
        """
        ctas, tiling = self.job.multiprocessors, self.tiling
        if not tiling.fused_dq or tiling.splits > 1 or self.orders_dq:
            return 0, 1
        if self.job.operands.selection is not None:
            return self._listed_tail
        if not key_tilings.are_even(self.job):
            return 0, 1
        tiles = self.split_heads * self.head_tiles % ctas

        def steps(parts: int) -> float:
            each = ceil_div(self._blocks, parts) * self.heads
            if parts == 1:
                return each + _WHOLE_ENDS
            return ceil_div(tiles * parts, ctas) * (each + _SPLIT_ENDS) + tiles * _SUM_STEPS

        parts = min(range(1, min(self._blocks, ctas) + 1), key=steps)
        return (tiles, parts) if tiles and parts > 1 else (0, 1)

    @property
    def _listed_tail(self) -> tuple[int, int]:
        """Lists give the tiles any lengths, so the CTAs would end up to a whole tile apart."""
        job = self.job
        steps = self._blocks * self.heads * job.keys_seen() // job.sizes.keys
        parts = min(steps // _LEAST_PART_STEPS, 4)
        tiles = min(job.multiprocessors // 2, self.split_heads * self.head_tiles)
        return (tiles, parts) if tiles and parts > 1 else (0, 1)

    @property
    def tickets(self) -> int:
        tiles, parts = self.tail
        return self.split_heads * self.head_tiles + tiles * (parts - 1)

    @property
    def _clearing_parts(self) -> tuple[int, int]:
        """How many of a head's tiles clear (not short causal ones), and how many strips each."""
        parts = ceil_div(self.head_tiles, 1 + (self.sweep == Sweep.DOWN_THEN_UP))
        strips = self._blocks * self.tiling.block_q // 16 * self.heads
        return parts, round_up(ceil_div(strips, parts), 4)

    @property
    def lead(self) -> int | None:
        """How many heads ahead the tiles clear dQ's sum (sm90/dq_clearing.h), if they do."""
        job = self.job
        is_long = key_tilings.are_predictable(job) and memory.mean_keys(job) >= _LEAST_KEYS_TO_CLEAR
        if not (self.tiling.fused_dq and self.query_splits == 1 and is_long) or self.orders_dq:
            return None
        # A wave ahead, nobody waits. A small part is soon done, and stays in L2 better from
        # half a wave.
        is_small = self._clearing_parts[1] * 16 * job.sizes.head_dim * 4 <= _SMALL_PART_BYTES
        tiles = job.multiprocessors // 2 if is_small else job.multiprocessors
        # A split tile must have nothing to clear, since each of its parts would do it.
        split_heads = max(self.width, ceil_div(max(tiles, self.tail[0]), self.head_tiles))
        return split_heads * self.heads if split_heads < self.split_heads else None

    def add(self, builder: Builder) -> dict[str, Value]:
        """Adds the buffers that the walk needs, and gives its members of the kernel's Params."""
        members = {"tile_queue": builder.tile_queue(), **self._members()}
        if self.job.operands.selection is None:
            return members
        inversion = Inversion.whole(builder.job, self.job.problem.selection_block)
        if "entries" not in builder.buffers:
            inversion.add_with_starts(builder)
        return members | {"inverted": inversion.struct()}

    def _members(self) -> dict[str, Value]:
        (tail, parts), splits = self.tail, self.tiling.splits
        clearing = dict(zip(("parts", "part_strips"), self._clearing_parts, strict=True))
        return {
            "order": scheduler.order(self.split_heads, self.head_tiles, self.width),
            "tickets": self.tickets,
            "head_tiles": self.head_tiles,
            "splits": divisor(splits),  # that share the rows of a key head
            "sharers": divisor(self.sharers),
            "query_splits": divisor(self.query_splits),  # of those, that share the same heads
            "split_heads": divisor(self.job.sizes.key_heads * splits),  # in a batch entry
            "heads": divisor(self.heads),
            "sweep": self.sweep,
            "stagger": self.stagger,
            "whole_tiles": self.split_heads * self.head_tiles - tail,
            "tail_tiles": divisor(tail or 1),
            "parts": divisor(parts * self.query_splits),  # of a split tile's queries
            "clearing": Struct("Clearing", {"lead": self.lead or 0, **clearing}),
        }
