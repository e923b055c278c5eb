"""One device's part of a call whose batch axes and heads are split."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_sdpa.core.problem import Gradients, Sizes, accumulator_dtype
from jax_sdpa.sharding.labels import Arguments, Outputs

Pass = Callable[[Arguments], Outputs]


def key_head_table(sizes: Sizes) -> jax.Array:
    """Each query head's key head. Split like the heads, it tells a device which keys it reads."""
    return jnp.arange(sizes.heads, dtype=jnp.int32) // sizes.group


def run(run_pass: Pass, arguments: Arguments, key_head_of: jax.Array, sharers: int) -> Outputs:
    """Runs a pass on a device's shards. Gradients that devices share are left as partial sums.

    Args:
      run_pass: The back end's pass.
      arguments: This device's shards.
      key_head_of: This device's shard of `key_head_table`.
      sharers: How many devices divide the query heads of the key heads that this one holds.
    """
    operands = arguments.operands
    heads, key_heads = operands.query.shape[-2], operands.key.shape[-2]
    if sharers == 1 or key_heads == 1:
        return run_pass(arguments)

    # Some of these key heads serve only other devices, so pick out this one's.
    # Runs of this many query heads never straddle two key heads.
    run_length = math.gcd(heads, heads * sharers // key_heads)
    own = key_head_of[::run_length] % key_heads
    operands = operands._replace(key=operands.key[..., own, :], value=operands.value[..., own, :])
    outputs = run_pass(arguments._replace(operands=operands))
    if not isinstance(outputs, Gradients):
        return outputs

    def put_back(gradient: jax.Array) -> jax.Array:
        shape = (*gradient.shape[:-2], key_heads, gradient.shape[-1])
        return jnp.zeros_like(gradient, shape=shape).at[..., own, :].add(gradient)

    return outputs._replace(key=put_back(outputs.key), value=put_back(outputs.value))


def widen(x: jax.Array) -> jax.Array:
    """Sums over devices are kept in float32, so that their error does not grow with the mesh."""
    return x.astype(accumulator_dtype(x.dtype))
