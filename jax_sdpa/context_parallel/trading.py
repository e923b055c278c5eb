"""Trades heads for tokens (Ulysses). A rank gets its neighbours' tokens, for some of the heads.

Ranks then have the same work under any mask, and positions do not change.
"""

import math

import jax
import jax.numpy as jnp

from jax_sdpa.context_parallel.positions import RunPass, axis_of
from jax_sdpa.context_parallel.ranks import Ranks, widen
from jax_sdpa.core.operands import Operands, Shaped, map_present
from jax_sdpa.core.passes import Outputs, Pass, map_arrays
from jax_sdpa.core.problem import Problem


def key_copies(ranks: int, key_heads: int) -> int:
    """To how many ranks each key head goes."""
    return ranks // math.gcd(ranks, key_heads)


def axes_of(operands: Operands, name: str, x: Shaped) -> tuple[int | None, int | None, bool]:
    """An array's axes of tokens and of heads, and whether those are key heads."""
    rows, keys, heads, key_heads = (axis_of(letter, operands, name, x) for letter in "TSNK")
    return rows or keys, heads or key_heads, key_heads is not None


def run(ranks: Ranks, run_pass: RunPass, problem: Problem, arrays: Pass) -> Outputs:
    """The number of ranks must divide that of the query heads."""
    operands = arrays.operands
    copies = key_copies(ranks.count, operands.key.shape[-2])
    # Key heads are dealt out in turn, so that each rank's query heads meet their own.
    rounds = operands.key.shape[-2] * copies // ranks.count

    def by_rank(x: jax.Array, axis: int) -> jax.Array:
        at = x.ndim + axis
        dealt = x.reshape(*x.shape[:at], rounds, ranks.count, -1, *x.shape[at + 1 :])
        return jax.lax.collapse(jnp.moveaxis(dealt, at + 1, 0), at + 1, at + 3)

    def by_head(pieces: jax.Array, axis: int) -> jax.Array:
        at = pieces.ndim + axis
        dealt = pieces.reshape(*pieces.shape[:at], rounds, -1, *pieces.shape[at + 1 :])
        return jax.lax.collapse(jnp.moveaxis(dealt, 0, at), at - 1, at + 2)

    def there(name: str, x: jax.Array) -> jax.Array:
        tokens, heads, of_keys = axes_of(operands, name, x)
        if heads is None:
            return x if tokens is None else ranks.gather(x, tokens)
        pieces = by_rank(jnp.repeat(x, copies, heads) if of_keys else x, heads)
        return pieces[ranks.index()] if tokens is None else ranks.to_all_tokens(pieces, tokens)

    def back(name: str, x: jax.Array) -> jax.Array:
        tokens, heads, of_keys = axes_of(operands, name, getattr(wanted, name))
        if heads is None:
            return x if tokens is None else ranks.scatter_sum(x, tokens)
        if tokens is None:
            return by_head(
                jnp.zeros((ranks.count, *x.shape), x.dtype).at[ranks.index()].set(x), heads
            )
        x = by_head(ranks.to_own_tokens(x, tokens), heads)
        if not of_keys or copies == 1:
            return x
        return widen(x.reshape(*x.shape[:-2], -1, copies, x.shape[-1])).sum(-2).astype(x.dtype)

    wanted = jax.tree.map(jax.typeof, arrays).output_types(problem)
    return map_present(back, run_pass(problem, map_arrays(there, arrays)))
