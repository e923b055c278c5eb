"""Plans and launches sm80/backward.cu."""

import dataclasses
import itertools

import numpy as np

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import gradients, mma_tiles, scheduler, summaries
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.shared_memory import Array, SharedMemory
from jax_sdpa.cuda.kernels.sm80 import ctas, refine_delta
from jax_sdpa.cuda.kernels.sm80.ctas import WarpTiling
from jax_sdpa.cuda.kernels.tiling import ceil_div, round_up

_OFFERED = 4
_SHORT = 2048  # rows of queries for a tile
_KEPT = 128  # registers that dK and dV may take


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackwardConfig(ctas.WarpConfig):
    source = "sm80/backward"
    stages_bias: bool
    deterministic: bool

    def shared_memory(self, job: Job) -> SharedMemory:
        scores = mma_tiles.tile("QElement", job.dtype, self.block_kv, self.block_q)
        return SharedMemory(
            ctas.RECORD_BYTES,
            **self.derivative_tiles(job),
            p=scores,
            ds=scores,
            bias=Array(self.bias_tile(job), self.stages_bias),
        )


def _config(job: Job, tiling: WarpTiling) -> BackwardConfig:
    return BackwardConfig(
        threads=tiling.threads,
        block_q=tiling.block_q,
        block_kv=tiling.block_kv,
        stages_bias=ctas.has_aligned_bias(job),
        deterministic=job.problem.config.deterministic,
    )


def tilings(job: Job) -> list[WarpTiling]:
    """The best few tilings that fit, the one expected to be fastest first."""
    if job.is_wide:
        return []
    fitting = []
    for block_kv, block_q, threads in itertools.product(ctas.SIZES, ctas.SIZES, (128, 256)):
        splits = _splits(job, block_kv)
        tiling = WarpTiling(block_q=block_q, block_kv=block_kv, splits=splits, threads=threads)
        kept = block_kv * ctas.vector_width(job) // threads
        passing = block_q * max(2 * block_kv, job.sizes.head_dim) // threads
        fits = _config(job, tiling).fits(job)
        # The widest share of the scores leaves no registers for dropout's hash.
        fits &= not job.problem.dropout_rate or block_q * block_kv // threads < 64
        if fits and kept <= _KEPT and kept + passing <= ctas.accumulators(job):
            fitting.append(tiling)

    is_short = job.sizes.queries * job.sizes.group <= _SHORT

    def merit(tiling: WarpTiling) -> tuple[int, ...]:
        threads = tiling.threads
        # A warp's share of the scores decides how often it rereads operands.
        share = tiling.block_q * tiling.block_kv // threads
        # Small CTAs hide each other's start and end. Wide ones add to dQ less often.
        shape = (
            (min(share, 32), -threads, -tiling.block_q - tiling.block_kv) if is_short else (share,)
        )
        return (
            tiling.block_kv < 2 * max(job.sizes.keys, 64),
            ctas.is_busy(job, _config(job, tiling)),
            *shape,
            tiling.block_kv,
        )

    return sorted(fitting, key=merit, reverse=True)[:_OFFERED]


def add(builder: Builder, tiling: WarpTiling) -> None:
    """Adds the launches of a backward pass."""
    job, sizes = builder.job, builder.job.sizes
    deterministic = job.problem.config.deterministic
    summaries.add(builder, transposed=True)
    gradients.add_sum(builder, "query", tiling.block_q, sizes.head_dim)
    if deterministic:
        builder.tile_queue()
        strips = round_up(sizes.queries, tiling.block_q) // 16
        builder.zeros("adders", (sizes.heads, strips), np.uint32, "hr")
    if tiling.splits > 1:
        gradients.add_sum(builder, "key", tiling.block_kv, sizes.head_dim)
        gradients.add_sum(builder, "value", tiling.block_kv, sizes.value_dim)
    gradients.add_prepare(builder, tiling.block_q)
    refine_delta.add(builder)
    row_bytes = (sizes.head_dim + sizes.value_dim) * job.dtype.itemsize + 4 * sizes.head_dim
    head_bytes = sizes.queries * sizes.group // tiling.splits * row_bytes
    split_heads, tiles = job.batch_heads * tiling.splits, ceil_div(sizes.keys, tiling.block_kv)
    ctas.launch(
        builder,
        _config(job, tiling),
        {
            "gradients": gradients.struct(builder, "d_out", "d_key", "d_value", *gradients.SUMS),
            "tile_queue": builder.tensor("tile_queue"),
            "adders": builder.tensor("adders"),  # counters that put the additions to dQ in order
            "order": scheduler.order(split_heads, tiles, ctas.section_width(head_bytes)),
            "splits": tiling.splits,
        },
        split_heads * tiles,
    )
    gradients.add_finish(builder, tiling.block_q, tiling.block_kv, shifts_keys=False)


def _splits(job: Job, block_kv: int) -> int:
    """The fewest parts of a group that give every multiprocessor a few tiles."""
    if job.problem.config.deterministic:
        return 1
    group = job.sizes.group
    tiles = job.batch_heads * ceil_div(job.sizes.keys, block_kv)
    enough = min(ceil_div(3 * job.multiprocessors, tiles), group)
    return next(parts for parts in range(enough, group + 1) if group % parts == 0)
