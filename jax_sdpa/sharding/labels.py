"""Which axes of a call's arrays may be split over devices.

Attention is independent across batch entries and heads. An array's label has one letter for each
of its axes: a capital for a batch axis, or one of those below.
"""

import string
from typing import NamedTuple

import jax

from jax_sdpa.core import result_types
from jax_sdpa.core.problem import Gradients, Operands, Problem, Results, Shaped, Sizes

HEADS = "n"
KEY_HEADS = "k"
GROUP = "g"  # the query heads of one key head
WHOLE = "-"  # every device needs all of this axis

Outputs = Results | Gradients


class Arguments(NamedTuple):
    """The arrays of either pass. Only the backward has results."""

    operands: Operands
    results: Results | None = None
    d_out: Shaped = None
    d_residual: Shaped = None

    def output_types(self, problem: Problem) -> Outputs:
        types = jax.tree.map(jax.typeof, self)
        if self.results is None:
            return result_types.forward_types(problem, types.operands)
        return result_types.backward_types(problem, *types)


_AFTER_BATCH = Operands(
    query="-n-",
    key="-k-",
    value="-k-",
    bias="n--",
    mask="n--",
    scale="",
    query_offset="",
    query_lengths="",
    key_lengths="",
    query_segments="-",
    key_segments="-",
    sinks="n",
    dropout_seeds="n-",
    page_table="-",
    band="-",
)


def batch_letters(sizes: Sizes) -> str:
    return string.ascii_uppercase[: len(sizes.batch)]


def letter_sizes(sizes: Sizes) -> dict[str, int]:
    """The full length of each axis that may be split."""
    batch = dict(zip(batch_letters(sizes), sizes.batch, strict=True))
    return {**batch, HEADS: sizes.heads, KEY_HEADS: sizes.key_heads, GROUP: sizes.group}


def factors(label: str) -> str:
    """The independent axes that these letters stand for, major first."""
    return label.replace(HEADS, KEY_HEADS + GROUP).replace(WHOLE, "")


def summed(label: str, sizes: Sizes) -> str:
    """The axes that an output with this label is a sum over."""
    lengths = letter_sizes(sizes)
    every = batch_letters(sizes) + KEY_HEADS + GROUP
    return "".join(axis for axis in every if lengths[axis] > 1 and axis not in factors(label))


def of_arguments(problem: Problem, arguments: Arguments) -> Arguments:
    operands = arguments.operands
    results = _of_results(problem, operands)
    labels = Arguments(
        _of_operands(operands)._replace(residual_out=results.residual),
        None if arguments.results is None else results,
        results.out,
        results.residual,
    )
    return _fit(labels, arguments)


def of_outputs(problem: Problem, operands: Operands, outputs: Outputs) -> Outputs:
    if isinstance(outputs, Results):
        return _fit(_of_results(problem, operands), outputs)
    labels = _of_operands(operands)
    return _fit(Gradients(*(getattr(labels, name) for name in Gradients._fields)), outputs)


def _of_operands(operands: Operands) -> Operands:
    batch = batch_letters(Sizes.of(operands))
    labels = jax.tree.map(lambda letters: batch + letters, _AFTER_BATCH)
    if operands.page_table is not None:
        labels = labels._replace(key=batch + "--k-", value=batch + "--k-")
    return labels


def of_residual(problem: Problem, sizes: Sizes) -> str:
    rows = batch_letters(sizes) + "-n"
    return "".join(rows[axis] for axis in problem.residual_axes(len(sizes.batch)))


def _of_results(problem: Problem, operands: Operands) -> Results:
    sizes = Sizes.of(operands)
    batch = batch_letters(sizes)
    return Results(batch + "-n-", of_residual(problem, sizes), batch + "-n")


def _fit(labels: Shaped, arrays: Shaped) -> Shaped:
    """Drops the labels of absent arrays, and the letters of axes that broadcast."""

    def fit(array: Shaped, label: str) -> str | None:
        if array is None:
            return None
        axes = zip(label, array.shape, strict=True)
        return "".join(WHOLE if size == 1 else letter for letter, size in axes)

    return jax.tree.map(fit, arrays, labels, is_leaf=lambda array: array is None)
