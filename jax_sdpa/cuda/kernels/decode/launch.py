"""The launch of decode/forward.cu."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from jax_sdpa.core.entry import BadConfig
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import splits, summaries
from jax_sdpa.cuda.kernels.decode import prefixes, sharing
from jax_sdpa.cuda.kernels.decode.config import DecodeConfig, SplitTiling, Tiles, task_cost
from jax_sdpa.cuda.kernels.params import Struct, Value, divisor
from jax_sdpa.cuda.kernels.tiling import ceil_div, round_up

_MAX_CTAS = 1 << 24


def add(builder: Builder, tiling: SplitTiling, add_prefixes: prefixes.AddPrefixes) -> None:
    """Adds the launches of a forward pass."""
    summaries.add(builder)
    add_all(builder, [tiling], add_prefixes)


def add_all(
    builder: Builder, tilings: Sequence[SplitTiling], add_prefixes: prefixes.AddPrefixes
) -> None:
    """Adds one for each tiling, after that for shared prefixes. Only a ragged call has several."""
    job = builder.job
    cuts = [Tiles(job, x.block_q, x.pack) for x in tilings]
    most = [x.queries * x.per_entry for x in cuts]
    shared: dict[str, Value] = {}
    if sharing.may_pay(job):
        shared |= add_prefixes(builder, most[-1])
        shared["prefix_parts"] = builder.tensor("prefix_parts")
    for tiling, taken in zip(tilings, (0, *most), strict=False):
        _launch(builder, tiling, taken + 1, shared)


def _launch(
    builder: Builder, tiling: SplitTiling, least_queries: int, shared: Mapping[str, Value]
) -> None:
    job, exchange = builder.job, f"exchange_{tiling.block_q}"
    tiles = Tiles(job, tiling.block_q, tiling.pack)
    if tiling.stream_k:
        pool_splits = tiling.splits
        pool_size = ceil_div(tiles.tasks, ceil_div(tiles.tasks, tiles.largest_pool(pool_splits)))
    else:
        pool_splits, pool_size = min(tiling.splits, tiles.steps), 1  # further splits would be empty
    ctas = ceil_div(tiles.tasks, pool_size) * pool_splits * tiles.head_packs
    if pool_splits > 1 and ctas > _MAX_CTAS:
        raise BadConfig(
            f"Config.num_splits={tiling.splits} cannot be honoured: it makes {ctas} parts of "
            f"this call, and the kernel takes {_MAX_CTAS}"
        )

    config, rows = DecodeConfig.of(job, tiling), tiles.queries * tiles.pack
    children = config.partial_rows(job) // rows - tiling.warp_splits  # that fit at once
    if pool_splits > 1:
        result_bytes = round_up(rows * splits.partial_row(job).size, config.flag_bytes)
        record = config.flag_bytes + result_bytes
        builder.scratch(exchange, (ctas, record), np.uint8, "rc")

    # A CTA waits for CTAs before it, which may not have started unless all fit at once.
    draws_tickets = pool_splits > 1 and ctas > job.multiprocessors * tiling.resident_ctas
    if draws_tickets:
        builder.tile_queue()

    schedule = {
        "pack": divisor(tiles.pack),  # query heads in a tile
        "packs": divisor(tiles.packs),  # for each key head
        "head_packs": divisor(tiles.head_packs),
        "pool_splits": divisor(pool_splits),  # for each pool
        "query_tiles": divisor(tiles.per_entry),  # for each batch entry
        "tile_queries": np.uint32(tiles.queries),
        "least_queries": least_queries,  # of a ragged call's sequence that it takes
        "tasks": np.uint32(tiles.tasks),
        "pool_size": np.uint32(pool_size),
        "task_cost": np.uint32(task_cost(job)),
    }
    # The CTAs of neighbouring splits lie `stride` apart.
    tree = {
        "stride": np.uint32(tiles.head_packs),
        "fan_in": divisor(_fan_in(pool_splits, min(children + 1, config.threads))),
    }
    builder.launch(
        dataclasses.replace(config, draws_tickets=draws_tickets),
        {
            "partials": builder.tensor(exchange),
            "tile_queue": builder.tensor("tile_queue"),
            "schedule": Struct("SplitSchedule", schedule),
            "tree": Struct("Tree", tree),
            **shared,
        },
        # The kernel needs exactly these CTAs, whichever card it finds itself on.
        ctas_per_multiprocessor=ctas,
        max_ctas=ctas,
    )


def _fan_in(parts: int, most: int) -> int:
    """The narrowest tree that has no more levels than the widest."""
    levels = 1
    while most**levels < parts:
        levels += 1
    return next(width for width in range(2, most + 1) if width**levels >= parts)
