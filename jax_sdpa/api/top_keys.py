"""`top_keys`, which chooses the keys for a `Selection`."""

import dataclasses
import functools
import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_sdpa.api import array_scale, checks, quantized
from jax_sdpa.api.arguments import Arguments, padded_shape, to_operands
from jax_sdpa.api.attention import Implementation, MaskMod, Vectors
from jax_sdpa.api.checks import describe
from jax_sdpa.api.paged import check_paged_call
from jax_sdpa.api.selection import at_most, check_size
from jax_sdpa.api.validation import check_call
from jax_sdpa.core import scales
from jax_sdpa.core.config import Config
from jax_sdpa.core.operands import Operands
from jax_sdpa.core.problem import Problem, accumulator_dtype, product_dtype
from jax_sdpa.primitives import top


def top_keys(
    query: Vectors,
    key: Vectors,
    k: int,
    *,
    head_weights: ArrayLike | None = None,
    activation: Literal["relu"] | None = None,
    block_size: int = 1,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_offset: ArrayLike = 0,
    key_value_seq_lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    mask_mod: MaskMod | None = None,
    page_table: ArrayLike | None = None,
    query_starts: ArrayLike | None = None,
    implementation: Implementation = None,
    config: Config | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Exactly the k best visible blocks of keys for each query, without a [T, S] array.

    A key's score is the sum, over the N / G heads of its list, of
    `head_weight * activation(scale * query . key)`. A block's score is the largest of its visible
    keys'. NaN ranks above every number, and a tie goes to the lower index. The keywords that are
    not listed here are those of `attention` and `paged_attention`.

    Args:
      query: [B, T, N, H], or [total, N, H] with `query_starts`.
      key: [B, S, G, H], or a pool [P, page_size, G, H] with `page_table`.
      k: How many blocks to choose. It is static.
      head_weights: Floats [B, T, N]. They are 1 by default.
      activation: None or "relu".
      block_size: How many neighbouring keys make a block. It is static.

    Returns:
      The float32 scores and the int32 indices of the blocks, each [B, T, G, k], with the indices in
      rising order. Where fewer than k are visible, the rest are -inf and -1. The scores have
      gradients by `query`, `key`, `head_weights` and `scale`, except with pages or eight bits.

    Raises:
      TypeError, ValueError: An argument is wrong, or `implementation` asks for what cannot be done.
    """
    k, block_size = check_size("k", k), check_size("block_size", block_size)
    if not isinstance(activation, str | None) or activation not in (None, "relu"):
        raise ValueError(f'activation must be None or "relu", got {activation!r}')
    keys, _ = quantized.check_vectors("key", key)
    if not (head_dim := padded_shape(keys, 1)[-1]):
        raise ValueError(f"key must have a head dim of at least 1, got {describe(keys)}")
    if array_scale.split(scale)[1] is not None:
        raise ValueError(
            f"top_keys takes a single number as scale, got {describe(scale)}: give each head's "
            "factor in head_weights"
        )
    options: dict[str, Any] = {
        "scale": scale,
        "is_causal": checks.flag("is_causal", is_causal),
        "key_value_seq_lengths": key_value_seq_lengths,
        "mask_mod": mask_mod,
        "implementation": implementation,
        "config": config,
        "value_dim": min(head_dim, 8),  # a latent call has no values to send or copy
    }
    if page_table is None:
        if query_starts is not None:
            raise ValueError("query_starts needs a page_table, got None")
        options |= {"query_offset": query_offset, "segment_ids": segment_ids}
        problem, arguments = check_call(query, key, None, **options)
    else:
        _check_beside_pages(query_offset, segment_ids)
        problem, arguments = check_paged_call(
            query, key, None, page_table, query_starts=query_starts, **options
        )
    problem = dataclasses.replace(
        problem,
        top_k=k,
        top_block=at_most(block_size, _capacity(arguments.arrays)),
        top_relu=activation == "relu",
    )
    if head_weights is not None:
        rows, head_weights = (
            arguments.arrays.query.shape[:-1],
            checks.floats("head_weights", head_weights),
        )
        checks.broadcasts("head_weights", head_weights, rows, "[B, T, N]")
    return _top_keys(problem, arguments.replace(head_weights=head_weights, value_scale=None))


def _check_beside_pages(query_offset: Any, segment_ids: Any) -> None:
    if segment_ids is not None or not isinstance(query_offset, numbers.Integral) or query_offset:
        raise ValueError(
            "with a page_table the queries are the last positions of their own sequences: leave "
            "out query_offset and segment_ids"
        )


def _capacity(arrays: Operands) -> Any:
    """How many keys a sequence can have."""
    keys = padded_shape(arrays.key, 3)[-3]
    return keys * (1 if arrays.page_table is None else arrays.page_table.shape[-1])


@functools.partial(jax.jit, static_argnums=0)
def _top_keys(problem: Problem, arguments: Arguments) -> tuple[jax.Array, jax.Array]:
    operands = _with_scales_in_weights(problem, to_operands(problem, arguments))
    scores, keys = top.choose(dataclasses.replace(problem, scale=1.0), operands)
    added = keys.ndim - max(arguments.arrays.query.ndim, 2)
    scores, keys = (x.reshape(x.shape[added:]) for x in (scores, keys))
    return scores.astype(jnp.float32), keys // problem.top_block


def _with_scales_in_weights(problem: Problem, operands: Operands) -> Operands:
    """relu(s * x) is |s| * relu(sign(s) * x), so back ends need know of no scale but the keys'."""
    query = operands.query.astype(product_dtype(operands.query.dtype))
    scale: Any = problem.scale if operands.scale is None else operands.scale[..., None, None]
    if (given := operands.query_scale) is not None and given.shape[-1] > 1:
        query = scales.apply(query.astype(jnp.float32), given).astype(query.dtype)
    elif given is not None:
        scale = scale * given[..., 0].astype(jnp.float32)
    if problem.top_relu and not (isinstance(scale, float) and scale >= 0):
        query = jnp.where(jnp.asarray(scale < 0)[..., None], -query, query)
        scale = abs(scale)
    weights = jnp.ones_like(query[..., 0], accumulator_dtype(query.dtype)) * scale
    if operands.head_weights is not None:
        weights *= operands.head_weights
    return operands._replace(query=query, head_weights=weights, scale=None, query_scale=None)
