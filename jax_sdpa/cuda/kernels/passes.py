"""The small kernels around a family's main ones: mask summaries, and a backward pass's two ends."""

import numpy as np

from jax_sdpa.cuda.kernels.builder import Builder, Constants
from jax_sdpa.cuda.kernels.tiling import ceil_div, round_up

# As in common/summary.h.
SEGMENT_CELL = 32
MASK_CELL = 64
STATS = 3  # as in common/gradients.h

# The tensors of `Gradients` (common/gradients.h), in order.
GRADIENT_TENSORS = (
    *("d_out", "d_lse", "d_query", "d_key", "d_value", "row_stats"),
    *("query_sum", "key_sum", "value_sum", "d_sinks", "d_scale", "magnitudes"),
)

# Features that a small kernel ignores are fixed, so that one variant serves many calls.
_PLAIN: Constants = {
    "BiasElement": "float",
    **dict.fromkeys(("kSegments", "kMask", "kBias", "kSoftCap", "kScaleFirst", "kDropout"), False),
    "kBand": False,
}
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
            builder.output(f"{side}_summary", (cells, 4), np.int32, "rc", ids.shape[:-1])
            warps += int(np.prod(ids.shape[:-1])) * cells
    if operands.mask is not None:
        *batch, heads, queries, keys = operands.mask.shape
        grid = (heads, ceil_div(queries, MASK_CELL), ceil_div(keys, MASK_CELL))
        builder.output("mask_summary", grid, np.uint8, "hrc", batch)
        rows, columns = (keys, queries) if transposed else (queries, keys)
        builder.output(mask_bits, (heads, rows, ceil_div(columns, 32)), np.uint32, "hrc", batch)
        warps += int(np.prod((*batch, *grid)))
    if warps:
        constants = {
            **_PLAIN,
            "Element": "bf16",
            "kHeadDim": 0,
            "kValueDim": 0,
            "kSegments": operands.query_segments is not None,
            "kMask": operands.mask is not None,
            "kTransposed": transposed and operands.mask is not None,
        }
        _launch(
            builder, "summarize", constants, warps, ("mask",), stand_ins={"mask_bits": mask_bits}
        )


def add_sum(builder: Builder, side: str, block: int, columns: int) -> None:
    """Adds the float32 sum of the "query", "key" or "value" gradient, for blocks of tokens.

    `columns` is the head dim, or more if the main kernel writes padding.
    """
    sizes = builder.job.sizes
    heads, tokens = (
        (sizes.heads, sizes.queries) if side == "query" else (sizes.key_heads, sizes.keys)
    )
    shape = (heads, round_up(tokens, block) // 16, 16 * columns)
    builder.output(f"{side}_sum", shape, np.float32, "hrc")


def add_prepare(builder: Builder, query_block: int) -> None:
    """Adds the kernel that writes the row stats and clears the sums added so far.

    `query_block` is a multiple of 16, and what the main kernel passes to `origin_of`.
    """
    sizes, operands = builder.job.sizes, builder.job.operands
    positions = round_up(sizes.queries, query_block)
    has_bias = operands.bias is not None
    builder.output("row_stats", (sizes.heads, STATS, positions), np.float32, "hrc")
    for name, operand in (("d_sinks", operands.sinks), ("d_scale", operands.scale)):
        if operand is not None:
            builder.output(name, (sizes.heads, positions), np.float32, "hr")
    if builder.job.dtype == np.float16:
        builder.zeros("magnitudes", (sizes.key_heads, 3), np.float32, "hc")
    constants = {**_PLAIN, "kBias": has_bias}
    _launch(builder, "prepare", constants, _strips(builder), GRADIENT_TENSORS, (query_block,))


def add_finish(builder: Builder, query_block: int, key_block: int) -> None:
    """Adds the kernel that turns the sums into gradients."""
    constants = {**_PLAIN, "kScaleFirst": builder.job.operands.scale is not None}
    blocks = (query_block, key_block)
    _launch(builder, "finish", constants, _strips(builder), GRADIENT_TENSORS, blocks)


def _strips(builder: Builder) -> int:
    sizes = builder.job.sizes
    return builder.job.streams * sizes.group * ceil_div(max(sizes.queries, sizes.keys), 16)


def _launch(
    builder: Builder,
    name: str,
    constants: Constants,
    warps: int,
    tensors: tuple[str, ...],
    scalars: tuple[int, ...] = (),
    stand_ins: dict[str, str] | None = None,
) -> None:
    builder.launch(
        name,
        f"common/{name}.cu",
        constants,
        threads=_THREADS,
        # Far more than fit at once, so that the hardware evens out the finish.
        blocks_per_multiprocessor=64,
        max_blocks=min(ceil_div(warps, _THREADS // 32), 1 << 20),
        tensors=tensors,
        stand_ins=stand_ins,
        scalars=scalars,
    )
