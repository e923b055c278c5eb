"""The clamped starts of a ragged call, for the kernels that have no work list to find them."""

import jax.numpy as jnp

from jax_sdpa.core import ragged
from jax_sdpa.cuda.kernels.builder import Builder


def add(builder: Builder) -> None:
    if builder.job.sizes.is_ragged:
        starts, counts = ragged.rows_of(builder.job.operands)
        builder.table("row_starts", jnp.append(starts, starts[-1] + counts[-1]))
