"""The attention of each stage of examples/sparse.py, for the layers of examples/transformer.py."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

import jax_sdpa
from examples.transformer import Batch

PAGE_SIZE = 16


def choose(batch: Batch, picks: int, **pages: Any) -> tuple[jax.Array, jax.Array]:
    query, key, head_weights = batch.indexer
    key = pages.pop("key", key)
    return jax_sdpa.top_keys(
        query, key, picks, head_weights=head_weights, activation="relu", is_causal=True, **pages
    )


def indexer_loss(scores: jax.Array, indices: jax.Array, weights: jax.Array) -> jax.Array:
    """How far the softmax of its scores is from the heads' summed weights (the KL divergence)."""
    target = weights / weights.sum(-1, keepdims=True)
    log_likelihoods = jnp.where(indices < 0, 0, jax.nn.log_softmax(scores))
    return (jax.scipy.special.xlogy(target, target) - target * log_likelihoods).sum(-1).mean()


def dense(query: Any, key: Any, value: Any, batch: Batch, cache: None) -> tuple[jax.Array, Any]:
    return jax_sdpa.attention(query, key, value, is_causal=True), 0.0


def warm_up(query: Any, key: Any, value: Any, batch: Batch, cache: None) -> tuple[jax.Array, Any]:
    """Dense attention, and the indexer's loss over all keys."""
    out, weights = jax_sdpa.attention(query, key, value, is_causal=True, return_weights="all")
    # Indices come in rising order, so place j then holds key j.
    scores, indices = choose(batch, key.shape[1])
    return out, indexer_loss(scores, indices, weights.sum(1)[:, :, None])


@dataclasses.dataclass(frozen=True)
class Sparse:
    """Attention over the picks, and the indexer's loss over those."""

    picks: int

    def __call__(self, query: Any, key: Any, value: Any, batch: Batch, cache: None) -> Any:
        scores, indices = choose(batch, self.picks)
        selection = jax_sdpa.Selection(indices)
        out, weights = jax_sdpa.attention(
            query, key, value, selection=selection, return_weights="selection"
        )
        return out, indexer_loss(scores, indices, weights)


@dataclasses.dataclass(frozen=True)
class Caught:
    """Dense attention, and the share of its weight that lies on the picks."""

    picks: int

    def __call__(self, query: Any, key: Any, value: Any, batch: Batch, cache: None) -> Any:
        out, weights = jax_sdpa.attention(query, key, value, is_causal=True, return_weights="all")
        indices = choose(batch, self.picks)[1][:, :, 0]
        caught = jnp.take_along_axis(weights.mean(1), indices, -1, mode="clip")
        return out, jnp.where(indices < 0, 0, caught).sum(-1).mean()


@dataclasses.dataclass(frozen=True)
class Paged:
    """Attention over the picks, from pools of keys, of values and of the indexer's keys."""

    picks: int

    def __call__(self, query: Any, key: Any, value: Any, batch: Batch, pools: Any) -> Any:
        table, positions = batch.paging, batch.positions
        slots = jnp.take_along_axis(table, positions // PAGE_SIZE, 1), positions % PAGE_SIZE
        new = key, value, batch.indexer[1]
        keys, values, index_keys = (x.at[slots].set(y) for x, y in zip(pools, new, strict=True))
        pages = {"page_table": table, "key_value_seq_lengths": positions[:, -1] + 1}
        _, indices = choose(batch, self.picks, key=index_keys, **pages)
        selection = jax_sdpa.Selection(indices)
        out = jax_sdpa.paged_attention(query, keys, values, **pages, selection=selection)
        return out, (keys, values, index_keys)
