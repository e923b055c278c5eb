"""The tilings of sm90/backward.cu, and what each takes of registers and shared memory."""

import dataclasses
import math

from jax_sdpa.cuda.kernels import helpers, registers
from jax_sdpa.cuda.kernels.call import Constants, scales_first
from jax_sdpa.cuda.kernels.sm90 import memory
from jax_sdpa.cuda.kernels.tiling import Job, Tiling, ceil_div, round_up

BLOCK_KV = 128
_LEAST_QUERIES = 1024  # in a split
_PICKERS = 8  # registers (sm90/stat_terms.h)
# Stages of queries and of keys.
_BUFFERING = ((3, 2), (2, 2), (2, 1), (1, 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeyTiling(Tiling):
    kernel = "sm90"
    fused_dq: bool  # or else backward_dq.cu finds it
    key_stages: int


def backward_tilings(job: Job) -> list[KeyTiling]:
    """The tilings that fit, the one expected to be fastest first.

    Fused dQ takes five matmuls a block and not seven. But it adds to a float32 sum in no fixed
    order, and clearing and converting that sum cost more than they save on many short rows.
    """
    sizes = job.sizes
    split = [_fit(job, block_q, fused_dq=False) for block_q in _query_blocks(job)]
    fused = []
    fits_registers = sizes.head_dim <= 128 and _gradient_registers(job) <= 128
    fits_registers &= holds_dk_and_dv(job, 64)
    if fits_registers and not job.problem.config.deterministic:
        fused = [_fit(job, block_q, fused_dq=True) for block_q in _query_blocks(job)]
    is_short = mean_keys(job) <= _keys_to_fuse(job)
    is_large = (
        job.streams * ceil_div(sizes.keys, BLOCK_KV) * query_splits(job, _splits(job))
        >= 0.9 * job.multiprocessors
    )
    return [x for x in (split + fused if is_short and is_large else fused + split) if x]


def dv_tiling(job: Job, of_dk: KeyTiling) -> KeyTiling:
    """That of dV's own launch, which has room for more queries. Lengths tie it to dK's blocks."""
    block_q = 64 if job.operands.query_lengths is None else of_dk.block_q
    fitted = _fit(job, block_q, fused_dq=False, with_dk=False)
    assert fitted, "this launch needs less shared memory than that of dK"
    return dataclasses.replace(fitted, splits=of_dk.splits)


def query_splits(job: Job, splits: int) -> int:
    return splits // math.gcd(splits, job.sizes.group)


def _keys_to_fuse(job: Job) -> int:
    """How many keys a query must see for fused dQ to win. Padding is cleared and converted too."""
    if folds_stats(job) and job.operands.key_lengths is None:
        return 256 + 3 * job.sizes.head_dim
    return 384 + 4 * job.sizes.head_dim


def mean_keys(job: Job) -> float:
    """About how many keys a query sees."""
    sizes = job.sizes
    keys = sizes.keys if job.band_width is None else min(sizes.keys, job.band_width)
    return keys - memory.is_triangular(job) * min(sizes.queries, keys) / 2


def _gradient_registers(job: Job, with_dk: bool = True, with_dv: bool = True) -> int:
    """What a thread needs for its part of dK and dV."""
    dims = (job.sizes.head_dim * with_dk, job.sizes.value_dim * with_dv)
    return sum(round_up(dim, 16) // 2 for dim in dims)


def _cost(job: Job) -> registers.Cost:
    return registers.cost(job, stages_bias=memory.can_stage_bias(job))


def _accumulators(job: Job) -> int:
    """How many of a consumer's registers dK, dV, S and dP may take."""
    if registers.has_long_mod(job):
        return 160
    return 192 if _cost(job).scores + _cost(job).slopes else 208


def _query_blocks(job: Job) -> tuple[int, ...]:
    if _gradient_registers(job) > 128:
        return (48,)
    is_narrow = max(job.sizes.head_dim, job.sizes.value_dim) <= 64
    return (128, 64) if is_narrow and _accumulators(job) == 208 else (64,)


def holds_dk_and_dv(job: Job, block_q: int) -> bool:
    """Where it does not, dV has a launch of its own."""
    room = min(_accumulators(job), 208 - _cost(job).producer)
    return _gradient_registers(job) + block_q <= room


def folds_stats(job: Job) -> bool:
    """See sm90/stat_terms.h. Nothing may come between the matmuls and their stats."""
    problem = job.problem
    changes_scores = problem.score_mod or problem.soft_cap or job.operands.bias is not None
    is_plain = not (changes_scores or problem.dropout_rate or scales_first(job))
    return is_plain and holds_dk_and_dv(job, min(_query_blocks(job)))


def _fit(job: Job, block_q: int, *, fused_dq: bool, with_dk: bool = True) -> KeyTiling | None:
    """The tiling with as many stages as help and fit."""
    for stages, key_stages in _BUFFERING[: 2 if fused_dq else None]:
        tiling = KeyTiling(
            block_q=block_q,
            block_kv=BLOCK_KV,
            stages=stages,
            splits=_splits(job),
            fused_dq=fused_dq,
            key_stages=key_stages,
        )
        if shared_bytes(job, tiling, with_dk) <= job.target.shared_bytes:
            return tiling
    return None


def _splits(job: Job) -> int:
    """Among how many tiles the rows that see a block of keys are shared out, to fill the card.

    They are shared by heads as far as that goes, and then by queries.
    """
    group = job.sizes.group
    if job.problem.config.deterministic:
        return 1
    tiles = job.streams * ceil_div(job.sizes.keys, BLOCK_KV)
    ctas = job.multiprocessors

    def time(splits: int) -> float:
        if memory.is_triangular(job):
            rounds = max(1.0, tiles * splits / 2 / ctas)
        else:
            rounds = ceil_div(tiles * splits, ctas)
        return rounds / splits * (1.15 + splits / 1000 if splits > 1 else 1.0)

    seen_by = min(job.sizes.queries, job.band_width or job.sizes.queries)
    most = min(seen_by // _LEAST_QUERIES, ctas)
    by_heads = (splits for splits in range(1, group + 1) if group % splits == 0)
    return min((*by_heads, *range(2 * group, most * group + 1, group)), key=time)


def shared_bytes(job: Job, tiling: KeyTiling, with_dk: bool) -> int:
    sizes, rows, keys = job.sizes, tiling.block_q, job.operands.key.dtype
    stage = sum(memory.tile_bytes(rows, x, job.dtype) for x in (sizes.head_dim, sizes.value_dim))
    if memory.can_stage_bias(job):
        stage += memory.tile_bytes(rows, BLOCK_KV, job.operands.bias.dtype)
    total = tiling.stages * stage
    total += tiling.key_stages * memory.tile_bytes(BLOCK_KV, sizes.head_dim, keys)
    total += with_dk * memory.tile_bytes(BLOCK_KV, sizes.value_dim, keys)
    if tiling.fused_dq:
        total += 2 * memory.tile_bytes(rows, BLOCK_KV, job.dtype) + rows * sizes.head_dim * 4
    row_bytes = helpers.STAT_TERM_BYTES if folds_stats(job) else 4 * helpers.STATS
    stats = tiling.stages * rows * row_bytes
    return total + round_up(stats + 1024, memory.RECORD_BYTES)


def register_constants(job: Job, tiling: KeyTiling, with_dk: bool, with_dv: bool) -> Constants:
    """What the consumers keep in the registers that their matmuls leave."""
    rows, holds_both, folds = tiling.block_q, with_dk and with_dv, folds_stats(job)
    gradients = _gradient_registers(job, with_dk, with_dv)
    spare = _accumulators(job) - gradients - (rows if with_dk else rows // 2)
    holds_pickers = folds and spare >= _PICKERS
    producer = 24 if holds_both and not _cost(job).producer else 40
    for_held = spare - _PICKERS * holds_pickers - (producer - 24) // 2
    return {
        "kFoldsStats": folds,
        "kHoldsPickers": holds_pickers,
        "kReadAhead": not (folds or job.has_lookups) and (not holds_both or spare >= rows // 4),
        **memory.held_columns(job, 0 if any(_cost(job)) else for_held, with_dk),
        "kProducerRegisters": producer,
    }
