"""The launches that follow any family's backward pass for the gradients of a mod's captures."""

import dataclasses

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import capture_sums
from jax_sdpa.cuda.kernels.common.capture_sums import CaptureSums
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.shared_memory import SharedMemory
from jax_sdpa.cuda.kernels.sm80 import ctas, terms
from jax_sdpa.cuda.kernels.sm80.ctas import WarpTiling
from jax_sdpa.cuda.kernels.tiling import ceil_div


@dataclasses.dataclass(frozen=True, kw_only=True)
class CaptureGradientConfig(terms.TermsConfig):
    source = "operand_gradients/captures"
    sums: CaptureSums

    @property
    def name(self) -> str:
        return "capture_gradient"

    def shared_memory(self, job: Job) -> SharedMemory:
        return SharedMemory(terms.RECORD_BYTES, stages=self.stage_array(job))


def _config(job: Job, tiling: WarpTiling) -> CaptureGradientConfig:
    return CaptureGradientConfig(
        block_q=tiling.block_q,
        block_kv=tiling.block_kv,
        stages=tiling.stages,
        sums=CaptureSums.of(job),
    )


def tilings(job: Job) -> list[WarpTiling]:
    return terms.tilings(job, _config, most_queries=64)


def add(builder: Builder, tiling: WarpTiling) -> None:
    """Adds the launches. The builder's summaries are transposed."""
    job, sizes = builder.job, builder.job.sizes
    if "d_float_captures" not in builder.buffers:  # or else the family's kernel has found the sums
        capture_sums.add(builder)
        config = _config(job, tiling)
        tiles = job.batch_heads * sizes.group * ceil_div(sizes.keys, tiling.block_kv)
        parts = terms.parts(tiles, ceil_div(sizes.queries, tiling.block_q), job.multiprocessors)
        members = terms.members(builder, parts) | config.sums.members(builder)
        ctas.launch(builder, config, members, tiles * parts)
    capture_sums.add_rounding(builder)
