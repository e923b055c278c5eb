"""What planning takes and gives."""

import dataclasses
import functools
import math
from typing import ClassVar

import numpy as np

from jax_sdpa import trace
from jax_sdpa.core.operands import Operands
from jax_sdpa.core.problem import Problem, Sizes
from jax_sdpa.cuda.runtime.program import Target

MAX_PITCH = 1 << 24  # bytes from one row of a tile to the next, so that its offsets fit 32 bits
_LIGHT_MASK = 3  # operations for each score


class Unsupported(Exception):
    """The CUDA kernels cannot run this call. The message says why."""


class BadConfig(ValueError):
    """An explicit `Config` value cannot be honoured. The message says why."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


@dataclasses.dataclass(frozen=True)
class Job:
    """A call on a card. Planning reads only its operands' shapes and dtypes.

    Head dims are multiples of 8 here: the back end pads the others.
    """

    problem: Problem
    operands: Operands
    target: Target

    @functools.cached_property
    def sizes(self) -> Sizes:
        return Sizes.of(self.operands)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.operands.query.dtype)

    @property
    def multiprocessors(self) -> int:
        """How many the call may fill."""
        return max(self.target.multiprocessors - self.problem.spare_multiprocessors, 1)

    def persistent_ctas(self, tiles: int) -> int:
        """The most CTAs of a kernel that has one on each multiprocessor, on whichever card."""
        return min(tiles, self.multiprocessors) if self.problem.spare_multiprocessors else tiles

    @property
    def streams(self) -> int:
        """How many separate sequences of keys there are: batch entries times key heads."""
        sizes = self.sizes
        return math.prod(sizes.batch) * sizes.key_heads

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiling:
    """How one pass is cut up. Each kernel's planner adds the choices that it alone has.

    The autotune cache stores these fields by name, so renaming one needs a migration there. What
    follows from them and from the call is worked out at launch, and is not a field.

    Attributes:
      kernel: The module that runs it: "sm90", "sm80" or "decode".
      block_q: Query rows in a block.
      block_kv: Keys in a block.
      stages: How many blocks are in flight to shared memory.
      pack: How many query heads share a tile.
      splits: Into how many parts a tile's work is cut: keys in the forward pass, the query heads
        of a group in the backward pass.
    """

    kernel: ClassVar[str]
    block_q: int
    block_kv: int
    stages: int = 1
    pack: int = 1
    splits: int = 1


@dataclasses.dataclass(frozen=True)
class Plan:
    """How both passes of a call run. `backward` is None for a paged call, or if no tile fits."""

    forward: Tiling
    backward: Tiling | None
    reason: str
