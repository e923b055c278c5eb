"""The launches that may come before a Hopper forward kernel's, or the decode kernel's."""

import dataclasses
from collections.abc import Callable, Mapping

from jax_sdpa.cuda.kernels import ragged
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import mma_tiles
from jax_sdpa.cuda.kernels.decode import prefixes, sharing
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Value
from jax_sdpa.cuda.kernels.sm90 import forward, query_launch, query_tilings, wide
from jax_sdpa.cuda.kernels.sm90.query_config import QueryConfig, QueryTiling

AddLaunches = Callable[[Builder, QueryTiling], None]


def before(add_forward: AddLaunches) -> AddLaunches:
    """The launches of a forward kernel, after those of a ragged call."""

    def add(builder: Builder, tiling: QueryTiling) -> None:
        ragged.add_prelude(builder, tiling, tiling.used_rows, add_prefixes=add_prefixes)
        add_forward(builder, tiling)

    return add


def add_prefixes(builder: Builder, most_queries: int) -> Mapping[str, Value]:
    """Reads shared prefixes with a forward kernel, whose tiles are those of prefix/tile.h."""
    job = builder.job
    if not mma_tiles.has_wgmma(job, widens_in_memory=True):
        return prefixes.add(builder, most_queries)
    tiling, config = _for_prefixes(job)
    tiles = dataclasses.replace(
        config.tiles,
        reads_prefixes=True,
        reads_widened=False,
        splits_keys=True,
        producer_registers=72,
    )
    plan = sharing.add_scratch(builder, most_queries, tiling.block_q, tiles.piece_rows or 1)
    config = dataclasses.replace(config, tiles=tiles)
    members = {**plan, "partials": builder.tensor("prefix_parts")}
    query_launch.launch(builder, tiling, config, members, job.multiprocessors)
    return plan


def _for_prefixes(job: Job) -> tuple[QueryTiling, QueryConfig]:
    if job.is_wide:
        tiling = wide.deepest(job, 1, wide.forward_config)
        config = wide.forward_config(job, tiling)
        parts = dataclasses.replace(config.parts, delays_last_run=config.parts.latent)
        return tiling, dataclasses.replace(config, parts=parts)
    fitting = (forward.fit(job, 128, x, 1) for x in query_tilings.WIDTHS if x <= 128)
    tiling = next(filter(None, fitting))
    return tiling, forward.config_of(job, tiling)
