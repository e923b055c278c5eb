"""What the plans of the kernels that add up blocks of dS share (sm80/terms.h)."""

import dataclasses
import itertools
from collections.abc import Callable

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import gradients
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Value
from jax_sdpa.cuda.kernels.shared_memory import Array, Struct
from jax_sdpa.cuda.kernels.sm80 import ctas
from jax_sdpa.cuda.kernels.sm80.ctas import WarpTiling
from jax_sdpa.cuda.kernels.tiling import ceil_div

RECORD_BYTES = 32 * 128 + 2 * ctas.RECORD_BYTES  # a list of terms, and the CTA's share


@dataclasses.dataclass(frozen=True, kw_only=True)
class TermsConfig(ctas.WarpConfig):
    threads: int = 256
    stages: int

    def stage_array(self, job: Job) -> Array:
        return Array(Struct("Stage", self.derivative_tiles(job)), self.stages)


def members(builder: Builder, parts: int) -> dict[str, Value]:
    struct = gradients.struct(builder, "d_out")
    return {"gradients": struct, "parts": parts, "stats_block": builder.stats_block}


def tilings(
    job: Job, config_of: Callable[[Job, WarpTiling], TermsConfig], most_queries: int
) -> list[WarpTiling]:
    """The largest tile that fits, since all four operands come from L2 for every term."""
    sizes = job.sizes
    every = [
        WarpTiling(block_q=block_q, block_kv=block_kv, stages=stages, threads=TermsConfig.threads)
        for block_q, block_kv, stages in itertools.product(ctas.SIZES, ctas.SIZES, (2, 1))
        if block_q < 2 * max(sizes.queries, 64) and block_kv < 2 * max(sizes.keys, 64)
        if block_q <= most_queries
    ]

    def merit(x: WarpTiling) -> tuple[int, ...]:
        return x.block_q * x.block_kv * x.stages, x.stages, -x.block_q - x.block_kv, x.block_kv

    return sorted((x for x in every if config_of(job, x).fits(job)), key=merit, reverse=True)[:1]


def parts(tiles: int, terms: int, multiprocessors: int) -> int:
    """Among how many CTAs a tile's terms are shared: what gives the shortest run, in terms."""
    most = min(terms, ceil_div(2 * multiprocessors, tiles))
    overhead = 2  # a CTA's start and end take about as long as this many terms
    return min(
        range(1, most + 1),
        key=lambda x: ceil_div(tiles * x, multiprocessors) * (ceil_div(terms, x) + overhead),
    )
