"""The launch that follows any family's backward pass when the bias needs its gradient."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from jax_sdpa.cuda.kernels.builder import Builder, batch_letters
from jax_sdpa.cuda.kernels.call import ELEMENT_TYPES
from jax_sdpa.cuda.kernels.common import gradients
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.shared_memory import FLOAT, Array, Overlay, SharedMemory, Struct
from jax_sdpa.cuda.kernels.sm80 import ctas, terms
from jax_sdpa.cuda.kernels.sm80.ctas import WarpTiling
from jax_sdpa.cuda.kernels.tiling import ceil_div


@dataclasses.dataclass(frozen=True, kw_only=True)
class BiasGradientConfig(terms.TermsConfig):
    source = "operand_gradients/bias"
    stages_bias: bool
    sum_pitch: int
    result: str = "float"  # the type that it writes

    @property
    def name(self) -> str:
        return "bias_gradient"

    def shared_memory(self, job: Job) -> SharedMemory:
        loop = Struct("LoopTiles", {"stages": self.stage_array(job), "bias": self.bias_tile(job)})
        sums = Array(FLOAT, self.block_q * self.sum_pitch)
        return SharedMemory(terms.RECORD_BYTES, both=Overlay({"loop": loop, "sums": sums}))


def _config(job: Job, tiling: WarpTiling) -> BiasGradientConfig:
    return BiasGradientConfig(
        block_q=tiling.block_q,
        block_kv=tiling.block_kv,
        stages=tiling.stages,
        stages_bias=ctas.has_aligned_bias(job),
        sum_pitch=tiling.block_kv + 4,  # keeps a warp's writes in different banks
    )


def tilings(job: Job) -> list[WarpTiling]:
    return terms.tilings(job, _config, most_queries=64 if job.problem.score_mod else 128)


def add(builder: Builder, tiling: WarpTiling) -> None:
    """Adds the launch and its result, "d_bias". The builder's summaries are transposed."""
    job, sizes = builder.job, builder.job.sizes
    shape = gradients.bias_shape(job)
    *batch, heads, queries, keys = shape
    tiles = _blocks_in(shape, tiling)
    count = _blocks_in((*sizes.batch, sizes.heads, sizes.queries, sizes.keys), tiling) // tiles
    parts = terms.parts(tiles, count, job.multiprocessors)
    is_final = parts == 1 and batch_letters(job).count("0") <= 1
    dtype = jnp.dtype(job.operands.bias.dtype if is_final else jnp.float32)
    builder.output("d_bias", (parts * heads, queries, keys), dtype, "hrc", batch)
    builder.finish_with("d_bias", functools.partial(_add_parts, heads))
    config = dataclasses.replace(_config(job, tiling), result=ELEMENT_TYPES[dtype.name])
    members = {
        **terms.members(builder, parts),
        "d_bias": builder.tensor("d_bias"),  # [part and head, query, key]
    }
    ctas.launch(builder, config, members, tiles * parts)


def _add_parts(heads: int, d_bias: jax.Array) -> jax.Array:
    return d_bias.reshape(*d_bias.shape[:-3], -1, heads, *d_bias.shape[-2:]).sum(-4)


def _blocks_in(shape: tuple[int, ...], tiling: WarpTiling) -> int:
    *outer, queries, keys = shape
    return math.prod(outer) * ceil_div(queries, tiling.block_q) * ceil_div(keys, tiling.block_kv)
