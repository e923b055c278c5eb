"""Plans and launches of the Hopper kernels."""

from jax_sdpa.cuda.params import Builder
from jax_sdpa.cuda.tiling import Job, Tiling, Unsupported


def forward_tilings(job: Job) -> list[Tiling]:
    raise Unsupported("there are no sm90 kernels")


def backward_tilings(job: Job) -> list[Tiling]:
    raise Unsupported("there are no sm90 kernels")


def add_forward(builder: Builder, tiling: Tiling) -> None:
    raise Unsupported("there are no sm90 kernels")


def add_backward(builder: Builder, tiling: Tiling) -> None:
    raise Unsupported("there are no sm90 kernels")
