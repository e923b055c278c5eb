"""`attention` in the form that Flax's attention layers call. It does not import Flax."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_sdpa.api.arguments import Arguments, to_operands
from jax_sdpa.api.attention import Implementation, attention
from jax_sdpa.api.validation import check_call
from jax_sdpa.core import autodiff, dropout
from jax_sdpa.core.config import Config
from jax_sdpa.core.problem import Problem


# flax.linen passes only the keywords that it finds here by name. So each one is named, even those
# that can only be refused.
def attention_fn(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: object = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: object = None,
    attn_weights_value_einsum: object = None,
    is_causal: bool = False,
    implementation: Implementation = None,
    config: Config | None = None,
) -> jax.Array:
    """The `attention_fn` of a `flax.linen` or `flax.nnx` attention layer.

    The arguments mean what they mean in Flax, and `implementation` and `config` what they mean in
    `attention`. A mask of any dtype hides the keys where it is 0. The softmax is always in float32
    or wider. Unlike in Flax, a query that sees no key gives 0.

    Raises:
      ValueError: The layer asks for the attention weights (`sow_weights`) or for its own einsums.
    """
    if module is not None:
        raise ValueError(
            "sow_weights=True needs the attention weights, which jax_sdpa never stores: "
            "use Flax's own attention_fn for that call"
        )
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise ValueError(
            "qk_attn_weights_einsum and attn_weights_value_einsum must be None: "
            "jax_sdpa does both products itself"
        )
    if dtype is None:
        dtype = jnp.result_type(query, key, value, float)
    query, key, value = (jnp.asarray(x, dtype) for x in (query, key, value))
    if is_causal and query.shape[-3:-2] == (1,) and key.shape[-3:-2] > (1,):
        raise ValueError(
            "is_causal=True would let a single query see only the first key: "
            "leave it out when decoding, where the layer masks its cache itself"
        )
    drops = bool(dropout_rate) and not deterministic
    if drops and dropout_rng is None:
        raise ValueError(f"dropout_rate={dropout_rate} needs a dropout_rng, got None")
    keywords: dict[str, Any] = {
        "bias": bias,
        "mask": None if mask is None else jnp.asarray(mask, bool),
        "is_causal": is_causal,
        "dropout_rate": dropout_rate if drops else 0.0,
        "dropout_key": dropout_rng if drops else None,
        "implementation": implementation,
        "config": config,
    }
    with _matmul_precision(precision):
        if drops and broadcast_dropout:
            return _with_one_dropout_pattern(*check_call(query, key, value, **keywords))
        return attention(query, key, value, **keywords)


def _matmul_precision(precision: Any) -> contextlib.AbstractContextManager[Any]:
    if precision is None:
        return contextlib.nullcontext()
    try:
        pair = precision if isinstance(precision, tuple | list) else [precision]
        highest = max((jax.lax.Precision(one) for one in pair), key=lambda level: level.value)
    except ValueError:
        raise ValueError(
            f"precision must be a jax.lax.Precision, its name or a pair of them, got {precision!r}"
        ) from None
    return jax.default_matmul_precision(highest.name.lower())


@functools.partial(jax.jit, static_argnums=0)
def _with_one_dropout_pattern(problem: Problem, arguments: Arguments) -> jax.Array:
    """Flax's default: every example and head drops the same elements, so they share their seeds."""
    operands = to_operands(problem, arguments)
    seeds = dropout.make_seeds(arguments.dropout_key, (), 1)
    shared = jnp.broadcast_to(seeds, operands.dropout_seeds.shape)
    out, _ = autodiff.attend(problem, operands._replace(dropout_seeds=shared))
    return out.reshape(out.shape[-arguments.arrays.query.ndim :])
