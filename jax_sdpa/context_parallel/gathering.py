"""The two strategies that give a device whole key sequences."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jax_sdpa.context_parallel import sequence
from jax_sdpa.context_parallel.sequence import KEY_AXES, ROW_AXES, Ranks
from jax_sdpa.core.operands import SPECS, Operands, map_present
from jax_sdpa.core.problem import Problem
from jax_sdpa.primitives import autodiff

_SEQUENCE = -3


def all_gather(ranks: Ranks, problem: Problem, operands: Operands) -> autodiff.Returned:
    """Each rank attends with its own queries to all keys."""
    operands = sequence.map_along(
        lambda x, axis: ranks.to_natural_order(ranks.gather(x, axis), axis), operands, KEY_AXES
    )
    if not sequence.uses_positions(problem):
        return autodiff.attend(problem, operands)
    starts = jnp.asarray(ranks.starts(operands.query.shape[_SEQUENCE]))[ranks.index()]
    if ranks.is_zigzag:
        operands = sequence.halves_as_batch(operands, ROW_AXES)
    starts = sequence.per_example(starts, operands)
    origin = starts if "q" in problem.mod_arguments else None
    operands = operands._replace(query_offset=starts, query_origin=origin)
    results = autodiff.attend(problem, operands)
    return sequence.join_halves(*results) if ranks.is_zigzag else results


def all_to_all(ranks: Ranks, problem: Problem, operands: Operands) -> autodiff.Returned:
    """Each rank attends over the whole sequence with some of the heads."""
    rows = operands.query.ndim + _SEQUENCE
    heads = rows + 1
    key_heads = operands.key.shape[heads]
    # Key heads are dealt out in turn, so a split of the heads over another mesh axis survives.
    own_key_heads = key_heads // math.gcd(ranks.count, key_heads)
    sharding = jax.typeof(operands.query).sharding
    head_spec = sharding.spec[heads]
    split = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(head_spec))
    dealt_spec = None if own_key_heads % split else head_spec

    def by_rank(x: jax.Array, axis: int, count: int) -> jax.Array:
        """Turns the head axis into three, of which the second says whose heads they are."""
        return _reshape(x, axis, 1, (own_key_heads, count, -1), dealt_spec)

    def with_copies(x: jax.Array) -> jax.Array:
        """Where a key head serves several ranks, each is sent a copy."""
        copies = ranks.count * own_key_heads // key_heads
        return _reshape(jnp.stack([x] * copies, heads + 1), heads, 2, (-1,), dealt_spec)

    def whole_sequence(x: jax.Array, axis: int) -> jax.Array:
        if axis == _SEQUENCE:
            x = ranks.trade(by_rank(x, heads, ranks.count), heads + 1, rows)
            return ranks.to_natural_order(_reshape(x, heads, 3, (-1,), dealt_spec), rows)
        return ranks.to_natural_order(ranks.gather(x, rows), rows)

    def own_heads(name: str, x: jax.Array) -> jax.Array:
        if not SPECS[name].axes.startswith("N"):
            return x
        x = jax.lax.dynamic_slice_in_dim(by_rank(x, rows, ranks.count), ranks.index(), 1, rows + 1)
        return _reshape(x, rows, 3, (-1,), dealt_spec)

    def own_rows(x: jax.Array) -> jax.Array:
        x = ranks.trade(by_rank(ranks.from_natural_order(x, rows), heads, 1), rows, heads + 1)
        return _reshape(x, heads, 3, (-1,), head_spec)

    operands = operands._replace(key=with_copies(operands.key), value=with_copies(operands.value))
    operands = sequence.map_along(whole_sequence, operands, ROW_AXES | KEY_AXES)
    operands = map_present(own_heads, operands)
    out, residual = autodiff.attend(problem, operands)
    return own_rows(out), own_rows(residual)


def _reshape(x: jax.Array, axis: int, count: int, shape: tuple[int, ...], first: Any) -> jax.Array:
    """Gives `count` axes from `axis` this shape. Explicit mesh axes `first` split the first."""
    sharding = jax.typeof(x).sharding
    spec = (
        *sharding.spec[:axis],
        first,
        *[None] * (len(shape) - 1),
        *sharding.spec[axis + count :],
    )
    wanted = sharding.update(spec=PartitionSpec(*spec)) if sharding.mesh.explicit_axes else None
    return x.reshape(*x.shape[:axis], *shape, *x.shape[axis + count :], out_sharding=wanted)
