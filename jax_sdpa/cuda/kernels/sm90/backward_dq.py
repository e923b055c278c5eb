"""The tiling and the launch of sm90/backward_dq.cu."""

import dataclasses
import functools

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import gradients, summaries
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Map
from jax_sdpa.cuda.kernels.registers import has_long_mod
from jax_sdpa.cuda.kernels.shared_memory import Array, SharedMemory
from jax_sdpa.cuda.kernels.sm90 import memory, query_launch, query_tilings, query_times
from jax_sdpa.cuda.kernels.sm90.query_config import QueryConfig, QueryTiles, QueryTiling
from jax_sdpa.cuda.kernels.tiling import round_up
from jax_sdpa.cuda.runtime.program import TensorMap


@dataclasses.dataclass(frozen=True, kw_only=True)
class DqConfig(QueryConfig):
    source = "sm90/backward_dq"
    held: memory.HeldColumns
    stats_block: int = 0  # the builder's

    def staged_result(self, job: Job) -> str | None:
        # Only ordinary stores find the scale's gradient.
        return "d_query" if job.operands.scale is None else None

    def shared_memory(self, job: Job) -> SharedMemory:
        d_out = memory.tile(job, self.tiles.block_q, job.sizes.value_dim)
        return self.query_memory(
            job, job.sizes.head_dim, d_out=Array(d_out, self.tiles.query_stages)
        )


def _config(job: Job, tiling: QueryTiling) -> DqConfig:
    tiles = QueryTiles.of(job, tiling)
    spare = _spare_registers(job, tiling.block_q, tiling.block_kv)
    held = query_tilings.held_columns(job, tiling, spare, with_values=True)
    return DqConfig(threads=tiles.threads, tiles=tiles, held=held)


def listed_tilings(job: Job) -> list[QueryTiling]:
    return query_tilings.listed(job, _fit)


def _tiling(job: Job) -> QueryTiling:
    if job.operands.selection is not None:
        return listed_tilings(job)[0]
    pack = 1 if memory.can_stage_bias(job) else query_tilings.largest_pack(job)
    tilings = (
        tiling
        for block_q in (128, 192)
        for tiling in query_tilings.useful(job, block_q, pack, _fit)
    )
    return min(tilings, key=functools.partial(_expected_time, job))


def _fit(job: Job, block_q: int, block_kv: int, pack: int) -> QueryTiling | None:
    busy = query_tilings.is_busy(job, pack)
    if block_q == 192 and (busy or job.sizes.head_dim > 64):
        return None
    is_tight = _spare_registers(job, block_q, block_kv) < 32 * (busy + has_long_mod(job))
    if is_tight and (block_q, block_kv) != (128, 16):  # the smallest serves even if it spills
        return None
    return query_tilings.deepest(job, block_q, block_kv, pack, _config)


def _spare_registers(job: Job, block_q: int, block_kv: int) -> int:
    """What dQ, S and dP leave, if no feature takes any."""
    used = round_up(job.sizes.head_dim, 16) // 2 + block_kv + 32 * (job.float_parts > 2)
    return (128 if block_q == 192 else 192) - used


def _expected_time(job: Job, tiling: QueryTiling) -> float:
    """Nanoseconds, by a model fitted to an H100."""
    key_time = (2 * job.sizes.head_dim + job.sizes.value_dim) * (
        0.078 if tiling.block_q == 192 else 0.055
    )
    keys = query_times.mean_blocks(job, tiling) * tiling.block_kv
    return (keys * key_time + 1100) * query_times.waves(job, tiling)


def add(builder: Builder) -> None:
    """Adds the launches, after that of prepare.cu."""
    tiling = _tiling(builder.job)
    config = _config(builder.job, tiling)
    launch(builder, tiling, dataclasses.replace(config, stats_block=builder.stats_block))


def launch(builder: Builder, tiling: QueryTiling, config: QueryConfig) -> None:
    """Adds the launches of this kernel, or of the one for wide heads."""
    if builder.job.operands.mask is not None:
        summaries.add(builder, mask_bits="query_mask_bits")
    members = {
        "d_out_map": Map(TensorMap("d_out", tiling.tokens, tiling.pack)),
        "gradients": gradients.struct(builder, "d_out", "d_query", *gradients.PER_ROW_GRADIENTS),
    }
    query_launch.add(builder, tiling, config, members, mask_bits="query_mask_bits")
