"""Plans and launches sm80/forward.cu."""

import itertools

from jax_sdpa.cuda.kernels import helpers, key_tiles, ragged, registers, scheduler, splits
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.sm80 import ctas
from jax_sdpa.cuda.kernels.sm80.ctas import WarpTiling
from jax_sdpa.cuda.kernels.tiling import Job, ceil_div, round_up


def forward_tilings(job: Job) -> list[WarpTiling]:
    """The tilings that fit, the one expected to be fastest first."""
    sizes, mask = job.sizes, job.operands.mask
    # Here even a staged bias passes through registers.
    is_plain = registers.cost(job, stages_bias=False).scores < registers.STEP
    widths: tuple[int, ...] = ctas.SIZES if is_plain else ctas.SIZES[1:]
    if job.problem.config.batch_invariant:
        widths = (_invariant_width(job),)
    tilings = [
        tiling
        for shape in itertools.product(
            (64, 32, 16) if job.is_wide else (128, 64), widths, {1, sizes.group}
        )
        if (tiling := _fit(job, *shape))
    ]

    # Packed heads skip only the blocks that are hidden from all of them.
    packs_well = mask is None or mask.shape[-3] == 1
    longest = min(job.band_width or sizes.keys, sizes.keys)

    def merit(tiling: WarpTiling) -> tuple[int, ...]:
        rows_are_many = sizes.queries * tiling.pack > 64
        fills_card = _tiles(job, tiling) >= job.multiprocessors
        return (
            (tiling.pack > 1) == packs_well,
            tiling.block_q if job.is_wide else 0,
            tiling.block_kv >= 32,
            tiling.block_q <= 64 or (rows_are_many and fills_card),
            ctas.is_busy(job, tiling, _shared_bytes(job, tiling)),
            tiling.block_kv <= max(longest // 2, 64),
            tiling.block_kv * job.dtype.itemsize >= 128,
            tiling.block_q / tiling.threads > 0.5,
            tiling.block_kv,
            tiling.block_q,
        )

    return sorted(tilings, key=merit, reverse=True)


def add_forward(builder: Builder, tiling: WarpTiling) -> None:
    """Adds the launches of a forward pass."""
    job, sizes = builder.job, builder.job.sizes
    stream_bytes = sizes.keys * (sizes.head_dim + sizes.value_dim) * job.dtype.itemsize
    tiles = ceil_div(sizes.queries * tiling.pack, tiling.block_q)
    schedule = scheduler.query_schedule(job, tiling, tiles, ctas.section_width(stream_bytes))
    tickets = _tiles(job, tiling)
    if sizes.is_ragged:
        tickets = ragged.most_entries(job, tiling, tiling.block_q) * (sizes.heads // tiling.pack)
    helpers.add_summaries(builder)
    ragged.add_prelude(builder, tiling, tiling.block_q, max(256 // tiling.threads, 1))
    parts = splits.add_scratch(builder, tiling, tickets)
    ctas.launch(
        builder,
        "forward",
        tiling,
        {"kPack": tiling.pack, "kSplitsKeys": parts > 0},
        {"schedule": schedule, "partials": builder.tensor("partials")},
        tiles=tickets,
        shared_bytes=_shared_bytes(job, tiling),
    )
    splits.add_merge(builder, tiling, tiling.block_q, schedule)


def _invariant_width(job: Job) -> int:
    """A row's bits depend on it, so it follows from the dtype and the head dims alone."""
    row_bytes = max(job.sizes.head_dim, job.sizes.value_dim) * job.dtype.itemsize
    return 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16


def _fit(job: Job, block_q: int, block_kv: int, pack: int) -> WarpTiling | None:
    """The tiling of this shape, if it fits.

    Two strips for a warp halve its reads of K and V, which bound the speed.
    """
    # From Blackwell on, constants and the base of shared memory take registers too.
    most = ctas.accumulators(job) - registers.STEP * (job.target.capability >= (10, 0))
    most -= 4 * job.sums_rounded_weights  # a second sum for each row
    for strips in (2, 1) if block_q == 128 else (1,):
        threads = 2 * block_q // strips * key_tiles.column_parts(job)
        tiling = WarpTiling(block_q=block_q, block_kv=block_kv, pack=pack, threads=threads)
        size = _shared_bytes(job, tiling)
        accumulators = (
            strips * (key_tiles.widths(job)[1] // key_tiles.column_parts(job) + block_kv) // 2
        )
        fits = size <= job.target.shared_bytes and accumulators <= most
        if fits and (strips == 1 or ctas.is_busy(job, tiling, size)):
            return tiling
    return None


def _tiles(job: Job, tiling: WarpTiling) -> int:
    packs = job.streams * job.sizes.group // tiling.pack
    return packs * ceil_div(job.sizes.queries * tiling.pack, tiling.block_q)


def _shared_bytes(job: Job, tiling: WarpTiling) -> int:
    queries = tiling.block_q * round_up(job.sizes.head_dim, 16) * job.dtype.itemsize
    keys = round_up(tiling.block_kv * key_tiles.bytes_per_key(job), 128)
    bias = ctas.bias_bytes(job, tiling) if ctas.has_aligned_bias(job) else 0
    return queries + keys + bias + ctas.RECORD_BYTES
