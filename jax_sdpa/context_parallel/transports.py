"""The collectives that the strategies need, on named axes.

Devices go by their numbers. `groups` has a row for each set of them that communicates.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
import numpy as np

Reduction = Literal["add", "maximum"]


class Transport(Protocol):
    def number(self) -> jax.Array:
        """This device's."""

    def permute(self, x: jax.Array, pairs: Sequence[tuple[int, int]]) -> jax.Array:
        """Sends `x` from the first of each pair to the second."""

    def all_gather(self, x: jax.Array, groups: np.ndarray, axis: int) -> jax.Array:
        """Joins the group's arrays along an axis."""

    def reduce_scatter(self, x: jax.Array, groups: np.ndarray, axis: int) -> jax.Array:
        """Adds the group's arrays, and cuts an axis of the sum among them."""

    def all_to_all(self, x: jax.Array, groups: np.ndarray) -> jax.Array:
        """Sends `x[i]` to the group's ith device, and stacks what arrives."""

    def all_reduce(self, x: jax.Array, groups: np.ndarray, reduction: Reduction) -> jax.Array:
        """Adds the group's arrays, or takes their maximum."""


@dataclasses.dataclass(frozen=True)
class MeshAxes:
    """Axes that a shard_map or a pmap binds. Devices are numbered in row-major order."""

    names: tuple[Hashable, ...]

    def number(self) -> jax.Array:
        return jax.lax.axis_index(self.names)

    def permute(self, x: jax.Array, pairs: Sequence[tuple[int, int]]) -> jax.Array:
        # ppermute numbers the devices in the mesh's order of axes, and not in that of the names.
        mesh = jax.sharding.get_abstract_mesh()
        names = tuple(sorted(self.names, key=mesh.axis_names.index))
        numbers = np.arange(jax.lax.axis_size(names)).reshape([mesh.shape[x] for x in names])
        own = numbers.transpose([names.index(x) for x in self.names]).ravel().tolist()
        return jax.lax.ppermute(x, names, [(own[a], own[b]) for a, b in pairs])

    def all_gather(self, x: jax.Array, groups: np.ndarray, axis: int) -> jax.Array:
        return jax.lax.all_gather(
            x, self.names, axis_index_groups=_listed(groups), axis=axis, tiled=True
        )

    def reduce_scatter(self, x: jax.Array, groups: np.ndarray, axis: int) -> jax.Array:
        return jax.lax.psum_scatter(
            x, self.names, scatter_dimension=axis, axis_index_groups=_listed(groups), tiled=True
        )

    def all_to_all(self, x: jax.Array, groups: np.ndarray) -> jax.Array:
        return jax.lax.all_to_all(
            x, self.names, 0, 0, axis_index_groups=_listed(groups), tiled=True
        )

    def all_reduce(self, x: jax.Array, groups: np.ndarray, reduction: Reduction) -> jax.Array:
        reduce = jax.lax.psum if reduction == "add" else jax.lax.pmax
        return reduce(x, self.names, axis_index_groups=_listed(groups))


def _listed(groups: np.ndarray) -> Any:
    return None if np.array_equal(groups, [range(groups.size)]) else groups.tolist()


@dataclasses.dataclass(frozen=True)
class MappedAxes:
    """Axes that vmap binds. It has no groups of devices, but there a gather moves nothing."""

    names: tuple[Hashable, ...]

    def number(self) -> jax.Array:
        number = jnp.int32(0)
        for name in self.names:
            number = number * jax.lax.axis_size(name) + jax.lax.axis_index(name)
        return number

    def permute(self, x: jax.Array, pairs: Sequence[tuple[int, int]]) -> jax.Array:
        sources = jnp.int32([source for source, _ in sorted(pairs, key=lambda pair: pair[1])])
        return self._of_all(x)[sources[self.number()]]

    def all_gather(self, x: jax.Array, groups: np.ndarray, axis: int) -> jax.Array:
        return jnp.concatenate(list(self._of_group(x, groups)), axis)

    def reduce_scatter(self, x: jax.Array, groups: np.ndarray, axis: int) -> jax.Array:
        length, (_, column) = x.shape[axis] // groups.shape[1], self._place_in(groups)
        total = self.all_reduce(x, groups, "add")
        return jax.lax.dynamic_slice_in_dim(total, column * length, length, axis)

    def all_to_all(self, x: jax.Array, groups: np.ndarray) -> jax.Array:
        row, column = self._place_in(groups)
        return self._of_all(x)[jnp.asarray(groups)[row], column]

    def all_reduce(self, x: jax.Array, groups: np.ndarray, reduction: Reduction) -> jax.Array:
        return (jnp.sum if reduction == "add" else jnp.max)(self._of_group(x, groups), 0)

    def _of_group(self, x: jax.Array, groups: np.ndarray) -> jax.Array:
        row, _ = self._place_in(groups)
        return self._of_all(x)[groups[0] if len(groups) == 1 else jnp.asarray(groups)[row]]

    def _of_all(self, x: jax.Array) -> jax.Array:
        x = x[None]
        for name in self.names[::-1]:
            x = jax.lax.all_gather(x, name, tiled=True)
        return x

    def _place_in(self, groups: np.ndarray) -> tuple[jax.Array, jax.Array]:
        return jnp.divmod(jnp.int32(np.argsort(groups, None))[self.number()], groups.shape[1])
