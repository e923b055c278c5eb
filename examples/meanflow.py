"""Trains a one-step generator with MeanFlow (Geng et al., 2025), whose target needs `jax.jvp`.

The data are sine waves of random phase and pitch, cut into tokens. A small transformer learns the
mean velocity u(z, r, t) from noise at time 1 to data at time 0.
"""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sdpa

TOKENS, PATCH, WIDTH, HEADS, LAYERS, BATCH = 16, 4, 64, 2, 2, 64
LEARNING_RATE = 2e-3
CONFIG = jax_sdpa.Config(forward_mode=True)

Weights = dict[str, Any]


def random_weights(rng: np.random.Generator) -> Weights:
    def matrix(inputs: int, outputs: int, gain: float = 1) -> np.ndarray:
        return gain * rng.standard_normal((inputs, outputs), np.float32) / inputs**0.5

    def layer() -> Weights:
        shapes = {"qkv": (WIDTH, 3 * WIDTH), "up": (WIDTH, 2 * WIDTH)}
        ends = {"out": matrix(WIDTH, WIDTH, 0.1), "down": matrix(2 * WIDTH, WIDTH, 0.1)}
        return {name: matrix(*shape) for name, shape in shapes.items()} | ends

    return {
        "patch": matrix(PATCH, WIDTH),
        "position": matrix(TOKENS, WIDTH, 2),
        "time": matrix(2, WIDTH),
        "layers": [layer() for _ in range(LAYERS)],
        "head": matrix(WIDTH, PATCH, 0.1),
    }


def velocity(weights: Weights, z: jax.Array, r: jax.Array, t: jax.Array) -> jax.Array:
    """`z` is [B, TOKENS, PATCH], and the times are [B, 1, 1]."""
    times = jnp.concatenate([t, t - r], -1)
    x = z @ weights["patch"] + weights["position"] + times @ weights["time"]
    for layer in weights["layers"]:
        qkv = (jax.nn.standardize(x) @ layer["qkv"]).astype(jnp.bfloat16)
        query, key, value = jnp.unstack(qkv.reshape(*x.shape[:2], 3, HEADS, -1), axis=2)
        x += jax_sdpa.attention(query, key, value, config=CONFIG).reshape(x.shape) @ layer["out"]
        x += jax.nn.silu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    return x @ weights["head"]


def waves(key: jax.Array) -> jax.Array:
    phase, pitch = jax.random.uniform(key, (2, BATCH, 1))
    turns = phase + (1 + pitch) * jnp.linspace(0, 1, TOKENS * PATCH)
    return jnp.sin(2 * np.pi * turns).reshape(BATCH, TOKENS, PATCH)


def loss(weights: Weights, key: jax.Array) -> jax.Array:
    keys = jax.random.split(key, 3)
    data = waves(keys[0])
    noise = jax.random.normal(keys[1], data.shape)
    r, t = jnp.sort(jax.random.uniform(keys[2], (2, BATCH, 1, 1)), axis=0)
    r = r.at[::2].set(t[::2])  # half the batch is plain flow matching
    z, v = (1 - t) * data + t * noise, noise - data
    u, du_dt = jax.jvp(lambda z, t: velocity(weights, z, r, t), (z, t), (v, jnp.ones_like(t)))
    errors = jnp.mean((u - jax.lax.stop_gradient(v - (t - r) * du_dt)) ** 2, (1, 2))
    return jnp.mean(jnp.log(errors + 0.01))  # the paper's adaptive weights


@jax.jit
def step(weights: Weights, moments: Any, count: jax.Array) -> tuple[Weights, Any]:
    """One step of Adam."""
    gradients = jax.grad(loss)(weights, jax.random.key(count))
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, moments[0], gradients)
    square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g**2, moments[1], gradients)
    rate = LEARNING_RATE * jnp.sqrt(1 - 0.99**count) / (1 - 0.9**count)
    moved = jax.tree.map(lambda w, m, s: w - rate * m / (s**0.5 + 1e-8), weights, mean, square)
    return moved, (mean, square)


@jax.jit
def roughness(weights: Weights) -> jax.Array:
    """The mean jump between neighbours in one-step samples: 1.13 for noise, 0.1 for the data."""
    noise = jax.random.normal(jax.random.key(0), (BATCH, TOKENS, PATCH))
    one = jnp.ones((BATCH, 1, 1))
    samples = noise - velocity(weights, noise, 0 * one, one)
    return jnp.abs(jnp.diff(samples.reshape(BATCH, -1))).mean()


def main(arguments: Sequence[str]) -> float:
    parser = argparse.ArgumentParser("python -m examples.meanflow", description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    steps = parser.parse_args(arguments).steps
    weights = random_weights(np.random.default_rng(0))
    moments = (jax.tree.map(np.zeros_like, weights),) * 2
    for count in range(1, steps + 1):
        weights, moments = step(weights, moments, np.int32(count))
        if count % 100 == 0 or count in (1, steps):
            print(f"step {count:4}: roughness of one-step samples {roughness(weights):.2f}")
    return float(roughness(weights))


if __name__ == "__main__":
    main(sys.argv[1:])
