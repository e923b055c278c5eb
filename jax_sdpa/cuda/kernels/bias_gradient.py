"""The launch that follows any family's backward pass when the bias needs its gradient."""

import functools
import math

import jax
import jax.numpy as jnp

from jax_sdpa.core.operands import Shaped
from jax_sdpa.cuda.kernels import terms
from jax_sdpa.cuda.kernels.builder import Builder, batch_letters
from jax_sdpa.cuda.kernels.call import ELEMENT_TYPES
from jax_sdpa.cuda.kernels.sm80 import ctas
from jax_sdpa.cuda.kernels.sm80.ctas import WarpTiling
from jax_sdpa.cuda.kernels.tiling import Job, ceil_div


def add(builder: Builder, stats_block: int) -> None:
    """Adds the launch and its result, "d_bias", which `collect` turns into the gradient.

    `stats_block` is the `query_block` of `helpers.add_prepare`. Summaries must be transposed.
    """
    job = builder.job
    sizes = job.sizes
    most_queries = 64 if job.problem.score_mod else 128
    tiling = terms.tiling_for(job, functools.partial(ctas.bias_bytes, job), most_queries)
    shape = _kernel_shape(job)
    *batch, heads, queries, keys = shape
    tiles = _blocks_in(shape, tiling)
    count = _blocks_in((*sizes.batch, sizes.heads, sizes.queries, sizes.keys), tiling) // tiles
    parts = terms.parts(tiles, count, job.multiprocessors)
    is_final = parts == 1 and batch_letters(job).count("0") <= 1
    dtype = jnp.dtype(job.operands.bias.dtype if is_final else jnp.float32)
    builder.output("d_bias", (parts * heads, queries, keys), dtype, "hrc", batch)
    ctas.launch(
        builder,
        "bias_gradient",
        tiling,
        {"kStages": tiling.stages, "Result": ELEMENT_TYPES[dtype.name]},
        {
            **terms.members(builder, parts, stats_block),
            "d_bias": builder.tensor("d_bias"),  # [part and head, query, key]
        },
        tiles=tiles * parts,
        shared_bytes=_shared_bytes(job, tiling),
    )


def collect(d_bias: jax.Array, bias: Shaped, mapped_axes: int) -> jax.Array:
    """The gradient of `bias`, from the parts that the kernel wrote."""
    rank = d_bias.ndim - 3
    d_bias = d_bias.reshape(*d_bias.shape[:rank], -1, *bias.shape[rank:])
    widened = [axis for axis in range(mapped_axes, rank) if d_bias.shape[axis] != bias.shape[axis]]
    return d_bias.sum((*widened, rank), keepdims=True).squeeze(rank).astype(bias.dtype)


def _kernel_shape(job: Job) -> tuple[int, ...]:
    """The bias's shape, but full on mapped axes, and on all merged axes if on one."""
    shape, batch = job.operands.bias.shape, job.sizes.batch
    full, merged = job.problem.mapped_axes, batch_letters(job).count("0")
    if full or math.prod(shape[:merged]) > 1:
        full = max(full, merged)
    return (*batch[:full], *shape[full:])


def _blocks_in(shape: tuple[int, ...], tiling: WarpTiling) -> int:
    *outer, queries, keys = shape
    return math.prod(outer) * ceil_div(queries, tiling.block_q) * ceil_div(keys, tiling.block_kv)


def _shared_bytes(job: Job, tiling: WarpTiling) -> int:
    sums = 4 * tiling.block_q * (tiling.block_kv + 4) + ctas.RECORD_BYTES
    return max(terms.loop_bytes(job, tiling) + ctas.bias_bytes(job, tiling), sums)
