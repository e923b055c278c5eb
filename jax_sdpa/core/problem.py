"""What is known about a validated call while tracing."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp

from jax_sdpa.core.config import Config
from jax_sdpa.core.operands import COSTLY_GRADIENTS, SPECS, Operands, axes_after_batch, present
from jax_sdpa.core.shards import Shards
from jax_sdpa.trace import Mod

# Beyond any axis's end, yet twice this fits an int32.
FAR = 2**30 - 1


def accumulator_dtype(dtype: Any) -> Any:
    """What sums, residuals and row statistics are kept in, for inputs of this dtype."""
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def product_dtype(dtype: Any) -> Any:
    """What eight-bit vectors are widened to, and the output has, for queries of this dtype."""
    return jnp.dtype(jnp.bfloat16 if jnp.dtype(dtype).itemsize == 1 else dtype)


def result_dtype(name: str, dtype: Any) -> Any:
    """Of the named result, for inputs of this dtype."""
    kind = SPECS[name].dtype
    kinds = {"input": product_dtype(dtype), "wide": accumulator_dtype(dtype)}
    return jnp.dtype(kinds.get(kind, kind))


@dataclasses.dataclass(frozen=True)
class Problem:
    """What a call computes, as far as that is known while tracing, shapes aside."""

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
    residual_error_layout: str | None = None  # None where no other pass will read the results
    max_logits: bool = False
    score_mod: Mod | None = None
    mask_mod: Mod | None = None
    capture_gradient: bool = False
    # Where the values are a range of the key operand's columns. The keys are its first ones.
    value_columns: tuple[int, int] | None = None
    shards: Shards | None = None
    # With a selection: the keys that an entry names, and the rows that share a list.
    selection_block: int = 1
    selection_rows: int = 1
    # The form of the weights that are asked for: "selection", "keys" or "all".
    weights: str | None = None
    # Whether the forward pass itself gives those of "selection" (weights.py).
    keeps_weights: bool = False
    # Where keys are chosen (top.py): how many blocks, of how many keys, and the activation.
    top_k: int = 0
    top_block: int = 1
    top_relu: bool = False
    # Whether a tangent pass's results go on to a second derivative with precise gradients.
    precise_tangent: bool = False
    # Whether a backward pass gets results that were merged with those of other devices' keys.
    has_other_keys: bool = False

    @property
    def mod_arguments(self) -> frozenset[str]:
        """Those of "score", "b", "h", "q" and "kv" that either function depends on."""
        return frozenset().union(*(x.uses for x in (self.score_mod, self.mask_mod) if x))

    @property
    def unsupported_mod(self) -> str | None:
        """Why only the XLA path can run one of the functions."""
        named = {"score_mod": self.score_mod, "mask_mod": self.mask_mod}
        found = (f"{name} uses {x.unsupported}" for name, x in named.items() if x and x.unsupported)
        return next(found, None)

    def wanting(self, names: Collection[str]) -> "Problem":
        """The problem of a pass that gives those costly gradients that are named."""
        flags: dict[str, Any] = {flag: name in names for name, flag in COSTLY_GRADIENTS.items()}
        return dataclasses.replace(self, **flags)

    def before_backward(self) -> "Problem":
        """The problem of a forward pass whose results a derivative will read."""
        layout = self.residual_error_layout or self.residual_layout
        return dataclasses.replace(self, residual_error_layout=layout, weights=None)

    def of_derivative(self) -> "Problem":
        """Without what concerns the forward pass or a tangent alone."""
        config = dataclasses.replace(self.config, batch_invariant=False)
        return dataclasses.replace(
            self, max_logits=False, keeps_weights=False, precise_tangent=False, config=config
        )

    @property
    def is_precise(self) -> bool:
        """Whether precise gradients will be taken. A call with no derivative pays nothing."""
        has_derivative = self.residual_error_layout is not None and not self.weights
        return self.config.precise_gradients and has_derivative

    @property
    def results(self) -> tuple[str, ...]:
        """The names of the forward pass's results."""
        if self.top_k:
            return ("top_scores", "top_keys")
        optional = {
            "residual_error": self.residual_error_layout is not None,
            "out_error": self.is_precise,
            "max_logit": self.max_logits,
        }
        return ("out", "residual", *(name for name, is_there in optional.items() if is_there))

    def gradients(self, operands: Operands) -> tuple[str, ...]:
        """The names of the backward pass's gradients."""
        names = (name for name, _ in present(operands) if SPECS[name].differentiable)
        if self.top_k:  # its values only give a shape
            names = (name for name in names if name != "value")
        flags = COSTLY_GRADIENTS
        return tuple(name for name in names if name not in flags or getattr(self, flags[name]))

    def result_shape(self, name: str, operands: Operands) -> tuple[int, ...]:
        """Of a row of Results."""
        sizes, axes = Sizes.of(operands), self.axes(name, operands)
        return tuple(self.top_k if axis == "-" else sizes.length(axis) for axis in axes)

    def row_axes(self, name: str, batch_rank: int) -> tuple[int, ...]:
        """For each axis of an array that has a layout, which axis of [*batch, T, N] it is."""
        axes = {
            "B": range(self.mapped_axes, batch_rank),
            "T": [batch_rank],
            "N": [batch_rank + 1],
        }
        ordered = [
            axis for letter in getattr(self, str(SPECS[name].layout)) for axis in axes[letter]
        ]
        return (*range(self.mapped_axes), *ordered)

    def axes(self, name: str, operands: Operands) -> tuple[int | str, ...]:
        """All the axes of an operand or result, in memory order. Batch axes go by their number."""
        batch_rank = len(operands.query.shape) - 3
        axes = (*range(batch_rank), *axes_after_batch(name, operands))
        return (
            tuple(axes[i] for i in self.row_axes(name, batch_rank)) if SPECS[name].layout else axes
        )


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
    is_ragged: bool = False

    @classmethod
    def of(cls, operands: Operands) -> "Sizes":
        *batch, queries, heads, head_dim = operands.query.shape
        keys, key_heads, _ = operands.key.shape[-3:]
        if operands.page_table is not None:
            keys *= operands.page_table.shape[-1]
        batched = [x for name, x in present(operands) if not SPECS[name].layout]
        full_batch = jnp.broadcast_shapes(*(x.shape[: len(batch)] for x in batched))
        dims = head_dim, operands.value.shape[-1]
        is_ragged = operands.query_starts is not None
        return cls(full_batch, queries, keys, heads, key_heads, *dims, is_ragged)

    @property
    def result_batch(self) -> tuple[int, ...]:
        """The sequences of a ragged call share their results' rows."""
        return (*self.batch[:-1], 1) if self.is_ragged else self.batch

    def length(self, axis: int | str) -> int:
        """Of a result's batch axis, or of the axis with one of the table's letters."""
        if isinstance(axis, int):
            return self.result_batch[axis]
        lengths = (
            self.queries,
            self.keys,
            self.heads,
            self.key_heads,
            self.head_dim,
            self.value_dim,
        )
        return lengths["TSNKHV".index(axis)]

    @property
    def is_empty(self) -> bool:
        lengths = (self.queries, self.keys, self.heads, self.head_dim, self.value_dim)
        return math.prod((*self.batch, *lengths)) == 0

    @property
    def group(self) -> int:
        """Query heads for each key head."""
        return self.heads // self.key_heads
