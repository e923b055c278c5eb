"""Tilings and the launch of sm90/forward.cu."""

import functools

from jax_sdpa.cuda import passes
from jax_sdpa.cuda.params import Builder, divisors
from jax_sdpa.cuda.program import TensorMap
from jax_sdpa.cuda.sm90 import memory
from jax_sdpa.cuda.sm90.order import order
from jax_sdpa.cuda.tiling import Job, Tiling, ceil_div, round_up

_WIDTHS = range(256, 0, -16)
_MAX_PACK = 64


def forward_tilings(job: Job) -> list[Tiling]:
    """The tilings worth trying, the one expected to be fastest first.

    They are few, so that most lengths share their kernels. A Config may ask for any that fits.
    """
    config = job.problem.config
    tilings = [
        tiling
        for pack in dict.fromkeys((_pack(job), 1))
        for block_q in ((128, 192, 64) if config.block_q else (128, 192))
        for block_kv in (_WIDTHS if config.block_kv else _useful_widths(job, block_q, pack))
        if (tiling := fit(job, block_q, block_kv, pack))
    ]
    return sorted(tilings, key=functools.partial(_expected_time, job))


def _pack(job: Job) -> int:
    return max(pack for pack in range(1, _MAX_PACK + 1) if job.sizes.group % pack == 0)


def _useful_widths(job: Job, block_q: int, pack: int) -> list[int]:
    """The usual width, and for a large call those that cover a tile's keys in one or two blocks."""
    usual = [width for width in _WIDTHS if width <= 128 and fit(job, block_q, width, pack)][:1]
    keys = _keys_in_tile(job, block_q // pack)
    if job.streams * _ranks(job, block_q, pack) < 2 * job.target.multiprocessors:
        return usual if block_q <= 128 or job.problem.config.block_q else []
    snug = [round_up(ceil_div(keys, blocks), 16) for blocks in (1, 2)]
    return list(dict.fromkeys((*usual, *(width for width in snug if 64 <= width <= 256))))


def _keys_in_tile(job: Job, tokens: int) -> int:
    """The most keys that a tile of so many tokens sees."""
    band = job.band_width
    return job.sizes.keys if band is None else min(job.sizes.keys, band + tokens - 1)


def _ranks(job: Job, block_q: int, pack: int) -> int:
    """How many tiles share one key head's keys."""
    return ceil_div(job.sizes.queries, block_q // pack) * (job.sizes.group // pack)


def _expected_time(job: Job, tiling: Tiling) -> float:
    """Nanoseconds, by a model fitted to an H200."""
    sizes, tokens = job.sizes, tiling.block_q // tiling.pack
    width = tiling.block_kv
    keys = _keys_in_tile(job, tokens)
    blocks: float = ceil_div(keys, width)
    if memory.is_triangular(job):
        blocks = (keys - (min(sizes.queries, keys) - tokens) / 2) / width + 0.5 * (width != tokens)
    partial = 0.0
    if job.problem.window_right is not None:
        partial = min(blocks, ceil_div(tokens, width) + (width != tokens))
    dims = sizes.head_dim + sizes.value_dim
    key_time = 2.6 + dims * (0.0434 if tiling.block_q == 192 else 0.0305)
    tile_time = (blocks + 0.2 * partial) * (160 + width * key_time) + 150 * key_time
    if dict(tiling.options)["kQueryStages"] == 1:
        tile_time += 100 * key_time * (tiling.block_q / 128) ** 2
    rounds = job.streams * _ranks(job, tiling.block_q, tiling.pack) / job.target.multiprocessors
    # A last round that is not full runs at a higher clock, and uneven tiles fill it.
    return tile_time * max(1.0, (rounds + (-rounds % 1) / 2))


def fit(job: Job, block_q: int, block_kv: int, pack: int) -> Tiling | None:
    """The tiling with as many stages as help and fit, or None if the tile is too large."""
    operands = job.operands
    staged_bias = pack == 1 and memory.can_stage_bias(job)
    has_lookups = operands.mask is not None or operands.query_segments is not None
    busy = has_lookups or job.problem.dropout_rate > 0
    busy |= operands.bias is not None and not staged_bias
    # The output, the scores and the packed weights, beside what features and addresses take.
    registers = round_up(job.sizes.value_dim, 16) // 2 + 3 * block_kv // 4
    if registers > (128 - 64 * busy if block_q == 192 else 192 - 16 * busy):
        return None
    for stages, query_stages in ((4, 3), (4, 2), (3, 2), (2, 2), (2, 1)):
        options = {
            "kQueryStages": query_stages,
            "kStagedBias": staged_bias,
            # With one block a tile, stores spread the warpgroups out by themselves.
            "kTakeTurns": _keys_in_tile(job, block_q // pack) > block_kv or block_kv <= 128,
            "kProducerRegisters": 32 if block_q == 192 else 56 if has_lookups else 40,
        }
        tiling = Tiling("sm90", block_q, block_kv, stages, pack, 1, tuple(options.items()))
        if _shared_bytes(job, tiling) <= job.target.shared_bytes:
            return tiling
    return None


def _shared_bytes(job: Job, tiling: Tiling) -> int:
    sizes, options = job.sizes, dict(tiling.options)
    stage = sum(
        memory.tile_bytes(tiling.block_kv, dim) for dim in (sizes.head_dim, sizes.value_dim)
    )
    if options["kStagedBias"]:
        stage += memory.tile_bytes(tiling.block_q, tiling.block_kv)
    queries = options["kQueryStages"] * memory.tile_bytes(tiling.block_q, sizes.head_dim)
    return queries + tiling.stages * stage + memory.RECORD_BYTES


def _section_width(job: Job, ranks: int) -> int:
    """See place_of (common/scheduler.h). A few tiles for each block even out the finish."""
    if not memory.is_triangular(job):
        return 1
    sizes = job.sizes
    in_cache = memory.L2_BYTES // (2 * sizes.keys * (sizes.head_dim + sizes.value_dim))
    return min(ceil_div(4 * job.target.multiprocessors, ranks), in_cache)


def add_forward(builder: Builder, tiling: Tiling) -> None:
    """Adds the launches of a forward pass."""
    job, sizes, options = builder.job, builder.job.sizes, dict(tiling.options)
    shared_bytes = _shared_bytes(job, tiling)
    tokens = tiling.block_q // tiling.pack
    ranks = _ranks(job, tiling.block_q, tiling.pack)
    passes.add_summaries(builder)
    builder.launch(
        "sm90_forward",
        "sm90/forward.cu",
        {
            "kBlockQ": tiling.block_q,
            "kBlockKV": tiling.block_kv,
            "kStages": tiling.stages,
            "kPack": tiling.pack,
            "kSharedBytes": shared_bytes,
            **options,
        },
        threads=128 + 2 * tiling.block_q,
        shared_bytes=shared_bytes,
        max_blocks=job.streams * ranks,
        maps=(
            TensorMap("query", tokens, tiling.pack),
            TensorMap("key", tiling.block_kv),
            TensorMap("value", tiling.block_kv),
            TensorMap("bias", tiling.block_q) if options["kStagedBias"] else None,
        ),
        tensors=(builder.tile_queue(),),
        scalars=(
            *order(job.streams, ranks, _section_width(job, ranks)),
            *divisors(sizes.key_heads, sizes.group // tiling.pack),
            (sizes.queries - 1) // tokens * tokens,
        ),
    )
