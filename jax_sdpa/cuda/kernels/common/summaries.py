"""The launch of common/summarize.cu, before a pass that has segment ids or a mask."""

import dataclasses
import math

import numpy as np

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.call import MASK_CELL, SEGMENT_CELL
from jax_sdpa.cuda.kernels.common import small_kernels
from jax_sdpa.cuda.kernels.tiling import ceil_div


@dataclasses.dataclass(frozen=True, kw_only=True)
class SummarizeConfig(small_kernels.SmallConfig):
    source = "common/summarize"
    features = ("query_segments", "key_segments", "long_segments", "mask")
    reads_vectors = False
    transposed: bool


def add(builder: Builder, *, transposed: bool = False, mask_bits: str = "mask_bits") -> None:
    """Adds what Visibility reads about segment ids and the mask, if the call has either.

    `transposed` is the orientation of the Fragments that the later kernels mask, and `mask_bits`
    names the buffer that has it.
    """
    operands = builder.job.operands
    warps = 0
    for side, ids in (("query", operands.query_segments), ("key", operands.key_segments)):
        if ids is not None:
            cells = ceil_div(ids.shape[-1], SEGMENT_CELL)
            cells += builder.job.has_long_segments * ceil_div(cells, SEGMENT_CELL)
            builder.output(f"{side}_summary", (cells, 4), np.int32, "rc", ids.shape[:-1])
            warps += math.prod(ids.shape[:-1]) * cells
    if operands.mask is not None:
        *batch, heads, queries, keys = operands.mask.shape
        grid = (heads, ceil_div(queries, MASK_CELL), ceil_div(keys, MASK_CELL))
        builder.output("mask_summary", grid, np.uint8, "hrc", batch)
        rows, columns = (keys, queries) if transposed else (queries, keys)
        builder.output(mask_bits, (heads, rows, ceil_div(columns, 32)), np.uint32, "hrc", batch)
        warps += math.prod((*batch, *grid))
    if warps:
        config = SummarizeConfig(transposed=transposed and operands.mask is not None)
        small_kernels.launch(builder, config, {}, warps=warps, mask_bits=mask_bits)
