"""Trains a model whose only sense of position is a learned table of relative biases.

Each target is the sum of the tokens 3 and 7 places back, so its heads must learn to look there.
The table is a capture of a `score_mod`, and gets its gradient like any other weight.
"""

import argparse
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

import jax_sdpa
from jax_sdpa import mods

VOCABULARY, HEADS, HEAD_DIM, REACH, BATCH, LENGTH = 8, 4, 16, 12, 8, 128
LAGS = (3, 7)

Weights = dict[str, jax.Array]


def random_weights() -> Weights:
    rng = np.random.default_rng(0)
    return {
        "qkv": jnp.asarray(
            0.5 * rng.standard_normal((3, VOCABULARY, HEADS, HEAD_DIM)), jnp.float32
        ),
        "head": jnp.zeros((HEADS, HEAD_DIM)),
        "table": jnp.zeros((HEADS, 2 * REACH + 1)).at[:, 0].set(-4),  # the one for all far keys
    }


def loss(weights: Weights, tokens: jax.Array) -> jax.Array:
    query, key, value = weights["qkv"][:, tokens].astype(jnp.bfloat16)
    bias = mods.relative_bias(weights["table"])
    out = jax_sdpa.attention(query, key, value, is_causal=True, score_mod=bias)
    guesses = jnp.einsum("btnh,nh->bt", out, weights["head"])
    targets = sum(jnp.roll(tokens - (VOCABULARY - 1) / 2, lag, 1) for lag in LAGS)
    return jnp.mean((guesses - targets)[:, max(LAGS) :] ** 2)


@jax.jit
def step(weights: Weights, seed: jax.Array) -> tuple[Weights, jax.Array]:
    """One step of sign descent."""
    tokens = jax.random.randint(jax.random.key(seed), (BATCH, LENGTH), 0, VOCABULARY)
    value, gradients = jax.value_and_grad(loss)(weights, tokens)
    rates = {"qkv": 0.005, "head": 0.005, "table": 0.05}
    return jax.tree.map(lambda w, g, r: w - r * jnp.sign(g), weights, gradients, rates), value


def main(arguments: Sequence[str]) -> list[int]:
    parser = argparse.ArgumentParser("python -m examples.relative_bias", description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps, weights = parser.parse_args(arguments).steps, random_weights()
    for count in range(steps):
        weights, value = step(weights, np.int32(count))
        if count % 20 == 0 or count == steps - 1:
            print(f"step {count:3}: loss {value:.3f}")
    favourites = sorted((REACH - np.argsort(weights["table"].mean(0))[-2:]).tolist())
    print(f"The table favours the keys {favourites[0]} and {favourites[1]} places back.")
    return favourites


if __name__ == "__main__":
    main(sys.argv[1:])
