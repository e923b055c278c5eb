"""Launches a forward kernel that keeps its weights, and weights/kept.cu, in rounds."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.config import KernelConfig
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Struct, Value
from jax_sdpa.cuda.kernels.sm80 import ctas
from jax_sdpa.cuda.kernels.sparse import lists
from jax_sdpa.cuda.kernels.tiling import Tiling, ceil_div, round_up
from jax_sdpa.cuda.kernels.weights import places

SCRATCH_BYTES = 1 << 29
_STRIP_WORDS = 528  # of a KeptStrip (weights/kept.h)


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeptConfig(KernelConfig):
    source = "weights/kept"
    threads: int = 256
    block_q: int
    block_kv: int
    pack: int
    used_rows: int
    splits_keys: bool = False


def _blocks(job: Job, tiling: Tiling) -> int:
    """The most that a list's keys fill."""
    block, picks = job.problem.selection_block, job.operands.selection.shape[-1]
    return ceil_div(min(picks * block, round_up(job.sizes.keys, block)), tiling.block_kv)


def _strips(job: Job, tiling: Tiling) -> int:
    return _blocks(job, tiling) * ceil_div(tiling.used_rows, 16)


def rounds(job: Job, tiling: Tiling) -> list[range]:
    """The tiles of each."""
    tiles, most = (
        tiling.query_tiles(job),
        SCRATCH_BYTES // (4 * _STRIP_WORDS * _strips(job, tiling)),
    )
    each = ceil_div(tiles, ceil_div(tiles, max(most, 1)))
    return [range(first, min(first + each, tiles)) for first in range(0, tiles, each)]


def add(
    builder: Builder, tiling: Tiling, add_forward: Callable[[Mapping[str, Value]], None]
) -> None:
    """`add_forward(members)` adds the forward kernel's launches, with these among its Params."""
    job, every = builder.job, rounds(builder.job, tiling)
    shape = len(every[0]) * _strips(job, tiling), _STRIP_WORDS
    strips, weights = (
        builder.scratch("kept_strips", shape, np.uint32, "rc"),
        places.add_keys(builder, tiling),
    )
    names = ("block_q", "block_kv", "pack", "used_rows")
    config = KeptConfig(**{name: getattr(tiling, name) for name in names})
    for tiles in every:
        schedule = lists.schedule(job, tiling)
        if len(every) > 1:
            schedule = Struct(schedule.name, {**schedule.members, "tickets": len(tiles)})
        own = Struct("Kept", {"first_tile": tiles.start, "blocks": _blocks(job, tiling)})
        members = {"schedule": schedule, "kept": own, "kept_strips": strips}
        add_forward(members)
        ctas.launch(builder, config, members | {"weights": weights}, len(tiles))
    places.add(builder, tiling)
