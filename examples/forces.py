"""Trains a force field on forces alone, which takes a second derivative of attention.

A small transformer gives the energy of a cloud of atoms, and the forces are minus its gradient in
their positions. The data are clouds of two species, whose pair potential the model must find.
"""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sdpa

ATOMS, WIDTH, HEADS, BATCH = 32, 32, 4, 16
LEARNING_RATE = 1e-2
STRENGTHS = np.float32([[1.0, -0.5], [-0.5, 0.6]])  # for each two species

Weights = dict[str, Any]
Attention = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
Cloud = tuple[jax.Array, jax.Array]  # positions [B, ATOMS, 3] and species [B, ATOMS]


def ours(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """With a sink, the output grows with the number of neighbours."""
    return jax_sdpa.attention(query, key, value, scale=1.0, sinks=jnp.full(HEADS, 2.0))


def plain(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """The same by `jax.nn`, where the sink is one more key."""
    key, value = (jnp.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)]) for x in (key, value))
    bias = jnp.zeros((1, 1, 1, ATOMS + 1)).at[..., -1].set(2.0)
    return jax.nn.dot_product_attention(query, key, value, bias, scale=1.0)


def random_weights(rng: np.random.Generator) -> Weights:
    def matrix(inputs: int, outputs: int) -> np.ndarray:
        return rng.standard_normal((inputs, outputs), np.float32) / inputs**0.5

    return {
        "species": matrix(2, WIDTH),
        "reach": np.linspace(-1, 1, HEADS, dtype=np.float32),
        **{name: matrix(WIDTH, 3 * HEADS) for name in ("query", "key")},
        **{name: matrix(WIDTH, WIDTH) for name in ("value", "hidden")},
        "head": matrix(WIDTH, 1),
    }


def energy(attention: Attention, weights: Weights, positions: jax.Array, species: Any) -> jax.Array:
    """Of the whole batch. It does not change when a cloud is moved or turned."""
    x = weights["species"][species]

    def by_head(name: str) -> jax.Array:
        return (x @ weights[name]).reshape(*x.shape[:2], HEADS, -1)

    # Five more columns take the squared distance from each logit, with no array of pairs.
    place = positions[:, :, None] * jnp.exp(weights["reach"] / 2)[:, None]
    square = jnp.sum(place**2, -1, keepdims=True)
    one = jnp.ones_like(square)
    query = jnp.concatenate([by_head("query"), 2 * place, -square, -one], -1)
    key = jnp.concatenate([by_head("key"), place, one, square], -1)
    x += 4 * attention(query, key, by_head("value")).reshape(x.shape)
    return jnp.sum(jax.nn.silu(x @ weights["hidden"]) @ weights["head"])


def true_energy(positions: jax.Array, species: jax.Array) -> jax.Array:
    squares = jnp.sum((positions[:, :, None] - positions[:, None]) ** 2, -1)
    strengths = jnp.asarray(STRENGTHS)[species[:, :, None], species[:, None]]
    return jnp.sum(strengths * (jnp.exp(-2 * squares) - jnp.exp(-squares / 2) / 2))


def clouds(key: jax.Array) -> Cloud:
    keys = jax.random.split(key)
    positions = jax.random.uniform(keys[0], (BATCH, ATOMS, 3), minval=-2, maxval=2)
    return positions, jax.random.randint(keys[1], (BATCH, ATOMS), 0, 2)


def loss(weights: Weights, cloud: Cloud, attention: Attention = ours) -> jax.Array:
    """The squared error of the forces, as a share of their own."""
    forces = -jax.grad(functools.partial(energy, attention, weights))(*cloud)
    wanted = -jax.grad(true_energy)(*cloud)
    return jnp.sum((forces - wanted) ** 2) / jnp.sum(wanted**2)


@jax.jit
def step(weights: Weights, moments: Any, count: jax.Array) -> tuple[Weights, Any, jax.Array]:
    """One step of Adam."""
    error, gradients = jax.value_and_grad(loss)(weights, clouds(jax.random.key(count)))
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, moments[0], gradients)
    square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g**2, moments[1], gradients)
    rate = LEARNING_RATE * jnp.sqrt(1 - 0.99**count) / (1 - 0.9**count)
    moved = jax.tree.map(lambda w, m, s: w - rate * m / (s**0.5 + 1e-8), weights, mean, square)
    return moved, (mean, square), error


@jax.jit
def distance_from_jax_nn(weights: Weights) -> jax.Array:
    """Between the loss's gradients by the two attentions, as a share of their norm."""
    cloud = clouds(jax.random.key(0))
    found, expected = (
        jnp.concatenate([x.ravel() for x in jax.tree.leaves(jax.grad(loss)(weights, cloud, f))])
        for f in (ours, plain)
    )
    return jnp.linalg.norm(found - expected) / jnp.linalg.norm(expected)


def main(arguments: Sequence[str]) -> tuple[float, float]:
    parser = argparse.ArgumentParser("python -m examples.forces", description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    steps = parser.parse_args(arguments).steps
    weights = random_weights(np.random.default_rng(0))
    distance = float(distance_from_jax_nn(weights))
    print(f"the first gradient differs from jax.nn's by {distance:.1e}")
    moments, error = (jax.tree.map(np.zeros_like, weights),) * 2, np.nan
    for count in range(1, steps + 1):
        weights, moments, error = step(weights, moments, np.int32(count))
        if count % 100 == 0 or count in (1, steps):
            print(f"step {count:4}: squared error of the forces {error:.3f}")
    return distance, float(error)


if __name__ == "__main__":
    main(sys.argv[1:])
