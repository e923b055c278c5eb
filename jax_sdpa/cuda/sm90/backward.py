"""Tilings and the launches of sm90/backward.cu."""

import dataclasses
import enum

import numpy as np

from jax_sdpa.cuda import passes
from jax_sdpa.cuda.params import Builder, divisors
from jax_sdpa.cuda.program import TensorMap
from jax_sdpa.cuda.sm90 import memory
from jax_sdpa.cuda.sm90.order import order
from jax_sdpa.cuda.tiling import Job, Tiling, ceil_div, round_up

BLOCK_KV = 128
# Stages of queries and of keys, and whether the query gradient leaves through shared memory.
_BUFFERING = ((3, 2, True), (2, 2, True), (2, 1, True), (1, 1, True), (1, 1, False))


class _Sweep(enum.IntEnum):
    """As in sm90/backward_shared.h."""

    DOWN = 0
    DOWN_THEN_UP = 1
    AROUND = 2


def backward_tilings(job: Job) -> list[Tiling]:
    """The tilings that fit, the one expected to be fastest first."""
    sizes, problem = job.sizes, job.problem
    narrow = max(sizes.head_dim, sizes.value_dim) <= 64
    plain = problem.soft_cap is None and problem.dropout_rate == 0
    plain &= job.operands.bias is None or memory.can_stage_bias(job)
    blocks = (128, 64) if narrow and plain else (64,)
    return [tiling for block_q in blocks if (tiling := fit(job, block_q))]


def fit(job: Job, block_q: int, *, with_keys: bool = True) -> Tiling | None:
    """The tiling with as many stages as help and fit."""
    operands = job.operands
    has_lookups = operands.mask is not None or operands.query_segments is not None
    is_widest = with_keys and job.sizes.head_dim > 192
    for staged_bias in dict.fromkeys((memory.can_stage_bias(job), False)):
        for stages, key_stages, staged_sum in _BUFFERING:
            options = {
                "kKeyStages": key_stages if with_keys else 1,
                "kStagedBias": staged_bias,
                "kStagedSum": staged_sum,
                "kReadAhead": int(block_q == 64 and not has_lookups and not is_widest),
                "kOrder": 1,
                "kAhead": False,
                "kProducerRegisters": 40
                if has_lookups or staged_bias or _takes_two_launches(job)
                else 24,
            }
            tiling = Tiling(
                "sm90", block_q, BLOCK_KV, stages, 1, _splits(job), tuple(options.items())
            )
            if _shared_bytes(job, tiling, with_keys=with_keys) <= job.target.shared_bytes:
                return tiling
    return None


def _takes_two_launches(job: Job) -> bool:
    """Whether the key and value gradients are too wide to fit registers together."""
    return job.sizes.head_dim + job.sizes.value_dim > 256


def _splits(job: Job) -> int:
    """Among how many tiles a group's heads are shared out, so that the tiles fill the card."""
    group = job.sizes.group
    if job.problem.config.deterministic:
        return 1
    tiles = job.streams * ceil_div(job.sizes.keys, BLOCK_KV)
    blocks = job.target.multiprocessors

    def time(splits: int) -> float:
        if memory.is_triangular(job):
            rounds = max(1.0, tiles * splits / 2 / blocks)
        else:
            rounds = ceil_div(tiles * splits, blocks)
        return rounds / splits * (1.15 if splits > 1 else 1.0)

    return min((splits for splits in range(1, group + 1) if group % splits == 0), key=time)


def _shared_bytes(job: Job, tiling: Tiling, *, with_keys: bool) -> int:
    sizes, options = job.sizes, dict(tiling.options)
    scores = memory.tile_bytes(tiling.block_q, BLOCK_KV)
    stage = sum(memory.tile_bytes(tiling.block_q, dim) for dim in (sizes.head_dim, sizes.value_dim))
    stage += scores * options["kStagedBias"]
    total = tiling.stages * stage + options["kKeyStages"] * memory.tile_bytes(
        BLOCK_KV, sizes.head_dim
    )
    if with_keys:
        total += memory.tile_bytes(BLOCK_KV, sizes.value_dim) + options["kKeyStages"] * scores
        total += options["kStagedSum"] * tiling.block_q * sizes.head_dim * 4
    else:
        total += memory.RECORD_BYTES  # the absent members leave a gap
    stats = tiling.stages * (2 + (job.operands.bias is not None)) * tiling.block_q * 4
    return total + round_up(stats + 1024, memory.RECORD_BYTES)


def add_backward(builder: Builder, tiling: Tiling) -> None:
    """Adds the launches of a backward pass."""
    job, sizes = builder.job, builder.job.sizes
    passes.add_summaries(builder, transposed=True)
    passes.add_sum(builder, "query", tiling.block_q, sizes.head_dim)
    if tiling.splits > 1:
        passes.add_sum(builder, "key", BLOCK_KV, sizes.head_dim)
        passes.add_sum(builder, "value", BLOCK_KV, sizes.value_dim)
    if job.problem.config.deterministic:
        strips = round_up(sizes.queries, tiling.block_q) // 16
        builder.output("adders", (sizes.heads, strips), np.uint32, "hr")
    passes.add_prepare(builder, tiling.block_q)
    if _takes_two_launches(job):
        fitted = fit(job, tiling.block_q, with_keys=False)
        assert fitted, "this launch needs less shared memory than the other"
        values = dataclasses.replace(fitted, splits=tiling.splits)
        _launch(builder, "sm90_backward_values", values, with_keys=False, with_values=True)
        _launch(builder, "sm90_backward_keys", tiling, with_keys=True, with_values=False)
    else:
        _launch(builder, "sm90_backward", tiling, with_keys=True, with_values=True)
    passes.add_finish(builder, tiling.block_q, BLOCK_KV)


def _launch(
    builder: Builder, name: str, tiling: Tiling, *, with_keys: bool, with_values: bool
) -> None:
    job, options = builder.job, dict(tiling.options)
    shared_bytes = _shared_bytes(job, tiling, with_keys=with_keys)
    ranks = ceil_div(job.sizes.keys, BLOCK_KV)
    streams = job.streams * tiling.splits
    if memory.is_triangular(job):
        sweep, width = _Sweep.DOWN_THEN_UP, 2 * job.target.multiprocessors // ranks
    else:
        sweep, width = _Sweep.DOWN if job.band_width is None else _Sweep.AROUND, 1
    builder.launch(
        name,
        "sm90/backward.cu",
        {
            "kBlockQ": tiling.block_q,
            "kStages": tiling.stages,
            "kWithKeys": with_keys,
            "kWithValues": with_values,
            "kDeterministic": job.problem.config.deterministic and with_keys,
            "kSharedBytes": shared_bytes,
            **options,
        },
        threads=384,
        shared_bytes=shared_bytes,
        max_blocks=streams * ranks,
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
