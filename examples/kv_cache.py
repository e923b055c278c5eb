"""Attention on a KV cache. Positions stay on the device, so all decode steps run one program."""

import jax
import jax.numpy as jnp

import jax_sdpa
from examples.transformer import Batch

Cache = tuple[jax.Array, jax.Array]  # keys and values, [B, capacity, K, H]


def attend_cached(query, key, value, batch: Batch, cache: Cache) -> tuple[jax.Array, Cache]:
    """Writes each sequence's new keys and values at its own positions, and attends up to there."""
    rows = jnp.arange(len(query))[:, None]
    keys, values = (
        old.at[rows, batch.positions].set(new, unique_indices=True)
        for old, new in zip(cache, (key, value), strict=True)
    )
    out = jax_sdpa.attention(
        query,
        keys,
        values,
        is_causal=True,
        query_offset=batch.positions[:, 0],
        key_value_seq_lengths=batch.positions[:, -1] + 1,
    )
    return out, (keys, values)
