"""The configurations of sm90/backward.cu and sm90/paired_backward.cu: registers and memory."""

import dataclasses

from jax_sdpa.cuda.kernels import registers
from jax_sdpa.cuda.kernels.call import scales_first
from jax_sdpa.cuda.kernels.common import capture_sums, gradients
from jax_sdpa.cuda.kernels.common.capture_sums import CaptureSums
from jax_sdpa.cuda.kernels.config import KernelConfig
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.shared_memory import FLOAT4, Array, SharedMemory, Type
from jax_sdpa.cuda.kernels.sm90 import dq_order, memory
from jax_sdpa.cuda.kernels.tiling import Tiling, round_up

BLOCK_KV = 128
PAIRED_KV = 64  # where one warpgroup finds dV, and the other dK
_PICKERS = 8  # registers (sm90/stat_terms.h)


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeyTiling(Tiling):
    kernel = "sm90"
    fused_dq: bool  # or else backward_dq.cu finds it
    key_stages: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeyConfig(KernelConfig):
    """Of any kernel that owns tiles of keys (sm90/key_walk.h)."""

    threads: int = 384
    block_q: int
    block_kv: int
    stages: int
    column_alignment: int
    with_dk: bool = True
    with_dv: bool = True
    producer_registers: int
    list_pack: int = 1
    fused_dq: bool = False
    orders_dq: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackwardConfig(KeyConfig):
    source = "sm90/backward"
    key_stages: int
    # Which matmuls the warpgroups start in ping-pong, if any: S and dP, or dQ, dV and dK.
    alternates_scores: bool
    alternates_gradients: bool
    finishes_dq: bool
    stages_bias: bool
    folds_stats: bool
    holds_pickers: bool
    read_ahead: bool
    held: memory.HeldColumns
    captures: CaptureSums
    # How dK and dV leave by TMA, if they do: from room of their own, or from that of dQ.
    stages_dk: bool = False
    stages_dv: bool = False
    stages_in_dq: bool = False
    clears_ahead: bool = False

    @property
    def name(self) -> str:
        return "sm90_backward" + "_dk_dv" * (not self.fused_dq)

    def shared_memory(self, job: Job) -> SharedMemory:
        dim, value_dim = job.sizes.head_dim, job.sizes.value_dim
        rows, keys = self.block_q, self.block_kv
        row_bytes = gradients.STAT_TERM_BYTES if self.folds_stats else 4 * gradients.STATS
        name = f"StepStats<{rows}, {str(self.folds_stats).lower()}>"
        return SharedMemory(
            memory.RECORD_BYTES,
            # Tiles follow the stats and the records: compute-sanitizer takes a wgmma to read 32
            # bytes for each row of the stats or the pickers, which is more than they hold.
            stats=Array(Type(name, rows * row_bytes, 16, "sm90/stat_terms.h"), self.stages),
            keys=Array(memory.tile(job, keys, dim), self.key_stages),
            values=Array(memory.tile(job, keys, value_dim), 1),
            queries=Array(memory.tile(job, rows, dim), self.stages),
            d_out=Array(memory.tile(job, rows, value_dim), self.stages),
            biases=Array(memory.bias_tile(job, rows, keys), self.stages * self.stages_bias),
            **self._own_memory(job),
        )

    def _own_memory(self, job: Job) -> dict[str, Array]:
        dim, rows, keys = job.sizes.head_dim, self.block_q, self.block_kv
        return {
            "dk": Array(memory.staged_store(job, keys, dim), self.stages_dk),
            "dv": Array(memory.staged_store(job, keys, job.sizes.value_dim), self.stages_dv),
            "ds": Array(memory.tile(job, rows, keys), 2 * self.fused_dq),
            # A step's dQ. It follows a tile, so that a StagedStrip is aligned in it.
            "dq": Array(FLOAT4, rows * dim // 4 * self.fused_dq),
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairedConfig(BackwardConfig):
    source = "sm90/paired_backward"

    @property
    def name(self) -> str:
        return "sm90_paired_backward"

    def _own_memory(self, job: Job) -> dict[str, Array]:
        return {"weights": Array(FLOAT4, self.block_q * self.block_kv // 4)}


def config_of(job: Job, tiling: KeyTiling) -> BackwardConfig:
    """It keeps what it can in the registers that the consumers' matmuls leave."""
    rows, is_paired, folds = tiling.block_q, tiling.block_kv == PAIRED_KV, folds_stats(job)
    # Each of a pair has one gradient, and either S or dP.
    sizes = _gradient_registers(job)
    spare = _accumulators(job) - (max(sizes) + rows * 5 // 8 if is_paired else sum(sizes) + rows)
    holds_pickers = folds and spare >= _PICKERS
    is_busy = _cost(job).producer or job.operands.selection is not None or job.has_scaled_copies
    producer = 40 if is_paired or is_busy else 24
    for_held = 0 if any(_cost(job)) else spare - _PICKERS * holds_pickers - (producer - 24) // 2
    held = memory.HeldColumns.within(job, for_held, with_values=not is_paired)
    if is_paired:  # both have that room, but the first also keeps P while its matmul runs
        columns = held.held_columns
        held = memory.HeldColumns(columns // 32 * 16, min(columns, job.sizes.value_dim))
    orders_dq = tiling.fused_dq and dq_order.is_fixed(job, tiling.splits)
    alternates = tiling.fused_dq and not any(_cost(job))
    return (PairedConfig if is_paired else BackwardConfig)(
        block_q=rows,
        block_kv=tiling.block_kv,
        stages=tiling.stages,
        column_alignment=memory.column_alignment(job, job.operands.query_lengths, rows),
        producer_registers=producer,
        list_pack=job.list_pack if job.operands.selection is not None else 1,
        key_stages=tiling.key_stages,
        alternates_scores=alternates and job.sizes.head_dim > 64,
        # A narrow head's S and dP are too short to keep the warpgroups' exponentials apart.
        alternates_gradients=alternates and job.sizes.head_dim <= 64 and not orders_dq,
        fused_dq=tiling.fused_dq,
        finishes_dq=tiling.fused_dq and dq_order.finishes(job, tiling.splits),
        orders_dq=orders_dq,
        stages_bias=memory.can_stage_bias(job),
        folds_stats=folds,
        holds_pickers=holds_pickers,
        read_ahead=not (folds or job.has_lookups) and (is_paired or spare >= rows // 4),
        held=held,
        captures=CaptureSums.of(job) if capture_sums.needs_only_ds(job) else CaptureSums(),
    )


def _gradient_registers(job: Job) -> list[int]:
    """What a thread needs for its part of dK, and of dV."""
    return [round_up(dim, 16) // 2 for dim in (job.sizes.head_dim, job.sizes.value_dim)]


def _cost(job: Job) -> registers.Cost:
    return registers.cost(job, stages_bias=memory.can_stage_bias(job))


def _accumulators(job: Job) -> int:
    """How many of a consumer's registers dK, dV, S and dP may take."""
    if registers.has_long_mod(job):
        return 160
    return 192 if _cost(job).scores + _cost(job).slopes else 208


def tile_shapes(job: Job) -> list[tuple[int, int]]:
    """The queries of a step and the keys of a tile, as registers allow, with the best first."""
    is_narrow = max(job.sizes.head_dim, job.sizes.value_dim) <= 64
    kept = sum(_gradient_registers(job))
    if job.float_parts > 1:
        blocks = [64 if is_narrow else 32]
    elif kept > 128:
        blocks = [48]
    else:
        blocks = [128, 64] if is_narrow and _accumulators(job) == 208 else [64]
    room = min(_accumulators(job), 208 - _cost(job).producer) - 32 * (job.float_parts > 1)
    whole = [(rows, BLOCK_KV) for rows in blocks if kept + rows <= room]
    return whole or [(min(blocks) if job.float_parts > 1 else 64, PAIRED_KV)]


def can_fuse_dq(job: Job) -> bool:
    is_light = job.sizes.head_dim <= 128 and sum(_gradient_registers(job)) <= 128
    return is_light and job.float_parts == 1 and tile_shapes(job)[0][1] == BLOCK_KV


def folds_stats(job: Job) -> bool:
    """See sm90/stat_terms.h. Nothing may come between the matmuls and their stats."""
    problem = job.problem
    changes_scores = problem.score_mod or problem.soft_cap or job.operands.bias is not None
    is_plain = not (changes_scores or problem.dropout_rate or scales_first(job))
    return is_plain and job.float_parts == 1 and tile_shapes(job)[0][1] == BLOCK_KV
