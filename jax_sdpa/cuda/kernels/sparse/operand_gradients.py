"""The launches of sparse/operand_gradients.cu, which follow any backward pass of a selection."""

import dataclasses

import numpy as np

from jax_sdpa.core.entry import Unsupported
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import capture_sums, gradients
from jax_sdpa.cuda.kernels.common.capture_sums import CaptureSums
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.shared_memory import SharedMemory
from jax_sdpa.cuda.kernels.sparse import backward
from jax_sdpa.cuda.kernels.sparse.lists import ListTiling


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientConfig(backward.StepsConfig):
    source = "sparse/operand_gradients"
    sums: CaptureSums

    def shared_memory(self, job: Job) -> SharedMemory:
        return self.memory(job)


def _config(tiling: ListTiling, sums: CaptureSums) -> GradientConfig:
    return GradientConfig(**backward.fields_of(tiling), sums=sums)  # type: ignore[arg-type]


def bias_tilings(job: Job) -> list[ListTiling]:
    sizes = job.sizes
    is_shared = gradients.bias_shape(job) != (*sizes.batch, sizes.heads, sizes.queries, sizes.keys)
    if job.problem.config.deterministic and is_shared:
        raise Unsupported(
            "with a selection, the kernels add up a broadcast bias's gradient in any order"
        )
    return backward.by_query_tilings(job)


def add_bias(builder: Builder, tiling: ListTiling) -> None:
    shape = gradients.bias_shape(builder.job)
    builder.zeros("d_bias", shape[-3:], np.float32, "hrc", shape[:-3])
    backward.launch_by_query(
        builder, tiling, _config(tiling, CaptureSums()), {"sums": builder.tensor("d_bias")}
    )


def add_captures(builder: Builder, tiling: ListTiling) -> None:
    if "d_float_captures" not in builder.buffers:  # or else the main kernel has found the sums
        capture_sums.add(builder)
        sums = CaptureSums.of(builder.job)
        members = {"sums": sums.members(builder)["capture_sums"]}
        backward.launch_by_query(builder, tiling, _config(tiling, sums), members)
    capture_sums.add_rounding(builder)
