"""The two ends of every backward pass, common/prepare.cu and common/finish.cu, with buffers."""

import dataclasses
import functools
import math
from collections.abc import Collection

import jax.numpy as jnp
import numpy as np

from jax_sdpa.core.operands import DIFFERENTIABLE, SPECS
from jax_sdpa.cuda.kernels.builder import Builder, batch_letters
from jax_sdpa.cuda.kernels.common import small_kernels
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Struct, Tensor, divisor
from jax_sdpa.cuda.kernels.tiling import ceil_div, round_up

STATS = 3  # for each query; common/prepare.cu asserts it
STAT_TERM_BYTES = 16
SUMS = ("query_sum", "key_sum", "value_sum")
# The operands with no token axis. The kernels give each row's part of their gradients.
PER_ROW = tuple(name for name in DIFFERENTIABLE if set(SPECS[name].axes) <= {"N"})
PER_ROW_GRADIENTS = tuple(f"d_{name}" for name in PER_ROW)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrepareConfig(small_kernels.SmallConfig):
    source = "common/prepare"
    features = ("huge_logits", "out_error", "head_ranges")
    stats: int = STATS
    with_delta: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class FinishConfig(small_kernels.SmallConfig):
    source = "common/finish"
    features = ("scale_first", "head_ranges")
    gathered: bool


def struct(builder: Builder, *names: str, without: Collection[str] = ()) -> Struct:
    """The struct `Gradients` (common/gradients.h): what prepare.cu wrote, and these buffers."""
    prepared = ("row_stats", "stat_terms", "far_row", "magnitudes", "dq_turns")
    tensors = {x: builder.tensor(x) for x in (*prepared, *names)}
    return Struct("Gradients", tensors | dict.fromkeys(without, Tensor(None)))


def add_sum(builder: Builder, side: str, block: int, columns: int, parts: int = 1) -> None:
    """Adds the float32 sum of the "query", "key" or "value" gradient, for blocks of tokens.

    `columns` is the head dim, or more if the main kernel writes padding. Each head may have
    several `parts`, which finish.cu adds up in order.
    """
    tokens, heads, _ = map(builder.job.sizes.length, SPECS[side].axes)
    shape = (heads * parts, round_up(tokens, block) // 16, 16 * columns)
    builder.output(f"{side}_sum", shape, np.float32, "hrc")


def add_stat_terms(builder: Builder, query_block: int) -> None:
    """Adds the buffer that makes prepare.cu write StatTerms (common/gradients.h) too."""
    sizes = builder.job.sizes
    shape = (sizes.heads, round_up(sizes.queries, query_block) // 16, 16 * STAT_TERM_BYTES // 4)
    builder.output("stat_terms", shape, np.float32, "hrc")


def add_prepare(builder: Builder, query_block: int, lead: int | None = None) -> None:
    """Adds the kernel that writes the row stats and clears the sums added so far.

    `query_block` is 1 or a multiple of 16, and what the main kernel passes to `origin_of`. With a
    `lead` it clears only so many heads of dQ's sum, and sets up sm90/dq_clearing.h for the others.
    """
    job, sizes = builder.job, builder.job.sizes
    builder.stats_block, positions = query_block, round_up(sizes.queries, max(query_block, 16))
    builder.output("row_stats", (sizes.heads, positions // 16, 16 * STATS), np.float32, "hrc")
    builder.scratch("far_row", (2,), np.uint32, "c")
    with_delta = "d_out" in builder.buffers
    for name, gradient in zip(PER_ROW, PER_ROW_GRADIENTS, strict=True):
        if with_delta and getattr(job.operands, name) is not None:
            builder.output(gradient, (sizes.heads, positions), np.float32, "hr")
            axes = -1 if "N" in SPECS[name].axes else (-2, -1)
            builder.finish_with(gradient, functools.partial(jnp.sum, axis=axes))
    if with_delta and job.dtype == np.float16:
        builder.zeros("magnitudes", (sizes.key_heads, 3), np.float32, "hc")
    takes_turns = "dq_turns" in builder.buffers
    members = {
        "gradients": struct(builder, "d_out", "d_residual", *SUMS, *PER_ROW_GRADIENTS),
        "query_block": query_block,
        "cleared_heads": 0 if takes_turns else lead or job.batch_heads * sizes.group,
        "cleared_parts": builder.tensor("cleared_parts"),
        "tile_queue": builder.tile_queue() if lead or takes_turns else Tensor(None),
    }
    warps = ceil_div(_strips(builder), 1 if with_delta else 2)
    small_kernels.launch(builder, PrepareConfig(with_delta=with_delta), members, warps=warps)


def add_finish(
    builder: Builder,
    query_block: int,
    key_block: int,
    *,
    shifts_keys: bool = True,
    with_dq: bool = True,
) -> None:
    """Adds the kernel that turns the sums into gradients.

    Unless `shifts_keys`, blocks of keys start at 0 whatever the live length. A `query_block` of 1
    is for gathered tokens, whose sums are those of common/row_sums.h.
    """
    names = "d_query", "d_key", "d_value", *SUMS, *PER_ROW_GRADIENTS
    key_sum = builder.buffers.get("key_sum")
    heads = builder.job.sizes.key_heads
    members = {
        "gradients": struct(builder, *names, without=() if with_dq else ("query_sum",)),
        "key_parts": divisor(key_sum.shape[-3] // heads if key_sum and "h" in key_sum.axes else 1),
        "query_block": query_block,
        "key_block": key_block if shifts_keys else 1,
        "key_strips": round_up(builder.job.sizes.keys, key_block) // 16,
    }
    small_kernels.launch(
        builder, FinishConfig(gathered=query_block == 1), members, warps=_strips(builder)
    )


def bias_shape(job: Job) -> tuple[int, ...]:
    """Of the bias's gradient: full on mapped axes, and on all merged axes if on one."""
    shape, batch = job.operands.bias.shape, job.sizes.batch
    full, merged = job.problem.mapped_axes, batch_letters(job).count("0")
    if full or math.prod(shape[:merged]) > 1:
        full = max(full, merged)
    return (*batch[:full], *shape[full:])


def _strips(builder: Builder) -> int:
    sizes = builder.job.sizes
    return builder.job.batch_heads * sizes.group * ceil_div(max(sizes.queries, sizes.keys), 16)
