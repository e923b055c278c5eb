"""What the kernels that own tiles of queries (sm90/query_tile.h) share in their plans."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Literal

from jax_sdpa.cuda.kernels import registers, scheduler
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.call import Constants
from jax_sdpa.cuda.kernels.params import Map, Value
from jax_sdpa.cuda.kernels.sm90 import memory
from jax_sdpa.cuda.kernels.tiling import Job, Tiling, ceil_div, round_up
from jax_sdpa.cuda.runtime.program import TensorMap

WIDTHS = range(256, 0, -16)
_MAX_PACK = 64

KernelName = Literal["forward", "backward_dq", "tangent"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class QueryTiling(Tiling):
    kernel = "sm90"
    query_stages: int


def largest_pack(job: Job) -> int:
    return max(pack for pack in range(1, _MAX_PACK + 1) if job.sizes.group % pack == 0)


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


def useful(
    job: Job, block_q: int, pack: int, fit: Callable[[Job, int, int, int], QueryTiling | None]
) -> list[QueryTiling]:
    """The tiling of the usual width, and those that cover a tile's keys in one or two blocks.

    A small call gets only the usual one of 128 rows: there, reusing a kernel matters more.
    """
    fitting = {width: x for width in WIDTHS if (x := fit(job, block_q, width, pack))}
    widths = [width for width in fitting if width <= 128][:1]
    if job.streams * _ranks(job, block_q, pack) < 2 * job.multiprocessors:
        return [fitting[width] for width in widths if block_q == 128]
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
    return job.problem.mask_mod is not None and job.has_lookups


def deepest(
    job: Job, block_q: int, block_kv: int, pack: int, name: KernelName
) -> QueryTiling | None:
    """The tiling with as many stages as help and fit, or None if the tile is too large."""
    if block_q == 192 and _relays_blocks(job):  # its assisting warps have too few registers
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
    stage = sum(memory.tile_bytes(tiling.block_kv, dim, job.operands.key.dtype) for dim in dims)
    records = memory.RECORD_BYTES * (1 + _relays_blocks(job))
    if name == "tangent":
        held = memory.tile_bytes(tiling.block_q, dims[0], job.dtype)
        return 2 * (tiling.query_stages * held + tiling.stages * stage) + records
    if _stages_bias(job, tiling.pack):
        stage += memory.tile_bytes(tiling.block_q, tiling.block_kv, job.operands.bias.dtype)
    held_dims = dims if name == "backward_dq" else dims[:1]
    held = sum(memory.tile_bytes(tiling.block_q, dim, job.dtype) for dim in held_dims)
    return tiling.query_stages * held + tiling.stages * stage + records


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
) -> None:
    """Adds a launch of sm90/`name`.cu."""
    job = builder.job
    tokens = tiling.block_q // tiling.pack
    count = _ranks(job, tiling.block_q, tiling.pack)
    tiles = ceil_div(job.sizes.queries, tokens)
    stages_bias = name != "tangent" and _stages_bias(job, tiling.pack)
    builder.launch(
        f"sm90_{name}",
        f"sm90/{name}.cu",
        {
            "kBlockQ": tiling.block_q,
            "kBlockKV": tiling.block_kv,
            "kStages": tiling.stages,
            "kQueryStages": tiling.query_stages,
            "kPack": tiling.pack,
            "kBackward": name == "backward_dq",
            "kTangent": name == "tangent",
            "kStagedBias": stages_bias,
            "kRelaysBlocks": _relays_blocks(job),
            "kColumnAlignment": memory.column_alignment(
                job, job.operands.key_lengths, tiling.block_kv
            ),
            # With one block a tile, stores spread the warpgroups out by themselves.
            "kPingPong": _keys_in_tile(job, tokens) > tiling.block_kv or tiling.block_kv <= 128,
            "kProducerRegisters": 32 if tiling.block_q == 192 else 56 if job.has_lookups else 40,
            **constants,
        },
        {
            "query_map": Map(TensorMap("query", tokens, tiling.pack)),
            "key_map": Map(TensorMap("key", tiling.block_kv)),
            "value_map": Map(TensorMap("value", tiling.block_kv)),
            "bias_map": Map(TensorMap("bias", tiling.block_q) if stages_bias else None),
            "tile_queue": builder.tile_queue(),
            "schedule": scheduler.query_schedule(job, tiling, tiles, _section_width(job, count)),
            **members,
        },
        threads=128 + 2 * tiling.block_q,
        shared_bytes=_shared_bytes(job, tiling, name),
        max_ctas=job.persistent_ctas(job.streams * count),
        mask_bits=mask_bits,
    )
