"""What the kernels that walk a selection's lists share: sparse/lists.cu, and their tiles' rows."""

import dataclasses
import math

import numpy as np

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import row_starts, scheduler
from jax_sdpa.cuda.kernels.config import KernelConfig
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Struct
from jax_sdpa.cuda.kernels.shared_memory import Array, SharedMemory, Type
from jax_sdpa.cuda.kernels.sm80 import ctas
from jax_sdpa.cuda.kernels.tiling import Tiling, ceil_div, ceil_power_of_two

_HEADER = 2  # words before a list's entries (common/selection.h)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ListsConfig(KernelConfig):
    source = "sparse/lists"
    features = ("selection", "query_starts", "page_table", "band")
    reads_vectors = False
    own_words: int  # of the bitmap, for each thread
    most_entries: int  # in a window

    @classmethod
    def of(cls, picks: int) -> "ListsConfig":
        threads, words = (32, 3) if picks <= 128 else (128, 9) if picks <= 4096 else (256, 3)
        most = min(ceil_power_of_two(max(picks, 128)), 32 * threads * words)
        return cls(threads=threads, own_words=words, most_entries=most)

    def shared_memory(self, job: Job) -> SharedMemory:
        bitmap = Array(Type("u32", 4, 4), self.threads * self.own_words)
        return SharedMemory(64, bitmap=bitmap, staged=Array(Type("u16", 2, 2), self.most_entries))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ListTiling(Tiling):
    """Of a kernel whose CTAs hold `tokens` rows of `pack` heads, which share a list."""

    kernel = "sparse"
    regime = "by query: rows that share a list gather its keys"
    threads: int
    tokens: int

    @property
    def used_rows(self) -> int:
        return self.tokens * self.pack

    def split_tiles(self, job: Job, tiles: int) -> int:
        return tiles * (self.parts_per_tile(job) > 1)


def add(builder: Builder) -> None:
    """Adds the buffer "lists", unless it is there, and the launch that fills it."""
    if "lists" in builder.buffers:
        return
    job, (*_, rows, groups, picks) = builder.job, builder.job.operands.selection.shape
    batch = job.sizes.result_batch
    row_starts.add(builder)
    most = min(picks, ceil_div(job.sizes.keys, job.problem.selection_block))
    builder.output("lists", (rows, groups, _HEADER + most), np.int32, "rhc", batch)
    ctas.launch(builder, ListsConfig.of(picks), {"picks": picks}, math.prod(batch) * rows * groups)


def sharers(job: Job, most_rows: int) -> tuple[int, int]:
    """The tokens and the heads of the fullest tile, of at most so many rows, that shares a list."""
    pack, rows = job.list_pack, job.problem.selection_rows
    shapes = (
        (tokens, heads)
        for heads in range(min(pack, most_rows), 0, -1)
        for tokens in range(1, min(rows, most_rows // heads) + 1)
        if pack % heads == 0 and shares_list(job, tokens)
    )
    return max(shapes, key=math.prod)


def shares_list(job: Job, tokens: int) -> bool:
    """Whether each tile of so many tokens lies within a block of queries."""
    rows = job.problem.selection_rows
    return rows % tokens == 0 or rows >= job.sizes.queries


def schedule(job: Job, tiling: Tiling) -> Struct:
    tokens = tiling.used_rows // tiling.pack
    return scheduler.query_schedule(job, tiling, ceil_div(job.sizes.queries, tokens), 1)


def record_bytes(block_q: int, block_kv: int, *, by_key: bool) -> int:
    """What describes a CTA's work, with its RowLists and KeyLists (sparse/stream.h)."""
    row_lists, key_lists = (3, 1) if by_key else (1, 3)
    return 128 + row_lists * 12 * block_q + key_lists * 8 * block_kv
