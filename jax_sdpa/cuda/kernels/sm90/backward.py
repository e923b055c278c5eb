"""The launches of a backward pass around sm90/backward.cu."""

import math
from collections.abc import Mapping

import numpy as np

from jax_sdpa.cuda.kernels import capture_gradient, helpers
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.call import Constants
from jax_sdpa.cuda.kernels.params import Map, Value
from jax_sdpa.cuda.kernels.sm90 import backward_dq, key_tilings, memory
from jax_sdpa.cuda.kernels.sm90.key_schedule import KeySchedule
from jax_sdpa.cuda.kernels.sm90.key_tilings import BLOCK_KV, KeyTiling
from jax_sdpa.cuda.kernels.tiling import Job, round_up
from jax_sdpa.cuda.runtime.program import TensorMap


def add_backward(builder: Builder, tiling: KeyTiling) -> None:
    """Adds the launches of a backward pass."""
    job, schedule = builder.job, KeySchedule(builder.job, tiling)
    helpers.add_summaries(builder, transposed=True)
    _add_sums(builder, schedule)
    holds_both = key_tilings.holds_dk_and_dv(job, tiling.block_q)
    of_dv = tiling if holds_both else key_tilings.dv_tiling(job, tiling)
    if key_tilings.folds_stats(job):
        helpers.add_stat_terms(builder, tiling.block_q)
    helpers.add_prepare(builder, math.lcm(tiling.block_q, of_dv.block_q), schedule.lead)
    if not tiling.fused_dq:
        backward_dq.add(builder, tiling.block_q)
    if not holds_both:
        _launch(builder, of_dv, with_dk=False, with_dv=True)
    _launch(builder, tiling, with_dk=True, with_dv=holds_both)
    if tiling.fused_dq or tiling.splits > 1:
        helpers.add_finish(builder, tiling.block_q, BLOCK_KV)


def _add_sums(builder: Builder, schedule: KeySchedule) -> None:
    sizes, tiling, (tail, _) = builder.job.sizes, schedule.tiling, schedule.tail
    if tiling.fused_dq:
        helpers.add_sum(builder, "query", tiling.block_q, sizes.head_dim)
    if schedule.lead:
        heads = round_up(builder.job.streams * sizes.group, 4)  # prepare.cu clears four at a time
        builder.scratch("cleared_parts", (heads,), np.uint32, "c")
    for side, columns in (("key", sizes.head_dim), ("value", sizes.value_dim)):
        if tiling.splits > 1:
            helpers.add_sum(builder, side, BLOCK_KV, columns)
        elif tail:
            builder.scratch(f"{side}_sum", (tail * BLOCK_KV // 16, 16 * columns), np.float32, "rc")


def _can_stage(job: Job, tiling: KeyTiling) -> bool:
    """Lengths move a tile's rows round the ends of the array, and splits add to a sum."""
    return job.operands.key_lengths is None and tiling.splits == 1


def _stages_in_dq(job: Job, tiling: KeyTiling) -> bool:
    """Fused dQ leaves no room for a StagedStore. A full dQ tile for each warpgroup will do."""
    is_full = tiling.block_q * job.sizes.head_dim == BLOCK_KV * 64
    return tiling.fused_dq and is_full and _can_stage(job, tiling)


def _staging_bytes(job: Job, tiling: KeyTiling, with_dk: bool, with_dv: bool) -> dict[str, int]:
    """The gradients that have room for a StagedStore (sm90/staged_store.h), and its size."""
    if tiling.fused_dq or not _can_stage(job, tiling):
        return {}
    room = job.target.shared_bytes - key_tilings.shared_bytes(job, tiling, with_dk)
    widths = {"d_value": job.sizes.value_dim * with_dv, "d_key": job.sizes.head_dim * with_dk}
    staged: dict[str, int] = {}
    for name, width in widths.items():
        size = memory.tile_bytes(BLOCK_KV, width, job.dtype)
        if 0 < size <= room - sum(staged.values()):
            staged[name] = size
    return staged


def _launch(builder: Builder, tiling: KeyTiling, *, with_dk: bool, with_dv: bool) -> None:
    job = builder.job
    adds_to_captures = with_dk and capture_gradient.needs_only_ds(job)
    constants, members = capture_gradient.kernel_inputs(builder, adds_to_captures)
    staged = _staging_bytes(job, tiling, with_dk, with_dv)
    stages_in_dq = _stages_in_dq(job, tiling)
    maps = {
        f"{x}_map": Map(TensorMap(x, 16) if x in staged or stages_in_dq else None)
        for x in ("d_key", "d_value")
    }
    launch(
        builder,
        "backward" + ("" if tiling.fused_dq else "_dk" * with_dk + "_dv" * with_dv),
        "backward",
        tiling,
        {
            "kKeyStages": tiling.key_stages,
            "kFusedDq": tiling.fused_dq,
            "kWithDk": with_dk,
            "kWithDv": with_dv,
            "kStagedBias": memory.can_stage_bias(job),
            "kStagesDk": "d_key" in staged,
            "kStagesDv": "d_value" in staged,
            "kStagesInDq": stages_in_dq,
            "kClearsAhead": "cleared_parts" in builder.buffers,
            "kAddsToCaptures": adds_to_captures,
            **key_tilings.register_constants(job, tiling, with_dk, with_dv),
            **constants,
        },
        {**members, **maps, "cleared_parts": builder.tensor("cleared_parts")},
        key_tilings.shared_bytes(job, tiling, with_dk) + sum(staged.values()),
    )


def launch(
    builder: Builder,
    name: str,
    source: str,
    tiling: KeyTiling,
    constants: Constants,
    members: Mapping[str, Value],
    shared_bytes: int,
) -> None:
    """Adds a launch of a kernel that owns tiles of keys (sm90/key_walk.h)."""
    job, rows, schedule = builder.job, tiling.block_q, KeySchedule(builder.job, tiling)
    builder.launch(
        f"sm90_{name}",
        f"sm90/{source}.cu",
        {
            "kBlockQ": rows,
            "kBlockKV": tiling.block_kv,
            "kStages": tiling.stages,
            "kColumnAlignment": memory.column_alignment(job, job.operands.query_lengths, rows),
            **constants,
        },
        {
            "query_map": Map(TensorMap("query", rows)),
            "key_map": Map(TensorMap("key", tiling.block_kv)),
            "value_map": Map(TensorMap("value", tiling.block_kv)),
            "d_out_map": Map(TensorMap("d_out", rows)),
            "bias_map": Map(TensorMap("bias", rows) if memory.can_stage_bias(job) else None),
            "gradients": helpers.gradients(builder, "d_out", "d_key", "d_value", *helpers.SUMS),
            "tile_queue": builder.tile_queue(),
            **schedule.members(),
            **members,
        },
        threads=384,
        shared_bytes=shared_bytes,
        max_ctas=job.persistent_ctas(schedule.tickets),
    )
