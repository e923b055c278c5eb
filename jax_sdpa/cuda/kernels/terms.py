"""What the plans of the bias's and the captures' gradients share (sm80/terms.h)."""

import itertools
from collections.abc import Callable

from jax_sdpa.cuda.kernels import helpers
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.params import Value
from jax_sdpa.cuda.kernels.sm80 import ctas
from jax_sdpa.cuda.kernels.sm80.ctas import WarpTiling
from jax_sdpa.cuda.kernels.tiling import Job, ceil_div

_TERM_LIST_BYTES = 32 * 128


def members(builder: Builder, parts: int, stats_block: int) -> dict[str, Value]:
    gradients = helpers.gradients(builder, "d_out")
    return {"gradients": gradients, "parts": parts, "stats_block": stats_block}


def loop_bytes(job: Job, tiling: WarpTiling) -> int:
    """The size of a TermLoop and a Share."""
    return tiling.stages * ctas.side_bytes(job, tiling) + _TERM_LIST_BYTES + 2 * ctas.RECORD_BYTES


def tiling_for(
    job: Job, own_bytes: Callable[[WarpTiling], int], most_queries: int = 128
) -> WarpTiling:
    """The largest tile that fits, since all four operands come from L2 for every term."""
    sizes = job.sizes
    tilings = [
        WarpTiling(block_q=block_q, block_kv=block_kv, stages=stages, threads=256)
        for block_q, block_kv, stages in itertools.product(ctas.SIZES, ctas.SIZES, (2, 1))
        if block_q < 2 * max(sizes.queries, 64) and block_kv < 2 * max(sizes.keys, 64)
        if block_q <= most_queries
    ]
    return max(
        (x for x in tilings if loop_bytes(job, x) + own_bytes(x) <= job.target.shared_bytes),
        key=lambda x: (
            x.block_q * x.block_kv * x.stages,
            x.stages,
            -x.block_q - x.block_kv,
            x.block_kv,
        ),
    )


def parts(tiles: int, terms: int, multiprocessors: int) -> int:
    """Among how many CTAs a tile's terms are shared: what gives the shortest run, in terms."""
    most = min(terms, ceil_div(2 * multiprocessors, tiles))
    overhead = 2  # a CTA's start and end take about as long as this many terms
    return min(
        range(1, most + 1),
        key=lambda x: ceil_div(tiles * x, multiprocessors) * (ceil_div(terms, x) + overhead),
    )
