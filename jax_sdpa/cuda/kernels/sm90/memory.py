"""What both Hopper passes know about shared memory and L2."""

import dataclasses

import numpy as np

from jax_sdpa.core.entry import Unsupported
from jax_sdpa.core.operands import Shaped
from jax_sdpa.cuda.kernels.common.mma_tiles import copy_tile, wgmma_tile
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.shared_memory import Type

# What may be live in L2 at once. Each half of its 50 MB keeps its own copy of what it reads.
L2_BYTES = 20 << 20
# Barriers and records, and the padding up to a tile's alignment.
RECORD_BYTES = 1024


def require_width(job: Job, *, is_wide: bool) -> None:
    """Raises Unsupported unless the heads are on that side of 256."""
    if job.is_wide != is_wide:
        raise Unsupported(f"it is for head dims {'above' if is_wide else 'up to'} 256")


def tile(job: Job, rows: int, columns: int) -> Type:
    """Of the queries' dtype, to which narrower keys and values are widened on their way in."""
    if job.copies:
        return copy_tile(job.copies, rows, columns)
    return wgmma_tile("QElement", job.operands.query.dtype, rows, columns)


def bias_tile(job: Job, rows: int, columns: int) -> Type:
    bias = job.operands.bias
    return wgmma_tile(
        "BiasElement", np.dtype(np.float32 if bias is None else bias.dtype), rows, columns
    )


def staged_store(job: Job, rows: int, columns: int) -> Type:
    """A strip of a result for each consumer warp."""
    size = wgmma_tile("OutElement", job.dtype, rows, columns).size
    return Type(
        f"StagedStore<OutElement, {columns}, {rows // 16}>", size, 1024, "sm90/staged_store.h"
    )


@dataclasses.dataclass(frozen=True, order=True)
class HeldColumns:
    """Those (sm90/tiles.h) of the two matmuls for scores."""

    held_columns: int
    held_value_columns: int

    @classmethod
    def within(cls, job: Job, registers: int, with_values: bool) -> "HeldColumns":
        """Narrow heads get none: their softmax sets the pace, not shared memory."""
        steps = max(registers, 0) // 4 * (job.sizes.head_dim > 64 and job.float_parts == 1)
        first = min(steps, job.sizes.head_dim // 16)
        second = min(steps - first, job.sizes.value_dim // 16) * with_values
        return cls(16 * first, 16 * second)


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
    if job.operands.selection is not None:
        return False
    mask, function = job.operands.mask, job.problem.mask_mod
    if function and {"q", "kv"} <= function.uses:
        return True
    if mask is not None and 1 not in mask.shape[-2:]:
        return True
    width = job.band_width
    return job.problem.window_right is not None and (width is None or 2 * width > job.sizes.keys)


def mean_keys(job: Job) -> float:
    """About how many keys a query sees."""
    keys = job.keys_seen()
    return keys - is_triangular(job) * min(job.sizes.queries, keys) / 2
