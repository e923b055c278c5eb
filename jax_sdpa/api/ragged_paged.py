"""`paged_attention` in the form of JAX's ragged paged attention for TPUs."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_sdpa.api import checks, paged, quantized
from jax_sdpa.api.arguments import Arguments
from jax_sdpa.api.attention import Implementation
from jax_sdpa.api.checks import describe
from jax_sdpa.api.quantized import Quantized
from jax_sdpa.core.config import Config
from jax_sdpa.core.operands import Shaped
from jax_sdpa.core.problem import Problem


def ragged_paged_attention(
    q: ArrayLike,
    kv_pages: ArrayLike,
    kv_lens: ArrayLike,
    page_indices: ArrayLike,
    cu_q_lens: ArrayLike,
    num_seqs: ArrayLike,
    *,
    sm_scale: float = 1.0,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    mask_value: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    num_kv_pages_per_block: int | None = None,
    num_queries_per_block: int | None = None,
    vmem_limit_bytes: int | None = None,
    implementation: Implementation = None,
    config: Config | None = None,
) -> jax.Array:
    """Stands in for `jax.experimental.pallas.ops.tpu.ragged_paged_attention`.

    `mask_value` and the three TPU tuning keywords have no effect: a hidden key gets no weight.
    `implementation` and `config` are `attention`'s.

    Args:
      q: [total, N, H].
      kv_pages: [P, page_size, 2 * K, H], with each key head followed by its value head. It has q's
        dtype, or eight bits.
      kv_lens: Ints [B]: each sequence's length, its queries included.
      page_indices: Ints [B, max_pages].
      cu_q_lens: Ints [B + 1]: where each sequence's rows start in `q`.
      num_seqs: Ints [1]: how many sequences there are. Later entries of the others are never used.
      sm_scale: Multiplies the scores. Unlike `attention`'s scale, it is 1 by default.
      sliding_window: How many keys a query sees, its own included.
      soft_cap: `attention`'s `logits_soft_cap`.
      k_scale: Multiplies the keys.
      v_scale: Multiplies the values.

    Returns:
      [total, N, H], with 0 in the rows past the last sequence.
    """
    # Checked here too, so that errors have this function's names and the pool's true shape.
    pool = _check_pool(q, kv_pages)
    lengths, table, starts = _check_sequences(kv_lens, page_indices, cu_q_lens)
    if sliding_window is not None and checks.number("sliding_window", sliding_window) < 1:
        raise ValueError(f"sliding_window must be at least 1, got {sliding_window}")
    *slots, heads, dim = pool.shape
    half = _with_unit_scale(jax.ShapeDtypeStruct((*slots, heads // 2, dim), pool.dtype))
    problem, arguments = paged.check_paged_call(
        q,
        half,
        half,
        table,
        lengths,
        query_starts=starts,
        scale=_check_scale("sm_scale", sm_scale) * _check_scale("k_scale", k_scale),
        local_window_size=None if sliding_window is None else (sliding_window - 1, 0),
        logits_soft_cap=soft_cap,
        implementation=implementation,
        config=config,
    )
    return _attend(
        dataclasses.replace(problem, value_columns=(dim, 2 * dim)),
        _check_scale("v_scale", v_scale),
        arguments.replace(key=pool, value=None, key_scale=None, value_scale=None),
        checks.counts("num_seqs", num_seqs, [(1,)], "[1]"),
    )


def _with_unit_scale(pool: Shaped) -> Any:
    return Quantized(pool, 1.0) if pool.dtype.name in quantized.EIGHT_BIT else pool


def _check_pool(q: Any, kv_pages: Any) -> Shaped:
    """The pool, if it goes with the queries."""
    pool = checks.array("kv_pages", kv_pages)
    if len(pool.shape) != 4 or 0 in pool.shape[1:3] or pool.shape[2] % 2:
        raise ValueError(
            "kv_pages must have shape [P, page_size, 2 * K, H] with page_size and K at least 1, "
            f"got {describe(pool)}"
        )
    both = _with_unit_scale(pool)
    (query, _, _), _ = quantized.check_dtypes(q=q, kv_pages=both, values=both)
    if len(query.shape) != 3:
        raise ValueError(f"q must have shape [total, N, H], got {describe(query)}")
    if query.shape[2] != pool.shape[3] or query.shape[1] % (pool.shape[2] // 2):
        raise ValueError(
            "q [total, N, H] and kv_pages [P, page_size, 2 * K, H] must have one H, and N must be "
            f"a multiple of K, got {describe(query)} and {describe(pool)}"
        )
    return pool


def _check_sequences(lengths: Any, table: Any, starts: Any) -> tuple[Shaped, Shaped, Shaped]:
    table = checks.array("page_indices", table)
    if len(table.shape) != 2:
        raise ValueError(f"page_indices must have shape [B, max_pages], got {describe(table)}")
    count = table.shape[0]
    return (
        checks.counts("kv_lens", lengths, [(count,)], "[B]"),
        checks.counts("page_indices", table, [table.shape], "[B, max_pages]"),
        checks.counts("cu_q_lens", starts, [(count + 1,)], "[B + 1]"),
    )


def _check_scale(name: str, scale: Any) -> float:
    scale = 1.0 if scale is None else checks.number(name, scale)
    if abs(scale) > float(np.finfo(np.float32).max):
        raise ValueError(f"{name} must be finite in float32, got {scale}")
    return float(scale)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _attend(problem: Problem, v_scale: float, arguments: Arguments, count: jax.Array) -> jax.Array:
    pool, starts = arguments.arrays.key, arguments.arrays.query_starts
    *slots, heads, dim = pool.shape
    # In two steps, each of which keeps a sharding of the heads.
    pool = pool.reshape(*slots, heads // 2, 2, dim).reshape(*slots, heads // 2, 2 * dim)
    # A start that falls back is clamped to the one before, which leaves its sequence no rows.
    starts = jnp.where(jnp.arange(len(starts)) <= count[0], starts, 0)
    arguments = arguments.replace(key=pool, query_starts=starts)
    if v_scale == 1:
        return paged.attend(problem, False, arguments)
    if pool.dtype.itemsize == 1:
        return paged.attend(problem, False, arguments.replace(value_scale=jnp.float32(v_scale)))
    out = paged.attend(problem, False, arguments)
    return (out.astype(jnp.float32) * v_scale).astype(out.dtype)
