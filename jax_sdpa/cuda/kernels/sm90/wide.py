"""Tilings and launches of the kernels for head dims above 256, in csrc/kernels/sm90/wide."""

import dataclasses
from collections.abc import Callable

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import gradients, summaries
from jax_sdpa.cuda.kernels.config import KernelConfig
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.shared_memory import Array, Member, SharedMemory
from jax_sdpa.cuda.kernels.sm90 import (
    backward,
    backward_dq,
    memory,
    query_launch,
    query_tilings,
    query_times,
)
from jax_sdpa.cuda.kernels.sm90.key_config import KeyConfig, KeyTiling
from jax_sdpa.cuda.kernels.sm90.query_config import QueryConfig, QueryTiles, QueryTiling
from jax_sdpa.cuda.kernels.tiling import ceil_div, round_up

_BLOCK = 64
_PART_COLUMNS, _LATENT_PART_COLUMNS = 128, 192
# The weights that the leader hands over, and the other records. Tiles of keys also have stats.
_QUERY_RECORD_BYTES, _KEY_RECORD_BYTES = 10 << 10, 12 << 10
_LIST_BYTES = 1 << 10  # the gathered keys of two steps, or the larger tiles of shared prefixes
_THREADS = 384


@dataclasses.dataclass(frozen=True)
class Parts:
    """How blocks stream through shared memory (sm90/wide/products.h)."""

    sum_columns: int
    part_columns: int = _PART_COLUMNS
    latent: bool = False
    delays_last_run: bool = False

    def memory(self, job: Job, records: int, stages: int, **held: Member) -> SharedMemory:
        parts = Array(memory.tile(job, _BLOCK, self.part_columns), stages)
        return SharedMemory(records, **held, parts=parts)

    def most_stages(self, job: Job, without_parts: KernelConfig) -> int:
        """A latent block's parts must lie side by side."""
        together = ceil_div(job.sizes.head_dim, self.part_columns) if self.latent else 1
        room = job.target.shared_bytes - without_parts.shared_bytes(job)
        return room // (together * memory.tile(job, _BLOCK, self.part_columns).size) * together


def _held(job: Job, columns: int, is_there: bool = True) -> Array:
    return Array(memory.tile(job, _BLOCK, columns), is_there)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WideForwardConfig(QueryConfig):
    source = "sm90/wide/forward"
    threads: int = _THREADS
    parts: Parts
    keeps_weights: bool = False  # weights/kept.h

    @property
    def loads_values(self) -> bool:
        return not self.parts.latent

    def shared_memory(self, job: Job) -> SharedMemory:
        queries = _held(job, job.sizes.head_dim)
        gathers = job.operands.selection is not None or self.tiles.reads_prefixes
        records = _QUERY_RECORD_BYTES + gathers * _LIST_BYTES
        return self.parts.memory(job, records, self.tiles.stages, queries=queries)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WideDqConfig(QueryConfig):
    source = "sm90/wide/backward_dq"
    threads: int = _THREADS
    stats_block: int = _BLOCK
    parts: Parts

    def shared_memory(self, job: Job) -> SharedMemory:
        held = {"queries": _held(job, job.sizes.head_dim), "d_out": _held(job, job.sizes.value_dim)}
        return self.parts.memory(job, _QUERY_RECORD_BYTES, self.tiles.stages, **held)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WideKeyConfig(KeyConfig):
    source = "sm90/wide/backward"
    parts: Parts

    @property
    def name(self) -> str:
        return "sm90_wide_backward_" + ("dk" if self.with_dk else "dv")

    def shared_memory(self, job: Job) -> SharedMemory:
        keys, values = _held(job, job.sizes.head_dim), _held(job, job.sizes.value_dim, self.with_dk)
        return self.parts.memory(job, _KEY_RECORD_BYTES, self.stages, keys=keys, values=values)


def forward_config(job: Job, tiling: QueryTiling) -> WideForwardConfig:
    sizes, parts = job.sizes, Parts(job.sizes.value_dim)
    # Whether a block's keys serve as its values too. The sum takes whole runs of columns.
    columns = max(round_up(sizes.value_dim, _PART_COLUMNS), 2 * _PART_COLUMNS)
    if job.is_latent and columns <= round_up(sizes.head_dim, 64):
        # A delay holds a block's memory longer, which pays only where several tiles read the keys.
        delays = sizes.group * (1 if sizes.is_ragged else sizes.queries) > _BLOCK
        parts = Parts(sizes.value_dim, _LATENT_PART_COLUMNS, latent=True, delays_last_run=delays)
    tiles = QueryTiles.of(job, tiling, is_forward=True, has_copiers=True)
    return WideForwardConfig(tiles=tiles, parts=parts)


def _dq_config(job: Job, tiling: QueryTiling) -> WideDqConfig:
    return WideDqConfig(tiles=QueryTiles.of(job, tiling), parts=Parts(job.sizes.head_dim))


def deepest(
    job: Job, pack: int, config_of: Callable[[Job, QueryTiling], WideForwardConfig | WideDqConfig]
) -> QueryTiling:
    """The tiling with as many parts as fit beside the rows."""
    empty = QueryTiling(block_q=_BLOCK, block_kv=_BLOCK, stages=0, pack=pack, query_stages=1)
    config = config_of(job, empty)
    return dataclasses.replace(empty, stages=config.parts.most_stages(job, config))


def forward_tilings(job: Job) -> list[QueryTiling]:
    """The tilings, the default first."""
    memory.require_width(job, is_wide=True)
    wholes = (deepest(job, pack, forward_config) for pack in query_tilings.packs(job))
    return [tiling for whole in wholes for tiling in with_splits(job, whole)]


def with_splits(job: Job, whole: QueryTiling) -> list[QueryTiling]:
    """A forward tiling, and it with the splits worth trying, the fastest first."""
    block_time = (job.sizes.head_dim + job.sizes.value_dim) * 1.5
    tile_time = (query_times.mean_blocks(job, whole) + 2) * block_time
    times = query_times.with_splits(job, whole, tile_time, 2 * block_time)
    return sorted(times, key=times.__getitem__)


def add_forward(builder: Builder, tiling: QueryTiling) -> None:
    """Adds the launches of a forward pass."""
    summaries.add(builder)
    query_launch.add(builder, tiling, forward_config(builder.job, tiling), {})


def backward_tilings(job: Job) -> list[KeyTiling]:
    """There is one. Its three kernels take eight matmuls a block between them."""
    memory.require_width(job, is_wide=True)
    return [KeyTiling(block_q=_BLOCK, block_kv=_BLOCK, fused_dq=False, key_stages=1)]


def add_backward(builder: Builder, tiling: KeyTiling) -> None:
    """Adds the launches of a backward pass."""
    job = builder.job
    summaries.add(builder, transposed=True)
    gradients.add_prepare(builder, _BLOCK)
    of_dq = deepest(job, query_tilings.largest_pack(job), _dq_config)
    backward_dq.launch(builder, of_dq, _dq_config(job, of_dq))
    for with_dk in (False, True):
        config = WideKeyConfig(
            block_q=_BLOCK,
            block_kv=_BLOCK,
            stages=0,
            column_alignment=memory.column_alignment(job, job.operands.query_lengths, _BLOCK),
            with_dk=with_dk,
            with_dv=not with_dk,
            producer_registers=40,
            parts=Parts(job.sizes.head_dim if with_dk else job.sizes.value_dim),
        )
        config = dataclasses.replace(config, stages=config.parts.most_stages(job, config))
        backward.launch(builder, tiling, config, {})
