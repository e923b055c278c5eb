"""The launches around a kernel that owns tiles of queries."""

import dataclasses
from collections.abc import Mapping

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import scheduler, splits, widening
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Map, Value
from jax_sdpa.cuda.kernels.sm90 import memory
from jax_sdpa.cuda.kernels.sm90.query_config import QueryConfig, QueryTiling
from jax_sdpa.cuda.kernels.sparse import lists
from jax_sdpa.cuda.kernels.tiling import ceil_div
from jax_sdpa.cuda.runtime.program import TensorMap


def add(
    builder: Builder,
    tiling: QueryTiling,
    config: QueryConfig,
    members: Mapping[str, Value],
    *,
    mask_bits: str = "mask_bits",
) -> None:
    """Adds the kernel's launch, and the merging of parts after."""
    job = builder.job
    config = _with_staged_result(job, config.with_spare_room(job))
    tokens, count = tiling.tokens, tiling.head_tiles(job)
    used_rows, parts = tiling.used_rows, tiling.most_parts(job)
    schedule = scheduler.query_schedule(
        job, tiling, ceil_div(job.sizes.queries, tokens), _section_width(job, count)
    )
    if job.operands.selection is not None:
        lists.add(builder)
    splits.add_scratch(builder, tiling, parts)
    members = {"partials": builder.tensor("partials"), "schedule": schedule, **members}
    if config.tiles.reads_widened:
        members |= widening.add(builder, tiling, config.loads_values)
    most = job.batch_heads * (count + job.has_work_list * job.sizes.queries) + parts
    launch(builder, tiling, config, members, job.persistent_ctas(most), mask_bits)
    if not job.has_work_list:  # then the kernel merges them itself (sm90/ragged_merge.h)
        splits.add_merge(builder, tiling, used_rows, schedule)


def launch(
    builder: Builder,
    tiling: QueryTiling,
    config: QueryConfig,
    members: Mapping[str, Value],
    max_ctas: int,
    mask_bits: str = "mask_bits",
) -> None:
    """Adds the kernel's launch alone."""
    job, tiles, tokens = builder.job, config.tiles, tiling.tokens
    result = config.staged_result(job) if tiles.stages_result else None
    box_rows = tiles.piece_rows or tiling.block_kv

    def strip_map(name: str | None) -> Map:
        return Map(TensorMap(name, 16 // tiling.pack, tiling.pack) if name else None)

    builder.launch(
        config,
        {
            "query_map": Map(TensorMap("query", tokens, tiling.pack)),
            "key_map": Map(None if tiles.copies_keys else TensorMap("key", box_rows)),
            "value_map": Map(None if tiles.copies_keys else TensorMap("value", box_rows)),
            "bias_map": Map(TensorMap("bias", tiling.block_q) if tiles.stages_bias else None),
            "result_map": strip_map(result),
            "out_error_map": strip_map(
                "out_error" if result == "out" and job.problem.is_precise else None
            ),
            "tile_queue": builder.tile_queue(),
            **members,
        },
        max_ctas=max_ctas,
        mask_bits=mask_bits,
    )


def _with_staged_result(job: Job, config: QueryConfig) -> QueryConfig:
    """Stores by TMA (sm90/staged_store.h) are worth the last stage of queries, and of keys."""
    # With other packings, and in a ragged call, a warp's rows would be no box.
    if not config.staged_result(job) or job.copies or job.sizes.is_ragged or 16 % config.tiles.pack:
        return config
    deep = dataclasses.replace(config.tiles, stages_result=True)
    less = deep.with_two_query_stages()
    for tiles in (deep, less, dataclasses.replace(less, stages=min(deep.stages, 3))):
        if (staged := dataclasses.replace(config, tiles=tiles)).fits(job):
            return staged
    return config


def _section_width(job: Job, count: int) -> int:
    """See Order (common/scheduler.h). A few tiles for each CTA even out the finish."""
    if not memory.is_triangular(job):
        return 1
    sizes = job.sizes
    in_cache = memory.L2_BYTES // (2 * sizes.keys * (sizes.head_dim + sizes.value_dim))
    return min(ceil_div(4 * job.multiprocessors, count), in_cache)
