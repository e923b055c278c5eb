"""The 16-bit copies of a float32 call's vectors, and the launches that make and judge them."""

import dataclasses
import math
from collections.abc import Collection

import jax.numpy as jnp
import numpy as np

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import small_kernels
from jax_sdpa.cuda.kernels.config import KernelConfig
from jax_sdpa.cuda.kernels.job import Copies, Job
from jax_sdpa.cuda.kernels.params import Struct, Tensor
from jax_sdpa.cuda.kernels.shared_memory import SharedMemory
from jax_sdpa.cuda.kernels.tiling import ceil_div, round_up

VECTORS = ("query", "key", "value", "d_out")
_RANGE_WORDS = 24  # of a HeadRange (float32/ranges.h)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleConfig(KernelConfig):
    source = "float32/sample"
    features = ("head_ranges",)
    range_bytes: int = 4 * _RANGE_WORDS

    def shared_memory(self, job: Job) -> SharedMemory:
        return SharedMemory(4 * len(VECTORS) * (max(job.sizes.head_dim, job.sizes.value_dim) + 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class NarrowConfig(small_kernels.SmallConfig):
    source = "float32/narrow"
    features = ("head_ranges",)


@dataclasses.dataclass(frozen=True, kw_only=True)
class JudgeConfig(small_kernels.SmallConfig):
    source = "float32/judge"
    features = ("head_ranges",)


def in_bfloat16(job: Job) -> Job:
    """The job on copies with float32's range. Three parts hold all its bits, and two TF32's."""
    parts = 3 if job.problem.full_precision else 2
    return dataclasses.replace(job, copies=Copies(np.dtype(jnp.bfloat16), parts))


def in_float16(job: Job) -> Job:
    """The job on scaled copies, which take fewer products. It leaves out the costly gradients."""
    assert job.problem.scale is not None
    scale = math.ldexp(job.problem.scale, -_product_exponent(job))
    problem = dataclasses.replace(job.problem.wanting(()), scale=scale)
    copies = Copies(np.dtype(np.float16), 2 if problem.full_precision else 1)
    return dataclasses.replace(job, problem=problem, copies=copies)


def _product_exponent(job: Job) -> int:
    """Scores grow by this power of two, which gives usual logits' vectors the best sizes."""
    _, exponent = math.frexp(job.problem.scale or 1)
    return min(max(exponent + 16, -200), 200)


def name_of(array: str) -> str:
    return f"{array}_copy"


def is_for_each_entry(job: Job, array: str) -> bool:
    """Whether an array that batch entries share gets a copy for each, with its scale and length.

    The gradient of a traced scale reads the queries themselves, so those keep their layout.
    """
    return job.has_scaled_copies or not array.startswith("query")


def add_sample(builder: Builder, plain: Job, *, has_redo: bool) -> None:
    """Adds the choice of scales. `plain` is the job before `in_float16`.

    With `has_redo`, the kernels that redo heads start even if none is left out.
    """
    builder.output("head_ranges", (plain.sizes.key_heads, _RANGE_WORDS), np.uint32, "hc")
    builder.scratch("has_redo", (1,), np.int32, "c")
    members = {
        "d_out": builder.tensor("d_out"),
        "product_exponent": _product_exponent(plain),
        "has_redo": int(has_redo),
    }
    config = SampleConfig(threads=128 * sum(x in builder.buffers for x in VECTORS))
    builder.launch(config, members, ctas_per_multiprocessor=64, max_ctas=plain.batch_heads)


def add_narrow(builder: Builder, arrays: Collection[str]) -> None:
    """Adds the copies of these buffers, which are vectors or their tangents."""
    job, sizes = builder.job, builder.job.sizes
    assert job.copies
    for name in arrays:
        *own_batch, tokens, heads, _ = builder.buffers[name].shape
        batch = sizes.batch if is_for_each_entry(job, name) else own_batch
        columns = sizes.head_dim if name.startswith(("query", "key")) else sizes.value_dim
        if job.copies.parts > 1:
            columns = job.copies.parts * round_up(columns, 64)
        builder.output(name_of(name), (tokens, heads, columns), job.copies.dtype, "rhc", batch)
    strips = job.batch_heads * max(
        sizes.group * ceil_div(sizes.queries, 16), ceil_div(sizes.keys, 16)
    )
    for suffix in ("", "_tangent"):
        named = {x: x + suffix for x in VECTORS if x + suffix in arrays}
        if not named:
            continue
        members = {
            "arrays": Struct("Vectors", {x: Tensor(named.get(x)) for x in VECTORS}),
            "copies": Struct("Vectors", {x: builder.tensor(name_of(x + suffix)) for x in VECTORS}),
        }
        small_kernels.launch(builder, NarrowConfig(), members, warps=strips)


def add_judge(builder: Builder) -> None:
    """Adds the verdict on each head. In a backward pass it needs the row stats."""
    job = builder.job
    members = {"is_backward": int("d_out" in builder.buffers), "keys_seen": float(job.keys_seen())}
    small_kernels.launch(builder, JudgeConfig(), members, warps=ceil_div(job.batch_heads, 32))
