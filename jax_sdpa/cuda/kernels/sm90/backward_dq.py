"""The tiling and the launch of sm90/backward_dq.cu."""

import functools

from jax_sdpa.cuda.kernels import helpers
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.call import Constants
from jax_sdpa.cuda.kernels.params import Map
from jax_sdpa.cuda.kernels.registers import has_long_mod
from jax_sdpa.cuda.kernels.sm90 import memory, query_tiles
from jax_sdpa.cuda.kernels.sm90.query_tiles import QueryTiling
from jax_sdpa.cuda.kernels.tiling import Job, round_up
from jax_sdpa.cuda.runtime.program import TensorMap


def _tiling(job: Job) -> QueryTiling:
    pack = 1 if memory.can_stage_bias(job) else query_tiles.largest_pack(job)
    tilings = (
        tiling for block_q in (128, 192) for tiling in query_tiles.useful(job, block_q, pack, _fit)
    )
    return min(tilings, key=functools.partial(_expected_time, job))


def _fit(job: Job, block_q: int, block_kv: int, pack: int) -> QueryTiling | None:
    busy = query_tiles.is_busy(job, pack)
    if block_q == 192 and (busy or job.sizes.head_dim > 64):
        return None
    if _spare_registers(job, block_q, block_kv) < 32 * (busy + has_long_mod(job)):
        return None
    return query_tiles.deepest(job, block_q, block_kv, pack, "backward_dq")


def _spare_registers(job: Job, block_q: int, block_kv: int) -> int:
    """What dQ, S and dP leave, if no feature takes any."""
    return (128 if block_q == 192 else 192) - round_up(job.sizes.head_dim, 16) // 2 - block_kv


def _expected_time(job: Job, tiling: QueryTiling) -> float:
    """Nanoseconds, by a model fitted to an H100."""
    key_time = (2 * job.sizes.head_dim + job.sizes.value_dim) * (
        0.078 if tiling.block_q == 192 else 0.055
    )
    keys = query_tiles.mean_blocks(job, tiling) * tiling.block_kv
    return (keys * key_time + 1100) * query_tiles.rounds(job, tiling)


def add(builder: Builder, stats_block: int) -> None:
    """Adds the launches. `stats_block` is the `query_block` of `helpers.add_prepare`."""
    job = builder.job
    tiling = _tiling(job)
    spare = _spare_registers(job, tiling.block_q, tiling.block_kv)
    held = query_tiles.held_columns(job, tiling, spare, with_values=True)
    launch(builder, tiling, {"kStatsBlock": stats_block, **held})


def launch(
    builder: Builder,
    tiling: QueryTiling,
    constants: Constants,
    source: query_tiles.Source | None = None,
) -> None:
    """Adds the launches of a tiling. `source` is that of wide heads."""
    if builder.job.operands.mask is not None:
        helpers.add_summaries(builder, mask_bits="query_mask_bits")
    names = ("d_out", "d_query", *helpers.PER_ROW_GRADIENTS)
    query_tiles.launch(
        builder,
        "backward_dq",
        tiling,
        constants,
        {
            "d_out_map": Map(TensorMap("d_out", tiling.block_q // tiling.pack, tiling.pack)),
            "gradients": helpers.gradients(builder, *names),
        },
        mask_bits="query_mask_bits",
        source=source,
    )
