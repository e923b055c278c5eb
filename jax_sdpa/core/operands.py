"""The arrays of a call, in one table. Conversion, batching, sharding, samples and kernel
parameters all read it, so a new operand is one more row here.

Every array has the same number of leading batch axes (there may be none). An operand may have size
1 on a batch axis, which broadcasts; results and gradients have the full size.
"""

import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

# An array, or only its shape and dtype where a call is planned and not run.
Shaped = Any


class Spec(NamedTuple):
    """A row of the table.

    Attributes:
      axes: A letter for each axis after the batch: those of docs/api.md, or "-" for any other.
      dtype: "input" is the query's `product_dtype` or, in an operand, eight bits. "wide" is its
        `accumulator_dtype`. "float" keeps a float dtype and widens any other. "scale" is "wide" or
        float8_e8m0fnu. "index" saturates to int32: back ends clamp it. "own" stays as it is.
      differentiable: Whether it has a gradient.
      specializes: Whether kernels are compiled apart for calls that have it, which they learn from
        a constant such as `kPageTable`. Otherwise an absent one has no data.
      layout: For an array whose axes the Problem orders, the field that does. Such an array has
        the full batch, which need not lead.
    """

    axes: str
    dtype: Literal["input", "wide", "float", "scale", "index", "int32", "bfloat16", "own"]
    differentiable: bool = False
    specializes: bool = False
    layout: str | None = None


# Saved and exported programs list their operands in this order, so only add rows.
class Operands(NamedTuple):
    """The arrays of a call, or their gradients. An absent feature is None."""

    query: Annotated[Shaped, Spec("TNH", "input", differentiable=True)] = None
    # With a page table, keys and values have an axis of pages before these, and S is the page size.
    key: Annotated[Shaped, Spec("SKH", "input", differentiable=True)] = None
    # With Problem.value_columns it is one token of zeros, which only gives the shape.
    value: Annotated[Shaped, Spec("SKV", "input", differentiable=True)] = None
    # These two broadcast on any axis.
    bias: Annotated[Shaped, Spec("NTS", "float", differentiable=True, specializes=True)] = None
    mask: Annotated[Shaped, Spec("NTS", "own", specializes=True)] = None
    # Present exactly when Problem.scale is None.
    scale: Annotated[Shaped, Spec("", "wide", differentiable=True)] = None
    # Added to Problem.query_offset.
    query_offset: Annotated[Shaped, Spec("", "index")] = None
    query_lengths: Annotated[Shaped, Spec("", "index")] = None
    key_lengths: Annotated[Shaped, Spec("", "index")] = None
    query_segments: Annotated[Shaped, Spec("T", "int32", specializes=True)] = None
    key_segments: Annotated[Shaped, Spec("S", "int32", specializes=True)] = None
    sinks: Annotated[Shaped, Spec("N", "wide", differentiable=True)] = None
    # Two uint32s for each head.
    dropout_seeds: Annotated[Shaped, Spec("N-", "own", specializes=True)] = None
    page_table: Annotated[Shaped, Spec("-", "index", specializes=True)] = None
    # At least as large as the residual, which is written into it.
    residual_out: Annotated[Shaped, Spec("TN", "wide", layout="residual_layout")] = None
    # A traced window: row i also needs band[0] <= j - i <= band[1] to see key j.
    band: Annotated[Shaped, Spec("-", "index", specializes=True)] = None
    # What a score_mod and a mask_mod read (captures.py). Only a score_mod's floats have gradients.
    float_captures: Annotated[Shaped, Spec("-", "own", differentiable=True, specializes=True)] = (
        None
    )
    word_captures: Annotated[Shaped, Spec("-", "own", specializes=True)] = None
    bool_captures: Annotated[Shaped, Spec("-", "own", specializes=True)] = None
    capture_bounds: Annotated[Shaped, Spec("-", "own", specializes=True)] = None
    # The indices that they get. As arrays, these stay global wherever a call is split.
    batch_ids: Annotated[Shaped, Spec("", "int32", specializes=True)] = None
    head_ids: Annotated[Shaped, Spec("N", "int32", specializes=True)] = None
    # The positions of row 0 and of key 0, where they are not 0.
    query_origin: Annotated[Shaped, Spec("", "int32", specializes=True)] = None
    key_origin: Annotated[Shaped, Spec("", "int32", specializes=True)] = None
    # Makes a paged call ragged (ragged.py). It has one more entry than there are sequences.
    query_starts: Annotated[Shaped, Spec("-", "index", specializes=True)] = None
    # Eight-bit vectors are multiplied by these, which broadcast on any axis (scales.py).
    query_scale: Annotated[Shaped, Spec("TN-", "scale", specializes=True)] = None
    key_scale: Annotated[Shaped, Spec("SK-", "scale", specializes=True)] = None
    value_scale: Annotated[Shaped, Spec("SK-", "scale", specializes=True)] = None
    # Lists of blocks of keys (selection.py). Neighbouring rows and heads may share one.
    selection: Annotated[Shaped, Spec("TN-", "index", specializes=True)] = None
    # The same while a call is split over devices, if the lists go with the key heads.
    key_head_selection: Annotated[Shaped, Spec("TK-", "index")] = None
    # What each head's term of a score is multiplied by, where keys are chosen (top.py).
    head_weights: Annotated[Shaped, Spec("TN", "wide", differentiable=True, specializes=True)] = (
        None
    )


class Results(NamedTuple):
    """What the forward pass gives, or the cotangents of that."""

    out: Annotated[Shaped, Spec("TNV", "input")] = None
    # The logsumexp, or all of residual_out if there is one.
    residual: Annotated[Shaped, Spec("TN", "wide", layout="residual_layout")] = None
    # What rounding the residual lost. A huge logit absorbs log(sum), and without this the backward
    # pass's probabilities would not add up to 1.
    residual_error: Annotated[Shaped, Spec("TN", "wide", layout="residual_error_layout")] = None
    # What rounding the output lost, with precise gradients. Under peaked weights, dP - delta
    # cancels down to that size.
    out_error: Annotated[Shaped, Spec("TNV", "bfloat16", specializes=True)] = None
    # Each row's largest visible logit.
    max_logit: Annotated[Shaped, Spec("TN", "wide", specializes=True)] = None
    # Where keys are chosen: the best blocks' scores, and the best key of each, or -1.
    top_scores: Annotated[Shaped, Spec("TK-", "wide", specializes=True)] = None
    top_keys: Annotated[Shaped, Spec("TK-", "int32", specializes=True)] = None
    # With Problem.keeps_weights, one of these two rows of WeightSums.
    selection_weights: Shaped = None
    key_head_selection_weights: Shaped = None

    def for_derivatives(self) -> "Results":
        """Without those that only the caller reads."""
        return Results(*self[:4])


class WeightSums(NamedTuple):
    """The attention weights, in one of these forms. Like gradients, devices' parts add up."""

    all_weights: Annotated[Shaped, Spec("NTS", "wide")] = None
    # In a ragged call, each sequence has its own.
    key_weights: Annotated[Shaped, Spec("SN", "wide")] = None
    # These have the shape of the lists. Of rows that share one, the first has the sum.
    selection_weights: Annotated[Shaped, Spec("TN-", "wide", specializes=True)] = None
    key_head_selection_weights: Annotated[Shaped, Spec("TK-", "wide", specializes=True)] = None


Tables = Operands | Results | WeightSums

SPECS: dict[str, Spec] = {
    name: hint.__metadata__[0]
    for table in typing.get_args(Tables)
    for name, hint in typing.get_type_hints(table, include_extras=True).items()
    if hint is not Shaped
}
DIFFERENTIABLE = tuple(name for name in Operands._fields if SPECS[name].differentiable)
# Their gradients take a kernel of their own, so a Problem says whether each is wanted. They are
# summed over the batch axes that the operand lacks.
COSTLY_GRADIENTS = {"bias": "bias_gradient", "float_captures": "capture_gradient"}

Table = TypeVar("Table", bound=Tables)


def present(arrays: Tables) -> Iterator[tuple[str, Shaped]]:
    """The arrays that are there, in order, with the names of their rows."""
    return ((name, x) for name, x in arrays._asdict().items() if x is not None)


def map_present(function: Callable[[str, Shaped], Any], arrays: Table) -> Table:
    """Replaces each array by `function(name, array)`."""
    return type(arrays)(**{name: function(name, x) for name, x in present(arrays)})


def axes_after_batch(name: str, operands: Operands) -> str:
    """The axes of an array in a call with these operands. P is the axis of pages."""
    is_paged = SPECS[name].axes.startswith("SK") and operands.page_table is not None
    return "P" * is_paged + SPECS[name].axes


def obstacle_to_derivatives(operands: Operands) -> str | None:
    """Why a call has no derivatives, if it has none."""
    is_forward_only = operands.page_table is not None or operands.key.dtype.itemsize == 1
    if operands.head_weights is not None and is_forward_only:
        return (
            "jax_sdpa.top_keys with pages or eight-bit inputs is forward only and cannot be "
            "differentiated. Wrap the inputs in jax.lax.stop_gradient."
        )
    if operands.page_table is not None:
        return (
            "jax_sdpa.paged_attention is forward only and cannot be differentiated. Train with "
            "jax_sdpa.attention, or wrap the inputs in jax.lax.stop_gradient."
        )
    if operands.key.dtype.itemsize == 1:
        return (
            "jax_sdpa.attention with eight-bit inputs is forward only and cannot be "
            "differentiated. Widen them first, or wrap the inputs in jax.lax.stop_gradient."
        )
    if operands.key.dtype != operands.query.dtype:
        return (
            f"a float32 query on {operands.key.dtype} keys is forward only and cannot be "
            "differentiated. Give all inputs one dtype, or wrap them in jax.lax.stop_gradient."
        )
    return None
