"""Plans and launches of the Hopper kernels."""

from jax_sdpa.cuda.kernels.sm90.backward import add_backward, backward_tilings
from jax_sdpa.cuda.kernels.sm90.forward import add_forward, forward_tilings
from jax_sdpa.cuda.kernels.tiling import Job

__all__ = [
    "READS_PAGES",
    "add_backward",
    "add_forward",
    "backward_tilings",
    "forward_tilings",
    "obstacle",
]

READS_PAGES = False


def obstacle(job: Job) -> str | None:
    major, minor = job.target.capability
    if (major, minor) != (9, 0):
        return f"{job.target.name} has compute capability {major}.{minor}, not 9.0"
    return "float32 runs through TF32 on the sm80 kernels" if job.dtype.itemsize == 4 else None
