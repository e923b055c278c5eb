"""How a sequence is laid out over devices, and the collectives that move it."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jax_sdpa.context_parallel import order
from jax_sdpa.core.operands import Operands, along
from jax_sdpa.core.problem import Problem
from jax_sdpa.sharding.shard import widen

# For each operand that has a sequence axis, which axis it is.
ROW_AXES, KEY_AXES = along("T"), along("S")


@dataclasses.dataclass(frozen=True)
class Ranks:
    """The devices along a bound axis, and the token order of their shards."""

    axis_name: Hashable
    count: int
    is_zigzag: bool

    def index(self) -> jax.Array:
        return jax.lax.axis_index(self.axis_name)

    def shift(self, x: jax.Array, steps: int) -> jax.Array:
        """Sends `x` from each rank r to rank r + steps."""
        pairs = [(rank, (rank + steps) % self.count) for rank in range(self.count)]
        return jax.lax.ppermute(x, self.axis_name, pairs)

    def gather(self, x: jax.Array, axis: int) -> jax.Array:
        """Joins all ranks' arrays along an axis. The gradient is summed in float32."""
        axis %= x.ndim
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return jax.lax.all_gather(x, self.axis_name, axis=axis, tiled=True)
        if self._shares_mesh(x):
            copies = jax.lax.broadcast(widen(x), [self.count]).astype(x.dtype)
            return self._exchange_by_shifts(copies, axis)
        # On a GPU, XLA moves the narrowing before the gather.
        return jax.lax.all_gather(widen(x), self.axis_name, axis=axis, tiled=True).astype(x.dtype)

    def trade(self, x: jax.Array, split: int, join: int) -> jax.Array:
        """Cuts one axis over the ranks, and puts another together."""
        if self._shares_mesh(x):
            return self._exchange_by_shifts(jnp.stack(jnp.split(x, self.count, split)), join)
        return jax.lax.all_to_all(x, self.axis_name, split, join, tiled=True)

    def _shares_mesh(self, x: jax.Array) -> bool:
        """Whether other mesh axes may split `x`. XLA gathers those for all but a shift."""
        mesh = jax.typeof(x).sharding.mesh
        free = (size for name, size in mesh.shape.items() if name not in mesh.manual_axes)
        return self.axis_name in mesh.manual_axes and math.prod(free) > 1

    def _exchange_by_shifts(self, pieces: jax.Array, join: int) -> jax.Array:
        """Sends `pieces[r]` to rank r, and joins what arrives along an axis of the pieces."""
        by_distance = jnp.roll(pieces, -self.index(), 0)
        arrived = [self.shift(x, steps) if steps else x for steps, x in enumerate(by_distance)]
        by_source = jnp.roll(jnp.stack(arrived[::-1]), self.index() + 1, 0)
        return jnp.concatenate(list(by_source), join)

    def with_name_bound(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a backward rule, which under `grad(vmap(...))` JAX runs with no names bound."""
        if bound_size(self.axis_name) is not None:
            return function(*arguments)
        trace = jax.make_jaxpr(function, axis_env=[(self.axis_name, self.count)], return_shape=True)
        jaxpr, shapes = trace(*arguments)
        results = jaxpr_as_fun(jaxpr)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def starts(self, length: int) -> np.ndarray:
        """[ranks, chunks]: where each chunk of each shard of this length lies in the sequence."""
        if self.is_zigzag:
            return order.chunks_of_shards(self.count) * (length // 2)
        return np.arange(self.count, dtype=np.int32)[:, None] * length

    def to_natural_order(self, x: jax.Array, axis: int) -> jax.Array:
        return order.reorder(x, self.count, axis, inverse=True) if self.is_zigzag else x

    def from_natural_order(self, x: jax.Array, axis: int) -> jax.Array:
        return order.reorder(x, self.count, axis, inverse=False) if self.is_zigzag else x


def bound_size(axis_name: Hashable) -> int | None:
    """The size of an axis that an enclosing shard_map, pmap or vmap binds."""
    try:
        return jax.lax.axis_size(axis_name)
    except NameError:
        return None


def has_band(problem: Problem) -> bool:
    return problem.window_left is not None or problem.window_right is not None


def mods_use_positions(problem: Problem) -> bool:
    return bool(problem.mod_arguments & {"q", "kv"})


def uses_positions(problem: Problem) -> bool:
    return has_band(problem) or mods_use_positions(problem)


def map_along(function: Callable[..., Any], operands: Operands, axes: dict[str, int]) -> Operands:
    """Replaces those of the named operands that are present by `function(operand, axis)`."""
    present = {name: x for name in axes if (x := getattr(operands, name)) is not None}
    return operands._replace(**{name: function(x, axes[name]) for name, x in present.items()})


def halves_as_batch(operands: Operands, halved: dict[str, int]) -> Operands:
    """Adds a last batch axis, which holds the two chunks of the named operands."""
    batch_rank = operands.query.ndim - 3

    def halve(x: jax.Array, axis: int) -> jax.Array:
        return x.reshape(*x.shape[:batch_rank], 2, x.shape[axis] // 2, *x.shape[batch_rank + 2 :])

    expanded = jax.tree.map(lambda x: jax.lax.expand_dims(x, [batch_rank]), operands)
    return map_along(halve, expanded, halved)


def join_halves(out: jax.Array, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Undoes `halves_as_batch` on the results."""
    axis = out.ndim - 4
    return jax.lax.collapse(out, axis, axis + 2), jax.lax.collapse(residual, axis, axis + 2)


def per_example(x: jax.Array, operands: Operands) -> jax.Array:
    """`x`, which is a scalar or has the last batch axis, with all batch axes."""
    return jax.lax.broadcast_to_rank(x, operands.query.ndim - 3)
