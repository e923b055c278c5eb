"""Plans and launches of the split-KV forward kernel, which runs on every supported card."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from jax_sdpa.cuda.kernels import passes
from jax_sdpa.cuda.kernels.builder import Builder, divisors
from jax_sdpa.cuda.kernels.tiling import BadConfig, Job, Tiling, ceil_div, round_up

STEP = 16  # kStep of decode/schedule.h
FEW_QUERIES = 16

_BLOCK_QS = (16, 32, 64, 128)
_WARP_SLICE_BYTES = 8192  # of keys and values, for each warp and stage
_RESERVED_SHARED = 1024  # what the driver takes for each block
# As in decode/combine.h.
_FLAG_BYTES = 128
_DESTINATION_BYTES = 32

_POOL_SIZE = 256  # every block reads the lengths of its whole pool
_TASK_BYTES = 48 << 10  # what a block could read in the time that a task's two ends take
_SHORT_TASK_BYTES = 600 << 10
_LEAST_KEYS = 64  # a split with fewer costs more than it saves
_MAX_BLOCKS = 1 << 24


@dataclasses.dataclass(frozen=True)
class _Tiles:
    """How a tile size and a packing cut up a call's rows. decode/schedule.h has the words."""

    job: Job
    block_q: int
    pack: int

    @property
    def queries(self) -> int:
        return min(self.block_q // self.pack, self.job.sizes.queries)

    @property
    def per_entry(self) -> int:
        return ceil_div(self.job.sizes.queries, self.queries)

    @property
    def packs(self) -> int:
        return ceil_div(self.job.sizes.group, self.pack)

    @property
    def team_size(self) -> int:
        return self.job.sizes.key_heads * self.packs

    @property
    def tasks(self) -> int:
        return math.prod(self.job.sizes.batch) * self.per_entry

    @property
    def steps(self) -> int:
        """The most that a task has. A window may start inside one."""
        return ceil_div(reach(self.job, self.queries), STEP) + 1

    def largest_pool(self, teams: int) -> int:
        return min(_POOL_SIZE, (2**31 - 1) // (teams * (self.steps + _task_cost(self.job))))


def reach(job: Job, queries: int) -> int:
    """The most keys that a tile of so many queries can see."""
    width = job.band_width
    return job.sizes.keys if width is None else min(job.sizes.keys, width + queries)


def forward_tilings(job: Job) -> list[Tiling]:
    """The tilings worth trying, the default first. The Config's values add to them."""
    tilings = (
        tiling
        for block_q, pack in _row_choices(job)
        for shape in _block_shapes(job, block_q, pack)
        for tiling in _with_splits(job, shape)
    )
    return list(dict.fromkeys(tilings))


def _row_choices(job: Job) -> Iterator[tuple[int, int]]:
    """Tile heights, each with its packing."""
    sizes, asked = job.sizes, job.problem.config.block_q
    for heads in dict.fromkeys((sizes.group, 1)):
        snug = next((x for x in _BLOCK_QS if x >= sizes.queries * heads), _BLOCK_QS[-1])
        heights = [x for x in (64, 128, 32, 16) if x <= snug]
        for block_q in (*heights, *([asked] if asked in _BLOCK_QS else [])):
            yield block_q, ceil_div(heads, ceil_div(heads, block_q))


def _block_shapes(job: Job, block_q: int, pack: int) -> Iterator[Tiling]:
    """Two blocks on a multiprocessor hide each other's ends. One block means half the splits."""
    tiles = _Tiles(job, block_q, pack)
    crowded = tiles.tasks * tiles.team_size > job.multiprocessors
    strips = block_q // 16
    wanted = _WARP_SLICE_BYTES * strips // _key_bytes(job)
    slices = [x for x in (64, 32, 16) if x <= max(wanted, STEP)]
    for resident in (2, 1) if crowded else (1, 2):
        # More warps keep no more bytes in flight, and have more to merge at the end.
        most = 4 // resident if strips == 1 else 8 // resident // strips
        options = [(crews, x) for crews in (8, 4, 2, 1) if crews <= most for x in slices]
        fitting = (_shape(job, tiles, crews, x, resident) for crews, x in options)
        if shape := next(filter(None, fitting), None):
            yield shape
    asked = job.problem.config.block_kv or 0
    for crews in (4, 2, 1):
        if crews * strips <= 8 and asked / crews in (16, 32, 64):
            yield from filter(None, [_shape(job, tiles, crews, asked // crews, 1)])


def _shape(job: Job, tiles: _Tiles, crews: int, keys: int, resident: int) -> Tiling | None:
    """The unsplit tiling with the deepest ring that fits, if one does."""
    budget = (job.target.shared_bytes + _RESERVED_SHARED) // resident - _RESERVED_SHARED
    options = (("kSlice", keys), ("kResidentBlocks", resident), ("kBalanced", False))
    for stages in (3, 2):
        tiling = Tiling("decode", tiles.block_q, crews * keys, stages, tiles.pack, 1, options)
        if _shared_bytes(job, tiling) <= budget:
            return tiling
    return None


def _with_splits(job: Job, shape: Tiling) -> Iterator[Tiling]:
    """The ways to share out the keys. A balanced tiling's `splits` is the most that a tile gets."""
    tiles = _Tiles(job, shape.block_q, shape.pack)
    options = dict(shape.options)
    if (asked := job.problem.config.num_splits) is not None:
        yield dataclasses.replace(shape, splits=asked)
        return
    slots = job.multiprocessors * options["kResidentBlocks"]
    teams = max(slots // tiles.team_size, 1)
    useful = max(reach(job, tiles.queries) // max(_LEAST_KEYS, shape.block_kv), 1)
    splits = max(min(teams // tiles.tasks, useful), 1)
    fixed = dataclasses.replace(shape, splits=splits)
    if tiles.tasks == 1 or useful == 1 or not tiles.largest_pool(teams):
        yield fixed
        return
    # Equal tasks then have teams of their own, and no team starts twice.
    fills = 0.75 * teams <= splits * tiles.tasks <= teams
    balanced = dataclasses.replace(
        shape,
        splits=splits * tiles.tasks if fills else teams,
        options=tuple({**options, "kBalanced": True}.items()),
    )
    is_even = not _is_ragged(job, tiles)
    # Over several waves of short tasks, the card's own scheduler evens out the finish better.
    is_short = tiles.steps * STEP * _key_bytes(job) <= _SHORT_TASK_BYTES
    if tiles.tasks > teams:
        prefer_fixed = (is_short and tiles.tasks >= 2 * teams) or (
            is_even and tiles.tasks >= 8 * teams
        )
    else:
        prefer_fixed = is_even and (fills or splits == useful)
    yield from (fixed, balanced) if prefer_fixed else (balanced, fixed)


def _is_ragged(job: Job, tiles: _Tiles) -> bool:
    """Whether tasks may differ in their number of keys."""
    operands, problem = job.operands, job.problem
    per_entry = (operands.key_lengths, operands.query_lengths, operands.query_offset)
    banded = problem.window_left is not None or problem.window_right is not None
    banded |= operands.band is not None
    return any(x is not None and x.size > 1 for x in per_entry) or (banded and tiles.per_entry > 1)


def is_balanced(tiling: Tiling) -> bool:
    """Whether the device decides how many splits each tile gets."""
    return bool(dict(tiling.options).get("kBalanced"))


def _key_bytes(job: Job) -> int:
    sizes = job.sizes
    return (round_up(sizes.head_dim, 16) + round_up(sizes.value_dim, 16)) * job.dtype.itemsize


def _task_cost(job: Job) -> int:
    return ceil_div(_TASK_BYTES, STEP * _key_bytes(job))


def _partial_row_bytes(job: Job) -> int:
    return 4 * (job.sizes.value_dim + 8)


def _crews(tiling: Tiling) -> int:
    return tiling.block_kv // dict(tiling.options)["kSlice"]


def _shared_bytes(job: Job, tiling: Tiling) -> int:
    """The size of the tiles, or of the crews' partial results and one more if that is larger."""
    queries = tiling.block_q * round_up(job.sizes.head_dim, 16) * job.dtype.itemsize
    rings = tiling.stages * tiling.block_kv * _key_bytes(job)
    partials = (_crews(tiling) + 1) * tiling.block_q * _partial_row_bytes(job)
    return tiling.block_q * _DESTINATION_BYTES + round_up(max(queries + rings, partials), 128)


def _fan_in(parts: int, most: int) -> int:
    """The narrowest tree that has no more levels than the widest."""
    levels = 1
    while most**levels < parts:
        levels += 1
    return next(width for width in range(2, most + 1) if width**levels >= parts)


def _row_lanes(job: Job, threads: int, rows: int) -> int:
    """How many lanes merge a row: all rows at once if they can, but 128 bytes at a time."""
    fits = (x for x in (32, 16) if x * rows <= threads and 2 * x < job.sizes.value_dim)
    return next(fits, 8)


def add_forward(builder: Builder, tiling: Tiling) -> None:
    job = builder.job
    tiles = _Tiles(job, tiling.block_q, tiling.pack)
    if is_balanced(tiling):
        teams = tiling.splits
        pool_size = ceil_div(tiles.tasks, ceil_div(tiles.tasks, tiles.largest_pool(teams)))
    else:
        teams, pool_size = min(tiling.splits, tiles.steps), 1  # further splits would be empty
    blocks = ceil_div(tiles.tasks, pool_size) * teams * tiles.team_size
    if teams > 1 and blocks > _MAX_BLOCKS:
        raise BadConfig(
            f"Config.num_splits={tiling.splits} cannot be honoured: it makes {blocks} parts of "
            f"this call, and the kernel takes {_MAX_BLOCKS}"
        )

    crews, shared_bytes = _crews(tiling), _shared_bytes(job, tiling)
    threads = crews * 2 * tiling.block_q
    partial_bytes = tiles.queries * tiles.pack * _partial_row_bytes(job)
    room = (shared_bytes - tiling.block_q * _DESTINATION_BYTES) // partial_bytes - crews
    if teams > 1:
        record = _FLAG_BYTES + round_up(partial_bytes, _FLAG_BYTES)
        builder.scratch("partials", (blocks, record), np.uint8, "rc")

    # A block waits for blocks before it, which may not have started unless all fit at once.
    is_resident = blocks <= job.multiprocessors * dict(tiling.options)["kResidentBlocks"]
    draws_tickets = teams > 1 and not is_resident
    if draws_tickets:
        builder.tile_queue()

    passes.add_summaries(builder)
    builder.launch(
        "decode",
        "decode/forward.cu",
        {
            "kBlockQ": tiling.block_q,
            "kStages": tiling.stages,
            "kSharedBytes": shared_bytes,
            "kDrawsTickets": draws_tickets,
            "kRowLanes": _row_lanes(job, threads, tiles.queries * tiles.pack),
            **dict(tiling.options),
        },
        threads=threads,
        shared_bytes=shared_bytes,
        # The kernel needs exactly these blocks, whichever card it finds itself on.
        blocks_per_multiprocessor=blocks,
        max_blocks=blocks,
        tensors=("partials", "tile_queue"),
        scalars=(
            *divisors(tiles.pack, tiles.packs, tiles.team_size, teams, tiles.per_entry),
            *(tiles.queries, job.sizes.group, tiles.tasks, pool_size, _task_cost(job)),
            *divisors(job.operands.key.shape[-3]),
            *(tiles.team_size, *divisors(_fan_in(teams, min(room + 1, threads)))),
        ),
    )
