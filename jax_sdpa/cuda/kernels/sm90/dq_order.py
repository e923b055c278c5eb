"""When the tiles of fused dQ add to its sum in a fixed order (sm90/dq_turns.h).

That spares the clearing of the sum and often its conversion, but each tile must trail the one
before it. So it pays on short rows, and otherwise only serves `deterministic`.
"""

from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.sm90 import memory

_MOST_KEYS = 1 << 21  # so that a Turn (sm90/key_walk.h) can count their tiles
_SHORT_ROW = 512  # keys


def is_possible(job: Job) -> bool:
    """A tile must know from the band alone which others see a block."""
    skips_blocks = job.has_lookups or job.problem.mask_mod or job.operands.selection is not None
    return not skips_blocks and job.sizes.keys <= _MOST_KEYS


def is_fixed(job: Job) -> bool:
    is_worth_it = memory.mean_keys(job) <= _SHORT_ROW and _can_finish(job)
    return is_possible(job) and (is_worth_it or job.problem.config.deterministic)


def finishes(job: Job) -> bool:
    """Whether the last tile at each block writes the gradient itself."""
    return is_fixed(job) and _can_finish(job)


def _can_finish(job: Job) -> bool:
    # A rounded strip must fit where its floats were. Only finish.cu finds the scale's gradient.
    return job.sizes.head_dim % 32 == 0 and job.operands.scale is None and _all_see_keys(job)


def _all_see_keys(job: Job) -> bool:
    """Whether the shapes tell that every query sees a key, so that each block has a last tile."""
    operands, problem, sizes = job.operands, job.problem, job.sizes
    traced = operands.query_lengths, operands.key_lengths, operands.band, operands.query_offset
    left, right, offset = problem.window_left, problem.window_right, problem.query_offset
    first_sees = right is None or offset + right >= 0
    last_sees = left is None or offset + sizes.queries - left <= sizes.keys
    return all(x is None for x in traced) and first_sees and last_sees and job.band_width != 0
