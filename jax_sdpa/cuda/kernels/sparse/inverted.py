"""Inverts a selection's lists, for the kernels that hold keys (sparse/inverted.h).

Entries are numbered along [batch, key head, list, pack of heads, slot], where a slot is a tile of
the keys that a pick names. One stable sort by bucket then puts together those that chose a tile of
keys, with repeats side by side. A bucket is a tile of keys for one segment, and a segment is a
chunk of one key head's lists. Each segment has one more bucket, for the entries that name nothing.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_sdpa.core.entry import Unsupported
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.config import KernelConfig
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Struct, divisor
from jax_sdpa.cuda.kernels.shared_memory import Array, SharedMemory, Type
from jax_sdpa.cuda.kernels.sm80 import ctas
from jax_sdpa.cuda.kernels.tiling import Tiling, ceil_div, round_up

# A run pays for its tile of keys once, so it should have about this many rows.
_RUN_ROWS = 1024
_SLICES = 64  # for each multiprocessor, so that they end together
_CACHED_BYTES = 16 << 20  # of L2, for the rows of a segment


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunTiling(Tiling):
    """Of a kernel whose CTAs hold tiles of keys (sparse/runs.h)."""

    kernel = "sparse"
    regime = "by key: blocks gather the rows that chose them"
    threads: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class InvertConfig(KernelConfig):
    source = "sparse/invert"
    features = ("selection",)
    reads_vectors = False
    threads: int = 1024
    window: int  # buckets
    list_pack: int

    def shared_memory(self, job: Job) -> SharedMemory:
        return SharedMemory(64, counts=Array(Type("int", 4, 4), self.threads // 32 * self.window))


@dataclasses.dataclass(frozen=True)
class Inversion:
    """For tiles of `block_kv` keys, and segments of `chunk` lists."""

    job: Job
    block_kv: int
    chunk: int

    @classmethod
    def whole(cls, job: Job, block_kv: int) -> "Inversion":
        return cls(job, block_kv, job.operands.selection.shape[-3])

    @classmethod
    def cached(
        cls, job: Job, block_kv: int, row_bytes: int, most_rows: int = 1 << 30
    ) -> "Inversion":
        """With segments whose queries' rows stay in L2, if that leaves the runs long enough."""
        whole = cls.whole(job, block_kv)
        rows = job.problem.selection_rows * job.sizes.group
        long_enough = ceil_div(_RUN_ROWS * whole.tiles, rows * whole.slots)
        chunk = min(
            max(_CACHED_BYTES // (rows * row_bytes), long_enough), most_rows // (rows * whole.slots)
        )
        return cls(job, block_kv, ceil_div(whole.chunk, ceil_div(whole.chunk, max(chunk, 1))))

    @property
    def block_tiles(self) -> int:
        return ceil_div(self.job.problem.selection_block, self.block_kv)

    @property
    def tiles(self) -> int:
        return ceil_div(self.job.sizes.keys, self.job.problem.selection_block) * self.block_tiles

    @property
    def slots(self) -> int:
        return int(self.job.operands.selection.shape[-1] * self.block_tiles)

    @property
    def chunks(self) -> int:
        return ceil_div(self.job.operands.selection.shape[-3], self.chunk)

    @property
    def segments(self) -> int:
        return self.job.batch_heads * self.chunks

    @property
    def segment_rows(self) -> int:
        """The rows of a segment's entries. Each row of the queries counts once for each slot."""
        return self.chunk * self.job.problem.selection_rows * self.job.sizes.group * self.slots

    @property
    def bucket_dtype(self) -> np.dtype:
        """Half the bits take half the time to sort."""
        return np.dtype(np.uint16 if self.segments * (self.tiles + 1) < 1 << 16 else np.uint32)

    @property
    def bucket_type(self) -> str:
        return f"u{8 * self.bucket_dtype.itemsize}"

    def check(self) -> None:
        if self.segments * max(self.segment_rows, self.tiles + 1) >= 2**31 - 2**20:
            raise Unsupported("the lists' rows, counted once for each pick, are 2^31 or more")

    def add(self, builder: Builder) -> None:
        """Adds the sorted entries and their buckets."""
        buckets = self._buckets(builder.job.operands.selection).astype(self.bucket_dtype).ravel()
        buckets, entries = jax.lax.sort_key_val(buckets, jax.lax.iota(jnp.uint32, buckets.size))
        builder.table("buckets", buckets)
        builder.table("entries", entries)

    def add_with_starts(self, builder: Builder) -> None:
        """Adds the sorted entries and where each bucket starts, for whole lists of whole tiles."""
        assert self.chunks == self.block_tiles == 1
        entries = self.chunk * self.job.sizes.group // self.job.list_pack * self.slots
        builder.scratch("entries", (self.segments * entries,), np.uint32, "c")
        builder.scratch("starts", (self.segments * (self.tiles + 1),), np.int32, "c")
        # Each window reads all its segment's entries, so narrow ones pay only if they run at once.
        is_small = self.segments * ceil_div(self.tiles + 1, 32) <= 2 * self.job.multiprocessors
        config = InvertConfig(window=32 if is_small else 256, list_pack=self.job.list_pack)
        count = self.segments * ceil_div(self.tiles + 1, config.window)
        ctas.launch(builder, config, {"inverted": self.struct(), "entries": entries}, count)

    def slices(self, segments: int, block_q: int) -> tuple[int, int]:
        """The rows of a CTA's slice, and how many slices so many segments have."""
        rows = segments * self.segment_rows
        each = min(ceil_div(rows, _SLICES * self.job.multiprocessors), _RUN_ROWS)
        each = round_up(max(each, min(ceil_div(rows, 4 * self.job.multiprocessors), 256)), block_q)
        return each, ceil_div(rows, each)

    def struct(self, segments: range | None = None, block_q: int = 1) -> Struct:
        """For a launch that takes those segments, or all."""
        sizes, segments = self.job.sizes, segments or range(self.segments)
        divisors = {
            "slots": self.slots,
            "packs": sizes.group // self.job.list_pack,
            "lists": self.chunks * self.chunk,
            "key_heads": sizes.key_heads,
            "chunks": self.chunks,
            "tiles": self.tiles + 1,
        }
        return Struct(
            "Inverted",
            {
                **{name: divisor(x) for name, x in divisors.items()},
                "first_row": segments.start * self.segment_rows,
                "end_row": segments.stop * self.segment_rows,
                "slice_rows": self.slices(len(segments), block_q)[0],
            },
        )

    def sum_by_entry(self, parts: jax.Array) -> jax.Array:
        """Adds up parts that lie in the order of the entries' numbers, to the lists' shape."""
        sizes, (rows, groups, picks) = self.job.sizes, self.job.operands.selection.shape[-3:]
        packs = sizes.group // self.job.list_pack
        shape = (*sizes.batch, sizes.key_heads, self.chunks * self.chunk, packs, picks)
        sums = parts.reshape(*shape, -1).sum(-1).swapaxes(-3, -4)[..., :rows, :, :, :]
        return sums.reshape(*sizes.batch, rows, groups, -1, picks).sum(-2)

    def _buckets(self, lists: jax.Array) -> jax.Array:
        """Of each entry, as [segment, entry]."""
        sizes, (rows, groups, picks) = self.job.sizes, lists.shape[-3:]
        lists = jnp.broadcast_to(lists, (*sizes.batch, rows, groups, picks))
        lists = jnp.repeat(lists, sizes.heads // self.job.list_pack // groups, -2)
        lists = lists.reshape(math.prod(sizes.batch), rows, sizes.key_heads, -1, 1).swapaxes(1, 2)
        padding = (0, 0), (0, 0), (0, self.chunks * self.chunk - rows), (0, 0), (0, 0)
        blocks = jnp.pad(lists, padding, constant_values=-1).reshape(self.segments, -1, 1)
        tiles = blocks * self.block_tiles + jax.lax.broadcasted_iota(
            jnp.int32, (1, 1, self.block_tiles), 2
        )
        names_keys = (blocks >= 0) & (blocks < self.tiles // self.block_tiles)
        first = jax.lax.broadcasted_iota(jnp.int32, (self.segments, 1, 1), 0) * (self.tiles + 1)
        return first + jnp.where(names_keys, tiles, self.tiles)


def rows_for_each_block(job: Job) -> float:
    """How many rows choose a block, in the mean."""
    picks, blocks = (
        job.operands.selection.shape[-1],
        ceil_div(job.sizes.keys, job.problem.selection_block),
    )
    return float(job.sizes.queries * job.sizes.group * min(picks / blocks, 1))


def key_tile(job: Job, most: int) -> int:
    """The width, up to `most`, that wastes least on a block."""
    block = job.problem.selection_block
    return min(
        (x for x in (128, 64, 32, 16) if x <= most), key=lambda x: ceil_div(block, x) * (x + 32)
    )
