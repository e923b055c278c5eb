"""When the tiles of fused dQ add to its sum in a fixed order (sm90/dq_turns.h).

That spares the clearing of the sum and often its conversion, but each tile must trail the one
before it. So it pays on short rows, which segments are likely to be, and otherwise only serves
`deterministic`.
"""

import dataclasses
import math

import numpy as np

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import small_kernels
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.sm90 import memory
from jax_sdpa.cuda.kernels.tiling import Tiling, ceil_div

_MOST_KEYS = 1 << 21  # so that a Turn (sm90/key_walk.h) can count their tiles
_SHORT_ROW = 512  # keys


@dataclasses.dataclass(frozen=True, kw_only=True)
class RangesConfig(small_kernels.SmallConfig):
    source = "sm90/dq_ranges"
    features = ("query_segments", "key_segments", "band")
    reads_vectors = False
    block_q: int
    block_kv: int


def is_possible(job: Job, splits: int) -> bool:
    """A tile must know which others see a block: from the band, or from a range for each block."""
    operands, problem = job.operands, job.problem
    has_mask = problem.mask_mod or operands.mask is not None or operands.selection is not None
    has_band = any(
        x is not None for x in (problem.window_left, problem.window_right, operands.band)
    )
    # In a band, a part of a tile's queries could wait for a later part of the tile before it.
    cuts_band = has_band and job.sizes.group % splits != 0
    return not (has_mask or job.has_long_segments or cuts_band) and job.sizes.keys <= _MOST_KEYS


def is_fixed(job: Job, splits: int) -> bool:
    is_short = memory.mean_keys(job) <= _SHORT_ROW or job.operands.query_segments is not None
    pays = is_short and (_can_finish(job) or spares_padding(job))
    return (job.problem.config.deterministic or pays) and is_possible(job, splits)


def spares_padding(job: Job) -> bool:
    """Whether turns beat split dQ on short padded rows, though finish.cu must still run."""
    is_narrow = job.sizes.head_dim <= 64 and job.dtype.itemsize == 2
    return is_narrow and job.operands.key_lengths is not None


def add(builder: Builder, tiling: Tiling) -> None:
    """Adds what the turns need, after the summaries and before prepare.cu."""
    job, blocks = builder.job, ceil_div(builder.job.sizes.queries, tiling.block_q)
    # A DqTurns (common/gradients.h) for each block. With it, prepare.cu does not clear dQ's sum.
    builder.output("dq_turns", (job.sizes.heads, blocks, 4), np.uint32, "hrc")
    if job.operands.query_segments is not None:
        builder.output("ranges", (blocks, 2), np.int32, "rc")
        config = RangesConfig(block_q=tiling.block_q, block_kv=tiling.block_kv)
        warps = math.prod(job.sizes.batch) * blocks
        small_kernels.launch(builder, config, {"ranges": builder.tensor("ranges")}, warps=warps)


def finishes(job: Job, splits: int) -> bool:
    """Whether the last tile at each block writes the gradient itself."""
    return is_fixed(job, splits) and _can_finish(job)


def _can_finish(job: Job) -> bool:
    # A rounded strip must fit where its floats were. Only finish.cu finds the scale's gradient.
    is_rounded = job.dtype.itemsize == 2 and job.sizes.head_dim % 32 == 0
    return is_rounded and job.operands.scale is None and _all_see_keys(job)


def _all_see_keys(job: Job) -> bool:
    """Whether the shapes tell that every query sees a key, so that each block has a last tile."""
    operands, problem, sizes = job.operands, job.problem, job.sizes
    traced = operands.query_lengths, operands.key_lengths, operands.band, operands.query_offset
    left, right, offset = problem.window_left, problem.window_right, problem.query_offset
    first_sees = right is None or offset + right >= 0
    last_sees = left is None or offset + sizes.queries - left <= sizes.keys
    return all(x is None for x in traced) and first_sees and last_sees and job.band_width != 0
