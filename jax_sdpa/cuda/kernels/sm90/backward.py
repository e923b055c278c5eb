"""The launches of a backward pass around sm90/backward.cu."""

import enum
import math
from collections.abc import Mapping

from jax_sdpa.cuda.kernels import capture_gradient, helpers, scheduler
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.call import Constants
from jax_sdpa.cuda.kernels.params import Map, Value, divisor
from jax_sdpa.cuda.kernels.sm90 import backward_dq, key_tilings, memory
from jax_sdpa.cuda.kernels.sm90.key_tilings import BLOCK_KV, KeyTiling
from jax_sdpa.cuda.kernels.tiling import Job, ceil_div
from jax_sdpa.cuda.runtime.program import TensorMap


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


def add_backward(builder: Builder, tiling: KeyTiling) -> None:
    """Adds the launches of a backward pass."""
    job, sizes = builder.job, builder.job.sizes
    helpers.add_summaries(builder, transposed=True)
    if tiling.fused_dq:
        helpers.add_sum(builder, "query", tiling.block_q, sizes.head_dim)
    if tiling.splits > 1:
        helpers.add_sum(builder, "key", BLOCK_KV, sizes.head_dim)
        helpers.add_sum(builder, "value", BLOCK_KV, sizes.value_dim)
    holds_both = key_tilings.holds_dk_and_dv(job, tiling.block_q)
    of_dv = tiling if holds_both else key_tilings.dv_tiling(job, tiling)
    if key_tilings.folds_stats(job):
        helpers.add_stat_terms(builder, tiling.block_q)
    helpers.add_prepare(builder, math.lcm(tiling.block_q, of_dv.block_q))
    if not tiling.fused_dq:
        backward_dq.add(builder, tiling.block_q)
    if not holds_both:
        _launch(builder, of_dv, with_dk=False, with_dv=True)
    _launch(builder, tiling, with_dk=True, with_dv=holds_both)
    if tiling.fused_dq or tiling.splits > 1:
        helpers.add_finish(builder, tiling.block_q, BLOCK_KV)


def _staging_bytes(job: Job, tiling: KeyTiling, with_dk: bool, with_dv: bool) -> dict[str, int]:
    """The gradients that have room for a StagedStore (sm90/staged_store.h), and its size."""
    # Lengths move a tile's rows round the ends of the array, and splits add to a sum.
    if tiling.fused_dq or job.operands.key_lengths is not None or tiling.splits > 1:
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
    maps = {
        f"{x}_map": Map(TensorMap(x, 16) if x in staged else None) for x in ("d_key", "d_value")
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
            "kAddsToCaptures": adds_to_captures,
            **key_tilings.register_constants(job, tiling, with_dk, with_dv),
            **constants,
        },
        {**members, **maps},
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
    job, rows = builder.job, tiling.block_q
    ranks = ceil_div(job.sizes.keys, tiling.block_kv)
    streams, by_queries = job.streams * tiling.splits, key_tilings.query_splits(job, tiling.splits)
    if memory.is_triangular(job):
        sweep, width = Sweep.DOWN_THEN_UP, 2 * job.multiprocessors // ranks
    else:
        sweep, width = Sweep.DOWN if job.band_width is None else Sweep.AROUND, 1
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
            "order": scheduler.order(streams, ranks, width),
            "splits": divisor(tiling.splits),  # streams that share the rows of a key head
            "query_splits": divisor(by_queries),  # of those, that share the same heads
            "streams": divisor(job.sizes.key_heads * tiling.splits),  # in a batch entry
            "heads": divisor(job.sizes.group * by_queries // tiling.splits),  # in a stream
            "sweep": sweep,
            **members,
        },
        threads=384,
        shared_bytes=shared_bytes,
        max_ctas=job.persistent_ctas(streams * ranks),
    )
