"""What a call's features cost in registers, which decides how large a tile may be."""

from typing import NamedTuple

import numpy as np

from jax_sdpa.cuda.kernels.tiling import Job

STEP = 16  # about what one feature takes


class Cost(NamedTuple):
    """Registers of one thread, roughly. The compile gate fails where they are too few."""

    scores: int  # while a block's dot products become probabilities
    slopes: int  # kept from then until dS, in the backward pass
    masking: int  # for the loads that mask a partial block
    addresses: int  # for loads of single elements, throughout
    producer: int  # in the Hopper warp that loads


def cost(job: Job, *, stages_bias: bool) -> Cost:
    """`stages_bias` is whether a bias would come in tiles, and not element by element."""
    problem, has_bias = job.problem, job.operands.bias is not None
    reads_bias, has_cap = has_bias and not stages_bias, problem.soft_cap is not None
    # The hardware's tanh is too coarse for float16.
    exact_tanh = has_cap and job.dtype == np.float16
    return Cost(
        scores=STEP * (reads_bias + (problem.dropout_rate > 0)) + STEP // 2 * exact_tanh,
        slopes=STEP * has_cap,
        masking=STEP * job.has_lookups,
        addresses=2 * STEP * (reads_bias or job.dtype == np.float32),
        producer=STEP * (job.has_lookups or has_bias or len(job.sizes.batch) > 1),
    )
