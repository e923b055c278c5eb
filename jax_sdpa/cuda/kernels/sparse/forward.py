"""Plans and launches sparse/by_query.cu, and sparse/by_key.cu with its merge."""

import dataclasses

import numpy as np

from jax_sdpa.core.entry import Unsupported
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import mma_tiles, small_kernels, splits
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.shared_memory import Array, SharedMemory
from jax_sdpa.cuda.kernels.sm80 import ctas
from jax_sdpa.cuda.kernels.sparse import inverted, lists
from jax_sdpa.cuda.kernels.sparse.inverted import Inversion, RunTiling
from jax_sdpa.cuda.kernels.sparse.lists import ListTiling
from jax_sdpa.cuda.kernels.tiling import ceil_div, ceil_power_of_two

_PART_BYTES = 1 << 30  # of scratch, for the parts of one launch
_CHUNKS_AT_ONCE = 16  # of 16 bytes, that a lane of the merge has on their way
_BUSY_WARPS = 8  # on a multiprocessor
_LEAST_STEPS = 2  # in a part of a split tile


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForwardConfig(ctas.WarpConfig):
    pack: int
    output: mma_tiles.OutputColumns
    latent: bool
    wgmma: bool

    def memory(self, job: Job, *, by_key: bool) -> SharedMemory:
        queries = mma_tiles.vectors(job, self.block_q, wgmma=self.wgmma)
        return SharedMemory(
            lists.record_bytes(self.block_q, self.block_kv, by_key=by_key),
            queries=Array(queries, 1 + by_key),
            stages=Array(mma_tiles.stage(job, self.block_kv, wgmma=self.wgmma), 2 - by_key),
        )

    def fits_registers(self, job: Job) -> bool:
        return (self.output.own_columns + self.block_kv) // 2 <= ctas.accumulators(job)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ByQueryConfig(ForwardConfig):
    source = "sparse/by_query"
    used_rows: int
    splits_keys: bool

    def shared_memory(self, job: Job) -> SharedMemory:
        return self.memory(job, by_key=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ByKeyConfig(ForwardConfig):
    source = "sparse/by_key"
    bucket: str = "u32"
    whole_runs: bool = False

    def shared_memory(self, job: Job) -> SharedMemory:
        return self.memory(job, by_key=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MergeConfig(small_kernels.SmallConfig):
    source = "sparse/merge"
    features = ("selection", "page_table", "band", "dropout_seeds", "out_error", "max_logit")
    threads: int = 128
    pack: int
    parts_at_once: int


def _shared_fields(job: Job, tiling: ListTiling | RunTiling) -> dict:  # type: ignore[type-arg]
    names = ("threads", "block_q", "block_kv", "pack")
    own = {"output": mma_tiles.OutputColumns.of(job), "latent": mma_tiles.shares_keys(job)}
    in_warpgroups = tiling.threads == 2 * tiling.block_q and tiling.block_q % 64 == 0
    own["wgmma"] = (
        in_warpgroups and mma_tiles.has_wgmma(job) and not job.problem.config.batch_invariant
    )
    return {name: getattr(tiling, name) for name in names} | own


def _by_query_config(job: Job, tiling: ListTiling) -> ByQueryConfig:
    is_split = tiling.parts_per_tile(job) > 1
    return ByQueryConfig(
        **_shared_fields(job, tiling), used_rows=tiling.used_rows, splits_keys=is_split
    )


def by_query_tilings(job: Job) -> list[ListTiling]:
    """The tilings that fit, the one expected to be fastest first."""
    column_parts, fitting = mma_tiles.OutputColumns.of(job).column_parts, []
    widths = (64, 32, 16)
    if job.problem.config.batch_invariant:  # a row's bits depend on it
        widths = (16 if job.is_wide or job.dtype.itemsize > 2 else 32,)  # type: ignore[assignment]
    for tokens, pack in dict.fromkeys(
        lists.sharers(job, most // column_parts) for most in (128, 64, 32)
    ):
        block_q = ceil_power_of_two(max(tokens * pack, 16))
        for block_kv in widths:
            tiling = ListTiling(
                block_q=block_q,
                block_kv=block_kv,
                pack=pack,
                tokens=tokens,
                threads=2 * block_q * column_parts,
            )
            config = _by_query_config(job, tiling)
            if block_kv <= tiling.threads and config.fits(job) and config.fits_registers(job):
                fitting.append(dataclasses.replace(tiling, splits=_splits(job, tiling)))

    def merit(tiling: ListTiling) -> tuple[int, ...]:
        is_busy = ctas.is_busy(job, _by_query_config(job, tiling))
        return (
            tiling.used_rows,
            tiling.block_kv >= 32,
            is_busy,
            tiling.block_kv if is_busy else -tiling.block_kv,
        )

    return sorted(fitting, key=merit, reverse=True)


def _splits(job: Job, tiling: ListTiling) -> int:
    """As many as fill the card."""
    if not job.may_split or job.problem.config.num_splits:
        return job.problem.config.num_splits or 1
    warps = tiling.query_tiles(job) * tiling.threads // 32
    most = ceil_div(job.keys_seen(), tiling.block_kv) // _LEAST_STEPS
    return max(min(_BUSY_WARPS * job.multiprocessors // warps, most), 1)


def add_by_query(builder: Builder, tiling: ListTiling) -> None:
    job, tiles = builder.job, tiling.query_tiles(builder.job)
    schedule = lists.schedule(job, tiling)
    lists.add(builder)
    splits.add_scratch(builder, tiling, splits.most_parts(job, tiling, tiles))
    members = {"schedule": schedule, "partials": builder.tensor("partials")}
    ctas.launch(builder, _by_query_config(job, tiling), members, tiles * tiling.parts_per_tile(job))
    splits.add_merge(builder, tiling, tiling.used_rows, schedule)


def defers_to_by_query(job: Job) -> str | None:
    """A row's part costs as much as a key, and its query half as much."""
    if 2 * job.problem.selection_rows * job.list_pack > min(job.problem.selection_block, 128):
        return "enough rows share a list"
    return "few rows choose each block" if inverted.rows_for_each_block(job) < 64 else None


def by_key_tilings(job: Job) -> list[RunTiling]:
    """The tilings that fit, the one expected to be fastest first."""
    if job.is_wide:
        raise Unsupported("it is for head dims up to 256")
    fitting = []
    for block_kv in dict.fromkeys(inverted.key_tile(job, most) for most in (128, 64, 32)):
        for block_q, threads in ((64, 128), (128, 256), (32, 64)):
            tiling = RunTiling(
                block_q=block_q, block_kv=block_kv, pack=job.list_pack, threads=threads
            )
            config = ByKeyConfig(**_shared_fields(job, tiling))
            if block_kv <= threads and config.fits(job) and config.fits_registers(job):
                fitting.append(tiling)
    for tiling in fitting:
        _inversion(job, tiling).check()
    return fitting


def _part_bytes(job: Job) -> int:
    """Of a row of PartElements (sparse/parts.h)."""
    return job.sizes.value_dim * (4 if job.problem.is_precise else job.dtype.itemsize)


def _most_parts(job: Job) -> int:
    return _PART_BYTES // _part_bytes(job)


def _inversion(job: Job, tiling: RunTiling) -> Inversion:
    row_bytes = job.sizes.head_dim * job.dtype.itemsize
    return Inversion.cached(job, tiling.block_kv, 2 * row_bytes, _most_parts(job))


def add_by_key(builder: Builder, tiling: RunTiling) -> None:
    """Adds a launch and a merge for as many segments at a time as the scratch holds."""
    job, inversion = builder.job, _inversion(builder.job, tiling)
    inversion.add(builder)
    launches = ceil_div(inversion.segments, max(_most_parts(job) // inversion.segment_rows, 1))
    at_once = ceil_div(inversion.segments, launches)
    parts, chunks = at_once * inversion.segment_rows, ceil_div(_part_bytes(job), 64)
    scratch = {
        "part_values": builder.scratch("part_values", (parts, 16 * chunks), np.uint32, "rc"),
        "part_stats": builder.scratch(
            "part_stats", (parts, 2 + 2 * job.problem.max_logits), np.float32, "rc"
        ),
    }
    config = ByKeyConfig(**_shared_fields(job, tiling), bucket=inversion.bucket_type)
    merge = MergeConfig(pack=tiling.pack, parts_at_once=max(min(_CHUNKS_AT_ONCE // chunks, 4), 1))
    for first in range(0, inversion.segments, at_once):
        segments = range(first, min(first + at_once, inversion.segments))
        members = {"inverted": inversion.struct(segments, tiling.block_q), **scratch}
        ctas.launch(builder, config, members, inversion.slices(len(segments), tiling.block_q)[1])
        rows = len(segments) * inversion.segment_rows // inversion.slots
        ctas.launch(builder, merge, members, ceil_div(4 * rows, merge.threads))
