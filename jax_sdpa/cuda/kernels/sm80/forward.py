"""Plans and launches sm80/forward.cu."""

import itertools

from jax_sdpa.cuda.kernels import passes
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.sm80 import blocks
from jax_sdpa.cuda.kernels.tiling import Job, Tiling, ceil_div, round_up


def forward_tilings(job: Job) -> list[Tiling]:
    """The tilings that fit, the one expected to be fastest first."""
    sizes, mask = job.sizes, job.operands.mask
    # These need registers of their own, in proportion to a block's width.
    is_plain = job.operands.bias is None and job.problem.dropout_rate == 0
    widths = blocks.SIZES if is_plain else blocks.SIZES[1:]
    tilings = [
        tiling
        for shape in itertools.product((128, 64), widths, {1, sizes.group})
        if (tiling := _fit(job, *shape))
    ]

    # Packed heads skip only the blocks that are hidden from all of them.
    packs_well = mask is None or mask.shape[-3] == 1
    longest = min(job.band_width or sizes.keys, sizes.keys)

    def merit(tiling: Tiling) -> tuple[int, ...]:
        rows_are_many = sizes.queries * tiling.pack > 64
        fills_card = _tiles(job, tiling) >= job.multiprocessors
        return (
            (tiling.pack > 1) == packs_well,
            tiling.block_kv >= 32,
            tiling.block_q == 64 or (rows_are_many and fills_card),
            blocks.is_busy(job, tiling, _shared_bytes(job, tiling)),
            tiling.block_kv <= max(longest // 2, 64),
            tiling.block_kv * job.dtype.itemsize >= 128,
            tiling.block_q / blocks.threads(tiling) > 0.5,
            tiling.block_kv,
            tiling.block_q,
        )

    return sorted(tilings, key=merit, reverse=True)


def add_forward(builder: Builder, tiling: Tiling) -> None:
    """Adds the launches of a forward pass."""
    job, sizes = builder.job, builder.job.sizes
    page_size = 1 if job.operands.page_table is None else job.operands.key.shape[-3]
    stream_bytes = sizes.keys * (sizes.head_dim + sizes.value_dim) * job.dtype.itemsize
    passes.add_summaries(builder)
    blocks.launch(
        builder,
        "forward",
        tiling,
        {"kPack": tiling.pack, "kPageSize": page_size},
        tiles=_tiles(job, tiling),
        shared_bytes=_shared_bytes(job, tiling),
        scalars=(blocks.section_width(stream_bytes) * sizes.group // tiling.pack,),
    )


def _fit(job: Job, block_q: int, block_kv: int, pack: int) -> Tiling | None:
    """The tiling of this shape, if it fits.

    Two strips for a warp halve its reads of K and V, which bound the speed.
    """
    for strips in (2, 1) if block_q == 128 else (1,):
        options = (("kThreads", 2 * block_q // strips),)
        tiling = Tiling("sm80", block_q, block_kv, 1, pack, options=options)
        size = _shared_bytes(job, tiling)
        accumulators = strips * (round_up(job.sizes.value_dim, 16) + block_kv) // 2
        fits = size <= job.target.shared_bytes and accumulators <= blocks.accumulators(job)
        if fits and (strips == 1 or blocks.is_busy(job, tiling, size)):
            return tiling
    return None


def _tiles(job: Job, tiling: Tiling) -> int:
    packs = job.streams * job.sizes.group // tiling.pack
    return packs * ceil_div(job.sizes.queries * tiling.pack, tiling.block_q)


def _shared_bytes(job: Job, tiling: Tiling) -> int:
    head_width, value_width = (round_up(x, 16) for x in (job.sizes.head_dim, job.sizes.value_dim))
    elements = tiling.block_q * head_width + tiling.block_kv * (head_width + value_width)
    bias = blocks.bias_bytes(job, tiling) if blocks.has_aligned_bias(job) else 0
    return elements * job.dtype.itemsize + bias + blocks.RECORD_BYTES
