"""`attention`, the drop-in replacement for `jax.nn.dot_product_attention`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_sdpa.api.arguments import Arguments, to_operands
from jax_sdpa.api.quantized import Quantized
from jax_sdpa.api.selection import Selection
from jax_sdpa.api.validation import check_call
from jax_sdpa.core.config import Config
from jax_sdpa.core.operands import Operands
from jax_sdpa.core.problem import Problem
from jax_sdpa.primitives import autodiff

Implementation = Literal["cuda", "cudnn", "xla"] | None
ScoreMod = Callable[[Any, Any, Any, Any, Any], Any]
MaskMod = Callable[[Any, Any, Any, Any], Any]
Vectors = ArrayLike | Quantized
WeightsForm = Literal["selection", "keys", "all"] | None
Window = int | tuple[int, int] | None


def attention(
    query: Vectors,
    key: Vectors,
    value: Vectors | None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: Window = None,
    implementation: Implementation = None,
    return_residual: bool = False,
    query_offset: ArrayLike = 0,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    residual_layout: str = "BTN",
    residual_out: ArrayLike | None = None,
    residual_start: Sequence[int] | None = None,
    config: Config | None = None,
    return_max_logits: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    selection: Selection | None = None,
    value_dim: int | None = None,
    return_weights: WeightsForm = None,
) -> Any:
    """Exact attention, `softmax(scale * query @ key.T + bias) @ value`, in linear memory.

    B is the batch (any number of axes, or none), T the queries, S the keys, N the query heads,
    K the key and value heads, H the head dim and V the value head dim. N is a multiple of K, and
    query head n reads key head `n // (N // K)`.

    A call of `jax.nn.dot_product_attention` gives the same result here, but for three things. A
    row that sees no key gives output 0, residual -inf and no gradient. The residual is float32 and
    differentiable. Data past the sequence lengths affects nothing, even if it is NaN.

    Args:
      query: [B, T, N, H].
      key: [B, S, K, H], of query's dtype, or float8 or `Quantized` (forward only). With
        float8_e4m3fn keys the query may be that too, and the output is then bfloat16.
      value: [B, S, K, V], of key's dtype, or None with `value_dim`.
      bias: Added to the scores after the scale and the soft cap. Broadcasts to [B, N, T, S].
      mask: Bool, true where a query sees a key. Broadcasts to [B, N, T, S].
      scale: Multiplies the scores; `1 / sqrt(H)` by default. May be traced and differentiated.
        An array broadcasts to [B, N, T, S] or [B, K, T, S], so [N, 1, 1] is one for each head.
      is_causal: Whether a query sees only keys at or before its own position.
      query_seq_lengths: Ints [B]. Later queries are padding.
      key_value_seq_lengths: Ints [B]. Later keys and values are padding.
      local_window_size: `(left, right)`, or one int for both: a query at position p sees the keys
        from `p - left` to `p + right`, both included.
      implementation: None runs the CUDA kernels where they apply and the XLA path elsewhere.
        "cuda" (or "cudnn") raises where they do not apply. "xla" forces the XLA path.
      return_residual: Whether to return each row's logsumexp too.
      query_offset: An int, or ints [] or [B]. Query row i is at position `i + query_offset` for
        `is_causal`, the window and `q_idx`. `S - T` aligns the last query with the last key.
      segment_ids: Ints [B, T], or a pair ([B, T], [B, S]). A query sees keys with an equal id.
      logits_soft_cap: c, to turn the scaled scores into `c * tanh(score / c)`.
      sinks: Floats [N]: for each head, one more logit that has no value.
      dropout_rate: The share of probabilities to drop. The rest are scaled up to make up for it.
      dropout_key: A `jax.random` key, needed when `dropout_rate` is not 0.
      residual_layout: The order of the residual's axes "B", "T" and "N".
      residual_out: A float32 buffer in `residual_layout`. The residual is written into it, and
        all of it is returned as the residual.
      residual_start: Static ints: the corner of `residual_out` to write at. Zeros by default.
      config: Overrides for the kernels' plan, and which derivatives there are.
      return_max_logits: Whether to return each row's largest visible logit too, sinks aside. It is
        -inf in a row that sees no key, and has no gradient.
      score_mod: `(score, b, h, q_idx, kv_idx) -> score`, a JAX function of scalars that changes
        each score after the bias. The float arrays that it closes over get gradients.
      mask_mod: `(b, h, q_idx, kv_idx) -> bool`, true where a query sees a key. Blocks that it hides
        are skipped.
      selection: Lists of the keys, or blocks of keys, that each query may see. Time and memory then
        follow the lists' length, and not S.
      value_dim: V, where the values are the first V columns of the keys (latent attention).
      return_weights: Also returns the probabilities before dropout, with no gradient. "all" is each
        one, as [B, N, T, S]. "keys" sums them over the queries, to [B, S, N]. "selection" gives
        each entry its sum over its keys, and over the queries and heads that share its list.

    Returns:
      The output [B, T, N, V] in query's dtype, or a tuple of it and the other results that were
      asked for, in float32: the natural-log logsumexp, the max logits [B, T, N] and the weights.

    Raises:
      TypeError, ValueError: An argument is wrong, or `implementation` or `config` asks for what
        cannot be done.
    """
    problem, arguments = check_call(
        query,
        key,
        value,
        bias,
        mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        implementation=implementation,
        return_residual=return_residual,
        query_offset=query_offset,
        segment_ids=segment_ids,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        residual_layout=residual_layout,
        residual_out=residual_out,
        residual_start=residual_start,
        config=config,
        return_max_logits=return_max_logits,
        score_mod=score_mod,
        mask_mod=mask_mod,
        selection=selection,
        return_weights=return_weights,
        value_dim=value_dim,
    )
    return _attention(problem, bool(return_residual), arguments)


def forget_compiled() -> None:
    """Makes eager calls compile again, and so follow a new plan."""
    _attention.clear_cache()  # type: ignore[attr-defined]


# Jitted so that eager calls, and eager gradients, reuse one compiled program.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _attention(problem: Problem, return_residual: bool, arguments: Arguments) -> Any:
    return results_of(autodiff.attend, problem, return_residual, arguments)


def results_of(
    attend: Callable[[Problem, Operands], autodiff.Returned],
    problem: Problem,
    return_residual: bool,
    arguments: Arguments,
) -> Any:
    """What a call returns, in the caller's shapes."""
    if not return_residual:
        # Heads first, the kernels write and read it in whole sectors.
        problem = dataclasses.replace(problem, residual_layout="BNT")
    out, residual, *others = attend(problem, to_operands(problem, arguments))
    added = out.ndim - arguments.arrays.query.ndim
    out = out.reshape(out.shape[added:])
    rows = [x.reshape(x.shape[added:]) for x in others]
    if problem.weights == "selection":  # lists of no picks were given one
        rows[-1] = rows[-1][..., : arguments.arrays.selection.shape[-1]]
    if return_residual:
        axes = problem.row_axes("residual", residual.ndim - 2)
        rows.insert(0, residual.squeeze([i for i, axis in enumerate(axes) if axis < added]))
    return (out, *(x.astype(jnp.float32) for x in rows)) if rows else out
