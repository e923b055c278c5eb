"""A call on a card, as the planners see it."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from jax_sdpa import trace
from jax_sdpa.core import scales, selection
from jax_sdpa.core.cards import Target
from jax_sdpa.core.operands import Operands
from jax_sdpa.core.problem import Problem, Sizes, product_dtype

MAX_PITCH = 1 << 24  # bytes from one row of a tile to the next, so that its offsets fit 32 bits
FEW_QUERIES = 16
_LIGHT_MASK = 3  # operations for each score


class Copies(NamedTuple):
    """The 16-bit form in which wgmma gets float32 vectors: each value as the sum of some parts."""

    dtype: np.dtype
    parts: int


@dataclasses.dataclass(frozen=True)
class Job:
    """A call on a card. Planning reads only its operands' shapes and dtypes.

    A vector is whole 16-byte chunks here, and at least eight elements: the back end pads others.
    """

    problem: Problem
    operands: Operands
    target: Target
    spare_multiprocessors: int = 0
    copies: Copies | None = None
    redoes_heads: bool = False  # whether it runs only those that scaled copies have left out

    @functools.cached_property
    def sizes(self) -> Sizes:
        return Sizes.of(self.operands)

    @property
    def dtype(self) -> np.dtype:
        """Of the output, and of the matmuls unless they are in FP8 or take copies."""
        return np.dtype(product_dtype(self.operands.query.dtype))

    @property
    def float_parts(self) -> int:
        return self.copies.parts if self.copies else 1

    @property
    def has_scaled_copies(self) -> bool:
        """See float32/ranges.h."""
        return self.copies is not None and self.copies.dtype == np.float16

    @property
    def has_fp8_products(self) -> bool:
        return bool(self.operands.query.dtype.itemsize == 1)

    @property
    def widens_keys(self) -> bool:
        """Whether the keys and values are stored in fewer bits than the matmuls take."""
        return bool(self.operands.key.dtype != self.operands.query.dtype)

    @property
    def token_scales(self) -> list[bool]:
        """Whether each key has a scale of its own, and whether each value has."""
        tokens = slice(-4 if self.page_size else -3, -2)
        given = self.operands.key_scale, self.operands.value_scale
        return [
            scales.is_by_block(x) or (x is not None and math.prod(x.shape[tokens]) > 1)
            for x in given
        ]

    @property
    def scale_columns(self) -> list[int]:
        """Of a block of the keys that has a scale, and of the values; or 0."""
        operands = self.operands
        values = operands.key if self.problem.value_columns else operands.value
        pairs = (operands.key, operands.key_scale), (values, operands.value_scale)
        return [
            x.shape[-1] // scale.shape[-1] if scales.is_by_block(scale) else 0 for x, scale in pairs
        ]

    @property
    def is_wide(self) -> bool:
        return max(self.sizes.head_dim, self.sizes.value_dim) > 256

    @property
    def is_latent(self) -> bool:
        """Whether the values are the keys' first columns."""
        return self.problem.value_columns is not None and self.problem.value_columns[0] == 0

    @property
    def page_size(self) -> int | None:
        return None if self.operands.page_table is None else self.operands.key.shape[-3]

    @property
    def has_few_rows(self) -> bool:
        """Whether a key head's queries would leave most of a Hopper tile empty."""
        rows = self.sizes.queries * self.sizes.group
        return self.sizes.queries <= FEW_QUERIES and rows <= (16 if self.is_wide else 64)

    @property
    def has_work_list(self) -> bool:
        """Whether its tiles are planned on the device. A selection makes each ragged row a tile."""
        return self.sizes.is_ragged and self.operands.selection is None

    @property
    def list_pack(self) -> int:
        """How many heads share a key head and any list."""
        has_lists = self.operands.selection is not None
        return selection.pack_of(self.operands) if has_lists else self.sizes.group

    @property
    def may_split(self) -> bool:
        """Whether a row's keys may be cut into parts."""
        return not self.problem.config.batch_invariant and self.problem.config.num_splits != 1

    @property
    def sums_rounded_weights(self) -> bool:
        """Whether the output is normalised by the weights as its matmul got them.

        Precise gradients need that. Batch invariance then gives inference the same bits.
        """
        config = self.problem.config
        if self.problem.full_precision or self.float_parts > 1:
            return False
        return self.problem.is_precise or (config.precise_gradients and config.batch_invariant)

    @property
    def score_mod_cost(self) -> trace.Cost | None:
        return trace.cost(self.problem.score_mod) if self.problem.score_mod else None

    @property
    def multiprocessors(self) -> int:
        """How many the call may fill."""
        return max(self.target.multiprocessors - self.spare_multiprocessors, 1)

    def persistent_ctas(self, tiles: int) -> int:
        """The most CTAs of a kernel that has one on each multiprocessor, on whichever card."""
        return min(tiles, self.multiprocessors) if self.spare_multiprocessors else tiles

    @property
    def batch_heads(self) -> int:
        """Batch entries times key heads: how many separate sequences of keys there are.

        The sequences of a ragged call count as one, since they share its queries.
        """
        sizes = self.sizes
        return math.prod(sizes.result_batch) * sizes.key_heads

    @property
    def has_lookups(self) -> bool:
        """Whether masking a block may need loads, or as many registers."""
        cost = self.problem.mask_mod and trace.cost(self.problem.mask_mod)
        if cost and (cost.operations > _LIGHT_MASK or self.operands.capture_bounds is not None):
            return True
        return self.operands.mask is not None or self.operands.query_segments is not None

    @property
    def has_long_segments(self) -> bool:
        """Whether looking at every block's ids would take a noticeable time."""
        return self.operands.query_segments is not None and self.sizes.keys > 8192

    @property
    def has_mods(self) -> bool:
        return bool(self.problem.score_mod or self.problem.mask_mod)

    @property
    def band_width(self) -> int | None:
        """The most keys that one query sees, where both window bounds limit it."""
        left, right = self.problem.window_left, self.problem.window_right
        return None if left is None or right is None else max(left + right + 1, 0)

    def keys_seen(self, tokens: int = 1) -> int:
        """The most keys that so many neighbouring queries see between them."""
        keys, band = self.sizes.keys, self.band_width
        if self.operands.selection is not None:
            keys = min(keys, self.operands.selection.shape[-1] * self.problem.selection_block)
        return keys if band is None else min(keys, band + tokens - 1)
