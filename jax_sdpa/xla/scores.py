"""Loads blocks of the operands and computes their scores.

Blocks are head-major and wide: [*b, N, rows, H] for queries, [*b, K, keys, H] for keys and
[*b, N, rows, keys] for scores, in float32 unless the inputs are wider.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_sdpa.core import dropout, result_types, scales
from jax_sdpa.core.operands import Operands
from jax_sdpa.core.problem import Problem, Sizes, accumulator_dtype
from jax_sdpa.trace import pinned
from jax_sdpa.xla import indexing, mods
from jax_sdpa.xla.blocks import Block, Carry, axes_of
from jax_sdpa.xla.visibility import Visibility


class ScoreGradients(NamedTuple):
    products: jax.Array  # the scaled dot products'
    bias: jax.Array  # not yet summed to the bias's shape
    float_captures: jax.Array | None


PullBack = Callable[[jax.Array], ScoreGradients]


def _take(tokens: Block, x: Any) -> Any:
    return None if x is None else tokens.take(x, -3)


class Scorer:
    """What the forward and backward passes both compute.

    `key_positions` [*b, S] are those that mods and dropout get, where the keys were gathered.
    """

    def __init__(
        self, problem: Problem, on_accelerator: bool, operands: Operands, key_positions: Any = None
    ) -> None:
        self._problem = problem
        self._operands = operands
        self.sizes = Sizes.of(operands)
        # Gathered keys were chosen to be seen, so a mask_mod seldom hides a whole block of them.
        self._skips = problem.mask_mod is not None and key_positions is None
        self.query_axis, self.key_axis = axes_of(self.sizes, on_accelerator, self._skips)
        self.visibility = Visibility(problem, operands, key_positions)
        # Not every platform multiplies 16-bit types into float32. Widening first loses nothing.
        self.dtype = accumulator_dtype(operands.query.dtype)
        self.scale: Any = problem.scale
        if operands.scale is not None:
            self.scale = operands.scale[..., None, None, None].astype(self.dtype)
        # An accelerator multiplies bfloat16 twice as fast. The scale then comes after the product,
        # so that the queries stay exact.
        is_bfloat16 = operands.query.dtype == jnp.bfloat16
        self._narrows = on_accelerator and is_bfloat16 and not problem.full_precision
        # Precise gradients need dP's products to be exact. Those of bfloat16 are, and so it is
        # enough that the forward pass knows how its weights were rounded.
        self.rounds_weights = problem.is_precise and self._narrows
        is_full = problem.full_precision or (problem.is_precise and not self._narrows)
        self._precision = lax.Precision.HIGHEST if is_full else None
        self.query_scale: Any = 1 if self._narrows else self.scale
        self.product_scale: Any = self.scale if self._narrows else 1
        self._float_captures = operands.float_captures
        if problem.capture_gradient:
            shape = result_types.gradient_shape(problem, operands, "float_captures")
            self._float_captures = jnp.broadcast_to(operands.float_captures, shape)

    def over_keys(self, rows: Block, step: Callable[[Block, Carry], Carry], carry: Carry) -> Carry:
        """Runs `step` on each block of keys that `rows` may see."""
        begin, end = self.visibility.key_range(rows)
        if not self._skips:
            return self.key_axis.loop(begin, end, step, carry)
        is_seen = functools.partial(self.visibility.seen_keys, rows)
        return self.key_axis.sparse_loop(begin, end, is_seen, step, carry)

    def queries(self, rows: Block) -> jax.Array:
        query, scale = self._operands.query, self._operands.query_scale
        real = self.visibility.real_queries(rows)
        return self._head_major(rows.take(query, -3), _take(rows, scale), real)

    def keys_and_values(self, keys: Block) -> tuple[jax.Array, jax.Array]:
        operands, real = self._operands, self.visibility.real_keys(keys)
        if (missing := self.visibility.missing_keys(keys)) is not None:
            real &= ~missing
        key = self._take_keys(operands.key, keys)
        columns = self._problem.value_columns
        value = key if columns else self._take_keys(operands.value, keys)
        key = self._head_major(key, self._take_keys(operands.key_scale, keys), real)
        value = self._head_major(value, self._take_keys(operands.value_scale, keys), real)
        if columns:
            return key[..., : self.sizes.head_dim], value[..., slice(*columns)]
        return key, value

    def _take_keys(self, x: Any, keys: Block) -> Any:
        table = self._operands.page_table
        if table is None or x is None:
            return _take(keys, x)
        # A scale may be shared by the pages, or within each.
        places, page_size = x.shape[-3], self._operands.key.shape[-3]
        positions = lax.broadcast_to_rank(keys.positions, table.ndim)
        page = table[..., keys.positions // page_size]
        if x.shape[-1] == 1:  # XLA:CPU (JAX 0.10) would copy the scales to reorder this axis
            return indexing.take(x[..., 0], table.ndim - 1, page, positions % places)[..., None]
        return indexing.take(x, table.ndim - 1, page, positions % places)

    def _head_major(self, x: jax.Array, scale: Any, real: jax.Array | None) -> jax.Array:
        """Padding becomes 0, since a NaN there would survive a weight of 0."""
        x = scales.apply(x.astype(self.dtype), scale)
        if real is not None:
            x = jnp.where(real[..., None, None], x, 0)
        return jnp.broadcast_to(x, (*self.sizes.batch, *x.shape[-3:])).swapaxes(-2, -3)

    def scores(
        self, scaled_query: jax.Array, key: jax.Array, rows: Block, keys: Block
    ) -> tuple[jax.Array, PullBack]:
        """The final scores, -inf where hidden, and the way back for their cotangent."""
        problem, operands = self._problem, self._operands
        scores = self.times_transposed(scaled_query, key)
        # Each product is pinned. XLA could otherwise fuse it into the next sum in one place and not
        # in another, and at a huge logit that one rounding turns a weight of 1 into 0.
        if self._narrows:
            scores = pinned(scores * self.product_scale)
        cap_slope = None
        if (cap := problem.soft_cap) is not None:
            squashed = jnp.tanh(scores / cap)
            scores, cap_slope = pinned(cap * squashed), 1 - squashed * squashed
        if (bias := operands.bias) is not None:
            scores += keys.take(rows.take(bias, -2), -1).astype(self.dtype)

        def modify(scores: jax.Array, floats: jax.Array | None, live: Any = None) -> jax.Array:
            moved = operands._replace(float_captures=floats)
            return mods.modified(
                problem, moved, scores, rows, self.visibility.positions(keys), live
            )

        inputs = scores, self._float_captures
        if problem.score_mod:
            scores = pinned(modify(*inputs))
        if (missing := self.visibility.missing_keys(keys)) is not None:
            scores = jnp.where(missing[..., None, None, :], jnp.nan, scores)
        if (visible := self.visibility.visible(rows, keys)) is not None:
            scores = jnp.where(visible, scores, -jnp.inf)

        def pull_back(d_scores: jax.Array) -> ScoreGradients:
            d_captures = None
            if problem.score_mod:
                # The function may have no derivative where a key is hidden.
                live = scores != -jnp.inf
                d_scores, d_captures = jax.vjp(functools.partial(modify, live=live), *inputs)[1](
                    d_scores
                )
                d_scores = jnp.where(live, d_scores, 0)
            d_products = d_scores if cap_slope is None else d_scores * cap_slope
            return ScoreGradients(d_products, d_scores, d_captures)

        return scores, pull_back

    def kept(self, x: jax.Array, rows: Block, keys: Block) -> jax.Array:
        """`x`, with 0 for what dropout drops."""
        rate = self._problem.dropout_rate
        if not rate:
            return x
        columns = self.visibility.positions(keys)[..., None, :]
        keep = dropout.keep(self._operands.dropout_seeds, rows.positions, columns, rate)
        return jnp.where(keep, x, 0)

    def amplified(self, x: jax.Array) -> jax.Array:
        """`x` times dropout's gain."""
        rate = self._problem.dropout_rate
        return x / (1 - rate) if rate else x

    def drop(self, x: jax.Array, rows: Block, keys: Block) -> jax.Array:
        return self.amplified(self.kept(x, rows, keys))

    def times(self, per_query: jax.Array, per_key: jax.Array) -> jax.Array:
        """[*b, N, rows, keys] and [*b, K, keys, D] give [*b, N, rows, D]."""
        return self._grouped_product("...gts,...sd->...gtd", per_query, per_key)

    def times_transposed(self, per_query: jax.Array, per_key: jax.Array) -> jax.Array:
        """[*b, N, rows, D] and [*b, K, keys, D] give [*b, N, rows, keys]."""
        return self._grouped_product("...gtd,...sd->...gts", per_query, per_key)

    def transposed_times(self, weights: jax.Array, per_query: jax.Array) -> jax.Array:
        """[*b, N, rows, keys] and [*b, N, rows, D] give [*b, keys, K, D], summed over groups."""
        left, right = self._by_group(weights), self._by_group(per_query)
        return self._einsum("...kgts,...kgtd->...skd", left, right)

    def _grouped_product(self, spec: str, per_query: jax.Array, per_key: jax.Array) -> jax.Array:
        product = self._einsum(spec, self._by_group(per_query), per_key)
        return product.reshape(*per_query.shape[:-1], product.shape[-1])

    def _einsum(self, spec: str, *factors: jax.Array) -> jax.Array:
        if self._narrows:
            factors = tuple(x.astype(jnp.bfloat16) for x in factors)
        return jnp.einsum(
            spec, *factors, precision=self._precision, preferred_element_type=self.dtype
        )

    def _by_group(self, x: jax.Array) -> jax.Array:
        return x.reshape(*self.sizes.batch, self.sizes.key_heads, self.sizes.group, *x.shape[-2:])
