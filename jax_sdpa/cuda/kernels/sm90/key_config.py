"""The configuration of sm90/backward.cu: what a tiling takes of registers and shared memory."""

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
    with_dk: bool
    with_dv: bool
    producer_registers: int
    list_pack: int = 1
    fused_dq: bool = False
    orders_dq: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackwardConfig(KeyConfig):
    source = "sm90/backward"
    key_stages: int
    ping_pong: bool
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

    @classmethod
    def of(cls, job: Job, tiling: KeyTiling, *, with_dk: bool, with_dv: bool) -> "BackwardConfig":
        """It keeps what it can in the registers that the consumers' matmuls leave."""
        rows, holds_both, folds = tiling.block_q, with_dk and with_dv, folds_stats(job)
        spare = _accumulators(job) - gradient_registers(job, with_dk, with_dv)
        spare -= rows if with_dk else rows // 2
        holds_pickers = folds and spare >= _PICKERS
        is_busy = _cost(job).producer or job.operands.selection is not None or job.has_scaled_copies
        producer = 24 if holds_both and not is_busy else 40
        for_held = spare - _PICKERS * holds_pickers - (producer - 24) // 2
        adds_to_captures = with_dk and capture_sums.needs_only_ds(job)
        is_bound_by_matmuls = tiling.fused_dq and job.sizes.head_dim > 64 and not any(_cost(job))
        return cls(
            block_q=rows,
            block_kv=tiling.block_kv,
            stages=tiling.stages,
            column_alignment=memory.column_alignment(job, job.operands.query_lengths, rows),
            with_dk=with_dk,
            with_dv=with_dv,
            producer_registers=producer,
            list_pack=job.list_pack if job.operands.selection is not None else 1,
            key_stages=tiling.key_stages,
            ping_pong=not holds_both or is_bound_by_matmuls,
            fused_dq=tiling.fused_dq,
            finishes_dq=tiling.fused_dq and dq_order.finishes(job, tiling.splits),
            orders_dq=tiling.fused_dq and dq_order.is_fixed(job, tiling.splits),
            stages_bias=memory.can_stage_bias(job),
            folds_stats=folds,
            holds_pickers=holds_pickers,
            read_ahead=not (folds or job.has_lookups) and (not holds_both or spare >= rows // 4),
            held=memory.HeldColumns.within(job, 0 if any(_cost(job)) else for_held, with_dk),
            captures=CaptureSums.of(job) if adds_to_captures else CaptureSums(),
        )

    @property
    def name(self) -> str:
        gradients = "_dk" * self.with_dk + "_dv" * self.with_dv
        return "sm90_backward" + gradients * (not self.fused_dq)

    def shared_memory(self, job: Job) -> SharedMemory:
        dim, value_dim, rows, keys = (
            job.sizes.head_dim,
            job.sizes.value_dim,
            self.block_q,
            self.block_kv,
        )
        row_bytes = gradients.STAT_TERM_BYTES if self.folds_stats else 4 * gradients.STATS
        name = f"StepStats<{rows}, {str(self.folds_stats).lower()}>"
        return SharedMemory(
            memory.RECORD_BYTES,
            # Tiles follow the stats and the records: compute-sanitizer takes a wgmma to read 32
            # bytes for each row of the stats or the pickers, which is more than they hold.
            stats=Array(Type(name, rows * row_bytes, 16, "sm90/stat_terms.h"), self.stages),
            keys=Array(memory.tile(job, keys, dim), self.key_stages),
            values=Array(memory.tile(job, keys, value_dim), self.with_dk),
            queries=Array(memory.tile(job, rows, dim), self.stages),
            d_out=Array(memory.tile(job, rows, value_dim), self.stages),
            biases=Array(memory.bias_tile(job, rows, keys), self.stages * self.stages_bias),
            dk=Array(memory.staged_store(job, keys, dim), self.stages_dk),
            dv=Array(memory.staged_store(job, keys, value_dim), self.stages_dv),
            ds=Array(memory.tile(job, rows, keys), 2 * self.fused_dq),
            # A step's dQ. It follows a tile, so that a StagedStrip is aligned in it.
            dq=Array(FLOAT4, rows * dim // 4 * self.fused_dq),
        )


def gradient_registers(job: Job, with_dk: bool = True, with_dv: bool = True) -> int:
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


def query_blocks(job: Job) -> tuple[int, ...]:
    if job.float_parts > 1:
        return (64,) if max(job.sizes.head_dim, job.sizes.value_dim) <= 64 else (32,)
    if gradient_registers(job) > 128:
        return (48,)
    is_narrow = max(job.sizes.head_dim, job.sizes.value_dim) <= 64
    return (128, 64) if is_narrow and _accumulators(job) == 208 else (64,)


def holds_dk_and_dv(job: Job, block_q: int) -> bool:
    """Where it does not, dV has a launch of its own."""
    room = min(_accumulators(job), 208 - _cost(job).producer)
    return gradient_registers(job) + block_q + 32 * (job.float_parts > 1) <= room


def folds_stats(job: Job) -> bool:
    """See sm90/stat_terms.h. Nothing may come between the matmuls and their stats."""
    problem = job.problem
    changes_scores = problem.score_mod or problem.soft_cap or job.operands.bias is not None
    is_plain = not (changes_scores or problem.dropout_rate or scales_first(job))
    return is_plain and job.float_parts == 1 and holds_dk_and_dv(job, min(query_blocks(job)))
