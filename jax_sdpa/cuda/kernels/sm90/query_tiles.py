"""What the two kernels that own tiles of queries (sm90/query_tile.h) share in their plans."""

from collections.abc import Callable, Iterable, Mapping

from jax_sdpa.cuda.kernels.builder import Builder, Constants, divisors
from jax_sdpa.cuda.kernels.sm90 import memory
from jax_sdpa.cuda.kernels.sm90.order import order
from jax_sdpa.cuda.kernels.tiling import Job, Tiling, ceil_div, round_up
from jax_sdpa.cuda.runtime.program import TensorMap

WIDTHS = range(256, 0, -16)
_MAX_PACK = 64


def largest_pack(job: Job) -> int:
    return max(pack for pack in range(1, _MAX_PACK + 1) if job.sizes.group % pack == 0)


def _keys_in_tile(job: Job, tokens: int) -> int:
    """The most keys that a tile of so many tokens sees."""
    band = job.band_width
    return job.sizes.keys if band is None else min(job.sizes.keys, band + tokens - 1)


def _ranks(job: Job, block_q: int, pack: int) -> int:
    """How many tiles share one key head's keys."""
    return ceil_div(job.sizes.queries, block_q // pack) * (job.sizes.group // pack)


def mean_blocks(job: Job, tiling: Tiling) -> float:
    """How many blocks of keys a tile visits."""
    tokens, width = tiling.block_q // tiling.pack, tiling.block_kv
    keys = _keys_in_tile(job, tokens)
    if not memory.is_triangular(job):
        return ceil_div(keys, width)
    return (keys - (min(job.sizes.queries, keys) - tokens) / 2) / width + 0.5 * (width != tokens)


def rounds(job: Job, tiling: Tiling) -> float:
    """How many tiles' time the launch takes."""
    count = job.streams * _ranks(job, tiling.block_q, tiling.pack) / job.multiprocessors
    # A last round that is not full runs at a higher clock, and uneven tiles fill it.
    return max(1.0, count + (-count % 1) / 2)


def useful(
    job: Job, block_q: int, pack: int, fit: Callable[[Job, int, int, int], Tiling | None]
) -> list[Tiling]:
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


def is_busy(job: Job, pack: int) -> bool:
    """Whether features take many of the consumers' registers."""
    return job.has_lookups or job.problem.dropout_rate > 0 or reads_bias(job, pack)


def reads_bias(job: Job, pack: int) -> bool:
    """Whether the consumers read a bias from global memory, element by element."""
    return job.operands.bias is not None and not _stages_bias(job, pack)


def _stages_bias(job: Job, pack: int) -> bool:
    return pack == 1 and memory.can_stage_bias(job)


def deepest(job: Job, block_q: int, block_kv: int, pack: int, *, backward: bool) -> Tiling | None:
    """The tiling with as many stages as help and fit, or None if the tile is too large."""
    for stages, query_stages in ((4, 3), (4, 2), (3, 2), (2, 2), (2, 1)):
        options = {
            "kBackward": backward,
            "kQueryStages": query_stages,
            "kStagedBias": _stages_bias(job, pack),
            # With one block a tile, stores spread the warpgroups out by themselves.
            "kTakeTurns": _keys_in_tile(job, block_q // pack) > block_kv or block_kv <= 128,
            "kProducerRegisters": 32 if block_q == 192 else 56 if job.has_lookups else 40,
        }
        tiling = Tiling("sm90", block_q, block_kv, stages, pack, 1, tuple(options.items()))
        if _shared_bytes(job, tiling) <= job.target.shared_bytes:
            return tiling
    return None


def _shared_bytes(job: Job, tiling: Tiling) -> int:
    sizes, options = job.sizes, dict(tiling.options)
    dims = (sizes.head_dim, sizes.value_dim)
    stage = sum(memory.tile_bytes(tiling.block_kv, dim) for dim in dims)
    stage += options["kStagedBias"] * memory.tile_bytes(tiling.block_q, tiling.block_kv)
    held = sum(memory.tile_bytes(tiling.block_q, dim) for dim in dims[: 1 + options["kBackward"]])
    return options["kQueryStages"] * held + tiling.stages * stage + memory.RECORD_BYTES


def _section_width(job: Job, count: int) -> int:
    """See place_of (common/scheduler.h). A few tiles for each block even out the finish."""
    if not memory.is_triangular(job):
        return 1
    sizes = job.sizes
    in_cache = memory.L2_BYTES // (2 * sizes.keys * (sizes.head_dim + sizes.value_dim))
    return min(ceil_div(4 * job.multiprocessors, count), in_cache)


def launch(
    builder: Builder,
    name: str,
    tiling: Tiling,
    constants: Constants | None = None,
    tensors: Iterable[str] = (),
    stand_ins: Mapping[str, str] | None = None,
) -> None:
    """Adds a launch of sm90/`name`.cu, whose Params have `tensors` after the queue."""
    job, sizes, options = builder.job, builder.job.sizes, dict(tiling.options)
    shared_bytes = _shared_bytes(job, tiling)
    tokens = tiling.block_q // tiling.pack
    count = _ranks(job, tiling.block_q, tiling.pack)
    builder.launch(
        f"sm90_{name}",
        f"sm90/{name}.cu",
        {
            "kBlockQ": tiling.block_q,
            "kBlockKV": tiling.block_kv,
            "kStages": tiling.stages,
            "kPack": tiling.pack,
            "kSharedBytes": shared_bytes,
            **options,
            **(constants or {}),
        },
        threads=128 + 2 * tiling.block_q,
        shared_bytes=shared_bytes,
        max_blocks=job.persistent_blocks(job.streams * count),
        maps=(
            TensorMap("query", tokens, tiling.pack),
            TensorMap("key", tiling.block_kv),
            TensorMap("value", tiling.block_kv),
            TensorMap("bias", tiling.block_q) if options["kStagedBias"] else None,
            *([TensorMap("d_out", tokens, tiling.pack)] if options["kBackward"] else []),
        ),
        tensors=(builder.tile_queue(), *tensors),
        stand_ins=stand_ins,
        scalars=(
            *order(job.streams, count, _section_width(job, count)),
            *divisors(sizes.key_heads, sizes.group // tiling.pack),
            (sizes.queries - 1) // tokens * tokens,
        ),
    )
