"""Tilings and the launches of sm90/backward.cu."""

import dataclasses
import enum

from jax_sdpa.cuda.kernels import passes
from jax_sdpa.cuda.kernels.builder import Builder, divisors
from jax_sdpa.cuda.kernels.sm90 import backward_queries, memory
from jax_sdpa.cuda.kernels.sm90.order import order
from jax_sdpa.cuda.kernels.tiling import Job, Tiling, ceil_div, round_up
from jax_sdpa.cuda.runtime.program import TensorMap

BLOCK_KV = 128
# Stages of queries and of keys.
_BUFFERING = ((3, 2), (2, 2), (2, 1), (1, 1))


class _Sweep(enum.IntEnum):
    """As in sm90/key_tile.h."""

    DOWN = 0
    DOWN_THEN_UP = 1
    AROUND = 2


def backward_tilings(job: Job) -> list[Tiling]:
    """The tilings that fit, the one expected to be fastest first.

    Finding the query gradient together with the others takes five matmuls a block and not seven.
    But it adds to a float32 sum in no fixed order, and clearing and converting that sum cost more
    than they save on many short rows.
    """
    sizes = job.sizes
    apart = [_fit(job, block_q, with_queries=False) for block_q in _query_blocks(job)]
    together = []
    fits_registers = sizes.head_dim <= 128 and _gradient_registers(job) <= 128
    if fits_registers and not job.problem.config.deterministic:
        together = [_fit(job, block_q, with_queries=True) for block_q in _query_blocks(job)]
    is_short = _mean_keys(job) <= 384 + 4 * sizes.head_dim
    is_large = job.streams * ceil_div(sizes.keys, BLOCK_KV) >= job.multiprocessors
    return [x for x in (apart + together if is_short and is_large else together + apart) if x]


def _mean_keys(job: Job) -> float:
    """About how many keys a query sees."""
    sizes = job.sizes
    keys = sizes.keys if job.band_width is None else min(sizes.keys, job.band_width)
    return keys - memory.is_triangular(job) * min(sizes.queries, keys) / 2


def _gradient_registers(job: Job) -> int:
    """What a thread needs for its part of the key and value gradients."""
    return sum(round_up(dim, 16) // 2 for dim in (job.sizes.head_dim, job.sizes.value_dim))


def _is_plain(job: Job) -> bool:
    """Whether the scores and their gradients are all that a step keeps in registers."""
    reads_bias = job.operands.bias is not None and not memory.can_stage_bias(job)
    return job.problem.soft_cap is None and job.problem.dropout_rate == 0 and not reads_bias


def _query_blocks(job: Job) -> tuple[int, ...]:
    if _gradient_registers(job) > 128:
        return (48,)
    is_narrow = max(job.sizes.head_dim, job.sizes.value_dim) <= 64
    return (128, 64) if is_narrow and _is_plain(job) else (64,)


def _fit(job: Job, block_q: int, *, with_queries: bool, with_keys: bool = True) -> Tiling | None:
    """The tiling with as many stages as help and fit."""
    # Bias tiles and lookups give the producer more to hold, and so do several batch axes.
    is_lean = not (job.has_lookups or job.operands.bias is not None or len(job.sizes.batch) > 1)
    registers = _gradient_registers(job) + block_q
    # Where both gradients do not fit, that of the values has a launch of its own.
    has_both = registers <= (208 if is_lean and _is_plain(job) else 192)
    spare = (208 if _is_plain(job) else 192) - registers
    for stages, key_stages in _BUFFERING[: 2 if with_queries else None]:
        options = {
            "kWithQueries": with_queries,
            "kWithKeys": with_keys,
            "kWithValues": has_both or not with_keys,
            "kKeyStages": key_stages,
            "kStagedBias": memory.can_stage_bias(job),
            "kReadAhead": not job.has_lookups and (not has_both or spare >= block_q // 4),
            "kProducerRegisters": 24 if is_lean and has_both else 40,
        }
        tiling = Tiling("sm90", block_q, BLOCK_KV, stages, 1, _splits(job), tuple(options.items()))
        if _shared_bytes(job, tiling) <= job.target.shared_bytes:
            return tiling
    return None


def _splits(job: Job) -> int:
    """Among how many tiles a group's heads are shared out, so that the tiles fill the card."""
    group = job.sizes.group
    if job.problem.config.deterministic:
        return 1
    tiles = job.streams * ceil_div(job.sizes.keys, BLOCK_KV)
    blocks = job.multiprocessors

    def time(splits: int) -> float:
        if memory.is_triangular(job):
            rounds = max(1.0, tiles * splits / 2 / blocks)
        else:
            rounds = ceil_div(tiles * splits, blocks)
        return rounds / splits * (1.15 if splits > 1 else 1.0)

    return min((splits for splits in range(1, group + 1) if group % splits == 0), key=time)


def _shared_bytes(job: Job, tiling: Tiling) -> int:
    sizes, options = job.sizes, dict(tiling.options)
    scores = memory.tile_bytes(tiling.block_q, BLOCK_KV)
    stage = sum(memory.tile_bytes(tiling.block_q, dim) for dim in (sizes.head_dim, sizes.value_dim))
    total = tiling.stages * (stage + scores * options["kStagedBias"])
    total += options["kKeyStages"] * memory.tile_bytes(BLOCK_KV, sizes.head_dim)
    total += options["kWithKeys"] * memory.tile_bytes(BLOCK_KV, sizes.value_dim)
    if options["kWithQueries"]:
        total += 2 * scores + tiling.block_q * sizes.head_dim * 4
    stats = tiling.stages * passes.STATS * tiling.block_q * 4
    return total + round_up(stats + 1024, memory.RECORD_BYTES)


def add_backward(builder: Builder, tiling: Tiling) -> None:
    """Adds the launches of a backward pass."""
    job, sizes, options = builder.job, builder.job.sizes, dict(tiling.options)
    passes.add_summaries(builder, transposed=True)
    if options["kWithQueries"]:
        passes.add_sum(builder, "query", tiling.block_q, sizes.head_dim)
    if tiling.splits > 1:
        passes.add_sum(builder, "key", BLOCK_KV, sizes.head_dim)
        passes.add_sum(builder, "value", BLOCK_KV, sizes.value_dim)
    passes.add_prepare(builder, tiling.block_q)
    if not options["kWithQueries"]:
        backward_queries.add(builder, tiling.block_q)
    if not options["kWithValues"]:
        fitted = _fit(job, tiling.block_q, with_queries=False, with_keys=False)
        assert fitted, "this launch needs less shared memory than that of the keys"
        _launch(builder, dataclasses.replace(fitted, splits=tiling.splits))
    _launch(builder, tiling)
    if options["kWithQueries"] or tiling.splits > 1:
        passes.add_finish(builder, tiling.block_q, BLOCK_KV)


def _launch(builder: Builder, tiling: Tiling) -> None:
    job, options = builder.job, dict(tiling.options)
    found = [x.lower() for x in ("Keys", "Values") if options[f"kWith{x}"]]
    name = "_".join(["sm90_backward", *([] if options["kWithQueries"] else found)])
    shared_bytes = _shared_bytes(job, tiling)
    ranks = ceil_div(job.sizes.keys, BLOCK_KV)
    streams = job.streams * tiling.splits
    if memory.is_triangular(job):
        sweep, width = _Sweep.DOWN_THEN_UP, 2 * job.multiprocessors // ranks
    else:
        sweep, width = _Sweep.DOWN if job.band_width is None else _Sweep.AROUND, 1
    builder.launch(
        name,
        "sm90/backward.cu",
        {
            "kBlockQ": tiling.block_q,
            "kBlockKV": BLOCK_KV,
            "kStages": tiling.stages,
            "kSharedBytes": shared_bytes,
            **options,
        },
        threads=384,
        shared_bytes=shared_bytes,
        max_blocks=job.persistent_blocks(streams * ranks),
        maps=(
            TensorMap("query", tiling.block_q),
            TensorMap("key", BLOCK_KV),
            TensorMap("value", BLOCK_KV),
            TensorMap("d_out", tiling.block_q),
            TensorMap("bias", tiling.block_q) if options["kStagedBias"] else None,
        ),
        tensors=(*passes.GRADIENT_TENSORS, builder.tile_queue()),
        scalars=(
            *order(streams, ranks, width),
            *divisors(tiling.splits, job.sizes.key_heads * tiling.splits),
            *divisors(job.sizes.group // tiling.splits),
            sweep,
        ),
    )
