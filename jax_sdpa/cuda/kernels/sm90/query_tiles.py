"""What the kernels that own tiles of queries (sm90/query_tile.h) share in their plans."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from jax_sdpa.cuda.kernels import ragged, registers, scheduler, splits
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.call import Constants
from jax_sdpa.cuda.kernels.params import Map, Value
from jax_sdpa.cuda.kernels.sm90 import memory
from jax_sdpa.cuda.kernels.tiling import Job, Tiling, ceil_div, round_up
from jax_sdpa.cuda.runtime.program import TensorMap

WIDTHS = range(256, 0, -16)
_MAX_PACK = 64

_MOST_SPLITS = 64
_LEAST_PART = 4  # blocks
_LEAST_PIECE = 8  # rows of a TMA box; below that, cp.async is faster

KernelName = Literal["forward", "fp8_forward", "backward_dq", "tangent"]


class Source(NamedTuple):
    """A kernel in csrc/kernels/sm90, and what its CTAs take."""

    name: str
    threads: int
    shared_bytes: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class QueryTiling(Tiling):
    kernel = "sm90"
    query_stages: int


def largest_pack(job: Job) -> int:
    return max(pack for pack in range(1, _MAX_PACK + 1) if job.sizes.group % pack == 0)


def packs(job: Job) -> list[int]:
    """The packings to offer. A ragged call's shapes do not show how short its sequences are."""
    is_open = not job.sizes.is_ragged or job.problem.config.pack_gqa is False
    return list(dict.fromkeys((largest_pack(job), *[1] * is_open)))


def _keys_in_tile(job: Job, tokens: int) -> int:
    """The most keys that a tile of so many tokens sees."""
    band = job.band_width
    return job.sizes.keys if band is None else min(job.sizes.keys, band + tokens - 1)


def _ranks(job: Job, block_q: int, pack: int) -> int:
    """How many tiles share one key head's keys."""
    return ceil_div(job.sizes.queries, block_q // pack) * (job.sizes.group // pack)


def mean_blocks(job: Job, tiling: QueryTiling) -> float:
    """How many blocks of keys a tile visits."""
    tokens, width = tiling.block_q // tiling.pack, tiling.block_kv
    keys = _keys_in_tile(job, tokens)
    if not memory.is_triangular(job):
        return ceil_div(keys, width)
    return (keys - (min(job.sizes.queries, keys) - tokens) / 2) / width + 0.5 * (width != tokens)


def rounds(job: Job, tiling: QueryTiling) -> float:
    """How many tiles' time the launch takes."""
    count = job.streams * _ranks(job, tiling.block_q, tiling.pack) / job.multiprocessors
    # A last round that is not full runs at a higher clock, and uneven tiles fill it.
    return max(1.0, count + (-count % 1) / 2)


def with_splits(
    job: Job, whole: QueryTiling, tile_time: float, ends_time: float
) -> dict[QueryTiling, float]:
    """The expected nanoseconds of a forward tiling, and of it with the splits worth trying.

    `ends_time` is the part of `tile_time` that every part of a tile takes again.
    """
    times = {whole: tile_time * rounds(job, whole)}
    if job.sizes.is_ragged or not job.may_split:
        return times
    if asked := job.problem.config.num_splits:
        return times | {dataclasses.replace(whole, splits=asked): times[whole] * asked}
    full, last = divmod(job.streams * _ranks(job, whole.block_q, whole.pack), job.multiprocessors)
    most = min(int(mean_blocks(job, whole)) // _LEAST_PART, _MOST_SPLITS)
    # Tiles of many lengths even out their own finish.
    is_uneven = memory.is_triangular(job) and 2 * job.sizes.queries > job.sizes.keys
    if not last or most < 2 or full > (0 if is_uneven else 7):
        return times

    def time(count: int) -> float:
        part_time = (tile_time - ends_time) / count + 1.5 * ends_time
        scratch = last * count * whole.block_q * splits.partial_row_bytes(job)
        merge_time = 3000 + 70 * count + scratch / 3000
        return (
            full * tile_time + ceil_div(last * count, job.multiprocessors) * part_time + merge_time
        )

    best = min(range(2, most + 1), key=time)
    return times | {dataclasses.replace(whole, splits=best): time(best)}


def useful(
    job: Job, block_q: int, pack: int, fit: Callable[[Job, int, int, int], QueryTiling | None]
) -> list[QueryTiling]:
    """The tiling of the usual width, and those that cover a tile's keys in one or two blocks.

    A small call gets only the usual width: there, reusing a kernel matters more.
    """
    fitting = {width: x for width in WIDTHS if (x := fit(job, block_q, width, pack))}
    # Pages rule out three consumers, and two gain up to 4% from wider blocks over long caches.
    is_plain = not (job.has_mods or job.widens_keys or job.problem.soft_cap)
    is_long = _keys_in_tile(job, block_q // pack) >= 2048
    usual = 160 if job.page_size and is_plain and is_long else 128
    widths = [width for width in fitting if width <= usual][:1]
    count = job.streams * _ranks(job, block_q, pack)
    if count < 2 * job.multiprocessors or job.sizes.is_ragged:
        is_long &= 2 * count > job.multiprocessors
        return [fitting[width] for width in widths if block_q == 128 or is_long]
    keys = _keys_in_tile(job, block_q // pack)
    snug = (round_up(ceil_div(keys, blocks), 16) for blocks in (1, 2))
    widths += [width for width in snug if width >= 64 and width in fitting]
    return [fitting[width] for width in dict.fromkeys(widths)]


def register_cost(job: Job, pack: int) -> registers.Cost:
    return registers.cost(job, stages_bias=_stages_bias(job, pack))


def is_busy(job: Job, pack: int) -> bool:
    """Whether features take many of the consumers' registers."""
    cost = register_cost(job, pack)
    return cost.scores + cost.masking >= registers.STEP


def _stages_bias(job: Job, pack: int) -> bool:
    return pack == 1 and memory.can_stage_bias(job)


def _relays_blocks(job: Job) -> bool:
    return job.problem.mask_mod is not None and job.has_lookups and not job.is_wide


def _loads(job: Job, tiling: QueryTiling, name: KernelName) -> tuple[int, bool]:
    """How sm90/key_loader.h works: the rows of a piece if it loads those, and whether it copies."""
    if name != "forward":  # of the others, only fp8_forward aligns blocks, and its values are clean
        return 0, False
    piece = math.gcd(job.page_size or 0, tiling.block_kv)
    if job.widens_keys or piece < _LEAST_PIECE:
        return 0, True
    has_tail = job.operands.key_lengths is not None and _needs_alignment(job, tiling)
    return piece * has_tail, False


def _needs_alignment(job: Job, tiling: QueryTiling) -> bool:
    """Whether a forward pass's blocks must start at multiples of their width."""
    is_narrow = job.operands.key.dtype.itemsize == 1
    return bool(
        job.page_size or is_narrow or tiling.splits > 1 or job.problem.config.batch_invariant
    )


def _has_busy_producer(job: Job) -> bool:
    """Whether the assisting warps need more registers than three consumers would leave them."""
    moves_blocks = job.operands.key_lengths is not None and job.problem.config.batch_invariant
    return bool(_relays_blocks(job) or job.page_size or job.widens_keys or moves_blocks)


def held_columns(job: Job, tiling: QueryTiling, spare: int, with_values: bool) -> dict[str, int]:
    """`memory.held_columns`, given the registers that are spare if no feature takes any."""
    is_taken = any(register_cost(job, tiling.pack)) or _has_busy_producer(job)
    return memory.held_columns(job, 0 if is_taken else spare, with_values)


def deepest(
    job: Job, block_q: int, block_kv: int, pack: int, name: KernelName
) -> QueryTiling | None:
    """The tiling with as many stages as help and fit, or None if the tile is too large."""
    if block_q == 192 and _has_busy_producer(job):
        return None
    for stages, query_stages in ((4, 3), (4, 2), (3, 2), (2, 2), (2, 1)):
        tiling = QueryTiling(
            block_q=block_q, block_kv=block_kv, stages=stages, pack=pack, query_stages=query_stages
        )
        if _shared_bytes(job, tiling, name) <= job.target.shared_bytes:
            return tiling
    return None


def _shared_bytes(job: Job, tiling: QueryTiling, name: KernelName) -> int:
    dims = (job.sizes.head_dim, job.sizes.value_dim)
    dtype = job.operands.query.dtype
    stage = sum(memory.tile_bytes(tiling.block_kv, dim, dtype) for dim in dims)
    has_loader = job.operands.key_lengths is not None or job.widens_keys
    records = memory.RECORD_BYTES * (1 + (_relays_blocks(job) or has_loader))
    if name == "tangent":
        held = memory.tile_bytes(tiling.block_q, dims[0], dtype)
        return 2 * (tiling.query_stages * held + tiling.stages * stage) + records
    if _stages_bias(job, tiling.pack):
        stage += memory.tile_bytes(tiling.block_q, tiling.block_kv, job.operands.bias.dtype)
    held_dims = dims if name == "backward_dq" else dims[:1]
    held = sum(memory.tile_bytes(tiling.block_q, dim, dtype) for dim in held_dims)
    return tiling.query_stages * held + tiling.stages * stage + records


def _staging_bytes(job: Job, tiling: QueryTiling, name: KernelName) -> int:
    """The size of the result's StagedStore (sm90/staged_store.h), or 0 if it can have none."""
    if name not in ("forward", "backward_dq") or job.is_wide or job.sizes.is_ragged:
        return 0
    if 16 % tiling.pack:  # a warp's rows would be no box
        return 0
    # Only ordinary stores find the output's rounding error, and the scale's gradient.
    if name == "forward":
        columns = job.sizes.value_dim * ("out_error" not in job.problem.results)
    else:
        columns = job.sizes.head_dim * (job.operands.scale is None)
    return memory.tile_bytes(tiling.block_q, columns, job.dtype)


def _with_staging(job: Job, tiling: QueryTiling, name: KernelName) -> tuple[QueryTiling, int]:
    """The tiling to launch and its staging bytes. Those are worth a third stage of queries."""
    staging = _staging_bytes(job, tiling, name)
    for stages in (tiling.query_stages, min(tiling.query_stages, 2)):
        launched = dataclasses.replace(tiling, query_stages=stages)
        if _shared_bytes(job, launched, name) + staging <= job.target.shared_bytes:
            return launched, staging
    return tiling, 0


def _section_width(job: Job, count: int) -> int:
    """See Order (common/scheduler.h). A few tiles for each CTA even out the finish."""
    if not memory.is_triangular(job):
        return 1
    sizes = job.sizes
    in_cache = memory.L2_BYTES // (2 * sizes.keys * (sizes.head_dim + sizes.value_dim))
    return min(ceil_div(4 * job.multiprocessors, count), in_cache)


def launch(
    builder: Builder,
    name: KernelName,
    tiling: QueryTiling,
    constants: Constants,
    members: Mapping[str, Value],
    *,
    mask_bits: str = "mask_bits",
    source: Source | None = None,
) -> None:
    """Adds the launches of sm90/`name`.cu, or of another `source` for the same pass."""
    job = builder.job
    tiling, staging = _with_staging(job, tiling, name)
    shared_bytes = _shared_bytes(job, tiling, name) + staging
    source = source or Source(name, 128 + 2 * tiling.block_q, shared_bytes)
    result = "d_query" if name == "backward_dq" else "out"
    strip = TensorMap(result, 16 // tiling.pack, tiling.pack)
    tokens = tiling.block_q // tiling.pack
    count = _ranks(job, tiling.block_q, tiling.pack)
    tiles = ceil_div(job.sizes.queries, tokens)
    schedule = scheduler.query_schedule(job, tiling, tiles, _section_width(job, count))
    stages_bias = name != "tangent" and _stages_bias(job, tiling.pack)
    piece, copies = _loads(job, tiling, name)
    is_aligned = name.endswith("forward") and _needs_alignment(job, tiling)
    alignment = memory.column_alignment(
        job, None if is_aligned else job.operands.key_lengths, tiling.block_kv
    )
    ragged.add_prelude(builder, tiling, tokens * tiling.pack)
    parts = splits.add_scratch(builder, tiling, job.streams * count)
    is_busy = not job.is_wide and (job.has_lookups or (piece and job.sizes.value_dim > 128))
    producer = 72 if copies else 56 if is_busy else 40
    builder.launch(
        f"sm90_{source.name.replace('/', '_')}",
        f"sm90/{source.name}.cu",
        {
            "kBlockQ": tiling.block_q,
            "kBlockKV": tiling.block_kv,
            "kStages": tiling.stages,
            "kQueryStages": tiling.query_stages,
            "kPack": tiling.pack,
            "kBackward": name == "backward_dq",
            "kTangent": name == "tangent",
            "kStagedBias": stages_bias,
            "kStagesResult": staging > 0,
            "kRelaysBlocks": _relays_blocks(job),
            "kSplitsKeys": parts > 0,
            "kPieceRows": piece,
            "kCopiesKeys": copies,
            "kAlignsBlocks": is_aligned or alignment > 1,
            "kColumnAlignment": alignment,
            # With one block a tile, stores spread the warpgroups out by themselves.
            "kPingPong": _keys_in_tile(job, tokens) > tiling.block_kv or tiling.block_kv <= 128,
            "kProducerRegisters": 32 if tiling.block_q == 192 else producer,
            **constants,
        },
        {
            "query_map": Map(TensorMap("query", tokens, tiling.pack)),
            "key_map": Map(None if copies else TensorMap("key", piece or tiling.block_kv)),
            "value_map": Map(None if copies else TensorMap("value", piece or tiling.block_kv)),
            "bias_map": Map(TensorMap("bias", tiling.block_q) if stages_bias else None),
            "result_map": Map(strip if staging else None),
            "tile_queue": builder.tile_queue(),
            "partials": builder.tensor("partials"),
            "schedule": schedule,
            **members,
        },
        threads=source.threads,
        shared_bytes=source.shared_bytes,
        max_ctas=job.persistent_ctas(
            job.streams * (count + job.sizes.is_ragged * job.sizes.queries) + parts
        ),
        mask_bits=mask_bits,
    )
    splits.add_merge(builder, tiling, tokens * tiling.pack, schedule)
