"""The devices that share a sequence, in its order, and how arrays move among them."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_sdpa.context_parallel import order
from jax_sdpa.context_parallel.transports import Transport
from jax_sdpa.core.problem import accumulator_dtype


def widen(x: jax.Array) -> jax.Array:
    """Sums over devices are kept in float32, so that their error does not grow with the mesh."""
    return x.astype(accumulator_dtype(x.dtype))


@dataclasses.dataclass(frozen=True, eq=False)
class Ranks:
    """`groups` has a row for each sequence: the transport's numbers of its devices, by rank."""

    transport: Transport
    groups: np.ndarray
    is_zigzag: bool = False

    @property
    def count(self) -> int:
        return self.groups.shape[1]

    def index(self) -> jax.Array:
        return jnp.int32(np.argsort(self.groups, None) % self.count)[self.transport.number()]

    def split(self, neighbours: int) -> tuple["Ranks", "Ranks"]:
        """Runs of that many neighbours, and the ranks that have the same place in each run."""
        runs = self.groups.reshape(len(self.groups), -1, neighbours)
        inner, outer = (x.reshape(-1, x.shape[-1]) for x in (runs, runs.swapaxes(1, 2)))
        return dataclasses.replace(self, groups=inner), dataclasses.replace(self, groups=outer)

    def send(self, x: jax.Array, destinations: Sequence[int] | np.ndarray) -> jax.Array:
        """Sends `x` from each rank r to rank `destinations[r]`."""
        targets = self.groups[:, destinations]
        if np.array_equal(targets, self.groups):
            return x
        pairs = zip(self.groups.ravel().tolist(), targets.ravel().tolist(), strict=True)
        return self.transport.permute(x, list(pairs))

    def shift(self, x: jax.Array, steps: int) -> jax.Array:
        return self.send(x, (np.arange(self.count) + steps) % self.count)

    def stack(self, x: jax.Array) -> jax.Array:
        """All ranks' arrays, on a new first axis."""
        return self.transport.all_gather(x[None], self.groups, 0)

    def gather(self, x: jax.Array, axis: int) -> jax.Array:
        """The whole of an axis of tokens, in their original order. `axis` counts from the end."""
        return self._reorder(
            self.transport.all_gather(x, self.groups, x.ndim + axis), axis, inverse=True
        )

    def scatter_sum(self, x: jax.Array, axis: int) -> jax.Array:
        """The transpose of `gather`, in float32."""
        terms = widen(self._reorder(x, axis, inverse=False))
        return self.transport.reduce_scatter(terms, self.groups, x.ndim + axis).astype(x.dtype)

    def to_all_tokens(self, pieces: jax.Array, axis: int) -> jax.Array:
        """Gives each rank r the whole of an axis of tokens, for `pieces[r]`."""
        at, shards = pieces.ndim + axis - 1, self.transport.all_to_all(pieces, self.groups)
        return self._reorder(
            jax.lax.collapse(jnp.moveaxis(shards, 0, at), at, at + 2), axis, inverse=True
        )

    def to_own_tokens(self, x: jax.Array, axis: int) -> jax.Array:
        """The inverse of `to_all_tokens`."""
        at, x = x.ndim + axis, self._reorder(x, axis, inverse=False)
        shards = x.reshape(*x.shape[:at], self.count, -1, *x.shape[at + 1 :])
        return self.transport.all_to_all(jnp.moveaxis(shards, at, 0), self.groups)

    def sum(self, x: jax.Array) -> jax.Array:
        return self.transport.all_reduce(x, self.groups, "add")

    def maximum(self, x: jax.Array) -> jax.Array:
        return self.transport.all_reduce(x, self.groups, "maximum")

    def starts(self, length: int) -> np.ndarray:
        """[ranks, chunks]: where each chunk of each shard of this length lies in the sequence."""
        if self.is_zigzag:
            return order.chunks_of_shards(self.count) * (length // 2)
        return np.arange(self.count, dtype=np.int32)[:, None] * length

    def _reorder(self, x: jax.Array, axis: int, *, inverse: bool) -> jax.Array:
        return order.reorder(x, self.count, axis, inverse=inverse) if self.is_zigzag else x
