"""What both Hopper passes know about shared memory and L2."""

import numpy as np

from jax_sdpa.core.operands import Shaped
from jax_sdpa.cuda.kernels.tiling import Job, ceil_div

# What may be live in L2 at once. Each half of its 50 MB keeps its own copy of what it reads.
L2_BYTES = 20 << 20
# Barriers and records, and the padding up to a tile's alignment.
RECORD_BYTES = 1024


def tile_bytes(rows: int, columns: int, dtype: np.dtype) -> int:
    """The size of a SharedTile (sm90/tiles.h)."""
    return ceil_div(columns * dtype.itemsize, 128) * rows * 128


def held_columns(job: Job, registers: int, with_values: bool) -> dict[str, int]:
    """The HeldColumns (sm90/tiles.h) of the two matmuls for scores that fit so many registers.

    Narrow heads get none: their softmax sets the pace, not shared memory.
    """
    steps = max(registers, 0) // 4 * (job.sizes.head_dim > 64)
    first = min(steps, job.sizes.head_dim // 16)
    second = min(steps - first, job.sizes.value_dim // 16) * with_values
    return {"kHeldColumns": 16 * first, "kHeldValueColumns": 16 * second}


def can_stage_bias(job: Job) -> bool:
    """Whether TMA can load tiles of the bias: they must start on 16 bytes, and hold no padding."""
    operands, sizes = job.operands, job.sizes
    return (
        operands.bias is not None
        and operands.bias.dtype.itemsize == 2
        and operands.bias.shape[-2:] == (sizes.queries, sizes.keys)
        and sizes.keys % 8 == 0
        and not (job.widens_keys or job.is_wide)
        and operands.query_lengths is None
        and operands.key_lengths is None
    )


def column_alignment(job: Job, lengths: Shaped, block: int) -> int:
    """What mods may take each block's first column to be a multiple of. Lengths shift blocks."""
    return block & -block if job.has_mods and lengths is None else 1


def is_triangular(job: Job) -> bool:
    """Whether later queries are likely to see more keys. Masks are often causal ones."""
    mask, function = job.operands.mask, job.problem.mask_mod
    if function and {"q", "kv"} <= function.uses:
        return True
    if mask is not None and 1 not in mask.shape[-2:]:
        return True
    width = job.band_width
    return job.problem.window_right is not None and (width is None or 2 * width > job.sizes.keys)
