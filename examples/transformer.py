"""A Llama-style language model that leaves the attention itself to its caller."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Shape:
    vocabulary: int
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: str  # of the activations; the weights may be wider
    rope_base: float = 10_000.0
    norm_epsilon: float = 1e-5


class Batch(NamedTuple):
    """Ints [B, T], but for `paging`."""

    tokens: Any
    positions: Any
    segments: Any = None  # which document each token belongs to, if a row holds several
    paging: Any = None  # where a paged cache keeps each sequence: the same in every layer
    indexer: Any = None  # a layer that has one adds its queries, keys and head weights here


# "embedding" [vocabulary, width], "norm", "layers", and "head" if it is not the embedding.
# Matrices are [outputs, inputs].
Weights = dict[str, Any]
# (query, key, value, batch, the layer's cache or None) -> (output, the layer's new cache)
Attend = Callable[[jax.Array, jax.Array, jax.Array, Batch, Any], tuple[jax.Array, Any]]


def random_weights(shape: Shape, seed: int = 0) -> Weights:
    rng = np.random.default_rng(seed)

    def matrix(outputs: int, inputs: int) -> np.ndarray:
        return 0.02 * rng.standard_normal((outputs, inputs), np.float32)

    def layer() -> Weights:
        return {
            "attention_norm": np.ones(shape.width, np.float32),
            "query": matrix(shape.heads * shape.head_dim, shape.width),
            "key": matrix(shape.kv_heads * shape.head_dim, shape.width),
            "value": matrix(shape.kv_heads * shape.head_dim, shape.width),
            "out": matrix(shape.width, shape.heads * shape.head_dim),
            "mlp_norm": np.ones(shape.width, np.float32),
            "gate": matrix(shape.hidden, shape.width),
            "up": matrix(shape.hidden, shape.width),
            "down": matrix(shape.width, shape.hidden),
        }

    return jax.device_put(
        {
            "embedding": matrix(shape.vocabulary, shape.width),
            "layers": [layer() for _ in range(shape.layers)],
            "norm": np.ones(shape.width, np.float32),
        }
    )


def _linear(x: jax.Array, matrix: jax.Array) -> jax.Array:
    return jnp.einsum("...i,oi->...o", x, matrix.astype(x.dtype))


def _norm(shape: Shape, x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    mean_square = jnp.mean(wide**2, axis=-1, keepdims=True)
    return (wide * jax.lax.rsqrt(mean_square + shape.norm_epsilon) * gain).astype(x.dtype)


def _rotate(shape: Shape, x: jax.Array, positions: jax.Array) -> jax.Array:
    frequencies = shape.rope_base ** -np.linspace(0, 1, shape.head_dim // 2, endpoint=False)
    angles = positions[:, :, None, None] * frequencies.astype(np.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    left, right = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([left * cos - right * sin, right * cos + left * sin], -1).astype(x.dtype)


def _indexer(shape: Shape, weights: Weights, x: jax.Array, positions: jax.Array):
    """It learns from its own loss alone, and that loss changes nothing else."""
    x = jax.lax.stop_gradient(x)
    query, key = (
        _rotate(
            shape, _linear(x, weights[name]).reshape(*x.shape[:2], -1, shape.head_dim), positions
        )
        for name in ("query", "key")
    )
    return query, key, 1 + _linear(x, weights["head_weights"]).astype(jnp.float32)


# Jitted alone, so that a deep model compiles one layer. The cache is updated in place.
@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="cache")
def _layer(shape: Shape, attend: Attend, weights: Weights, x: jax.Array, batch: Batch, cache: Any):
    normed = _norm(shape, x, weights["attention_norm"])
    query, key, value = (
        _linear(normed, weights[name]).reshape(*x.shape[:2], -1, shape.head_dim)
        for name in ("query", "key", "value")
    )
    query, key = _rotate(shape, query, batch.positions), _rotate(shape, key, batch.positions)
    if "indexer" in weights:
        batch = batch._replace(indexer=_indexer(shape, weights["indexer"], normed, batch.positions))
    out, cache = attend(query, key, value, batch, cache)
    x += _linear(out.reshape(*x.shape[:2], -1), weights["out"])
    normed = _norm(shape, x, weights["mlp_norm"])
    hidden = jax.nn.silu(_linear(normed, weights["gate"])) * _linear(normed, weights["up"])
    return x + _linear(hidden, weights["down"]), cache


@functools.partial(jax.jit, static_argnums=0)
def _logits(shape: Shape, x: jax.Array, gain: jax.Array, head: jax.Array) -> jax.Array:
    return _linear(_norm(shape, x, gain), head).astype(jnp.float32)


def forward(
    shape: Shape,
    attend: Attend,
    weights: Weights,
    batch: Batch,
    caches: Sequence[Any] | None = None,
) -> tuple[jax.Array, list[Any]]:
    """The logits [B, T, vocabulary] of each next token, and each layer's new cache."""
    x = jnp.take(weights["embedding"], batch.tokens, axis=0).astype(shape.dtype)
    new_caches = []
    for layer, cache in zip(weights["layers"], caches or [None] * shape.layers, strict=True):
        x, cache = _layer(shape, attend, layer, x, batch, cache)
        new_caches.append(cache)
    return _logits(shape, x, weights["norm"], weights.get("head", weights["embedding"])), new_caches
