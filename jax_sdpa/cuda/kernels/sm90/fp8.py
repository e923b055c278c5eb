"""When both products run in FP8, and the launches of sm90/fp8_values.cu and sm90/fp8_forward.cu."""

import dataclasses

from jax_sdpa.core.entry import Unsupported
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import summaries
from jax_sdpa.cuda.kernels.common.small_kernels import SmallConfig
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Map
from jax_sdpa.cuda.kernels.shared_memory import Array, SharedMemory
from jax_sdpa.cuda.kernels.sm90 import memory, query_launch, query_tilings, query_times
from jax_sdpa.cuda.kernels.sm90.query_config import QueryConfig, QueryTiles, QueryTiling
from jax_sdpa.cuda.kernels.tiling import ceil_div
from jax_sdpa.cuda.runtime.program import TensorMap

_HEAD_DIMS = (64, 128, 256)
_BLOCK_KV = 128  # a row of a transposed tile of values


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransposeConfig(SmallConfig):
    source = "sm90/fp8_values"
    features = ()
    block_kv: int = _BLOCK_KV


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fp8Config(QueryConfig):
    source = "sm90/fp8_forward"

    def shared_memory(self, job: Job) -> SharedMemory:
        transposed = memory.tile(job, job.sizes.value_dim, self.tiles.block_kv)
        return self.query_memory(job, values=Array(transposed, self.tiles.stages))


def _config(job: Job, tiling: QueryTiling) -> Fp8Config:
    # It needs no copiers: the transposed values have zeros for padding.
    tiles = QueryTiles.of(job, tiling, is_forward=True)
    return Fp8Config(threads=tiles.threads, tiles=tiles)


def _check(job: Job) -> None:
    sizes = job.sizes
    if not job.has_fp8_products:
        raise Unsupported("it is for float8_e4m3fn queries")
    if sizes.head_dim not in _HEAD_DIMS or sizes.value_dim != sizes.head_dim:
        raise Unsupported(f"it takes no head dims other than one of {_HEAD_DIMS}")
    if any(job.token_scales):
        raise Unsupported("it does not take a scale for each key or value")
    if job.has_few_rows:
        raise Unsupported("there are few queries")


def tilings(job: Job) -> list[QueryTiling]:
    """The tilings that fit, the default first. Three warpgroups hide more of the softmax."""
    _check(job)
    is_light = job.sizes.value_dim <= 128 and not job.has_lookups
    is_light &= job.problem.soft_cap is None
    offered = [
        query_tilings.deepest(job, block_q, _BLOCK_KV, pack, _config)
        for pack in query_tilings.packs(job)
        for block_q in ((192, 128) if is_light else (128,))
    ]

    times: dict[QueryTiling, float] = {}
    for tiling in filter(None, offered):
        block_time = (900 + 3.5 * job.sizes.value_dim) * (1.2 if tiling.block_q == 192 else 1)
        tile_time = (query_times.mean_blocks(job, tiling) + 1) * block_time
        times |= query_times.with_splits(job, tiling, tile_time, block_time)
    return sorted(times, key=times.__getitem__)


def add(builder: Builder, tiling: QueryTiling) -> None:
    """Adds the launches of a forward pass."""
    job, sizes = builder.job, builder.job.sizes
    rows = ceil_div(sizes.keys, _BLOCK_KV) * sizes.value_dim
    builder.output(
        "transposed", (sizes.key_heads, rows, _BLOCK_KV), job.operands.value.dtype, "hrc"
    )
    transposed = {"transposed": builder.tensor("transposed")}
    builder.launch(
        TransposeConfig(),
        transposed,
        ctas_per_multiprocessor=64,
        max_ctas=ceil_div(job.batch_heads * rows, TransposeConfig.threads),
    )
    summaries.add(builder)
    members = {**transposed, "value_map": Map(TensorMap("transposed", sizes.value_dim))}
    query_launch.add(builder, tiling, _config(job, tiling), members)
