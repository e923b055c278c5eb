"""The sizes that no kernel takes."""

import jax

from jax_sdpa.core.entry import Unsupported
from jax_sdpa.cuda.kernels.builder import letters_of
from jax_sdpa.cuda.kernels.job import MAX_PITCH, Job
from jax_sdpa.cuda.kernels.tiling import ceil_div

MAX_HEAD_DIM, MAX_VALUE_DIM = 576, 512
MAX_LENGTH = 1 << 28  # sums of positions and bounds fit an int32


def check(job: Job) -> None:
    """Raises Unsupported for such a job."""
    sizes = job.sizes
    if sizes.head_dim > MAX_HEAD_DIM:
        raise Unsupported(f"the kernels take head dims up to {MAX_HEAD_DIM}, not {sizes.head_dim}")
    if sizes.value_dim > MAX_VALUE_DIM:
        raise Unsupported(
            f"the kernels take value dims up to {MAX_VALUE_DIM}, not {sizes.value_dim}"
        )
    if (length := max(sizes.queries, sizes.keys)) > MAX_LENGTH:
        raise Unsupported(f"the kernels take up to {MAX_LENGTH} tokens, not {length}")
    # Tiles are counted in int32s, and the smallest has 16 tokens of one head.
    if (tiles := job.batch_heads * sizes.group * ceil_div(length, 16)) >= 2**31:
        raise Unsupported(f"the kernels take up to 2^31 tiles, and query's shape makes {tiles}")
    if (
        sizes.heads * max(job.operands.key.shape[-1], sizes.value_dim) * job.dtype.itemsize
        >= MAX_PITCH
    ):
        raise Unsupported(f"the {sizes.heads} heads of one token take {MAX_PITCH} bytes or more")
    if job.problem.full_precision and job.widens_keys:
        raise Unsupported("the kernels multiply widened keys at no precision above TF32")
    if any(0 in x.shape for x in jax.tree.leaves(job.operands)):
        raise Unsupported("an axis is empty")
    if job.page_size and (tokens := job.operands.key.shape[-4] * job.page_size) >= 2**31:
        raise Unsupported(f"the kernels take pools of under 2^31 tokens, not {tokens}")
    if sizes.is_ragged and sizes.queries * sizes.group >= 2**31:
        raise Unsupported("the kernels take under 2^31 packed rows for each key head")
    letters_of(job, "residual")
