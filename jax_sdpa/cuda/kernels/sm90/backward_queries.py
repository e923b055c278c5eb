"""The tiling and the launch of sm90/backward_queries.cu."""

import functools

from jax_sdpa.cuda.kernels import passes
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.sm90 import memory, query_tiles
from jax_sdpa.cuda.kernels.tiling import Job, Tiling, round_up


def _tiling(job: Job) -> Tiling:
    pack = 1 if memory.can_stage_bias(job) else query_tiles.largest_pack(job)
    tilings = (
        tiling for block_q in (128, 192) for tiling in query_tiles.useful(job, block_q, pack, _fit)
    )
    return min(tilings, key=functools.partial(_expected_time, job))


def _fit(job: Job, block_q: int, block_kv: int, pack: int) -> Tiling | None:
    busy = query_tiles.is_busy(job, pack)
    # The gradient, the scores and their gradients, beside what features and addresses take.
    registers = round_up(job.sizes.head_dim, 16) // 2 + block_kv
    if block_q == 192 and (busy or job.sizes.head_dim > 64):
        return None
    if registers > (128 if block_q == 192 else 192 - 32 * busy):
        return None
    return query_tiles.deepest(job, block_q, block_kv, pack, backward=True)


def _expected_time(job: Job, tiling: Tiling) -> float:
    """Nanoseconds, by a model fitted to an H100."""
    key_time = (2 * job.sizes.head_dim + job.sizes.value_dim) * (
        0.078 if tiling.block_q == 192 else 0.055
    )
    keys = query_tiles.mean_blocks(job, tiling) * tiling.block_kv
    return (keys * key_time + 1100) * query_tiles.rounds(job, tiling)


def add(builder: Builder, stats_block: int) -> None:
    """Adds the launches. `stats_block` is the `query_block` of `passes.add_prepare`."""
    if builder.job.operands.mask is not None:
        passes.add_summaries(builder, mask_bits="query_mask_bits")
    query_tiles.launch(
        builder,
        "backward_queries",
        _tiling(builder.job),
        {"kStatsBlock": stats_block},
        passes.GRADIENT_TENSORS,
        {"mask_bits": "query_mask_bits"},
    )
