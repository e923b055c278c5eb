"""Plans and launches sm80/backward.cu."""

import itertools

import numpy as np

from jax_sdpa.cuda.kernels import passes
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.sm80 import blocks
from jax_sdpa.cuda.kernels.tiling import Job, Tiling, ceil_div, round_up

_OFFERED = 4
_SHORT = 2048  # rows of queries for a tile
_KEPT = 128  # registers that dK and dV may take


def backward_tilings(job: Job) -> list[Tiling]:
    """The best few tilings that fit, the one expected to be fastest first."""
    tilings = []
    for block_kv, block_q, threads in itertools.product(blocks.SIZES, blocks.SIZES, (128, 256)):
        options = (("kThreads", threads),)
        tiling = Tiling("sm80", block_q, block_kv, 1, 1, _splits(job, block_kv), options)
        kept = block_kv * blocks.vector_width(job) // threads
        passing = block_q * max(2 * block_kv, job.sizes.head_dim) // threads
        fits = _shared_bytes(job, tiling) <= job.target.shared_bytes
        if fits and kept <= _KEPT and kept + passing <= blocks.accumulators(job):
            tilings.append(tiling)

    is_short = job.sizes.queries * job.sizes.group <= _SHORT

    def merit(tiling: Tiling) -> tuple[int, ...]:
        threads = blocks.threads(tiling)
        # A warp's share of the scores decides how often it rereads operands.
        share = tiling.block_q * tiling.block_kv // threads
        # Small blocks hide each other's start and end. Wide ones add to dQ less often.
        shape = (
            (min(share, 32), -threads, -tiling.block_q - tiling.block_kv) if is_short else (share,)
        )
        return (
            tiling.block_kv < 2 * max(job.sizes.keys, 64),
            blocks.is_busy(job, tiling, _shared_bytes(job, tiling)),
            *shape,
            tiling.block_kv,
        )

    return sorted(tilings, key=merit, reverse=True)[:_OFFERED]


def add_backward(builder: Builder, tiling: Tiling) -> None:
    """Adds the launches of a backward pass."""
    job, sizes = builder.job, builder.job.sizes
    deterministic = job.problem.config.deterministic
    passes.add_summaries(builder, transposed=True)
    passes.add_sum(builder, "query", tiling.block_q, sizes.head_dim)
    if deterministic:
        builder.tile_queue()
        strips = round_up(sizes.queries, tiling.block_q) // 16
        builder.zeros("adders", (sizes.heads, strips), np.uint32, "hr")
    if tiling.splits > 1:
        passes.add_sum(builder, "key", tiling.block_kv, sizes.head_dim)
        passes.add_sum(builder, "value", tiling.block_kv, sizes.value_dim)
    passes.add_prepare(builder, tiling.block_q)
    row_bytes = (sizes.head_dim + sizes.value_dim) * job.dtype.itemsize + 4 * sizes.head_dim
    stream_bytes = sizes.queries * sizes.group // tiling.splits * row_bytes
    blocks.launch(
        builder,
        "backward",
        tiling,
        {"kDeterministic": deterministic},
        tiles=job.streams * tiling.splits * ceil_div(sizes.keys, tiling.block_kv),
        shared_bytes=_shared_bytes(job, tiling),
        tensors=(*passes.GRADIENT_TENSORS, "tile_queue", "adders"),
        scalars=(tiling.splits, blocks.section_width(stream_bytes)),
    )
    # Blocks of keys start at 0 whatever the live length, as blocks of one key would.
    passes.add_finish(builder, tiling.block_q, 1)


def _splits(job: Job, block_kv: int) -> int:
    """The fewest parts of a group that give every multiprocessor a few tiles."""
    if job.problem.config.deterministic:
        return 1
    group = job.sizes.group
    tiles = job.streams * ceil_div(job.sizes.keys, block_kv)
    enough = min(ceil_div(3 * job.multiprocessors, tiles), group)
    return next(parts for parts in range(enough, group + 1) if group % parts == 0)


def _shared_bytes(job: Job, tiling: Tiling) -> int:
    scores = 2 * tiling.block_q * tiling.block_kv * job.dtype.itemsize
    bias = blocks.bias_bytes(job, tiling) if blocks.has_aligned_bias(job) else 0
    return blocks.side_bytes(job, tiling) + scores + bias + blocks.RECORD_BYTES
