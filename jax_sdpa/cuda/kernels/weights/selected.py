"""Plans and launches the weights of a selection: weights/by_key.cu, and weights/by_query.cu."""

import dataclasses

import numpy as np

from jax_sdpa.core.entry import Unsupported
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Tensor
from jax_sdpa.cuda.kernels.shared_memory import FLOAT, Array, SharedMemory
from jax_sdpa.cuda.kernels.sm80 import ctas
from jax_sdpa.cuda.kernels.sparse import inverted, lists
from jax_sdpa.cuda.kernels.sparse.inverted import Inversion, RunTiling
from jax_sdpa.cuda.kernels.sparse.lists import ListTiling
from jax_sdpa.cuda.kernels.tiling import ceil_div, ceil_power_of_two
from jax_sdpa.cuda.kernels.weights import config, places


@dataclasses.dataclass(frozen=True, kw_only=True)
class ByQueryConfig(config.WeightsConfig):
    source = "weights/by_query"
    used_rows: int
    splits_keys: bool

    def shared_memory(self, job: Job) -> SharedMemory:
        return SharedMemory(
            lists.record_bytes(self.block_q, self.block_kv, by_key=False),
            sums=Array(FLOAT, 2 * self.block_q // 16 * self.block_kv),
            queries=self.queries(job),
            stages=Array(self.stage(job), 2),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ByKeyConfig(config.RowStepsConfig):
    source = "weights/by_key"
    bucket: str = "u32"
    whole_runs: bool = False

    def shared_memory(self, job: Job) -> SharedMemory:
        return SharedMemory(
            self.record_bytes(1),
            queries=Array(self.queries(job), 2),
            stages=Array(self.stage(job), 1),
        )


def _by_query_config(job: Job, tiling: ListTiling) -> ByQueryConfig:
    return ByQueryConfig(
        **config.fields_of(job, tiling),
        used_rows=tiling.used_rows,
        splits_keys=tiling.parts_per_tile(job) > 1,
    )


def _check_order(job: Job) -> None:
    if job.problem.weights == "keys" and job.problem.config.deterministic:
        raise Unsupported("with a selection, the kernels add up the keys' weights in any order")


def by_query_tilings(job: Job) -> list[ListTiling]:
    """The tilings that fit, the one expected to be fastest first."""
    _check_order(job)
    fitting = []
    for tokens, pack in dict.fromkeys(lists.sharers(job, most) for most in (128, 64, 32, 16)):
        block_q = ceil_power_of_two(max(tokens * pack, 16))
        for block_kv in (x for x in (64, 32, 16) if x <= 2 * block_q):
            tiling = ListTiling(
                block_q=block_q, block_kv=block_kv, pack=pack, tokens=tokens, threads=2 * block_q
            )
            if _by_query_config(job, tiling).fits(job):
                steps = ceil_div(job.keys_seen(), block_kv)
                splits = min(2 * job.multiprocessors // tiling.query_tiles(job), steps // 2)
                fitting.append(dataclasses.replace(tiling, splits=max(splits, 1)))
    return fitting


def _add_sums(builder: Builder) -> Tensor:
    """The result of the forms that the kernels add to, or write, score by score."""
    sizes = builder.job.sizes
    if builder.job.problem.weights == "keys":
        builder.zeros("key_weights", (sizes.keys, sizes.heads), np.float32, "rh")
        return Tensor("key_weights")
    return Tensor(config.add_all_weights(builder))


def add_by_query(builder: Builder, tiling: ListTiling) -> None:
    job, wants_lists = builder.job, builder.job.problem.weights == "selection"
    lists.add(builder)
    weights = places.add_keys(builder, tiling) if wants_lists else _add_sums(builder)
    members = {"schedule": lists.schedule(job, tiling), "weights": weights}
    count = tiling.query_tiles(job) * tiling.parts_per_tile(job)
    ctas.launch(builder, _by_query_config(job, tiling), members, count)
    if wants_lists:
        places.add(builder, tiling)


def defers_to_by_query(job: Job) -> str | None:
    if job.problem.selection_block < 16:
        return "the blocks are small"
    return "few rows choose each block" if inverted.rows_for_each_block(job) < 64 else None


def by_key_tilings(job: Job) -> list[RunTiling]:
    """The tilings that fit, the one expected to be fastest first."""
    _check_order(job)
    fitting = []
    widths = (inverted.key_tile(job, most) for most in (config.widest_block(job), 64, 16))
    for block_kv in dict.fromkeys(widths):
        tiling = RunTiling(block_q=64, block_kv=block_kv, pack=job.list_pack, threads=128)
        if ByKeyConfig(**config.fields_of(job, tiling)).fits(job):
            _inversion(job, tiling).check()
            fitting.append(tiling)
    return fitting


def _inversion(job: Job, tiling: RunTiling) -> Inversion:
    return Inversion.cached(job, tiling.block_kv, job.sizes.head_dim * job.dtype.itemsize)


def add_by_key(builder: Builder, tiling: RunTiling) -> None:
    job, inversion = builder.job, _inversion(builder.job, tiling)
    inversion.add(builder)
    if job.problem.weights == "selection":
        parts = inversion.segments * inversion.segment_rows
        weights = builder.scratch("selection_weights", (parts,), np.float32, "c")
        builder.finish_with("selection_weights", inversion.sum_by_entry)
    else:
        weights = _add_sums(builder)
    members = {"inverted": inversion.struct(None, tiling.block_q), "weights": weights}
    own = ByKeyConfig(**config.fields_of(job, tiling), bucket=inversion.bucket_type)
    ctas.launch(builder, own, members, inversion.slices(inversion.segments, tiling.block_q)[1])
