"""Cuts the query and key axes into blocks, and loops over them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_sdpa.core.problem import Sizes

Carry = TypeVar("Carry")

# Small blocks stay in a CPU's cache and follow a causal edge closely. Long axes get larger ones,
# since each step of a loop has a fixed cost.
SMALLEST_BLOCK = 64
LARGEST_BLOCK = 512
_BLOCKS_PER_AXIS = 8
# An accelerator is full only with about this many scores at once.
_ACCELERATOR_SCORES = 1 << 25
_ACCELERATOR_BLOCKS_PER_AXIS = 4
# A mask is little work for it, beside the wait for the host at each step of a loop.
_ACCELERATOR_SEARCH_BLOCKS = 16


@dataclasses.dataclass(frozen=True)
class Block:
    """A run of positions along one axis.

    A ragged last block is moved back to end with the axis, which spares a padded copy of the
    arrays. Its positions before `first_new` belong to the block before it.
    """

    start: Any
    size: int
    first_new: Any = None  # None where blocks never overlap

    @property
    def positions(self) -> jax.Array:
        return self.start + lax.iota(jnp.int32, self.size)

    def take(self, x: jax.Array, axis: int) -> jax.Array:
        """This block of `x`. An axis that broadcasts stays as it is."""
        if x.shape[axis] in (1, self.size):
            return x
        return lax.dynamic_slice_in_dim(
            x, self.start, self.size, axis % x.ndim, allow_negative_indices=False
        )

    def put(self, x: jax.Array, part: jax.Array, axis: int) -> jax.Array:
        """`x` with `part` in place of `take(x, axis)`."""
        if x.shape[axis] == part.shape[axis]:
            return part
        return lax.dynamic_update_slice_in_dim(
            x, part, self.start, axis % x.ndim, allow_negative_indices=False
        )

    def add(self, x: jax.Array, part: jax.Array, axis: int) -> jax.Array:
        return self.put(x, self.take(x, axis) + part, axis)


@dataclasses.dataclass(frozen=True)
class Axis:
    """An axis in blocks of one size."""

    length: int
    block_size: int
    search_blocks: int = 1  # how many `sparse_loop` asks about at once

    @classmethod
    def cut(cls, length: int, largest: int, blocks: int) -> "Axis":
        if not isinstance(length, int):
            # A symbolic length may turn out shorter than any fixed block.
            return cls(length, length)
        limit = min(max(length // blocks, SMALLEST_BLOCK), largest)
        even = _ceil_div(length, max(_ceil_div(length, limit), 1))
        return cls(length, min(_ceil_div(even, 16) * 16, length))

    def loop(
        self, begin: Any, end: Any, step: Callable[[Block, Carry], Carry], carry: Carry
    ) -> Carry:
        """Runs `step` on the blocks that cover positions `begin` to `end`, and maybe on more."""
        size = self.block_size
        if size == self.length:
            return step(Block(0, size), carry)

        def body(index: jax.Array, carry: Carry) -> Carry:
            start = index * size
            return step(self._from(start) if self.length % size else Block(start, size), carry)

        first, last = (jnp.asarray(x, jnp.int32) for x in (begin // size, _ceil_div(end, size)))
        return lax.fori_loop(first, last, body, carry)

    def sparse_loop(
        self,
        begin: Any,
        end: Any,
        is_needed: Callable[[Block], jax.Array],
        step: Callable[[Block, Carry], Carry],
        carry: Carry,
    ) -> Carry:
        """Like `loop`, but covers only the positions for which `is_needed` gives true.

        Each block starts at the first of them that no earlier block covers.
        """
        size = self.block_size
        if size == self.length:
            return step(Block(0, size), carry)

        def note(block: Block, needed: jax.Array) -> jax.Array:
            return block.put(needed, block.take(needed, 0) | is_needed(block), 0)

        # They are all found first, since XLA may copy all that passes through a `lax.cond`.
        wide = Axis(self.length, min(size * self.search_blocks, self.length))
        needed = wide.loop(begin, end, note, jnp.zeros(self.length, bool))

        def first_from(position: Any) -> jax.Array:
            positions = lax.iota(jnp.int32, self.length)
            return jnp.where(needed & (positions >= position), positions, self.length).min()

        def body(state: tuple[jax.Array, Carry]) -> tuple[jax.Array, Carry]:
            start, carry = state
            return first_from(start + size), step(self._from(start), carry)

        return lax.while_loop(lambda x: x[0] < self.length, body, (first_from(0), carry))[1]

    def _from(self, start: jax.Array) -> Block:
        return Block(jnp.minimum(start, self.length - self.block_size), self.block_size, start)


def axes_of(sizes: Sizes, on_accelerator: bool, has_mask_mod: bool = False) -> tuple[Axis, Axis]:
    """The queries and the keys."""
    largest, blocks = LARGEST_BLOCK, _BLOCKS_PER_AXIS
    matrices = math.prod(sizes.batch) * sizes.heads
    if on_accelerator and isinstance(matrices, int):
        side = math.isqrt(_ACCELERATOR_SCORES // max(matrices, 1))
        if side >= 2 * largest:
            largest, blocks = 1 << (side.bit_length() - 1), _ACCELERATOR_BLOCKS_PER_AXIS
    keys = Axis.cut(sizes.keys, largest, blocks)
    if on_accelerator:
        keys = dataclasses.replace(keys, search_blocks=_ACCELERATOR_SEARCH_BLOCKS)
    elif has_mask_mod:
        # Fewer queries see fewer keys between them, so more can be skipped.
        largest, blocks = largest // 2, blocks * 2
    return Axis.cut(sizes.queries, largest, blocks), keys


def _ceil_div(x: Any, divisor: int) -> Any:
    return (x + divisor - 1) // divisor
