"""Split-KV on the forward kernels: the parts' scratch, and the launch that merges them."""

import dataclasses

import numpy as np

from jax_sdpa.core.entry import BadConfig
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.config import KernelConfig
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Struct
from jax_sdpa.cuda.kernels.shared_memory import Type
from jax_sdpa.cuda.kernels.tiling import Tiling, ceil_div

_MAX_PARTS = 1 << 24
_RAGGED_WAVES = 4  # of parts, at most: beyond that, whole tiles fill the card well enough


@dataclasses.dataclass(frozen=True, kw_only=True)
class MergeConfig(KernelConfig):
    source = "common/merge_parts"
    features = (
        *("query_starts", "page_table", "band", "query_origin", "dropout_seeds"),
        *("out_error", "max_logit", "selection"),
    )
    threads: int = 256
    splits_keys: bool = True
    block_q: int
    block_kv: int
    used_rows: int
    pack: int
    parts_at_once: int
    row_lanes: int  # how many merge a row


def partial_row(job: Job) -> Type:
    return Type("PartialRow", 4 * (job.sizes.value_dim + 8), 16, "common/partial.h")


def ragged_parts(job: Job, tiling: Tiling) -> int:
    """The most entries for parts in the WorkList of a ragged call."""
    if not job.may_split:
        return 0
    return _RAGGED_WAVES * job.multiprocessors // (job.sizes.heads // tiling.pack)


def most_parts(job: Job, tiling: Tiling, tiles: int) -> int:
    """How many parts so many tiles may have."""
    if job.has_work_list:
        return ragged_parts(job, tiling) * (job.sizes.heads // tiling.pack)
    return tiling.split_tiles(job, tiles) * tiling.parts_per_tile(job)


def add_scratch(builder: Builder, tiling: Tiling, parts: int) -> None:
    """Adds "partials", if there are parts."""
    if parts > _MAX_PARTS:
        raise BadConfig(
            f"Config.num_splits={tiling.splits} cannot be honoured: it makes {parts} parts of "
            f"this call, and the kernel takes {_MAX_PARTS}"
        )
    if parts:
        shape = (parts, tiling.block_q * partial_row(builder.job).size)
        builder.scratch("partials", shape, np.uint8, "rc")


def add_merge(builder: Builder, tiling: Tiling, used_rows: int, schedule: Struct) -> None:
    """Adds common/merge_parts.cu, if there are parts."""
    if "partials" not in builder.buffers:
        return
    job, parts = builder.job, tiling.parts_per_tile(builder.job)
    tiles = builder.buffers["partials"].shape[0] // parts
    # Few parts leave a lane the registers for more columns, so that all rows fit the card at once.
    at_once = 8 if job.has_work_list or parts > 4 else 4 if parts > 2 else 2
    lanes = next((x for x in (8, 16) if job.sizes.value_dim * at_once <= 32 * x), 32)
    config = MergeConfig(
        block_q=tiling.block_q,
        block_kv=tiling.block_kv,
        used_rows=used_rows,
        pack=tiling.pack,
        parts_at_once=at_once,
        row_lanes=lanes,
    )
    builder.launch(
        config,
        {"partials": builder.tensor("partials"), "schedule": schedule},
        ctas_per_multiprocessor=8,
        max_ctas=tiles * ceil_div(used_rows, config.threads // lanes),
    )
