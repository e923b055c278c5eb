"""Says that a call's arrays are one device's shards of a longer sequence."""

import dataclasses
from collections.abc import Hashable
from typing import Literal

Strategy = Literal["ring", "all_gather", "all_to_all"]
Split = Literal["both", "rows", "keys"]


@dataclasses.dataclass(frozen=True)
class Shards:
    """Lengths, offsets and windows stay global, and the key axis of a bias or a mask stays whole.

    The gradient of an operand that is not split is each device's own term of a sum.

    Attributes:
      count: How many devices share the sequence.
      axes: The names of their bound axes, the slowest first. XLA's partitioner has no names.
      split: Whether the queries' rows are split, or the keys (or a pool's pages), or both.
      is_zigzag: Whether the shards are in zigzag order.
      strategy: The one that is asked for, if any.
      mapped: For each of `axes` that `vmap` binds, how many mapped axes lie inside it.
      lengths: The whole numbers of rows and of keys, where the last shards end in padding.
    """

    count: int
    axes: tuple[Hashable, ...] = ()
    split: Split = "both"
    is_zigzag: bool = False
    strategy: Strategy | None = None
    mapped: tuple[tuple[Hashable, int], ...] = ()
    lengths: tuple[int, int] | None = None
