"""The configuration of decode/forward.cu, and how a call's rows are cut into its tiles."""

import dataclasses
import math

from jax_sdpa.cuda.kernels.common import mma_tiles, splits
from jax_sdpa.cuda.kernels.config import KernelConfig
from jax_sdpa.cuda.kernels.decode import sharing
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.shared_memory import (
    FLOAT4,
    Array,
    Overlay,
    SharedMemory,
    Struct,
    Type,
    size_of,
)
from jax_sdpa.cuda.kernels.tiling import Tiling, ceil_div

STEP = 16  # cuts fall on multiples of this many keys
_POOL_SIZE = 256  # every CTA reads the lengths of its whole pool
_TASK_BYTES = 48 << 10  # what a CTA could read in the time that a task's two ends take
_TARGET = Type("Target", 32, 16, "common/partial.h")
_PREFIX_PARTS = Type("PrefixParts", 4 + 4 * sharing.MOST_PARTS, 4, "decode/prefix_parts.h")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitTiling(Tiling):
    """A CTA's warps split its keys again: each takes `warp_keys` of every block."""

    kernel = "decode"
    warp_keys: int
    resident_ctas: int  # on a multiprocessor
    stream_k: bool = False  # whether the device shares out the keys; `splits` is then the most

    @property
    def warp_splits(self) -> int:
        return self.block_kv // self.warp_keys

    def splits_alike(self, job: Job) -> bool:
        return not self.stream_k


@dataclasses.dataclass(frozen=True)
class Tiles:
    """How a tile size and a packing cut up a call's rows. decode/schedule.h has the words."""

    job: Job
    block_q: int
    pack: int

    @property
    def queries(self) -> int:
        most = self.block_q // self.pack
        return most if self.job.sizes.is_ragged else min(most, self.job.sizes.queries)

    @property
    def per_entry(self) -> int:
        return 1 if self.job.sizes.is_ragged else ceil_div(self.job.sizes.queries, self.queries)

    @property
    def packs(self) -> int:
        return ceil_div(self.job.sizes.group, self.pack)

    @property
    def head_packs(self) -> int:
        """How many CTAs run each split."""
        return self.job.sizes.key_heads * self.packs

    @property
    def tasks(self) -> int:
        return math.prod(self.job.sizes.batch) * self.per_entry

    @property
    def steps(self) -> int:
        """The most that a task has. A window may start inside one."""
        return ceil_div(self.job.keys_seen(self.queries), STEP) + 1

    def largest_pool(self, pool_splits: int) -> int:
        cost = self.steps + task_cost(self.job) + sharing.MOST_PARTS * sharing.may_pay(self.job)
        return min(_POOL_SIZE, (2**31 - 1) // (pool_splits * cost))


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeyLoop:
    """What decode/key_loop.h reads."""

    block_q: int
    stages: int
    warp_keys: int
    warp_splits: int
    output: mma_tiles.OutputColumns
    latent: bool
    splits_terms: bool
    whole_steps: bool  # whether there are pages, and each is whole steps

    @classmethod
    def of(cls, job: Job, tiling: SplitTiling) -> "KeyLoop":
        output = mma_tiles.OutputColumns.of(job)
        return cls(
            block_q=tiling.block_q,
            stages=tiling.stages,
            warp_keys=tiling.warp_keys,
            warp_splits=tiling.warp_splits,
            output=output,
            latent=mma_tiles.shares_keys(job),
            splits_terms=output.column_parts == 2 and _can_split_terms(job, tiling),
            whole_steps=(job.page_size or 1) % STEP == 0,
        )

    @property
    def threads(self) -> int:
        return self.warp_splits * 2 * self.block_q * self.output.column_parts

    def tiles(self, job: Job) -> Struct:
        # Two float32 halves of each score take the queries' place, once those are held.
        halves = Array(FLOAT4, self.warp_keys // 8 * self.threads if self.splits_terms else 1)
        queries = Overlay(
            {"queries": mma_tiles.query_tile(job, self.block_q), "half_scores": halves}
        )
        stages = Array(mma_tiles.stage(job, self.warp_keys), self.warp_splits * self.stages)
        return Struct("DecodeTiles", {"queries": queries, "stages": stages})


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeConfig(KernelConfig):
    source = "decode/forward"
    loop: KeyLoop
    resident_ctas: int
    stream_k: bool
    row_lanes: int  # how many merge a row
    adds_prefixes: bool
    draws_tickets: bool = False
    step: int = STEP
    flag_bytes: int = 128  # before each partial result in scratch

    @classmethod
    def of(cls, job: Job, tiling: SplitTiling) -> "DecodeConfig":
        loop = KeyLoop.of(job, tiling)
        rows = Tiles(job, tiling.block_q, tiling.pack).queries * tiling.pack
        return cls(
            threads=loop.threads,
            loop=loop,
            resident_ctas=tiling.resident_ctas,
            stream_k=tiling.stream_k,
            row_lanes=_row_lanes(job, loop.threads, rows),
            adds_prefixes=sharing.may_pay(job),
        )

    @property
    def name(self) -> str:
        return "decode"

    def partial_rows(self, job: Job) -> int:
        """As many as fit in the tiles' place, and at least those of the warps and of one child."""
        in_place = size_of(self.loop.tiles(job)) // splits.partial_row(job).size
        return max(in_place, (self.loop.warp_splits + 1) * self.loop.block_q)

    def shared_memory(self, job: Job) -> SharedMemory:
        parts = Array(splits.partial_row(job), self.partial_rows(job))
        return SharedMemory(
            0,
            targets=Array(_TARGET, self.loop.block_q),
            split=Type("Split", 8, 4, "common/work_item.h"),
            prefixes=Array(_PREFIX_PARTS, self.adds_prefixes),
            both=Overlay({"tiles": self.loop.tiles(job), "parts": parts}),
        )


def key_bytes(job: Job) -> int:
    """What one key takes of a stage, with its value and their scales."""
    return size_of(mma_tiles.stage(job, 128)) // 128


def task_cost(job: Job) -> int:
    """In steps: what a task's two ends cost."""
    return ceil_div(_TASK_BYTES, STEP * key_bytes(job))


def _can_split_terms(job: Job, tiling: SplitTiling) -> bool:
    """Whether two warps that share rows can each find half of every score's terms."""
    has_registers = job.dtype.itemsize == 2 and not job.widens_keys and tiling.warp_keys == STEP
    has_registers &= job.target.capability == (9, 0)  # the others' compilers need more
    return mma_tiles.widths(job)[0] % 32 == 0 and has_registers


def _row_lanes(job: Job, threads: int, rows: int) -> int:
    """How many lanes merge a row: all rows at once if they can, but 128 bytes at a time."""
    fits = (x for x in (32, 16) if x * rows <= threads and 2 * x < job.sizes.value_dim)
    return next(fits, 8)
