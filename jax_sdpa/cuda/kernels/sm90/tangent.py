"""The tiling and the launch of sm90/tangent.cu."""

import dataclasses
import itertools

from jax_sdpa.core.operands import DIFFERENTIABLE
from jax_sdpa.cuda.kernels import registers
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import summaries
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Map, Struct
from jax_sdpa.cuda.kernels.shared_memory import Array, SharedMemory
from jax_sdpa.cuda.kernels.sm90 import memory, query_launch, query_tilings
from jax_sdpa.cuda.kernels.sm90.query_config import QueryConfig, QueryTiles, QueryTiling
from jax_sdpa.cuda.kernels.tiling import round_up
from jax_sdpa.cuda.runtime.program import TensorMap


@dataclasses.dataclass(frozen=True, kw_only=True)
class TangentConfig(QueryConfig):
    source = "sm90/tangent"
    bias_tangent: bool = False
    scale_tangent: bool = False

    def shared_memory(self, job: Job) -> SharedMemory:
        tiles, dim, value_dim = self.tiles, job.sizes.head_dim, job.sizes.value_dim
        return self.query_memory(
            job,
            query_tangents=Array(memory.tile(job, tiles.block_q, dim), tiles.query_stages),
            key_tangents=Array(memory.tile(job, tiles.block_kv, dim), tiles.stages),
            value_tangents=Array(memory.tile(job, tiles.block_kv, value_dim), tiles.stages),
        )


def _config(job: Job, tiling: QueryTiling) -> TangentConfig:
    tiles = QueryTiles.of(job, tiling, may_stage_bias=False)
    return TangentConfig(threads=tiles.threads, tiles=tiles)


def tilings(job: Job) -> list[QueryTiling]:
    """The tallest and then widest tile that fits. Tangents double what shared memory holds."""
    memory.require_width(job, is_wide=False)
    cost = registers.cost(job, stages_bias=False)
    room = (
        196
        - round_up(job.sizes.value_dim, 16) // 2
        - (cost.scores + cost.slopes + cost.masking + cost.addresses)
    )
    # S and S' in float32, and P and W in 16 bits for each part.
    parts = job.float_parts
    widest = min(max((room - 32 * (parts > 1)) * 2 // (2 + parts) // 16 * 16, 32), 128)
    shapes = [(rows, keys) for rows in (128, 64) for keys in range(widest, 16, -16)]
    pack = query_tilings.largest_pack(job)
    offered = (query_tilings.deepest(job, *x, pack, _config) for x in (*shapes, (64, 16)))
    return list(itertools.islice(filter(None, offered), 1))


def add(builder: Builder, tiling: QueryTiling) -> None:
    """Adds the launches. The buffers of tangents are named like "query_tangent"."""
    summaries.add(builder)
    tangents = {x: builder.tensor(f"{x}_tangent") for x in (*DIFFERENTIABLE, "out", "residual")}
    config = dataclasses.replace(
        _config(builder.job, tiling),
        bias_tangent="bias_tangent" in builder.buffers,
        scale_tangent="scale_tangent" in builder.buffers,
    )
    query_launch.add(
        builder,
        tiling,
        config,
        {
            "query_tangent_map": Map(TensorMap("query_tangent", tiling.tokens, tiling.pack)),
            "key_tangent_map": Map(TensorMap("key_tangent", tiling.block_kv)),
            "value_tangent_map": Map(TensorMap("value_tangent", tiling.block_kv)),
            "tangents": Struct("Tangents", tangents),
        },
    )
