"""What a call's features cost in registers, which decides how large a tile may be."""

from typing import NamedTuple

import numpy as np

from jax_sdpa.cuda.kernels.job import Job

STEP = 16  # about what one feature takes
_SHORT_MOD, _LONG_MOD = 6, 12  # operations for each score


class Cost(NamedTuple):
    """Registers of one thread, roughly. The compile gate fails where they are too few."""

    scores: int  # while a block's dot products become probabilities
    slopes: int  # kept from then until dS, in the backward pass
    masking: int  # for the loads that mask a partial block
    addresses: int  # for loads of single elements, throughout
    producer: int  # in the Hopper warp that loads


def has_long_mod(job: Job) -> bool:
    """Whether a score_mod needs narrow blocks. Narrow heads leave room for one load a score."""
    mod = job.score_mod_cost
    loads = int(max(job.sizes.head_dim, job.sizes.value_dim) <= 64)
    return bool(mod and (mod.operations > _LONG_MOD or mod.loads > loads))


def cost(job: Job, *, stages_bias: bool) -> Cost:
    """`stages_bias` is whether a bias would come in tiles, and not element by element."""
    problem, has_bias = job.problem, job.operands.bias is not None
    reads_bias, has_cap = has_bias and not stages_bias, problem.soft_cap is not None
    # The hardware's tanh is too coarse for float16.
    exact_tanh = has_cap and (job.dtype == np.float16 or job.copies is not None)
    mod = job.score_mod_cost
    of_mod = 0
    if mod and (mod.loads or mod.operations > _SHORT_MOD):
        of_mod = STEP * (1 + has_long_mod(job))
    return Cost(
        scores=STEP * (reads_bias + (problem.dropout_rate > 0)) + STEP // 2 * exact_tanh + of_mod,
        slopes=STEP * (has_cap or bool(mod and mod.has_slope)),
        masking=STEP * job.has_lookups,
        addresses=2
        * STEP
        * (reads_bias or of_mod > 0 or (job.dtype == np.float32 and not job.copies)),
        producer=STEP * (job.has_lookups or job.has_mods or has_bias or len(job.sizes.batch) > 1),
    )
