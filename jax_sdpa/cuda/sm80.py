"""Plans and launches of the mma.sync kernels, which run on every card from Ampere on."""

import itertools

import numpy as np

from jax_sdpa.cuda import passes
from jax_sdpa.cuda.params import Builder
from jax_sdpa.cuda.tiling import Job, Tiling, ceil_div, round_up

_BLOCKS = (128, 64, 32, 16)
_ACCUMULATORS = 192  # of a thread's 255 registers
_RESERVED_BYTES = 1024  # of shared memory, by the driver for each block
_CACHED_BYTES = 16 << 20  # what a section of streams may take of L2
EVERY_BLOCK = (1 << 20) - 1  # blocks for each multiprocessor, so that each tile has its own


def forward_tilings(job: Job) -> list[Tiling]:
    sizes, mask = job.sizes, job.operands.mask
    value_width = round_up(sizes.value_dim, 16)
    # Packed heads skip only the blocks that are hidden from all of them.
    prefers_packing = mask is None or mask.shape[-3] == 1
    tilings = []
    for pack, block_q, block_kv in itertools.product({1, sizes.group}, (128, 64), _BLOCKS):
        # Two strips for a warp halve its reads of K and V, which bound the speed.
        strips = 2 if block_q == 128 and value_width <= 128 else 1
        options = (("kThreads", 2 * block_q // strips), ("kHoldsQueries", False))
        tiling = Tiling("sm80", block_q, block_kv, 1, pack, options=options)
        accumulators = strips * (value_width + block_kv * (1 + _score_cost(job))) // 2
        if accumulators <= _ACCUMULATORS and _forward_bytes(job, tiling) <= job.target.shared_bytes:
            tilings.append(tiling)

    def merit(tiling: Tiling) -> tuple[int, ...]:
        threads = dict(tiling.options)["kThreads"] * _resident(job, _forward_bytes(job, tiling))
        is_filled = (
            sizes.queries * tiling.pack > 64
            and _forward_tiles(job, tiling) >= job.target.multiprocessors
        )
        return (
            (tiling.pack > 1) == prefers_packing,
            tiling.block_kv >= 32,
            tiling.block_q == 64 or is_filled,
            threads >= 256,
            tiling.block_q,
            -abs(tiling.block_kv - 64),
        )

    return sorted(tilings, key=merit, reverse=True)


def add_forward(builder: Builder, tiling: Tiling) -> None:
    job = builder.job
    options = dict(tiling.options)
    sizes = job.sizes
    constants = {
        **block_constants(tiling),
        "kPack": tiling.pack,
        "kPageSize": 1 if job.operands.page_table is None else job.operands.key.shape[-3],
    }
    stream_bytes = sizes.keys * (sizes.head_dim + sizes.value_dim) * job.dtype.itemsize
    passes.add_summaries(builder)
    builder.launch(
        "sm80_forward",
        "sm80/forward.cu",
        constants,
        threads=options["kThreads"],
        shared_bytes=_forward_bytes(job, tiling),
        blocks_per_multiprocessor=EVERY_BLOCK,
        max_blocks=_forward_tiles(job, tiling),
        scalars=(_section_width(stream_bytes) * sizes.group // tiling.pack,),
    )


def backward_tilings(job: Job) -> list[Tiling]:
    sizes = job.sizes
    width = vector_width(job)
    tilings = []
    for block_kv, block_q, stages in itertools.product(_BLOCKS, _BLOCKS[1:], (2, 1)):
        splits = _backward_splits(job, block_kv)
        tiling = Tiling("sm80", block_q, block_kv, stages, 1, splits, (("kThreads", 256),))
        accumulators = block_kv * (width + 2 * block_q * (1 + _score_cost(job))) // 256
        if (
            accumulators <= _ACCUMULATORS
            and block_kv * width <= 128 * 256
            and _backward_bytes(job, tiling) <= job.target.shared_bytes
        ):
            tilings.append(tiling)

    def merit(tiling: Tiling) -> tuple[int, ...]:
        return (
            tiling.block_kv < 2 * max(sizes.keys, 64),
            tiling.block_q * tiling.block_kv,
            tiling.block_kv,
            tiling.stages,
        )

    return sorted(tilings, key=merit, reverse=True)[:4]


def add_backward(builder: Builder, tiling: Tiling) -> None:
    job = builder.job
    sizes = job.sizes
    deterministic = job.problem.config.deterministic
    passes.add_summaries(builder, transposed=True)
    passes.add_sum(builder, "query", tiling.block_q, sizes.head_dim)
    if deterministic:
        builder.tile_queue()
        builder.output(
            "adders", (sizes.heads, round_up(sizes.queries, tiling.block_q) // 16), np.uint32, "hr"
        )
    if tiling.splits > 1:
        passes.add_sum(builder, "key", tiling.block_kv, sizes.head_dim)
        passes.add_sum(builder, "value", tiling.block_kv, sizes.value_dim)
    passes.add_prepare(builder, tiling.block_q)
    row_bytes = (sizes.head_dim + sizes.value_dim) * job.dtype.itemsize + 4 * sizes.head_dim
    stream_bytes = sizes.queries * sizes.group // tiling.splits * row_bytes
    builder.launch(
        "sm80_backward",
        "sm80/backward.cu",
        {**block_constants(tiling), "kDeterministic": deterministic},
        threads=dict(tiling.options)["kThreads"],
        shared_bytes=_backward_bytes(job, tiling),
        blocks_per_multiprocessor=EVERY_BLOCK,
        max_blocks=job.streams * tiling.splits * ceil_div(sizes.keys, tiling.block_kv),
        tensors=(*passes.GRADIENT_TENSORS, "tile_queue"),
        scalars=(tiling.splits, _section_width(stream_bytes)),
    )
    # Blocks of keys start at 0 whatever the live length, as blocks of one key would.
    passes.add_finish(builder, tiling.block_q, 1)


def block_constants(tiling: Tiling) -> dict[str, bool | int]:
    return {
        "kBlockQ": tiling.block_q,
        "kBlockKV": tiling.block_kv,
        "kStages": tiling.stages,
        "kResident": 1,
        **dict(tiling.options),
    }


def vector_width(job: Job) -> int:
    """The columns of both VectorTiles of one side (sm80/derivatives.h)."""
    dims = (job.sizes.head_dim, job.sizes.value_dim)
    return sum(round_up(dim, 32 if dim > 128 else 16) for dim in dims)


def side_bytes(job: Job, tiling: Tiling) -> tuple[int, int]:
    """The sizes of KeySide and QuerySide (sm80/derivatives.h)."""
    row_bytes = vector_width(job) * job.dtype.itemsize
    stats = 2 if job.operands.bias is None else 3
    return tiling.block_kv * row_bytes, round_up(tiling.block_q * (row_bytes + 4 * stats), 128)


def _score_cost(job: Job) -> int:
    return 0


def _forward_bytes(job: Job, tiling: Tiling) -> int:
    head_width, value_width = (round_up(x, 16) for x in (job.sizes.head_dim, job.sizes.value_dim))
    keys = tiling.stages * tiling.block_kv
    return (tiling.block_q * head_width + keys * (head_width + value_width)) * job.dtype.itemsize


def _forward_tiles(job: Job, tiling: Tiling) -> int:
    packs = job.streams * job.sizes.group // tiling.pack
    return packs * ceil_div(job.sizes.queries * tiling.pack, tiling.block_q)


def _backward_bytes(job: Job, tiling: Tiling) -> int:
    keys, queries = side_bytes(job, tiling)
    scores = tiling.block_q * tiling.block_kv * job.dtype.itemsize
    return keys + tiling.stages * queries + 2 * scores + 128


def _backward_splits(job: Job, block_kv: int) -> int:
    """The fewest parts of a group that give every multiprocessor a few tiles."""
    if job.problem.config.deterministic:
        return 1
    group = job.sizes.group
    tiles = job.streams * ceil_div(job.sizes.keys, block_kv)
    enough = ceil_div(3 * job.target.multiprocessors, tiles)
    return min(x for x in range(1, group + 1) if group % x == 0 and x >= min(enough, group))


def _resident(job: Job, shared_bytes: int) -> int:
    """How many blocks fit a multiprocessor's shared memory."""
    return (job.target.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)


def _section_width(stream_bytes: int) -> int:
    return min(max(_CACHED_BYTES // stream_bytes, 1), 256)
