"""Which tilings the kernels that own tiles of queries can have."""

from collections.abc import Callable

from jax_sdpa.cuda.kernels import registers
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.sm90 import memory
from jax_sdpa.cuda.kernels.sm90.query_config import (
    QueryConfig,
    QueryTiling,
    relays_blocks,
    stages_bias,
)
from jax_sdpa.cuda.kernels.sparse import lists
from jax_sdpa.cuda.kernels.tiling import ceil_div, round_up

WIDTHS = range(256, 0, -16)
_MAX_PACK = 64


def defers(job: Job) -> str | None:
    """Why the decode kernel would run a forward pass faster, if it would."""
    return "there are few queries" if job.has_few_rows else None


def largest_pack(job: Job) -> int:
    return max(pack for pack in range(1, _MAX_PACK + 1) if job.sizes.group % pack == 0)


def packs(job: Job) -> list[int]:
    """The packings to offer. A ragged call's shapes do not show how short its sequences are."""
    is_open = not job.sizes.is_ragged or job.problem.config.pack_gqa is False
    return list(dict.fromkeys((largest_pack(job), *[1] * is_open)))


def useful(
    job: Job, block_q: int, pack: int, fit: Callable[[Job, int, int, int], QueryTiling | None]
) -> list[QueryTiling]:
    """The tiling of the usual width, and those that cover a tile's keys in one or two blocks.

    A small call gets only the usual width: there, reusing a kernel matters more.
    """
    fitting = {width: x for width in WIDTHS if (x := fit(job, block_q, width, pack))}
    if not fitting:
        return []
    # Pages rule out three consumers, and two gain up to 4% from wider blocks over long caches.
    is_plain = not (job.has_mods or job.widens_keys or job.problem.soft_cap)
    is_long = job.keys_seen(block_q // pack) >= 2048
    usual = 160 if job.page_size and is_plain and is_long else 128
    widths = [width for width in fitting if width <= usual][:1]
    count = job.batch_heads * next(iter(fitting.values())).head_tiles(job)
    if count < 2 * job.multiprocessors or job.sizes.is_ragged:
        is_long &= 2 * count > job.multiprocessors
        return [fitting[width] for width in widths if block_q == 128 or is_long]
    keys = job.keys_seen(block_q // pack)
    snug = (round_up(ceil_div(keys, blocks), 16) for blocks in (1, 2))
    widths += [width for width in snug if width >= 64 and width in fitting]
    return [fitting[width] for width in dict.fromkeys(widths)]


def listed(job: Job, fit: Callable[[Job, int, int, int], QueryTiling | None]) -> list[QueryTiling]:
    """The tilings whose rows share a list, and whose blocks of keys make up the list's."""
    found = []
    for block_q in (128, 192, 64):
        packs = (x for x in range(_MAX_PACK, 0, -1) if job.list_pack % x == block_q % x == 0)
        pack = next((x for x in packs if lists.shares_list(job, block_q // x)), None)
        widths = (x for x in WIDTHS if 32 <= x <= 128 and job.problem.selection_block % x == 0)
        found += (
            [next(filter(None, (fit(job, block_q, x, pack) for x in widths)), None)] if pack else []
        )
    return [x for x in found if x]


def register_cost(job: Job, pack: int) -> registers.Cost:
    return registers.cost(job, stages_bias=stages_bias(job, pack))


def is_busy(job: Job, pack: int) -> bool:
    """Whether features take many of the consumers' registers."""
    cost = register_cost(job, pack)
    return cost.scores + cost.masking >= registers.STEP


def _has_busy_producer(job: Job) -> bool:
    """Whether the assisting warps need more registers than three consumers would leave them."""
    is_fixed = job.problem.config.batch_invariant or job.operands.selection is not None
    moves_blocks = job.operands.key_lengths is not None and is_fixed
    return bool(relays_blocks(job) or job.page_size or job.widens_keys or moves_blocks)


def held_columns(
    job: Job, tiling: QueryTiling, spare: int, with_values: bool
) -> memory.HeldColumns:
    """Given the registers that are spare if no feature takes any."""
    is_taken = any(register_cost(job, tiling.pack)) or _has_busy_producer(job)
    return memory.HeldColumns.within(job, 0 if is_taken else spare, with_values)


def deepest(
    job: Job,
    block_q: int,
    block_kv: int,
    pack: int,
    config_of: Callable[[Job, QueryTiling], QueryConfig],
) -> QueryTiling | None:
    """The tiling with as many stages as help and fit, or None if the tile is too large."""
    if block_q == 192 and _has_busy_producer(job):
        return None
    for stages, query_stages in ((4, 3), (4, 2), (3, 2), (2, 2), (2, 1)):
        tiling = QueryTiling(
            block_q=block_q, block_kv=block_kv, stages=stages, pack=pack, query_stages=query_stages
        )
        if config_of(job, tiling).fits(job):
            return tiling
    return None
