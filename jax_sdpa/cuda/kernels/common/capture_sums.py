"""Where a kernel adds up the gradients of a score_mod's captures (common/capture_sums.h)."""

import dataclasses
import functools
import math

import jax
import numpy as np

from jax_sdpa.cuda.kernels import registers
from jax_sdpa.cuda.kernels.builder import Builder, batch_letters
from jax_sdpa.cuda.kernels.common import small_kernels
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Value
from jax_sdpa.cuda.kernels.tiling import ceil_div

_EXACT_SUM_WORDS = 20  # common/exact_sum.h
# CTAs add to different copies of a small table, so that they do not queue at a few addresses.
_MOST_COPIES, _COPIES_ELEMENTS = 64, 1 << 18


@dataclasses.dataclass(frozen=True)
class CaptureSums:
    """A part of a kernel's configuration. The default is for one that adds nothing."""

    adds_to_captures: bool = False
    exact_sums: bool = False
    capture_sites: int = 1

    @classmethod
    def of(cls, job: Job) -> "CaptureSums":
        sites = len(cost.sites) if (cost := job.score_mod_cost) else 0
        return cls(True, job.problem.config.deterministic, max(sites, 1))

    def members(self, builder: Builder) -> dict[str, Value]:
        """Those of the kernel's Params."""
        name = "capture_sums" if self.exact_sums else "d_float_captures"
        return {"capture_sums": builder.tensor(name)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoundSumsConfig(small_kernels.SmallConfig):
    source = "common/round_sums"
    features = ()


def add(builder: Builder) -> None:
    """Adds what the kernels add to, and the gradient."""
    job, sizes = builder.job, builder.job.sizes
    size = job.operands.float_captures.shape[-1]
    full = len(sizes.batch) if batch_letters(job).count("0") > 1 else job.problem.mapped_axes
    batch = (*sizes.batch[:full], *[1] * (len(sizes.batch) - full))
    if job.problem.config.deterministic:
        builder.zeros("capture_sums", (1, size, _EXACT_SUM_WORDS), np.uint32, "hrc", batch)
        builder.output("d_float_captures", (1, size), np.float32, "hr", batch)
    else:
        copies = min(1 << max((_COPIES_ELEMENTS // size).bit_length() - 1, 0), _MOST_COPIES)
        builder.zeros("d_float_captures", (copies, size), np.float32, "hr", batch)
    axes = tuple(range(job.problem.mapped_axes, job.operands.float_captures.ndim))
    builder.finish_with("d_float_captures", functools.partial(_add_copies, axes))


def add_rounding(builder: Builder) -> None:
    """Adds the launch that turns exact sums into the gradient, if the sums are exact."""
    if not builder.job.problem.config.deterministic:
        return
    count = math.prod(builder.buffers["d_float_captures"].shape)
    members = {
        "sums": builder.tensor("capture_sums"),
        "totals": builder.tensor("d_float_captures"),
        "count": np.int64(count),
    }
    small_kernels.launch(builder, RoundSumsConfig(), members, warps=ceil_div(count, 32))


def _add_copies(axes: tuple[int, ...], sums: jax.Array) -> jax.Array:
    return sums.sum(axes, keepdims=True).squeeze(-2)


def needs_only_ds(job: Job) -> bool:
    """Whether the gradients follow from the dot products' own, as those of an added table do."""
    problem = job.problem
    cost = problem.capture_gradient and job.score_mod_cost
    if not cost or cost.has_slope or problem.soft_cap is not None:
        return False
    if job.is_wide or registers.has_long_mod(job):  # no registers are left for the sums
        return False
    return not any(site.needs_score for site in cost.sites)
