"""Which axes of a call's arrays may be split over devices.

Attention is independent across batch entries and heads, and context_parallel/ splits the tokens.
An array's label has one letter for each of its axes: a capital for a batch axis, or one
of those below.
"""

import string
from typing import Any

import jax

from jax_sdpa.core.operands import SPECS, Operands, Results, Shaped, Tables, map_present
from jax_sdpa.core.problem import Problem, Sizes
from jax_sdpa.core.shards import Split

HEADS = "n"
KEY_HEADS = "k"
GROUP = "g"  # the query heads of one key head
ROWS, KEYS = "t", "s"  # the second also stands for a pool's pages
SEQUENCE = "q"  # what `settled` makes of those of the two that stay split
WHOLE = "-"  # every device needs all of this axis


def batch_letters(sizes: Sizes) -> str:
    return string.ascii_uppercase[: len(sizes.batch)]


def letter_sizes(sizes: Sizes) -> dict[str, int]:
    """The full length of each axis that may be split."""
    batch = dict(zip(batch_letters(sizes), sizes.result_batch, strict=True))
    return {**batch, HEADS: sizes.heads, KEY_HEADS: sizes.key_heads, GROUP: sizes.group}


def factors(label: str) -> str:
    """The independent axes that these letters stand for, major first."""
    return label.replace(HEADS, KEY_HEADS + GROUP).replace(WHOLE, "")


def settled(tree: Any, split: Split | None) -> Any:
    """The same labels, once it is known which tokens stay split."""
    rows, keys = (SEQUENCE if split in (x, "both") else WHOLE for x in ("rows", "keys"))
    return jax.tree.map(lambda label: label.replace(ROWS, rows).replace(KEYS, keys), tree)


def summed(outputs: Any, label: str, sizes: Sizes) -> str:
    """The axes that one of a pass's outputs, with this settled label, is a sum over."""
    lengths = letter_sizes(sizes)
    every = batch_letters(sizes) + KEY_HEADS + GROUP
    split = [axis for axis in every if lengths[axis] > 1]
    split += SEQUENCE * (not isinstance(outputs, Results))
    return "".join(axis for axis in split if axis not in factors(label))


def of(problem: Problem, operands: Operands, arrays: Any) -> Any:
    """The labels of a pass's arrays or outputs. An axis that broadcasts is WHOLE."""

    def label(name: str, x: Shaped) -> str:
        axes = zip(of_name(problem, operands, name), x.shape, strict=True)
        return "".join(WHOLE if size == 1 else letter for letter, size in axes)

    if isinstance(arrays, Tables):
        return map_present(label, arrays)
    return type(arrays)(*(of(problem, operands, table) for table in arrays))


def of_name(problem: Problem, operands: Operands, name: str) -> str:
    """The label of an operand or result."""
    letters: dict[Any, str] = dict(enumerate(string.ascii_uppercase))
    # Keys are chosen by a sum over a group's heads.
    if not problem.top_k or operands.query.shape[-2] == operands.key.shape[-2]:
        letters |= {"N": HEADS, "K": KEY_HEADS}
    if problem.shards:
        letters |= {problem.mapped_axes - 1 - inside: WHOLE for _, inside in problem.shards.mapped}
    elif operands.page_table is not None:
        letters["P"] = KEYS
    elif problem.residual_start is None or name not in ("residual", "residual_out"):
        letters |= {"T": ROWS, "S": WHOLE if "T" in SPECS[name].axes else KEYS}
    if operands.query_starts is not None:  # any device's rows may be of any sequence
        letters[len(operands.query.shape) - 4] = WHOLE
    return "".join(letters.get(axis, WHOLE) for axis in problem.axes(name, operands))
