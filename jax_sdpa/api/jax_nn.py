"""`attention` with the numbers of `jax.nn.dot_product_attention` where the two differ by design.

jax.nn and Flax hide a key by giving it a very low logit. So a row whose keys are all hidden weighs
them equally, where `attention` gives 0.
"""

import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sdpa.api import checks
from jax_sdpa.api.arguments import padded_shape
from jax_sdpa.api.attention import attention
from jax_sdpa.core.config import Config

_HIDDEN_LOGIT = np.float32(-0.7 * float(np.finfo(np.float32).max))


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: Any = None,
    implementation: Any = None,
    return_residual: bool = False,
    config: Config,
) -> Any:
    """Only a call that can have a wholly hidden row pays for finding one."""
    bias, mask = (
        x if x is None else checks.array(name, x) for name, x in (("bias", bias), ("mask", mask))
    )
    attend = functools.partial(
        attention,
        bias=bias,
        mask=mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        implementation=implementation,
        config=config,
    )
    query, key, value = map(jnp.asarray, (query, key, value))
    shape = query.shape
    query, key, value = (x.reshape(padded_shape(x, 4)) for x in (query, key, value))
    out_shape = (*shape[:-1], value.shape[-1]) if shape else ()
    window = local_window_size
    if window is not None and not np.iterable(window):
        window = (window, window)
    has_rule = mask is not None or key_value_seq_lengths is not None
    may_hide_rows = has_rule or _may_hide_rows(window, query.shape[-3], key.shape[-3])
    may_sink_rows = bias is not None and (has_rule or is_causal or window is not None)
    if not (may_hide_rows or may_sink_rows or return_residual):
        return attend(query, key, value).reshape(out_shape)

    # Heads first, the kernels write the residual in whole sectors.
    out, residual = attend(query, key, value, return_residual=True, residual_layout="BNT")
    residual = jax.lax.stop_gradient(residual).mT
    is_low = residual < _HIDDEN_LOGIT
    is_live: Any = np.ones((1, 1, 1), bool)
    if query_seq_lengths is not None:
        rows = jnp.arange(query.shape[-3])[None, :, None]
        is_live = rows < jnp.reshape(jnp.asarray(query_seq_lengths), (-1, 1, 1))
    if may_sink_rows:
        rules = mask, is_causal, key_value_seq_lengths, window
        out, is_low = _with_hidden_keys(out, value, is_low & is_live, bias, rules, config)
        is_low |= ~is_live
    elif may_hide_rows:
        out = with_mean_value(out, value, is_low & is_live)
    out = out.reshape(out_shape)
    if not return_residual:
        return out
    return out, jnp.where(is_low, _HIDDEN_LOGIT, residual).astype(out.dtype).reshape(shape[:-1])


def _may_hide_rows(window: Any, queries: Any, keys: Any) -> bool:
    """False where each query's window is known to hold its own position, and that has a key."""
    if window is None:
        return False
    is_plain = all(isinstance(x, numbers.Real) and not x < 0 for x in window)
    return not (is_plain and queries == keys)


@jax.jit
def with_mean_value(out: jax.Array, value: jax.Array, rows: jax.Array) -> jax.Array:
    """`out`, with the mean of all values in the rows that are true in bool [B, T, N]."""
    if 0 in (*out.shape, *value.shape):
        return out
    wide = jnp.promote_types(value.dtype, jnp.float32)
    mean = value.mean(-3, wide, keepdims=True)
    # Not jnp.repeat, which refuses heads that Explicit axes split.
    group = out.shape[-2] // value.shape[-2]
    mean = jnp.stack([mean] * group, -2).reshape(*mean.shape[:-2], *out.shape[-2:])
    return jnp.where(rows[..., None], mean, out.astype(wide)).astype(out.dtype)


def _with_hidden_keys(
    out: jax.Array, value: jax.Array, rows: jax.Array, bias: Any, rules: Any, config: Config
) -> tuple[jax.Array, jax.Array]:
    """`out` with the mean of each row's hidden values in `rows`, and the rows that have any.

    A bias such as `finfo.min` puts the keys that a row sees below those that are hidden from it.
    """
    mask, is_causal, key_lengths, window = rules

    def replicated(x: Any, rank: int) -> jax.Array:
        x = checks.replicated(jnp.asarray(x))
        return x.reshape(padded_shape(x, rank))

    def is_hidden(b: jax.Array, h: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        hidden = j > i if is_causal else jnp.bool_(False)
        if mask is not None:
            hidden |= ~replicated(mask, 4)[b, h, i, j]  # an index clamps on an axis of size 1
        if key_lengths is not None:
            hidden |= j >= replicated(key_lengths, 1)[b]
        if window is not None:
            hidden |= (i - j > window[0]) | (j - i > window[1])
        return hidden

    @jax.checkpoint  # or the branch that is not taken would fill in this one's residuals
    def of_hidden_keys() -> tuple[jax.Array, jax.Array]:
        query, key = (jnp.zeros_like(x[..., :1]) for x in (out, value))
        rule: dict[str, Any] = {"mask_mod": is_hidden}
        if isinstance(size := np.size(mask), int) and size > checks.INT32.max:  # a mod's limit
            batch, queries, heads = rows.shape
            indices = jnp.indices((batch, heads, queries, value.shape[-3]), sparse=True)
            rule = {"mask": is_hidden(*indices)}
        mean, residual = attention(query, key, value, **rule, return_residual=True, config=plain)
        found = rows & (residual > -math.inf)
        return jnp.where(found[..., None], mean, out), found

    plain = Config(forward_mode=True, deterministic=config.deterministic, target=config.target)
    is_needed = rows.any() & (jnp.asarray(bias, jnp.float32) < _HIDDEN_LOGIT).any()
    return jax.lax.cond(
        is_needed, of_hidden_keys, lambda: (with_mean_value(out, value, rows), rows)
    )
