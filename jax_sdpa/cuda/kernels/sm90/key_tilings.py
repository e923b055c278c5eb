"""The tilings of sm90/backward.cu and sm90/paired_backward.cu."""

import dataclasses
import math

from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.sm90 import dq_order, memory
from jax_sdpa.cuda.kernels.sm90.key_config import (
    BLOCK_KV,
    PAIRED_KV,
    KeyTiling,
    can_fuse_dq,
    config_of,
    folds_stats,
    tile_shapes,
)
from jax_sdpa.cuda.kernels.tiling import ceil_div

_LEAST_QUERIES = 1024  # in a split
# Stages of queries and of keys.
_BUFFERING = ((3, 2), (2, 2), (2, 1), (1, 1))
_PAIRED_BUFFERING = ((3, 1), (2, 1), (1, 1))


def tilings(job: Job) -> list[KeyTiling]:
    """The tilings that fit, the one expected to be fastest first.

    Fused dQ takes five matmuls a block and not seven, but it needs a float32 sum.
    """
    memory.require_width(job, is_wide=False)
    split = [_fit(job, *shape, fused_dq=False) for shape in tile_shapes(job)]
    fused = [_fit(job, *shape, fused_dq=True) for shape in tile_shapes(job) if can_fuse_dq(job)]
    offered = [x for x in (fused + split if _prefers_fused(job) else split + fused) if x]
    if not job.problem.config.deterministic:
        return [x for tiling in offered for x in _with_tail_first(job, tiling)]
    # Each split then has sums of its own, and the memory for those may cost more than it gains.
    offered += [dataclasses.replace(x, splits=1) for x in offered if x.splits > 1]
    return [x for x in offered if not x.fused_dq or dq_order.is_possible(job, x.splits)]


def _prefers_fused(job: Job) -> bool:
    sizes, splits = job.sizes, _splits(job, BLOCK_KV)
    head_tiles = ceil_div(sizes.keys, BLOCK_KV)
    if dq_order.is_fixed(job, splits):
        # Turns pass along a head's tiles at about a step each, which must not outlast the work.
        steps = job.batch_heads * sizes.group * ceil_div(sizes.queries, 64)
        if head_tiles > 4 and steps < 2 * job.multiprocessors:
            return False
        if dq_order.finishes(job, splits) or dq_order.spares_padding(job):
            return True
    # Clearing and converting the sum cost more than they save on many short rows.
    tiles = job.batch_heads * head_tiles * query_splits(job, splits)
    return memory.mean_keys(job) > _keys_to_fuse(job) or tiles < 0.9 * job.multiprocessors


def _with_tail_first(job: Job, tiling: KeyTiling) -> list[KeyTiling]:
    """Splitting only the last wave (KeySchedule.tail) fills the card too, with far fewer sums."""
    has_whole_wave = job.batch_heads * ceil_div(job.sizes.keys, BLOCK_KV) > job.multiprocessors
    can_split_tail = tiling.fused_dq and are_even(job) and not dq_order.is_fixed(job, 1)
    # The tail is split by queries alone, and never by heads.
    query_blocks = ceil_div(job.sizes.queries, tiling.block_q)
    if has_whole_wave and can_split_tail and 1 < tiling.splits <= query_blocks:
        return [dataclasses.replace(tiling, splits=1), tiling]
    return [tiling]


def are_predictable(job: Job) -> bool:
    """Whether the shapes tell how long each tile takes."""
    has_lengths = job.operands.query_lengths is not None or job.operands.key_lengths is not None
    return not (has_lengths or job.has_lookups or job.problem.mask_mod)


def are_even(job: Job) -> bool:
    """Whether all tiles take about the same time."""
    return are_predictable(job) and not memory.is_triangular(job) and job.band_width is None


def query_splits(job: Job, splits: int) -> int:
    return splits // math.gcd(splits, job.sizes.group)


def _keys_to_fuse(job: Job) -> int:
    """How many keys a query must see for fused dQ to win. Padding is cleared and converted too."""
    if folds_stats(job) and job.operands.key_lengths is None:
        return 256 + 3 * job.sizes.head_dim
    return 384 + 4 * job.sizes.head_dim


def _fit(job: Job, block_q: int, block_kv: int, *, fused_dq: bool) -> KeyTiling | None:
    """The tiling with as many stages as help and fit."""
    buffering = _PAIRED_BUFFERING if block_kv == PAIRED_KV else _BUFFERING
    for stages, key_stages in buffering[: 2 if fused_dq else None]:
        tiling = KeyTiling(
            block_q=block_q,
            block_kv=block_kv,
            stages=stages,
            splits=_splits(job, block_kv),
            fused_dq=fused_dq,
            key_stages=key_stages,
        )
        if config_of(job, tiling).fits(job):
            return tiling
    return None


def _splits(job: Job, block_kv: int) -> int:
    """Among how many tiles the rows that see a block of keys are shared out, to fill the card.

    They are shared by heads as far as that goes, and then by queries.
    """
    group = job.sizes.group
    if job.operands.selection is not None:
        return 1
    tiles = job.batch_heads * ceil_div(job.sizes.keys, block_kv)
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
