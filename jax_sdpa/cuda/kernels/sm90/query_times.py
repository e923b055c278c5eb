"""The expected time of a launch whose CTAs own tiles of queries."""

import dataclasses

from jax_sdpa.cuda.kernels.common import splits
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.sm90 import memory
from jax_sdpa.cuda.kernels.sm90.query_config import QueryTiling
from jax_sdpa.cuda.kernels.tiling import ceil_div

_MOST_SPLITS = 64
_LEAST_PART = 4  # blocks


def mean_blocks(job: Job, tiling: QueryTiling) -> float:
    """How many blocks of keys a tile visits."""
    tokens, width = tiling.tokens, tiling.block_kv
    keys = job.keys_seen(tokens)
    if not memory.is_triangular(job):
        return ceil_div(keys, width)
    return (keys - (min(job.sizes.queries, keys) - tokens) / 2) / width + 0.5 * (width != tokens)


def waves(job: Job, tiling: QueryTiling) -> float:
    """How many tiles' time the launch takes."""
    count = job.batch_heads * tiling.head_tiles(job) / job.multiprocessors
    # A last wave that is not full runs at a higher clock, and uneven tiles fill it.
    return max(1.0, count + (-count % 1) / 2)


def with_splits(
    job: Job, whole: QueryTiling, tile_time: float, ends_time: float
) -> dict[QueryTiling, float]:
    """The expected nanoseconds of a forward tiling, and of it with the splits worth trying.

    `ends_time` is the part of `tile_time` that every part of a tile takes again.
    """
    times = {whole: tile_time * waves(job, whole)}
    if job.has_work_list or not job.may_split:
        return times
    if asked := job.problem.config.num_splits:
        return times | {dataclasses.replace(whole, splits=asked): times[whole] * asked}
    full, last = divmod(job.batch_heads * whole.head_tiles(job), job.multiprocessors)
    most = min(int(mean_blocks(job, whole)) // _LEAST_PART, _MOST_SPLITS)
    # Tiles of many lengths even out their own finish.
    is_uneven = memory.is_triangular(job) and 2 * job.sizes.queries > job.sizes.keys
    if not last or most < 2 or full > (0 if is_uneven else 7):
        return times

    def time(count: int) -> float:
        part_time = (tile_time - ends_time) / count + 1.5 * ends_time
        scratch = last * count * whole.block_q * splits.partial_row(job).size
        merge_time = 3000 + 70 * count + scratch / 3000
        return (
            full * tile_time + ceil_div(last * count, job.multiprocessors) * part_time + merge_time
        )

    best = min(range(2, most + 1), key=time)
    return times | {dataclasses.replace(whole, splits=best): time(best)}
