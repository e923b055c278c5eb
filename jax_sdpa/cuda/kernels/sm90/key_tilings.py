"""The tilings of sm90/backward.cu."""

import dataclasses
import math

from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.sm90 import memory
from jax_sdpa.cuda.kernels.sm90.key_config import (
    BLOCK_KV,
    BackwardConfig,
    KeyTiling,
    folds_stats,
    gradient_registers,
    holds_dk_and_dv,
    query_blocks,
)
from jax_sdpa.cuda.kernels.tiling import ceil_div

_LEAST_QUERIES = 1024  # in a split
# Stages of queries and of keys.
_BUFFERING = ((3, 2), (2, 2), (2, 1), (1, 1))


def tilings(job: Job) -> list[KeyTiling]:
    """The tilings that fit, the one expected to be fastest first.

    Fused dQ takes five matmuls a block and not seven. But it adds to a float32 sum in no fixed
    order, and clearing and converting that sum cost more than they save on many short rows.
    """
    memory.require_width(job, is_wide=False)
    sizes = job.sizes
    split = [_fit(job, block_q, fused_dq=False) for block_q in query_blocks(job)]
    fused = []
    fits_registers = sizes.head_dim <= 128 and gradient_registers(job) <= 128
    fits_registers &= holds_dk_and_dv(job, 64)
    if fits_registers and not job.problem.config.deterministic:
        fused = [_fit(job, block_q, fused_dq=True) for block_q in query_blocks(job)]
    is_short = mean_keys(job) <= _keys_to_fuse(job)
    is_large = (
        job.batch_heads * ceil_div(sizes.keys, BLOCK_KV) * query_splits(job, _splits(job))
        >= 0.9 * job.multiprocessors
    )
    return [x for x in (split + fused if is_short and is_large else fused + split) if x]


def dv_tiling(job: Job, of_dk: KeyTiling) -> KeyTiling:
    """That of dV's own launch, which has room for more queries. Lengths tie it to dK's blocks."""
    block_q = 64 if job.operands.query_lengths is None else of_dk.block_q
    fitted = _fit(job, block_q, fused_dq=False, with_dk=False)
    assert fitted, "this launch needs less shared memory than that of dK"
    return dataclasses.replace(fitted, splits=of_dk.splits)


def query_splits(job: Job, splits: int) -> int:
    return splits // math.gcd(splits, job.sizes.group)


def _keys_to_fuse(job: Job) -> int:
    """How many keys a query must see for fused dQ to win. Padding is cleared and converted too."""
    if folds_stats(job) and job.operands.key_lengths is None:
        return 256 + 3 * job.sizes.head_dim
    return 384 + 4 * job.sizes.head_dim


def mean_keys(job: Job) -> float:
    """About how many keys a query sees."""
    keys = job.keys_seen()
    return keys - memory.is_triangular(job) * min(job.sizes.queries, keys) / 2


def _fit(job: Job, block_q: int, *, fused_dq: bool, with_dk: bool = True) -> KeyTiling | None:
    """The tiling with as many stages as help and fit."""
    for stages, key_stages in _BUFFERING[: 2 if fused_dq else None]:
        tiling = KeyTiling(
            block_q=block_q,
            block_kv=BLOCK_KV,
            stages=stages,
            splits=_splits(job),
            fused_dq=fused_dq,
            key_stages=key_stages,
        )
        if BackwardConfig.of(job, tiling, with_dk=with_dk, with_dv=True).fits(job):
            return tiling
    return None


def _splits(job: Job) -> int:
    """Among how many tiles the rows that see a block of keys are shared out, to fill the card.

    They are shared by heads as far as that goes, and then by queries.
    """
    group = job.sizes.group
    if job.problem.config.deterministic or job.operands.selection is not None:
        return 1
    tiles = job.batch_heads * ceil_div(job.sizes.keys, BLOCK_KV)
    ctas = job.multiprocessors

    def time(splits: int) -> float:
        if memory.is_triangular(job):
            waves = max(1.0, tiles * splits / 2 / ctas)
        else:
            waves = ceil_div(tiles * splits, ctas)
        return waves / splits * (1.15 + splits / 1000 if splits > 1 else 1.0)

    seen_by = min(job.sizes.queries, job.band_width or job.sizes.queries)
    most = min(seen_by // _LEAST_QUERIES, ctas)
    by_heads = (splits for splits in range(1, group + 1) if group % splits == 0)
    return min((*by_heads, *range(2 * group, most * group + 1, group)), key=time)
