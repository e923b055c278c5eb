"""The launches of a backward pass around sm90/backward.cu or sm90/paired_backward.cu."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import capture_sums, gradients, summaries
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Map, Value
from jax_sdpa.cuda.kernels.sm80 import refine_delta
from jax_sdpa.cuda.kernels.sm90 import backward_dq, dq_order, key_config, memory
from jax_sdpa.cuda.kernels.sm90.key_config import (
    BLOCK_KV,
    BackwardConfig,
    KeyConfig,
    KeyTiling,
    PairedConfig,
)
from jax_sdpa.cuda.kernels.sm90.key_schedule import KeySchedule
from jax_sdpa.cuda.kernels.tiling import round_up
from jax_sdpa.cuda.runtime.program import TensorMap


def add(builder: Builder, tiling: KeyTiling) -> None:
    """Adds the launches of a backward pass."""
    job, schedule = builder.job, KeySchedule(builder.job, tiling)
    summaries.add(builder, transposed=True)
    _add_sums(builder, schedule)
    if capture_sums.needs_only_ds(job):
        capture_sums.add(builder)
    if key_config.folds_stats(job):
        gradients.add_stat_terms(builder, tiling.block_q)
    gradients.add_prepare(builder, tiling.block_q, schedule.lead)
    refine_delta.add(builder)
    if not tiling.fused_dq:
        backward_dq.add(builder)
    _launch(builder, tiling)
    with_dq = tiling.fused_dq and not dq_order.finishes(job, tiling.splits)
    if with_dq or tiling.splits > 1:
        gradients.add_finish(builder, tiling.block_q, tiling.block_kv, with_dq=with_dq)


def _add_sums(builder: Builder, schedule: KeySchedule) -> None:
    sizes, tiling, (tail, _) = builder.job.sizes, schedule.tiling, schedule.tail
    if tiling.fused_dq:
        gradients.add_sum(builder, "query", tiling.block_q, sizes.head_dim)
    if schedule.orders_dq:
        dq_order.add(builder, tiling)
    if schedule.lead:
        heads = round_up(
            builder.job.batch_heads * sizes.group, 4
        )  # prepare.cu clears four at a time
        builder.scratch("cleared_parts", (heads,), np.uint32, "c")
    for side, columns in (("key", sizes.head_dim), ("value", sizes.value_dim)):
        if tiling.splits > 1:
            parts = tiling.splits // schedule.sharers
            gradients.add_sum(builder, side, tiling.block_kv, columns, parts)
        elif tail:
            builder.scratch(f"{side}_sum", (tail * BLOCK_KV // 16, 16 * columns), np.float32, "rc")


def _with_staged_stores(job: Job, tiling: KeyTiling, config: BackwardConfig) -> BackwardConfig:
    """Lets dK and dV leave by TMA (sm90/staged_store.h), as far as there is room."""
    # Lengths move a tile's rows round the ends of the array, and splits add to a sum.
    has_lengths = job.operands.key_lengths is not None
    if has_lengths or tiling.splits > 1 or job.copies or isinstance(config, PairedConfig):
        return config
    if tiling.fused_dq:
        # It leaves no room for a StagedStore, but a full dQ tile for each warpgroup will do.
        is_full = tiling.block_q * job.sizes.head_dim == BLOCK_KV * 64
        return dataclasses.replace(config, stages_in_dq=is_full)
    if (staged := dataclasses.replace(config, stages_dv=True)).fits(job):
        config = staged
    staged = dataclasses.replace(config, stages_dk=True)
    return staged if staged.fits(job) else config


def _launch(builder: Builder, tiling: KeyTiling) -> None:
    config = key_config.config_of(builder.job, tiling)
    config = _with_staged_stores(builder.job, tiling, config)
    config = dataclasses.replace(config, clears_ahead="cleared_parts" in builder.buffers)
    staged = {"d_key": config.stages_dk, "d_value": config.stages_dv}
    maps = {
        f"{name}_map": Map(TensorMap(name, 16) if is_staged or config.stages_in_dq else None)
        for name, is_staged in staged.items()
    }
    maps["d_query_map"] = Map(TensorMap("d_query", 16) if config.finishes_dq else None)
    members = {name: builder.tensor(name) for name in ("cleared_parts", "ranges")} | maps
    launch(builder, tiling, config, members | config.captures.members(builder))


def launch(
    builder: Builder, tiling: KeyTiling, config: KeyConfig, members: Mapping[str, Value]
) -> None:
    """Adds a launch of a kernel that owns tiles of keys (sm90/key_walk.h)."""
    job, rows, schedule = builder.job, tiling.block_q, KeySchedule(builder.job, tiling)
    builder.launch(
        config,
        {
            "query_map": Map(TensorMap("query", rows)),
            "key_map": Map(TensorMap("key", tiling.block_kv)),
            "value_map": Map(TensorMap("value", tiling.block_kv)),
            "d_out_map": Map(TensorMap("d_out", rows)),
            "bias_map": Map(TensorMap("bias", rows) if memory.can_stage_bias(job) else None),
            "gradients": gradients.struct(builder, "d_out", "d_key", "d_value", *gradients.SUMS),
            **schedule.add(builder),
            **members,
        },
        max_ctas=job.persistent_ctas(schedule.tickets),
    )
