"""A `scale` of several numbers, such as one for each head, which back ends get as a score_mod.

Multiplying the queries by it would round them again, and could not scale each key's scores apart.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sdpa import trace
from jax_sdpa.api import checks, mod_calls
from jax_sdpa.api.arguments import padded_shape
from jax_sdpa.api.checks import describe
from jax_sdpa.core.operands import Shaped
from jax_sdpa.core.problem import Sizes


def split(scale: Any) -> tuple[Any, Shaped]:
    """The back ends' own scale, and the array of scales if there is one."""
    if not (isinstance(scale, list | tuple) or hasattr(scale, "shape")):
        return scale, None
    scale = checks.reals("scale", scale)
    return (scale, None) if math.prod(scale.shape) == 1 else (1.0, scale)


def as_score_mod(
    scale: Shaped, cap: float | None, score_mod: Any, extent: mod_calls.Extent, dtype: Any
) -> Callable[..., Any]:
    """All that happens to a dot product. The cap and the bias follow the scale, so it has those."""
    sizes, bias = extent.sizes, extent.arrays.bias
    _check(scale, extent, dtype)
    if score_mod is not None:
        trace.check_signature("score_mod", score_mod)
    read_scale = _reader("scale", scale, sizes, dtype)
    read_bias = None if bias is None else _reader("bias", bias, sizes, dtype)

    def scaled(score: jax.Array, *indices: jax.Array) -> Any:
        score *= read_scale(*indices)
        if cap is not None:
            score = cap * jnp.tanh(score / cap)
        if read_bias:
            score += read_bias(*indices)
        return score if score_mod is None else score_mod(score, *indices)

    return scaled


def _check(scale: Shaped, extent: mod_calls.Extent, dtype: Any) -> None:
    sizes = extent.sizes
    of_queries, of_keys = (
        (*sizes.batch, heads, sizes.queries, extent.keys)
        for heads in (sizes.heads, sizes.key_heads)
    )
    if not any(checks.can_broadcast(scale.shape, shape) for shape in (of_queries, of_keys)):
        raise ValueError(
            f"scale must broadcast to [B, N, T, S] = {list(of_queries)}, or to that with K = "
            f"{sizes.key_heads} for N, got {describe(scale)}. One for each head is [N, 1, 1]."
        )
    if not checks.is_on_device(scale) and not (abs(np.float64(scale)) <= np.finfo(dtype).max).all():
        raise ValueError(f"scale must be finite in {dtype}, got {describe(scale)} that is not")
    tables = (x for x in (scale, extent.arrays.bias) if x is not None)
    if extent.arrangement.is_context_parallel and any(padded_shape(x, 2)[-2] != 1 for x in tables):
        raise ValueError(
            f"with a scale of several numbers, {describe(scale)}, context_parallel_attention needs "
            "a scale and a bias that all queries share: multiply the queries by the scale instead"
        )


def _reader(name: str, x: Shaped, sizes: Sizes, dtype: Any) -> Callable[..., jax.Array]:
    """The function of a mod's indices that gives x's element. Its heads may be the key heads."""
    *batch, heads, rows, keys = shape = padded_shape(x, len(sizes.batch) + 3)
    if 0 in shape:  # there are no scores
        return lambda *_: jnp.ones((), dtype)
    if isinstance(size := math.prod(shape), int) and size > checks.INT32.max:
        raise ValueError(
            f"with a scale of several numbers, {name} may have at most 2**31 - 1 elements, got "
            f"{describe(x)}: multiply the queries by the scale instead"
        )
    if isinstance(x, jax.ShapeDtypeStruct):  # the call is only being planned
        x = jnp.zeros(shape, dtype)
    table = checks.replicated(jnp.asarray(x, dtype)).reshape(shape)

    def read(b: jax.Array, h: jax.Array, q_idx: jax.Array, kv_idx: jax.Array) -> jax.Array:
        index: list[Any] = [
            0 if size == 1 else b // math.prod(sizes.batch[axis + 1 :]) % size
            for axis, size in enumerate(batch)
        ]
        index.append(0 if heads == 1 else h // (sizes.heads // heads))
        index.append(0 if rows == 1 else mod_calls.current().row(name, (1, rows), q_idx))
        return table[(*index, 0 if keys == 1 else kv_idx)]

    return read
