"""The parameters of common/scheduler.h."""

from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Struct, divisor
from jax_sdpa.cuda.kernels.tiling import Tiling


def order(batch_heads: int, tiles: int, width: int) -> Struct:
    """The order of so many tiles of each key head, through sections of about `width` key heads."""
    width = max(min(width, batch_heads), 1)
    odd = batch_heads % width
    return Struct(
        "Order",
        {
            "tickets": batch_heads * tiles,
            "odd_tickets": odd * tiles,  # those of the odd section
            "odd_width": divisor(odd or 1),
            "width": divisor(width),
            "section_tickets": divisor(width * tiles),
        },
    )


def query_schedule(job: Job, tiling: Tiling, tiles: int, width: int) -> Struct:
    """For a kernel in which each pack of heads has so many tiles of queries."""
    packs = job.sizes.group // tiling.pack
    count = job.batch_heads * tiles * packs
    split, parts = tiling.split_tiles(job, count), tiling.parts_per_tile(job)
    return Struct(
        "QuerySchedule",
        {
            "order": order(job.batch_heads, tiles * packs, width),
            "key_heads": divisor(job.sizes.key_heads),
            "packs": divisor(packs),  # in a group of query heads
            "head_packs": divisor(job.sizes.key_heads * packs),
            "last_tile": tiles - 1,
            "whole_tiles": count - split,
            "split_tiles": divisor(split or 1),
            "splits": parts,
            "tickets": min(count + split * (parts - 1), 2**31 - 1),  # splits.py refuses more
        },
    )
