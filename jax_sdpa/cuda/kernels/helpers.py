"""The small kernels around a family's main ones: mask summaries, and a backward pass's two ends."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from jax_sdpa.core.operands import DIFFERENTIABLE, SPECS
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.call import MASK_CELL, SEGMENT_CELL, Constants
from jax_sdpa.cuda.kernels.params import Struct, Tensor, Value
from jax_sdpa.cuda.kernels.tiling import ceil_div, round_up

STATS = 3  # for each query; common/gradients.h asserts it
STAT_TERM_BYTES = 16
SUMS = ("query_sum", "key_sum", "value_sum")
# The operands with no token axis. The kernels give each row's part of their gradients.
PER_ROW = tuple(name for name in DIFFERENTIABLE if set(SPECS[name].axes) <= {"N"})
PER_ROW_GRADIENTS = tuple(f"d_{name}" for name in PER_ROW)

_THREADS = 256


def add_summaries(
    builder: Builder, *, transposed: bool = False, mask_bits: str = "mask_bits"
) -> None:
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
        constants: Constants = {
            **dict.fromkeys(("QElement", "KVElement", "OutElement"), "bf16"),
            **dict.fromkeys(("kHeadDim", "kValueDim"), 0),
            "kTransposed": transposed and operands.mask is not None,
        }
        features = ("query_segments", "key_segments", "long_segments", "mask")
        launch(builder, "summarize", warps, features, {}, constants, mask_bits)


def gradients(builder: Builder, *names: str) -> Struct:
    """The struct `Gradients` (common/gradients.h): what prepare.cu wrote, and these buffers."""
    prepared = ("row_stats", "stat_terms", "far_row", "magnitudes")
    return Struct("Gradients", {x: builder.tensor(x) for x in (*prepared, *names)})


def add_sum(builder: Builder, side: str, block: int, columns: int) -> None:
    """Adds the float32 sum of the "query", "key" or "value" gradient, for blocks of tokens.

    `columns` is the head dim, or more if the main kernel writes padding.
    """
    tokens, heads, _ = map(builder.job.sizes.length, SPECS[side].axes)
    shape = (heads, round_up(tokens, block) // 16, 16 * columns)
    builder.output(f"{side}_sum", shape, np.float32, "hrc")


def add_stat_terms(builder: Builder, query_block: int) -> None:
    """Adds the buffer that makes prepare.cu write StatTerms (common/gradients.h) too."""
    sizes = builder.job.sizes
    shape = (sizes.heads, round_up(sizes.queries, query_block) // 16, 16 * STAT_TERM_BYTES // 4)
    builder.output("stat_terms", shape, np.float32, "hrc")


def add_prepare(builder: Builder, query_block: int, lead: int | None = None) -> None:
    """Adds the kernel that writes the row stats and clears the sums added so far.

    `query_block` is a multiple of 16, and what the main kernel passes to `origin_of`. With a `lead`
    it clears only so many heads of dQ's sum, and sets up sm90/dq_clearing.h for the others.
    """
    job, sizes = builder.job, builder.job.sizes
    positions = round_up(sizes.queries, query_block)
    builder.output("row_stats", (sizes.heads, positions // 16, 16 * STATS), np.float32, "hrc")
    builder.scratch("far_row", (2,), np.uint32, "c")
    for name, gradient in zip(PER_ROW, PER_ROW_GRADIENTS, strict=True):
        if getattr(job.operands, name) is not None:
            builder.output(gradient, (sizes.heads, positions), np.float32, "hr")
    if job.dtype == np.float16:
        builder.zeros("magnitudes", (sizes.key_heads, 3), np.float32, "hc")
    members = {
        "gradients": gradients(builder, "d_out", "d_residual", *SUMS, *PER_ROW_GRADIENTS),
        "query_block": query_block,
        "cleared_heads": lead or job.streams * sizes.group,
        "cleared_parts": builder.tensor("cleared_parts"),
        "tile_queue": builder.tile_queue() if lead else Tensor(None),
    }
    constants: Constants = {"kPlannedStats": STATS}
    launch(builder, "prepare", _strips(builder), ("huge_logits", "out_error"), members, constants)


def add_finish(
    builder: Builder, query_block: int, key_block: int, *, shifts_keys: bool = True
) -> None:
    """Adds the kernel that turns the sums into gradients.

    Unless `shifts_keys`, blocks of keys start at 0 whatever the live length.
    """
    members = {
        "gradients": gradients(builder, "d_query", "d_key", "d_value", *SUMS, *PER_ROW_GRADIENTS),
        "query_block": query_block,
        "key_block": key_block if shifts_keys else 1,
        "key_strips": round_up(builder.job.sizes.keys, key_block) // 16,
    }
    launch(builder, "finish", _strips(builder), ("scale_first",), members)


def _strips(builder: Builder) -> int:
    sizes = builder.job.sizes
    return builder.job.streams * sizes.group * ceil_div(max(sizes.queries, sizes.keys), 16)


def launch(
    builder: Builder,
    name: str,
    warps: int,
    features: Collection[str],
    members: Mapping[str, Value],
    constants: Constants | None = None,
    mask_bits: str = "mask_bits",
) -> None:
    """Adds a launch of common/`name`.cu that has work for so many warps."""
    builder.launch(
        name,
        f"common/{name}.cu",
        constants or {},
        members,
        threads=_THREADS,
        # Far more than fit at once, so that the hardware evens out the finish.
        ctas_per_multiprocessor=64,
        max_ctas=min(ceil_div(warps, _THREADS // 32), 1 << 20),
        features=features,
        mask_bits=mask_bits,
    )
