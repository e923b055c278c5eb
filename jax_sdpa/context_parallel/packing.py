"""Joins arrays into one for a transfer, bit for bit.

XLA keeps only one transfer in flight on a GPU, and runs any others while the card is idle. Arrays
are joined along their last axis, so that mesh axes may still split their batch and heads.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_sdpa.core.operands import Shaped

_WORD_BYTES = 4


def pack(arrays: Sequence[jax.Array]) -> jax.Array:
    """Uint32 words. Packed buffers may be concatenated, or cut, along their last axis."""
    return jnp.concatenate([_to_words(x) for x in arrays], -1)


def unpack(words: jax.Array, models: Sequence[Shaped]) -> list[jax.Array]:
    """The first arrays of a packed buffer, which have the dtypes and last axes of `models`."""
    arrays, start = [], 0
    for model in models:
        end = start + width([model])
        arrays.append(_from_words(words[..., start:end], model))
        start = end
    return arrays


def width(models: Sequence[Shaped]) -> int:
    return sum(-(-x.shape[-1] * x.dtype.itemsize // _WORD_BYTES) for x in models)


def _to_words(x: jax.Array) -> jax.Array:
    if x.dtype.itemsize < _WORD_BYTES:
        x = jnp.pad(
            x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % (_WORD_BYTES // x.dtype.itemsize))]
        )
    return x.view(jnp.uint32)


def _from_words(words: jax.Array, model: Shaped) -> jax.Array:
    return words.view(model.dtype)[..., : model.shape[-1]]
