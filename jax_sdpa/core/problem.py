"""A validated call, in the one form that every back end takes.

Below, "wide" is `accumulator_dtype` of the query's dtype. A back end is two traceable functions:

    forward(problem, operands) -> Results
    backward(problem, operands, results, d_out, d_residual) -> Gradients

`d_residual` has the shape of `results.residual`, or is None when it is zero.

Every array has the same number of leading batch axes, written `*b` (there may be none). An
operand may have size 1 on a batch axis, which broadcasts; results and gradients have the full size.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp

from jax_sdpa.core.config import Config

# An array, or only its shape and dtype where a call is planned and not run.
Shaped = Any

# Beyond any axis's end, yet twice this fits an int32.
FAR = 2**30 - 1


def accumulator_dtype(dtype: Any) -> Any:
    """What sums, residuals and row statistics are kept in, for inputs of this dtype."""
    return jnp.promote_types(dtype, jnp.float32)


class Operands(NamedTuple):
    """The arrays of a call. An absent feature is None."""

    query: Shaped  # [*b, T, N, H]
    key: Shaped  # [*b, S, K, H]; with a page table [*b, P, page_size, K, H]
    value: Shaped  # [*b, S, K, V]; with a page table [*b, P, page_size, K, V]
    bias: Shaped = None  # float [*b, N or 1, T or 1, S or 1]
    mask: Shaped = None  # bool [*b, N or 1, T or 1, S or 1]
    scale: Shaped = None  # wide [*b]; present exactly when Problem.scale is None
    query_offset: Shaped = None  # int32 [*b], added to Problem.query_offset
    query_lengths: Shaped = None  # int32 [*b], any value: back ends clamp
    key_lengths: Shaped = None  # int32 [*b], any value: back ends clamp
    query_segments: Shaped = None  # int32 [*b, T]
    key_segments: Shaped = None  # int32 [*b, S]
    sinks: Shaped = None  # wide [*b, N]
    dropout_seeds: Shaped = None  # uint32 [*b, N, 2]
    page_table: Shaped = None  # int32 [*b, max_pages], any value: back ends clamp
    residual_out: Shaped = None  # wide, axes as Results.residual, never broadcast
    band: Shaped = None  # int32 [*b, 2]: row i also needs band[0] <= j - i <= band[1] to see key j


class Results(NamedTuple):
    """What the forward pass gives."""

    out: Shaped  # [*b, T, N, V]
    residual: Shaped  # wide, axes in Problem.residual_axes order; all of residual_out if given
    # wide [*b, T, N], with Problem.keeps_residual_error: what rounding the residual lost. A huge
    # logit absorbs log(sum), and without this the backward's probabilities would not add up to 1.
    residual_error: Shaped = None


class Gradients(NamedTuple):
    """What the backward pass gives."""

    query: Shaped
    key: Shaped
    value: Shaped
    # With Problem.bias_gradient: the bias's dtype and shape, but full size on the mapped axes.
    bias: Shaped = None
    scale: Shaped = None  # wide [*b], with a scale operand
    sinks: Shaped = None  # wide [*b, N], with sinks


@dataclasses.dataclass(frozen=True)
class Problem:
    """Everything about a call that is known while tracing, shapes aside."""

    scale: float | None
    # Row i sees key j when -window_left <= j - (i + query_offset) <= window_right. None is no
    # bound, and a causal call has window_right <= 0. Any of the three may be beyond int32.
    window_left: int | None = None
    window_right: int | None = None
    query_offset: int = 0
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    residual_layout: str = "BTN"
    # The corner of the residual in residual_out, one entry for each axis after the mapped ones.
    residual_start: tuple[int, ...] | None = None
    # How many leading batch axes vmap added. They lead the residual too, whatever its layout.
    mapped_axes: int = 0
    bias_gradient: bool = False
    # Whether float32 inputs need more than TF32, by jax_default_matmul_precision.
    full_precision: bool = False
    implementation: str | None = None  # None, "cuda" or "xla"
    config: Config = dataclasses.field(default_factory=Config)
    keeps_residual_error: bool = False  # whether a backward pass will follow
    spare_multiprocessors: int = 0  # left free for a collective that runs beside the call

    def residual_axes(self, batch_rank: int) -> tuple[int, ...]:
        """For each axis of the residual, which axis of [*b, T, N] it is."""
        axes = {
            "B": range(self.mapped_axes, batch_rank),
            "T": [batch_rank],
            "N": [batch_rank + 1],
        }
        ordered = [axis for letter in self.residual_layout for axis in axes[letter]]
        return (*range(self.mapped_axes), *ordered)


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The lengths of a call's axes."""

    batch: tuple[int, ...]
    queries: int
    keys: int  # with a page table, the most that it can address
    heads: int
    key_heads: int
    head_dim: int
    value_dim: int

    @classmethod
    def of(cls, operands: Operands) -> "Sizes":
        *batch, queries, heads, head_dim = operands.query.shape
        keys, key_heads, value_dim = operands.value.shape[-3:]
        if operands.page_table is not None:
            keys *= operands.page_table.shape[-1]
        # residual_out may be larger than the batch, and its batch axes need not lead.
        batched = [x for x in operands._replace(residual_out=None) if x is not None]
        full_batch = jnp.broadcast_shapes(*(x.shape[: len(batch)] for x in batched))
        return cls(full_batch, queries, keys, heads, key_heads, head_dim, value_dim)

    @property
    def is_empty(self) -> bool:
        lengths = (self.queries, self.keys, self.heads, self.head_dim, self.value_dim)
        return math.prod((*self.batch, *lengths)) == 0

    @property
    def group(self) -> int:
        """Query heads for each key head."""
        return self.heads // self.key_heads
