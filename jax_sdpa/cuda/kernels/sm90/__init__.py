"""Plans and launches of the Hopper kernels."""

from collections.abc import Sequence
from typing import Any

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.sm90 import backward, forward, fp8, key_tilings, wide
from jax_sdpa.cuda.kernels.tiling import Job, Tiling


def obstacle(job: Job) -> str | None:
    major, minor = job.target.capability
    if (major, minor) != (9, 0):
        return f"{job.target.name} has compute capability {major}.{minor}, not 9.0"
    return "float32 runs through TF32 on the sm80 kernels" if job.dtype.itemsize == 4 else None


def forward_tilings(job: Job) -> Sequence[Tiling]:
    return (fp8 if job.has_fp8_products else wide if job.is_wide else forward).forward_tilings(job)


def add_forward(builder: Builder, tiling: Any) -> None:
    job = builder.job
    (fp8 if job.has_fp8_products else wide if job.is_wide else forward).add_forward(builder, tiling)


def backward_tilings(job: Job) -> Sequence[Tiling]:
    return (wide if job.is_wide else key_tilings).backward_tilings(job)


def add_backward(builder: Builder, tiling: Any) -> None:
    (wide if builder.job.is_wide else backward).add_backward(builder, tiling)
