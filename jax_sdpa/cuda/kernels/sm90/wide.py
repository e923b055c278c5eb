"""Tilings and launches of the kernels for head dims above 256, in csrc/kernels/sm90/wide."""

import dataclasses

from jax_sdpa.cuda.kernels import helpers
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.sm90 import backward, backward_dq, memory, query_tiles
from jax_sdpa.cuda.kernels.sm90.key_tilings import KeyTiling
from jax_sdpa.cuda.kernels.sm90.query_tiles import QueryTiling
from jax_sdpa.cuda.kernels.tiling import Job, ceil_div, round_up

_BLOCK = 64
_PART_COLUMNS, _LATENT_PART_COLUMNS = 128, 192
# The weights that the leader hands over, and the records. Tiles of keys also have stats.
_QUERY_SIDE_BYTES, _KEY_SIDE_BYTES = 10 << 10, 12 << 10
_THREADS = 384
_STREAMED = {"kLatent": False, "kDelaysLastRun": False}


@dataclasses.dataclass(frozen=True)
class _Memory:
    """A CTA's shared memory: the rows that it holds, and as many parts as fit beside them."""

    job: Job
    held_dims: tuple[int, ...]
    other_bytes: int = _QUERY_SIDE_BYTES
    part_columns: int = _PART_COLUMNS
    together: int = 1  # parts that must lie side by side

    def _bytes(self, columns: int) -> int:
        return memory.tile_bytes(_BLOCK, columns, self.job.dtype)

    @property
    def _fixed_bytes(self) -> int:
        return sum(map(self._bytes, self.held_dims)) + self.other_bytes

    @property
    def stages(self) -> int:
        room = self.job.target.shared_bytes - self._fixed_bytes
        return room // (self.together * self._bytes(self.part_columns)) * self.together

    @property
    def size(self) -> int:
        return self._fixed_bytes + self.stages * self._bytes(self.part_columns)


def _is_latent(job: Job) -> bool:
    """Whether a block's keys serve as its values too. The sum takes whole runs of columns."""
    columns = max(round_up(job.sizes.value_dim, _PART_COLUMNS), 2 * _PART_COLUMNS)
    return job.is_latent and columns <= round_up(job.sizes.head_dim, 64)


def _forward_memory(job: Job) -> _Memory:
    dim = job.sizes.head_dim
    if not _is_latent(job):
        return _Memory(job, (dim,))
    parts = ceil_div(dim, _LATENT_PART_COLUMNS)
    return _Memory(job, (dim,), part_columns=_LATENT_PART_COLUMNS, together=parts)


def _query_tiling(room: _Memory, pack: int) -> QueryTiling:
    return QueryTiling(
        block_q=_BLOCK, block_kv=_BLOCK, stages=room.stages, pack=pack, query_stages=1
    )


def forward_tilings(job: Job) -> list[QueryTiling]:
    """The tilings, the default first."""
    block_time = (job.sizes.head_dim + job.sizes.value_dim) * 1.5
    tilings = []
    for pack in query_tiles.packs(job):
        whole = _query_tiling(_forward_memory(job), pack)
        tile_time = (query_tiles.mean_blocks(job, whole) + 2) * block_time
        times = query_tiles.with_splits(job, whole, tile_time, 2 * block_time)
        tilings += sorted(times, key=times.__getitem__)
    return tilings


def add_forward(builder: Builder, tiling: QueryTiling) -> None:
    """Adds the launches of a forward pass."""
    job = builder.job
    helpers.add_summaries(builder)
    constants = {"kLatent": _is_latent(job), "kSumColumns": job.sizes.value_dim}
    # A delay holds a block's memory longer, which pays only where several tiles read the keys.
    rows = job.sizes.group * (1 if job.sizes.is_ragged else job.sizes.queries)
    constants["kDelaysLastRun"] = _is_latent(job) and rows > _BLOCK
    own = query_tiles.Source("wide/forward", _THREADS, _forward_memory(job).size)
    query_tiles.launch(builder, "forward", tiling, constants, {}, source=own)


def backward_tilings(job: Job) -> list[KeyTiling]:
    """There is one. Its three kernels take eight matmuls a block between them."""
    return [KeyTiling(block_q=_BLOCK, block_kv=_BLOCK, fused_dq=False, key_stages=1)]


def add_backward(builder: Builder, tiling: KeyTiling) -> None:
    """Adds the launches of a backward pass."""
    job = builder.job
    dims = job.sizes.head_dim, job.sizes.value_dim
    helpers.add_summaries(builder, transposed=True)
    helpers.add_prepare(builder, _BLOCK)
    room = _Memory(job, dims)
    backward_dq.launch(
        builder,
        _query_tiling(room, query_tiles.largest_pack(job)),
        {"kStatsBlock": _BLOCK, **_STREAMED, "kSumColumns": dims[0]},
        query_tiles.Source("wide/backward_dq", _THREADS, room.size),
    )
    for with_dk in (False, True):
        room = _Memory(job, dims[: 1 + with_dk], _KEY_SIDE_BYTES)
        backward.launch(
            builder,
            "wide_backward_" + ("dk" if with_dk else "dv"),
            "wide/backward",
            dataclasses.replace(tiling, stages=room.stages),
            {
                "kWithDk": with_dk,
                "kWithDv": not with_dk,
                **_STREAMED,
                "kSumColumns": dims[not with_dk],
                "kStagedBias": False,
                "kProducerRegisters": 40,
            },
            {},
            room.size,
        )
