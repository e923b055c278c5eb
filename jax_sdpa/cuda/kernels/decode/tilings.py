"""The tilings of decode/forward.cu."""

import dataclasses
from collections.abc import Iterator

from jax_sdpa.cuda.kernels.common import mma_tiles
from jax_sdpa.cuda.kernels.decode import sharing
from jax_sdpa.cuda.kernels.decode.config import STEP, DecodeConfig, SplitTiling, Tiles, key_bytes
from jax_sdpa.cuda.kernels.job import FEW_QUERIES, Job
from jax_sdpa.cuda.kernels.tiling import Tiling, ceil_div, ceil_power_of_two, round_up

LEAST_KEYS_TO_SPLIT = 1024  # in a call with many queries

_BLOCK_QS = (16, 32, 64, 128)
_TALLEST_TILE = 192  # of any other forward kernel
_WARP_SLICE_BYTES = 8192 + 256  # of keys, values and their scales, for each warp and stage
_RESERVED_SHARED = 1024  # what the driver takes for each CTA
_SHORT_TASK_BYTES = 600 << 10
_LEAST_KEYS = 64  # a split with fewer costs more than it saves


def defers(job: Job) -> str | None:
    """Why splitting every tile cannot pay, if it cannot."""
    if job.sizes.queries <= FEW_QUERIES or (job.problem.config.num_splits or 1) > 1:
        return None
    if job.keys_seen(_TALLEST_TILE) < LEAST_KEYS_TO_SPLIT:
        return "a tile has too few keys to split"
    tiles = job.batch_heads * ceil_div(job.sizes.queries * job.sizes.group, _TALLEST_TILE)
    return "whole tiles fill the card" if tiles >= 2 * job.multiprocessors else None


def forward_tilings(job: Job) -> list[Tiling]:
    """The tilings worth trying, the default first. The Config's values add to them."""
    tilings = (
        tiling
        for block_q, pack in _row_choices(job)
        for shape in _cta_shapes(job, block_q, pack)
        for tiling in _with_splits(job, shape)
    )
    return list(dict.fromkeys(tilings))


def ragged_tilings(job: Job) -> list[SplitTiling]:
    """Each is for those sequences of a ragged call whose rows fit its one tile and no earlier one.

    The first is for single queries. Where the shapes suggest a few draft tokens for each sequence,
    a taller one lets those share their prefixes too.
    """
    sizes, most = job.sizes, 16 if job.is_wide else sharing.MOST_ROWS
    heights = [round_up(sizes.group, 16)] if sizes.group <= min(most, 32) else []
    usual = ceil_div(sizes.queries, sizes.batch[-1]) * sizes.group
    if max(heights, default=0) < usual <= most and sharing.may_pay(job):
        heights.append(ceil_power_of_two(usual))
    shapes = (next(_cta_shapes(job, block_q, sizes.group), None) for block_q in heights)
    return [_over_all_sequences(job, shape) for shape in shapes if shape]


def _over_all_sequences(job: Job, shape: SplitTiling) -> SplitTiling:
    pool_splits = max(job.multiprocessors * shape.resident_ctas // job.sizes.key_heads, 1)
    if not Tiles(job, shape.block_q, shape.pack).largest_pool(pool_splits):
        return shape
    return dataclasses.replace(shape, splits=pool_splits, stream_k=True)


def _row_choices(job: Job) -> Iterator[tuple[int, int]]:
    """Tile heights, each with its packing."""
    sizes, asked = job.sizes, job.problem.config.block_q
    for heads in dict.fromkeys((sizes.group, 1)):
        snug = next((x for x in _BLOCK_QS if x >= sizes.queries * heads), _BLOCK_QS[-1])
        heights = [x for x in (64, 128, 32, 16) if x <= snug]
        for block_q in (*heights, *([asked] if asked in _BLOCK_QS else [])):
            yield block_q, ceil_div(heads, ceil_div(heads, block_q))


def _cta_shapes(job: Job, block_q: int, pack: int) -> Iterator[SplitTiling]:
    """Two CTAs on a multiprocessor hide each other's ends. One CTA means half the splits."""
    tiles = Tiles(job, block_q, pack)
    crowded = tiles.tasks * tiles.head_packs > job.multiprocessors
    warps = block_q // 16 * mma_tiles.OutputColumns.of(job).column_parts  # in a warp split
    wanted = _WARP_SLICE_BYTES * warps // key_bytes(job)
    slices = [x for x in (64, 32, 16) if x <= max(wanted, STEP)]
    # After a shared prefix a task is short, and its ends take more hiding.
    has_many = tiles.tasks * tiles.head_packs > 4 * job.multiprocessors and sharing.may_pay(job)
    if has_many and warps == 1 and not job.widens_keys:
        shape = _shape(job, tiles, 2, STEP, 4)
        yield from [shape] if shape and shape.stages == 3 else []
    for resident in (2, 1) if crowded and not job.is_wide else (1, 2):
        # More warps keep no more bytes in flight, and have more to merge at the end.
        most = 4 // resident if warps == 1 and not job.widens_keys else 8 // resident // warps
        options = [
            (warp_splits, x) for warp_splits in (8, 4, 2, 1) if warp_splits <= most for x in slices
        ]
        fitting = (_shape(job, tiles, warp_splits, x, resident) for warp_splits, x in options)
        if shape := next(filter(None, fitting), None):
            yield shape
    asked = job.problem.config.block_kv or 0
    for warp_splits in (4, 2, 1):
        if warp_splits * warps <= 8 and asked / warp_splits in (16, 32, 64):
            yield from filter(None, [_shape(job, tiles, warp_splits, asked // warp_splits, 1)])


def _shape(
    job: Job, tiles: Tiles, warp_splits: int, keys: int, resident: int
) -> SplitTiling | None:
    """The unsplit tiling with the deepest pipeline that fits, if one does."""
    budget = (job.target.shared_bytes + _RESERVED_SHARED) // resident - _RESERVED_SHARED
    for stages in (3, 2):
        tiling = SplitTiling(
            block_q=tiles.block_q,
            block_kv=warp_splits * keys,
            stages=stages,
            pack=tiles.pack,
            warp_keys=keys,
            resident_ctas=resident,
        )
        if DecodeConfig.of(job, tiling).shared_bytes(job) <= budget:
            return tiling
    return None


def _with_splits(job: Job, shape: SplitTiling) -> Iterator[SplitTiling]:
    """The ways to share out the keys."""
    tiles = Tiles(job, shape.block_q, shape.pack)
    if (asked := job.problem.config.num_splits) is not None:
        yield dataclasses.replace(shape, splits=asked)
        return
    slots = job.multiprocessors * shape.resident_ctas
    pool_splits = max(slots // tiles.head_packs, 1)
    useful = max(job.keys_seen(tiles.queries) // max(_LEAST_KEYS, shape.block_kv), 1)
    each = max(min(pool_splits // tiles.tasks, useful), 1)
    fixed = dataclasses.replace(shape, splits=each)
    if tiles.tasks == 1 or useful == 1 or not tiles.largest_pool(pool_splits):
        yield fixed
        return
    # Equal tasks then have splits of their own, and no CTA starts twice.
    fills = 0.75 * pool_splits <= each * tiles.tasks <= pool_splits
    stream_k = dataclasses.replace(
        shape, splits=each * tiles.tasks if fills else pool_splits, stream_k=True
    )
    is_even = not _is_uneven(job, tiles)
    # Over several waves of short tasks, the card's own scheduler evens out the finish better.
    is_short = tiles.steps * STEP * key_bytes(job) <= _SHORT_TASK_BYTES
    if tiles.tasks > pool_splits:
        prefer_fixed = (is_short and tiles.tasks >= 2 * pool_splits) or (
            is_even and tiles.tasks >= 8 * pool_splits
        )
    else:
        prefer_fixed = is_even and (fills or each == useful)
    yield from (fixed, stream_k) if prefer_fixed else (stream_k, fixed)


def _is_uneven(job: Job, tiles: Tiles) -> bool:
    """Whether tasks may differ in their number of keys."""
    operands, problem = job.operands, job.problem
    per_entry = (operands.key_lengths, operands.query_lengths, operands.query_offset)
    banded = problem.window_left is not None or problem.window_right is not None
    banded |= operands.band is not None
    return any(x is not None and x.size > 1 for x in per_entry) or (banded and tiles.per_entry > 1)
