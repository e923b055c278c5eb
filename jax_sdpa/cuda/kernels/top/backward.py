"""Plans and launches top/backward.cu."""

import dataclasses

import jax
import numpy as np

from jax_sdpa.core.entry import Unsupported
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import mma_tiles
from jax_sdpa.cuda.kernels.config import KernelConfig
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.shared_memory import FLOAT, Array, SharedMemory
from jax_sdpa.cuda.kernels.sm80 import ctas
from jax_sdpa.cuda.kernels.tiling import Tiling, round_up

_KEYS, _WARPS = 64, 4
_UNIT = 16 * _WARPS  # the warps share out dQ's columns


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientTiling(Tiling):
    """`block_q` is the heads of a list, with padding."""

    kernel = "top"


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientConfig(KernelConfig):
    source = "top/backward"
    threads: int = 32 * _WARPS
    block_q: int
    block_kv: int = _KEYS
    relu: bool

    def shared_memory(self, job: Job) -> SharedMemory:
        dim = job.sizes.head_dim
        return SharedMemory(
            64 + 3 * 8 * _KEYS,
            weights=Array(FLOAT, self.block_q),
            weight_sums=Array(FLOAT, _WARPS * self.block_q),
            queries=mma_tiles.tile("QElement", job.dtype, self.block_q, dim, _UNIT),
            stages=Array(mma_tiles.tile("QElement", job.dtype, _KEYS, dim, _UNIT), 2),
            slopes=mma_tiles.tile("QElement", job.dtype, _KEYS, self.block_q),
        )


def _config(job: Job) -> GradientConfig:
    return GradientConfig(block_q=round_up(job.sizes.group, 16), relu=job.problem.top_relu)


def tilings(job: Job) -> list[GradientTiling]:
    config, sizes = _config(job), job.sizes
    if config.block_q * round_up(sizes.head_dim, _UNIT) > 64 * 128:
        raise Unsupported(
            f"a list's {sizes.group} heads of head dim {sizes.head_dim} do not fit the registers"
        )
    return [GradientTiling(block_q=config.block_q, block_kv=_KEYS)] * config.fits(job)


def add(builder: Builder, tiling: GradientTiling) -> None:
    job, sizes = builder.job, builder.job.sizes
    for name in ("query", "head_weights"):
        builder.result(f"d_{name}", like=name)
    width = round_up(sizes.head_dim, _UNIT)
    builder.zeros("d_key", (sizes.keys, sizes.key_heads, width), np.float32, "rhc")

    def in_order(sums: jax.Array) -> jax.Array:
        """From that of common/row_sums.h."""
        pieces = sums.reshape(*sums.shape[:-1], -1, 4, 2, 2).swapaxes(-2, -3)
        return pieces.reshape(sums.shape).astype(job.dtype)

    builder.finish_with("d_key", in_order)
    members = {x: builder.tensor(x) for x in ("d_top_scores", "d_query", "d_key", "d_head_weights")}
    ctas.launch(builder, _config(job), members, job.batch_heads * sizes.queries)
