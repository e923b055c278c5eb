"""`Selection`, the lists of keys that each query may see, and its checks."""

import dataclasses
import numbers
from typing import Any

import jax

from jax_sdpa.api import checks
from jax_sdpa.api.checks import describe
from jax_sdpa.core import weights
from jax_sdpa.core.operands import Shaped
from jax_sdpa.core.problem import FAR, Sizes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Selection:
    """A pytree of lists. A query sees key `j` only if `j // block_size` is in its list.

    The order of a list does not matter, and a repeat counts once. A negative or too large entry
    names nothing.

    Attributes:
      indices: Ints [B, ceil(T / query_block_size), G, picks]. G divides N, and head n uses list
        `n // (N // G)`.
      block_size: How many neighbouring keys an entry names. It is static.
      query_block_size: How many neighbouring queries share a list. It is static.
    """

    indices: Any
    block_size: int = dataclasses.field(default=1, metadata={"static": True})
    query_block_size: int = dataclasses.field(default=1, metadata={"static": True})


def check(selection: Any, sizes: Sizes, shards: int) -> tuple[Shaped, dict[str, Any]]:
    """The indices, and the fields of the Problem. `sizes` are those of one of so many shards."""
    if selection is None:
        return None, {}
    if not isinstance(selection, Selection):
        raise TypeError(f"selection must be a jax_sdpa.Selection, got {describe(selection)}")
    block = check_size("selection.block_size", selection.block_size)
    rows = check_size("selection.query_block_size", selection.query_block_size)
    indices = checks.array("selection.indices", selection.indices)
    indices = checks.counts("selection.indices", indices, [indices.shape], "")
    lists = -(-sizes.queries // rows)
    fits = 3 <= len(indices.shape) <= 3 + len(sizes.batch) and indices.shape[-3] == lists
    if not fits or not checks.can_broadcast(indices.shape[:-3], sizes.batch):
        raise ValueError(
            "selection.indices must have shape [B, ceil(T / query_block_size), G, picks] = "
            f"[{', '.join(map(str, (*sizes.batch, lists)))}, G, picks] for T = {sizes.queries} and "
            f"query_block_size = {rows}, got {describe(indices)}"
        )
    if not indices.shape[-2] or sizes.heads % indices.shape[-2]:
        raise ValueError(
            f"selection.indices has G = {indices.shape[-2]} lists for each query, which must "
            f"divide the {sizes.heads} query heads, got {describe(indices)}"
        )
    return indices, {
        "selection_block": at_most(block, sizes.keys * shards),
        "selection_rows": at_most(rows, sizes.queries),
    }


def check_weights(form: Any, selection: Any) -> str | None:
    """`return_weights`."""
    if form is None or form is False:
        return None
    if not isinstance(form, str) or form not in weights.FORMS:
        raise ValueError(f"return_weights must be one of {weights.FORMS} or None, got {form!r}")
    if form == "selection" and selection is None:
        raise ValueError('return_weights="selection" needs a selection, got None')
    return form


def check_size(name: str, size: Any) -> int:
    if isinstance(size, bool) or not isinstance(size, numbers.Integral):
        raise TypeError(f"{name} must be a static int, got {describe(size)}")
    if int(size) < 1:
        raise ValueError(f"{name} must be at least 1, got {size}")
    return int(size)


def at_most(size: int, length: Any) -> int:
    """A block that is longer than its axis means the same as one that is as long."""
    return min(size, max(length, 1) if isinstance(length, int) else FAR)
