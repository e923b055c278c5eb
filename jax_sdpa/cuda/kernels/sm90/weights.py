"""Tilings and the launch of sm90/weights.cu."""

import dataclasses

import numpy as np

from jax_sdpa.core.entry import Unsupported
from jax_sdpa.cuda.kernels import registers
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import summaries
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Map, Tensor
from jax_sdpa.cuda.kernels.shared_memory import Array, SharedMemory, Type
from jax_sdpa.cuda.kernels.sm90 import memory
from jax_sdpa.cuda.kernels.sm90.key_config import KeyConfig, KeyTiling
from jax_sdpa.cuda.kernels.sm90.key_schedule import KeySchedule
from jax_sdpa.cuda.kernels.sparse import lists
from jax_sdpa.cuda.kernels.sparse.inverted import Inversion
from jax_sdpa.cuda.kernels.tiling import ceil_div
from jax_sdpa.cuda.runtime.program import TensorMap

_SHAPES = [(128, 256), (128, 192), (256, 128), (128, 128), (64, 128)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightsConfig(KeyConfig):
    source = "sm90/weights"

    def shared_memory(self, job: Job) -> SharedMemory:
        rows, dim = self.block_q, job.sizes.head_dim
        offsets = Type(f"StepOffsets<{rows}>", 8 * rows, 16, "sm90/step_offsets.h")
        return SharedMemory(
            memory.RECORD_BYTES,
            offsets=Array(offsets, self.stages),
            keys=Array(memory.tile(job, self.block_kv, dim), 2),
            queries=Array(memory.tile(job, rows, dim), self.stages),
        )


def _config(job: Job, tiling: KeyTiling) -> WeightsConfig:
    return WeightsConfig(
        threads=128 + 2 * tiling.block_kv,
        block_q=tiling.block_q,
        block_kv=tiling.block_kv,
        stages=tiling.stages,
        column_alignment=memory.column_alignment(job, job.operands.query_lengths, tiling.block_q),
        with_dk=False,
        with_dv=False,
        producer_registers=56 if tiling.block_kv > 128 else 72,
        list_pack=job.list_pack if job.operands.selection is not None else 1,
    )


def tilings(job: Job) -> list[KeyTiling]:
    """The tilings that fit, the one expected to be fastest first."""
    memory.require_width(job, is_wide=False)
    has_lists = job.operands.selection is not None
    if job.problem.weights != (form := "selection" if has_lists else "keys"):
        raise Unsupported(f'for this call it finds only the weights of "{form}"')
    shapes = _SHAPES[-1:] if any(registers.cost(job, stages_bias=False)) else _SHAPES
    if has_lists:
        block = job.problem.selection_block
        shapes = [x for x in shapes if lists.shares_list(job, x[0]) and block % x[1] == 0]
        if not shapes:
            raise Unsupported("it needs 64 queries to share a list of blocks of 128 keys")
        Inversion.whole(job, block).check()
    offered = (
        KeyTiling(
            block_q=block_q,
            block_kv=block_kv,
            stages=stages,
            splits=1 if has_lists else job.sizes.group,
            fused_dq=False,
            key_stages=2,
        )
        for block_q, block_kv in shapes
        for stages in (4, 3, 2)
    )
    fitting: dict[tuple[int, int], KeyTiling] = {}
    for tiling in offered:
        if _config(job, tiling).fits(job):
            fitting.setdefault((tiling.block_q, tiling.block_kv), tiling)
    return list(fitting.values())


def defers(job: Job) -> str | None:
    """Why the kernels for every card would be faster, if they would."""
    if job.sizes.queries < 128:
        return "there are few queries"
    tiles = job.batch_heads * job.sizes.group * ceil_div(job.sizes.keys, 128)
    return "there are few tiles of keys" if 2 * tiles < job.multiprocessors else None


def add(builder: Builder, tiling: KeyTiling) -> None:
    job, sizes, schedule = builder.job, builder.job.sizes, KeySchedule(builder.job, tiling)
    summaries.add(builder, transposed=True)
    if job.operands.selection is None:
        builder.output("key_weights", (sizes.keys, sizes.heads), np.float32, "rh")
        weights = Tensor("key_weights")
    else:
        weights = _add_step_sums(builder, tiling)
    members = {
        "query_map": Map(TensorMap("query", tiling.block_q)),
        "key_map": Map(TensorMap("key", tiling.block_kv)),
        "weights": weights,
        **schedule.add(builder),
    }
    builder.launch(_config(job, tiling), members, max_ctas=job.persistent_ctas(schedule.tickets))


def _add_step_sums(builder: Builder, tiling: KeyTiling) -> Tensor:
    """Each entry has a sum for each of its steps and strips. Those of hidden steps stay zero."""
    job, block = builder.job, builder.job.problem.selection_block
    inversion = Inversion.whole(job, block)
    steps = ceil_div(job.problem.selection_rows, tiling.block_q) * job.list_pack
    entries = inversion.chunk * job.sizes.heads // job.list_pack * inversion.slots
    builder.zeros("selection_weights", (entries * steps * block // 16,), np.float32, "c")
    builder.finish_with("selection_weights", inversion.sum_by_entry)
    return Tensor("selection_weights")
