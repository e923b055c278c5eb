"""The launch of sm80/refine_delta.cu, for long float32 rows."""

import dataclasses

import jax

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import gradients
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.shared_memory import FLOAT, Array, SharedMemory
from jax_sdpa.cuda.kernels.sm80 import terms
from jax_sdpa.cuda.kernels.sm80.ctas import WarpTiling
from jax_sdpa.cuda.kernels.tiling import ceil_div

_SHORT_ROW = 2048  # keys, up to which TF32's own error hides that of delta


@dataclasses.dataclass(frozen=True, kw_only=True)
class RefineConfig(terms.TermsConfig):
    source = "sm80/refine_delta"

    @property
    def name(self) -> str:
        return "refine_delta"

    def shared_memory(self, job: Job) -> SharedMemory:
        sums = Array(FLOAT, self.threads // 32 * self.block_q)
        return SharedMemory(terms.RECORD_BYTES, stages=self.stage_array(job), sums=sums)


def _config(job: Job, tiling: WarpTiling) -> RefineConfig:
    return RefineConfig(block_q=tiling.block_q, block_kv=tiling.block_kv, stages=tiling.stages)


def add(builder: Builder) -> None:
    """Adds the launch, if the call needs it, after prepare.cu's. The summaries are transposed."""
    job, sizes, problem = builder.job, builder.job.sizes, builder.job.problem
    is_tf32 = job.dtype.itemsize == 4 and job.float_parts == 1 and not problem.full_precision
    is_long = job.keys_seen() > _SHORT_ROW and not problem.has_other_keys
    if not (is_tf32 and is_long and problem.is_precise):
        return
    builder.job = _on_multiplied_vectors(job)
    (tiling,) = terms.tilings(builder.job, _config, most_queries=64)
    tiles = job.batch_heads * sizes.group * ceil_div(sizes.queries, tiling.block_q)
    members = terms.members(builder, 1) | {
        "gradients": gradients.struct(builder, "d_out", "d_residual"),
        "tiles": tiles,
    }
    builder.launch(_config(builder.job, tiling), members, max_ctas=tiles)
    builder.job = job


def _on_multiplied_vectors(job: Job) -> Job:
    """Tensor cores truncate each type in its own way, so dP must come from the same copies."""
    if not job.copies:
        return job
    vectors = {
        name: jax.ShapeDtypeStruct(getattr(job.operands, name).shape, job.copies.dtype)
        for name in ("query", "key", "value")
    }
    return dataclasses.replace(job, operands=job.operands._replace(**vectors))
