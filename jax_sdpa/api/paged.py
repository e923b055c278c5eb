"""Attention over a key and value cache that is stored in pages."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_sdpa.api import checks, known_pages, mod_calls, quantized, validation
from jax_sdpa.api.arguments import Arguments, to_operands
from jax_sdpa.api.attention import Implementation, MaskMod, ScoreMod, Vectors, WeightsForm, Window
from jax_sdpa.api.checks import describe
from jax_sdpa.api.selection import Selection
from jax_sdpa.core.config import Config
from jax_sdpa.core.operands import Shaped
from jax_sdpa.core.problem import Problem
from jax_sdpa.primitives import autodiff


def paged_attention(
    query: Vectors,
    key_pages: Vectors,
    value_pages: Vectors | None,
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
    query_starts: ArrayLike | None = None,
    value_dim: int | None = None,
    is_causal: bool | None = None,
    selection: Selection | None = None,
    return_weights: WeightsForm = None,
) -> Any:
    """Attention of each sequence's last positions, reading its pages in place.

    Forward only. The keywords that are not listed here are `attention`'s.

    A key is missing if its page number is outside the pool, or if the table is too short for it.
    A row that would see a missing key is NaN, or the call raises ValueError where the table and the
    lengths are NumPy arrays or lists.

    Args:
      query: [B, T, N, H], or [total, N, H] with `query_starts`.
      key_pages: [P, page_size, K, H].
      value_pages: [P, page_size, K, V], or None with `value_dim`.
      page_table: Ints [B, max_pages]: each sequence's pages, in order. Entries past its length,
        or wholly behind the window, are never used.
      key_value_seq_lengths: Ints [B]: each sequence's length, its queries included.
      query_starts: Rising ints [B + 1]. Sequence b owns the rows of `query` from
        `query_starts[b]` up to the next start. Other rows are padding, and give 0.
      value_dim: V, where the values are the first V columns of the keys (latent attention).
      is_causal: False lets queries see their whole sequence. Left out, the call is causal, and
        refuses a ready-made mask that looks ahead.
      selection: Its indices are positions in the sequence. With `query_starts` they are
        [total, G, picks], and `query_block_size` is 1.

    Returns:
      The output, shaped like `query` with V for H, or a tuple of it, each row's logsumexp and the
      weights, as far as they were asked for. The weights' S is the table's capacity. With
      `query_starts`, "all" is [N, total, S], and "keys" is still [B, S, N].
    """
    problem, arguments = check_paged_call(
        query,
        key_pages,
        value_pages,
        page_table,
        key_value_seq_lengths,
        scale=scale,
        local_window_size=local_window_size,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        return_residual=return_residual,
        implementation=implementation,
        config=config,
        score_mod=score_mod,
        mask_mod=mask_mod,
        query_starts=query_starts,
        value_dim=value_dim,
        is_causal=is_causal,
        selection=selection,
        return_weights=return_weights,
    )
    return attend(problem, bool(return_residual), arguments)


def check_paged_call(
    query: Any,
    key_pages: Any,
    value_pages: Any,
    page_table: Any,
    key_value_seq_lengths: Any = None,
    *,
    query_starts: Any = None,
    value_dim: Any = None,
    is_causal: Any = None,
    **options: Any,
) -> tuple[Problem, Arguments]:
    """Takes `paged_attention`'s arguments, or ShapeDtypeStructs in place of its arrays."""
    is_latent = value_pages is None
    (query, keys, values), scales = quantized.check_dtypes(
        query=query, key_pages=key_pages, value_pages=key_pages if is_latent else value_pages
    )
    table = checks.array("page_table", page_table)
    batch, max_pages = tuple(query.shape[:-3]), table.shape[-1] if table.shape else 1
    if query_starts is not None:
        batch, query_starts = _check_starts(query_starts, query, table)
        _check_ragged_selection(options.get("selection"), query)
    elif len(query.shape) == 3 and len(table.shape) == 2:
        raise ValueError(
            "a query [total, N, H] beside a page_table [B, max_pages] needs query_starts, got "
            f"{describe(query)} and {describe(table)}. Without them, query is [B, T, N, H]."
        )
    _check_pools(query, keys, values)
    value_dim = validation.check_value_dim(
        value_dim, is_latent, values, ("key_pages", "value_pages")
    )
    table = checks.counts("page_table", table, [(*batch, max_pages)], "[B, max_pages]")
    if key_value_seq_lengths is None:
        raise TypeError("key_value_seq_lengths must be an integer array [B], got None")

    # The other arguments mean what they would for the same cache laid out in one piece.
    tokens = (*batch, max_pages * keys.shape[1], keys.shape[2])
    problem, arguments = validation.check_call(
        jax.ShapeDtypeStruct((*batch, *query.shape[-3:]), query.dtype),
        jax.ShapeDtypeStruct((*tokens, keys.shape[-1]), query.dtype),
        jax.ShapeDtypeStruct((*tokens, value_dim), query.dtype),
        is_causal=True if is_causal is None else is_causal,
        key_value_seq_lengths=key_value_seq_lengths,
        arrangement=mod_calls.Arrangement(is_paged=True, query_starts=query_starts),
        **options,
    )
    if is_causal is None and (name := mod_calls.look_ahead_mask(options.get("mask_mod"))):
        raise ValueError(
            f"mods.{name} may show a query keys after its own, but paged_attention is causal by "
            "default. Pass is_causal=False to let it, or is_causal=True to hide them."
        )
    arguments = arguments.replace(
        query=query, key=keys, value=values, page_table=table, query_starts=query_starts, **scales
    )
    known_pages.check(problem, arguments)
    if not is_latent:
        return problem, arguments
    return dataclasses.replace(problem, value_columns=(0, value_dim)), arguments.replace(value=None)


def _check_pools(query: Shaped, keys: Shaped, values: Shaped) -> None:
    if len(query.shape) < 3:
        raise ValueError(f"query must have shape [B, T, N, H], got {describe(query)}")
    if len(keys.shape) != 4 or keys.shape[1] == 0:
        raise ValueError(
            "key_pages must have shape [P, page_size, K, H] with page_size at least 1, "
            f"got {describe(keys)}"
        )
    if values.shape[:-1] != keys.shape[:-1]:
        raise ValueError(
            "value_pages must have key_pages's shape on all axes but the last, got "
            f"key_pages {describe(keys)} and value_pages {describe(values)}"
        )
    validation.check_heads(query, keys, "key_pages")


def _check_starts(starts: Any, query: Shaped, table: Shaped) -> tuple[tuple[int], Shaped]:
    """The batch's shape, and the starts."""
    if len(query.shape) != 3 or len(table.shape) != 2:
        raise ValueError(
            "with query_starts, query must have shape [total, N, H] and page_table [B, max_pages], "
            f"got {describe(query)} and {describe(table)}"
        )
    count = table.shape[0]
    return (count,), checks.counts("query_starts", starts, [(count + 1,)], "[B + 1]")


def _check_ragged_selection(selection: Any, query: Shaped) -> None:
    if not isinstance(selection, Selection):
        return
    indices = checks.array("selection.indices", selection.indices)
    if selection.query_block_size != 1 or indices.shape[:-2] != query.shape[:1]:
        raise ValueError(
            "with query_starts, selection.indices must have shape [total, G, picks] = "
            f"[{query.shape[0]}, G, picks] and query_block_size must be 1, got "
            f"{describe(indices)} and {selection.query_block_size}"
        )


@functools.partial(jax.jit, static_argnums=(0, 1))
def attend(problem: Problem, return_residual: bool, arguments: Arguments) -> Any:
    """Runs a checked call."""
    out, residual, *weights = autodiff.attend(problem, to_operands(problem, arguments))
    given = arguments.arrays
    if given.query.ndim == 3:
        out, residual = out[0], residual[0]
        if problem.weights != "keys" or given.query_starts is None:
            weights = [x[0] for x in weights]
    if problem.weights == "selection":  # lists of no picks were given one
        weights = [x[..., : given.selection.shape[-1]] for x in weights]
    others = [residual] * return_residual + weights
    return (out, *(x.astype(jnp.float32) for x in others)) if others else out
