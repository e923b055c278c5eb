"""A selection whose lists are shared by many wide heads. The wide kernels gather its keys."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np

from jax_sdpa.core.entry import Unsupported
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.call import scales_first
from jax_sdpa.cuda.kernels.common import gradients
from jax_sdpa.cuda.kernels.config import KernelConfig
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.shared_memory import SharedMemory
from jax_sdpa.cuda.kernels.sm80 import ctas
from jax_sdpa.cuda.kernels.sm90 import memory, query_launch, wide
from jax_sdpa.cuda.kernels.sm90.query_config import QueryTiling
from jax_sdpa.cuda.kernels.sparse import lists
from jax_sdpa.cuda.kernels.tiling import round_up
from jax_sdpa.cuda.kernels.weights import kept

_BLOCK = 64
_LISTED = 0  # kListed (common/fragment.h)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenTiling(QueryTiling):
    regime = "tokens: many heads share a list of keys"
    list_tokens: int

    @property
    def tokens(self) -> int:
        return self.list_tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackwardConfig(KernelConfig):
    source = "sm90/wide/gathered_backward"
    threads: int = 256
    block_q: int = _BLOCK
    block_kv: int = _BLOCK
    pack: int
    used_rows: int
    splits_keys: bool = False

    def shared_memory(self, job: Job) -> SharedMemory:
        widths = {
            "queries": job.sizes.head_dim,
            "d_out": job.sizes.value_dim,
            "keys": job.sizes.head_dim,
            "p": _BLOCK,
            "ds": _BLOCK,
        }
        tiles = {name: memory.tile(job, _BLOCK, columns) for name, columns in widths.items()}
        return SharedMemory(2 * memory.RECORD_BYTES, **tiles)


def _tiling(job: Job) -> TokenTiling:
    memory.require_width(job, is_wide=True)
    tokens, pack = lists.sharers(job, _BLOCK)
    return TokenTiling(
        block_q=_BLOCK, block_kv=_BLOCK, stages=0, pack=pack, query_stages=1, list_tokens=tokens
    )


def _forward_config(job: Job, tiling: QueryTiling) -> wide.WideForwardConfig:
    config = wide.forward_config(job, tiling)
    tiles = dataclasses.replace(
        config.tiles,
        column_alignment=_LISTED,
        piece_rows=0,
        copies_keys=True,
        producer_registers=40,
    )
    parts = dataclasses.replace(config.parts, delays_last_run=False)
    return dataclasses.replace(
        config, tiles=tiles, parts=parts, keeps_weights=job.problem.keeps_weights
    )


def forward_tilings(job: Job) -> list[QueryTiling]:
    """The tilings, the default first."""
    tiling = _tiling(job)
    config = _forward_config(job, tiling)
    whole = dataclasses.replace(tiling, stages=config.parts.most_stages(job, config))
    return wide.with_splits(job, whole)


def add_forward(builder: Builder, tiling: QueryTiling) -> None:
    job = builder.job
    if not job.problem.keeps_weights:
        return query_launch.add(builder, tiling, _forward_config(job, tiling), {})
    if len(kept.rounds(job, tiling)) > 1:  # a round's tickets are whole tiles
        tiling = dataclasses.replace(tiling, splits=1)
    config = _forward_config(job, tiling)
    return kept.add(builder, tiling, functools.partial(query_launch.add, builder, tiling, config))


def backward_tilings(job: Job) -> list[QueryTiling]:
    tiling = _tiling(job)
    if not job.is_latent or job.sizes.head_dim <= 256:
        raise Unsupported("it is for values that are the first columns of wide keys")
    if scales_first(job):
        raise Unsupported("it needs a positive scale that is known while tracing")
    return [tiling]


def add_backward(builder: Builder, tiling: QueryTiling) -> None:
    """Adds the launches of a backward pass."""
    job = builder.job
    gradients.add_sum(builder, "key", 16, round_up(job.sizes.head_dim, _BLOCK))
    gradients.add_prepare(builder, 1)
    lists.add(builder)
    members = {
        "schedule": lists.schedule(job, tiling),
        "gradients": gradients.struct(builder, "d_out", "d_query", "d_scale", "key_sum"),
        "phase": builder.scratch("phase", (1,), np.uint32, "c"),
        "phase_share": np.uint32((2**32 - 1) // job.multiprocessors),
    }
    config = BackwardConfig(pack=tiling.pack, used_rows=tiling.used_rows)
    ctas.launch(builder, config, members, tiling.query_tiles(job))
    gradients.add_finish(builder, 1, 16, shifts_keys=False)
    # The values only stand for a shape.
    builder.output("d_value", job.operands.value.shape[-3:], job.dtype, "rhc")
    builder.finish_with("d_value", jnp.zeros_like)
