"""Plans and launches sm80/forward.cu."""

import itertools

from jax_sdpa.cuda.kernels import helpers, registers, scheduler
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.sm80 import ctas
from jax_sdpa.cuda.kernels.sm80.ctas import WarpTiling
from jax_sdpa.cuda.kernels.tiling import Job, ceil_div, round_up


def forward_tilings(job: Job) -> list[WarpTiling]:
    """The tilings that fit, the one expected to be fastest first."""
    sizes, mask = job.sizes, job.operands.mask
    # Here even a staged bias passes through registers.
    is_plain = registers.cost(job, stages_bias=False).scores < registers.STEP
    widths = ctas.SIZES if is_plain else ctas.SIZES[1:]
    tilings = [
        tiling
        for shape in itertools.product((128, 64), widths, {1, sizes.group})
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
            tiling.block_kv >= 32,
            tiling.block_q == 64 or (rows_are_many and fills_card),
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
    helpers.add_summaries(builder)
    ctas.launch(
        builder,
        "forward",
        tiling,
        {"kPack": tiling.pack},
        {
            "schedule": scheduler.query_schedule(
                job, tiling, tiles, ctas.section_width(stream_bytes)
            )
        },
        tiles=_tiles(job, tiling),
        shared_bytes=_shared_bytes(job, tiling),
    )


def _fit(job: Job, block_q: int, block_kv: int, pack: int) -> WarpTiling | None:
    """The tiling of this shape, if it fits.

    Two strips for a warp halve its reads of K and V, which bound the speed.
    """
    for strips in (2, 1) if block_q == 128 else (1,):
        threads = 2 * block_q // strips
        tiling = WarpTiling(block_q=block_q, block_kv=block_kv, pack=pack, threads=threads)
        size = _shared_bytes(job, tiling)
        accumulators = strips * (round_up(job.sizes.value_dim, 16) + block_kv) // 2
        fits = size <= job.target.shared_bytes and accumulators <= ctas.accumulators(job)
        if fits and (strips == 1 or ctas.is_busy(job, tiling, size)):
            return tiling
    return None


def _tiles(job: Job, tiling: WarpTiling) -> int:
    packs = job.streams * job.sizes.group // tiling.pack
    return packs * ceil_div(job.sizes.queries * tiling.pack, tiling.block_q)


def _shared_bytes(job: Job, tiling: WarpTiling) -> int:
    head_width, value_width = (round_up(x, 16) for x in (job.sizes.head_dim, job.sizes.value_dim))
    elements = tiling.block_q * head_width + tiling.block_kv * (head_width + value_width)
    bias = ctas.bias_bytes(job, tiling) if ctas.has_aligned_bias(job) else 0
    return elements * job.dtype.itemsize + bias + ctas.RECORD_BYTES
