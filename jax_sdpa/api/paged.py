"""Attention over a key and value cache that is stored in pages."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_sdpa.api import checks, validation
from jax_sdpa.api.arguments import Arguments, to_operands
from jax_sdpa.api.attention import Implementation, MaskMod, ScoreMod, Window
from jax_sdpa.api.checks import describe
from jax_sdpa.core import autodiff, primitives
from jax_sdpa.core.config import Config
from jax_sdpa.core.passes import Forward
from jax_sdpa.core.problem import Problem


def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    key_value_seq_lengths: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    local_window_size: Window = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    return_residual: bool = False,
    implementation: Implementation = None,
    config: Config | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
) -> Any:
    """Causal attention of each sequence's last T positions, reading its pages in place.

    Forward only. The keyword arguments are `attention`'s.

    Args:
      query: [B, T, N, H].
      key_pages: [P, page_size, K, H].
      value_pages: [P, page_size, K, V].
      page_table: Ints [B, max_pages]: each sequence's pages, in order. Entries past its length,
        or wholly behind the window, are never used.
      key_value_seq_lengths: Ints [B]: each sequence's length, its T queries included.

    Returns:
      The output [B, T, N, V], or with `return_residual` a pair of it and the float32 logsumexp
      [B, T, N].
    """
    problem, arguments = check_paged_call(**locals())
    return _paged_attention(problem, bool(return_residual), arguments)


def check_paged_call(
    query: Any,
    key_pages: Any,
    value_pages: Any,
    page_table: Any,
    key_value_seq_lengths: Any,
    **options: Any,
) -> tuple[Problem, Arguments]:
    query, keys, values = validation.check_dtypes(
        query=query, key_pages=key_pages, value_pages=value_pages
    )
    if len(query.shape) < 3:
        raise ValueError(f"query must have shape [B, T, N, H], got {describe(query)}")
    if len(keys.shape) != 4 or 0 in keys.shape[:2]:
        raise ValueError(
            "key_pages must have shape [P, page_size, K, H] with P and page_size at least 1, "
            f"got {describe(keys)}"
        )
    if values.shape[:-1] != keys.shape[:-1]:
        raise ValueError(
            "value_pages must have key_pages's shape on all axes but the last, got "
            f"key_pages {describe(keys)} and value_pages {describe(values)}"
        )
    validation.check_heads(query, keys, "key_pages")
    batch = tuple(query.shape[:-3])
    table = checks.array("page_table", page_table)
    max_pages = table.shape[-1] if table.shape else 1
    table = checks.counts("page_table", table, [(*batch, max_pages)], "[B, max_pages]")
    if key_value_seq_lengths is None:
        raise TypeError("key_value_seq_lengths must be an integer array [B], got None")

    # The other arguments mean what they would for the same cache laid out in one piece.
    key, value = (
        jax.ShapeDtypeStruct((*batch, max_pages * x.shape[1], *x.shape[2:]), x.dtype)
        for x in (keys, values)
    )
    problem, arguments = validation.check_call(
        query, key, value, is_causal=True, key_value_seq_lengths=key_value_seq_lengths, **options
    )
    return problem, arguments.replace(key=keys, value=values, page_table=table)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _paged_attention(problem: Problem, return_residual: bool, arguments: Arguments) -> Any:
    operands = autodiff.vary_alike(to_operands(problem, arguments))
    out, residual = primitives.run(problem, Forward(operands))[:2]
    if arguments.arrays.query.ndim == 3:
        out, residual = out[0], residual[0]
    return (out, residual.astype(jnp.float32)) if return_residual else out
