"""One device's part of a call whose batch axes and heads are split."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_sdpa.core.operands import SPECS, map_present
from jax_sdpa.core.passes import Outputs, Pass, map_arrays
from jax_sdpa.core.problem import Sizes

RunPass = Callable[[Pass], Outputs]


def key_head_table(sizes: Sizes) -> jax.Array:
    """Each query head's key head. Split like the heads, it tells a device which keys it reads."""
    return jnp.arange(sizes.heads, dtype=jnp.int32) // sizes.group


def run(run_pass: RunPass, arguments: Pass, key_head_of: jax.Array, sharers: int) -> Outputs:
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

    def pick(name: str, x: jax.Array) -> jax.Array:
        return x[..., own, :] if "K" in SPECS[name].axes and x.shape[-2] > 1 else x

    def put_back(name: str, gradient: jax.Array) -> jax.Array:
        if "K" not in SPECS[name].axes:
            return gradient
        shape = (*gradient.shape[:-2], key_heads, gradient.shape[-1])
        return jnp.zeros_like(gradient, shape=shape).at[..., own, :].add(gradient)

    outputs: Any = run_pass(map_arrays(pick, arguments))
    return map_present(put_back, outputs)
