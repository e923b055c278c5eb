"""Attention and its gradients in NumPy, written for clarity, with the whole score matrix.

In float64 it is the truth. With a `Rounding` it is plain low-precision attention, whose distance
from the truth sets the tests' tolerance. It shares no code with the package.
"""

import dataclasses

import jax
import numpy as np


class Exact:
    storage = dtype = np.float64
    matmul = staticmethod(np.matmul)

    def __call__(self, x):
        return x


@dataclasses.dataclass
class Rounding:
    """Float32 arithmetic that stores each matrix in `storage`: a dtype, or "tf32".

    With a generator, each matrix is rounded on a randomly stretched grid. That gives another
    equally good low-precision result, with other rounding errors.
    """

    storage: object
    generator: np.random.Generator | None = None
    dtype = np.float32

    def __call__(self, x):
        stretch = np.float32(self.generator.uniform(0.5, 1) if self.generator else 1)
        x = np.asarray(x * stretch, np.float32)
        if self.storage == "tf32":
            return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32) / stretch
        return x.astype(self.storage).astype(np.float32) / stretch

    def matmul(self, left, right):
        if self.storage != np.float32 or not left.shape[-1]:
            return left @ right
        # In float32 the order of a sum decides its error, and BLAS's varies with the machine.
        total = np.float32(0)
        for index in range(left.shape[-1]):
            total += left[..., index, None] * right[..., index, None, :]
        return total


def visibility(
    shape,
    mask=None,
    is_causal=False,
    local_window_size=None,
    query_offset=0,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    segment_ids=None,
    selection=None,
):
    """Bool [*b, N, T, S]."""
    row, key = np.arange(shape[-2])[:, None], np.arange(shape[-1])
    ahead = key - (row + _per_example(query_offset))
    visible = np.ones(shape, bool)
    if mask is not None:
        visible &= np.asarray(mask)
    if is_causal:
        visible &= ahead <= 0
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2)
        visible &= (-left <= ahead) & (ahead <= right)
    if query_seq_lengths is not None:
        visible &= row < _per_example(query_seq_lengths)
    if key_value_seq_lengths is not None:
        visible &= key < _per_example(key_value_seq_lengths)
    if segment_ids is not None:
        pair = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
        query_ids, key_ids = map(np.asarray, pair)
        visible &= query_ids[..., None, :, None] == key_ids[..., None, None, :]
    if selection is not None:
        visible &= selected(selection, *shape[-3:])
    return visible


def selected(selection, heads, queries, keys):
    """Bool [*b, N, T, S]: the dense mask that a selection stands for."""
    lists = np.asarray(selection.indices)
    named = (lists[..., None] == np.arange(-(-keys // selection.block_size))).any(-2)
    named = named[..., np.arange(keys) // selection.block_size]
    named = named[..., np.arange(queries) // selection.query_block_size, :, :]
    return named.swapaxes(-2, -3).repeat(heads // lists.shape[-2], -3)


def dropout_keep(key, rate, shape):
    """Bool [*b, N, T, S]: the elements that dropout keeps."""

    def mix(x):
        x = (x ^ x >> 16) * 0x7FEB352D % 2**32
        x = (x ^ x >> 15) * 0x846CA68B % 2**32
        return x ^ x >> 16

    seeds = np.asarray(jax.random.bits(key, (*shape[:-2], 2), np.uint32)).astype(np.uint64)
    row, column = (np.arange(size, dtype=np.uint64) for size in shape[-2:])
    row_hash = mix((seeds[..., 0, None] + row * 0x9E3779B9) % 2**32)
    column_hash = mix((seeds[..., 1, None] + column * 0x85EBCA6B) % 2**32)
    hashes = mix((row_hash[..., :, None] + column_hash[..., None, :]) % 2**32)
    return hashes >= min(round(rate * 2**32), 2**32 - 1)


def attention(
    query,
    key,
    value,
    bias=None,
    *,
    scale=None,
    logits_soft_cap=None,
    sinks=None,
    dropout_rate=0.0,
    dropout_key=None,
    d_out=None,
    d_residual=None,
    tangents=None,
    rounding=None,
    value_dim=None,
    **masks,
):
    """Takes `jax_sdpa.attention`'s arguments, and cotangents if gradients are wanted.

    Gives a dict: "out", "residual" and "max_logit" [*b, T, N], and "visible" and "weights"
    [*b, N, T, S]. With `d_out` it has the gradients "d_query", "d_key", "d_value", "d_scale",
    "d_bias" and "d_sinks".
    With `tangents`, a dict by argument, it has "out_tangent" and "residual_tangent".
    """
    store = rounding or Exact()
    if value_dim:
        value = key[..., :value_dim]
        tangents = tangents and tangents | {"value": tangents.get("key", 0 * key)[..., :value_dim]}
    dtype = store.dtype
    group = query.shape[-2] // key.shape[-2]
    real_rows = _real(masks.get("query_seq_lengths"), query.shape[-3])
    real_keys = _real(masks.get("key_value_seq_lengths"), key.shape[-3])

    def head_major(x, real):
        x = np.where(real, np.asarray(x).astype(dtype).swapaxes(-2, -3), 0)
        return store(x) if store.storage == "tf32" else x

    q = head_major(query, real_rows)
    k, v = (head_major(x, real_keys).repeat(group, -3) for x in (key, value))
    scale = dtype(q.shape[-1] ** -0.5 if scale is None else np.asarray(scale).item())

    products = store.matmul(q, _transposed(k))
    # A shift common to a row changes no probability, so it must not widen the tolerance either.
    shift = 8 * np.trunc(scale * products.mean(-1, keepdims=True) / 8)
    scores = store(scale * products - shift) + shift
    if logits_soft_cap is not None:
        squashed = np.tanh(scores / dtype(logits_soft_cap))
        scores = dtype(logits_soft_cap) * squashed
    if bias is not None:
        scores = scores + np.asarray(bias).astype(dtype)
    visible = visibility(scores.shape, **masks) & (scores != -np.inf)
    scores = np.where(visible, scores, -np.inf)

    sink = np.full((*scores.shape[:-1], 1), -np.inf, dtype)
    if sinks is not None:
        sink = np.where(real_rows, np.asarray(sinks).astype(dtype)[:, None, None], sink)
    largest = np.maximum(scores.max(-1, keepdims=True), sink)
    empty = largest == -np.inf
    largest = np.where(empty, 0, largest)
    weights, sink_weight = np.exp(scores - largest), np.exp(sink - largest)
    total = np.where(empty, 1, weights.sum(-1, keepdims=True) + sink_weight)
    weights, sink_weight = store(weights / total), store(sink_weight / total)
    kept = dtype(1)
    if dropout_rate:
        kept = dropout_keep(dropout_key, dropout_rate, scores.shape) / dtype(1 - dropout_rate)
    results = {
        "out": store(store.matmul(weights * kept, v)).swapaxes(-2, -3),
        "residual": _transposed(np.where(empty, -np.inf, largest + np.log(total))[..., 0]),
        "max_logit": _transposed(scores.max(-1)),
        "visible": visible,
        "weights": weights,
    }
    if tangents is not None:
        moves = {"query": 0 * query, "key": 0 * key, "value": 0 * value} | tangents
        q_move = head_major(moves["query"], real_rows)
        k_move, v_move = (
            head_major(moves[x], real_keys).repeat(group, -3) for x in ("key", "value")
        )
        scale_move, bias_move, sink_move = (
            np.asarray(moves.get(x, 0)).astype(dtype) for x in ("scale", "bias", "sinks")
        )
        move = store.matmul(q_move, _transposed(k)) + store.matmul(q, _transposed(k_move))
        move = store(scale * move + scale_move * products)
        if logits_soft_cap is not None:
            move = move * (1 - squashed**2)
        move = np.where(visible, move + bias_move, 0)
        mean = (weights * move).sum(-1, keepdims=True) + sink_weight * sink_move[..., None, None]
        out_move = store.matmul(store(weights * (move - mean)) * kept, v)
        out_move += store.matmul(weights * kept, v_move)
        results["out_tangent"] = store(out_move).swapaxes(-2, -3)
        results["residual_tangent"] = _transposed(mean[..., 0])
    if d_out is None:
        return results

    d_out = head_major(d_out, ~empty)
    d_weights = store(store.matmul(d_out, _transposed(v))) * kept
    delta = (weights * d_weights).sum(-1, keepdims=True)
    if store.storage == np.float32:
        # The same sum in another order. The one above cancels its own error in a row with one key.
        delta = (d_out * results["out"].swapaxes(-2, -3)).sum(-1, keepdims=True)
    if d_residual is not None:
        delta -= np.where(empty, 0, _transposed(np.asarray(d_residual, dtype))[..., None])
    d_scores = store(weights * (d_weights - delta))
    if bias is not None:
        d_bias = sum_to_shape(d_scores, np.shape(bias))
        results["d_bias"] = d_bias.astype(bias.dtype).astype(dtype) if rounding else d_bias
    if sinks is not None:
        results["d_sinks"] = sum_to_shape(-sink_weight * delta, (len(sinks), 1, 1))[:, 0, 0]
    if logits_soft_cap is not None:
        d_scores = store(d_scores * (1 - squashed**2))

    def per_key(weights, rows):
        """Sums over the rows of all of a group's heads."""
        weights, rows = (
            x.reshape(*x.shape[:-3], key.shape[-2], group * x.shape[-2], x.shape[-1])
            for x in (weights, rows)
        )
        return store.matmul(_transposed(weights), rows).swapaxes(-2, -3)

    d_key, d_value = store(scale * per_key(d_scores, q)), store(per_key(weights * kept, d_out))
    if value_dim:
        d_key[..., :value_dim] = store(d_key[..., :value_dim] + d_value)
    return results | {
        "d_query": store(scale * store.matmul(d_scores, k)).swapaxes(-2, -3),
        "d_key": d_key,
        "d_value": d_value,
        "d_scale": (d_scores * products).sum(),
    }


def weights(form, **call):
    """What `return_weights=form` gives."""
    every = attention(**call)["weights"]
    if form != "selection":
        return every if form == "all" else _transposed(every.sum(-2))
    selection = call["selection"]
    lists, block, rows = (
        np.asarray(selection.indices),
        selection.block_size,
        selection.query_block_size,
    )
    sums = every.reshape(*every.shape[:-3], lists.shape[-2], -1, *every.shape[-2:]).sum(-3)
    for axis, size in ((-1, block), (-2, rows)):
        sums = np.add.reduceat(sums, np.arange(0, sums.shape[axis], size), axis)
    is_repeat = np.tril(lists[..., None] == lists[..., None, :], -1).any(-1)
    counts = (lists >= 0) & (lists < sums.shape[-1]) & ~is_repeat
    return counts * np.take_along_axis(sums.swapaxes(-2, -3), np.where(counts, lists, 0), -1)


def _top_terms(query, key, k, *, head_weights, scale, activation=None, block_size=1, **masks):
    """Each head's scaled products, and each list's best keys in rising order, or -1."""
    q, keys = (np.float64(x).swapaxes(-2, -3) for x in (query, key))
    (*batch, heads, queries, _), (lists, length, _) = q.shape, keys.shape[-3:]
    by_list = (*batch, lists, heads // lists, queries, length)
    with np.errstate(invalid="ignore"):
        products = np.einsum("...th,...sh->...ts", q, keys.repeat(heads // lists, -3))
        products = np.asarray(scale).item() * products
        active = np.maximum(products, 0) if activation else products
        terms = _transposed(np.float64(head_weights))[..., None] * active
        visible = visibility(terms.shape, **masks)
        scores = np.where(visible, terms, 0).reshape(by_list).sum(-3).swapaxes(-2, -3)
    visible = visible.reshape(by_list).any(-3).swapaxes(-2, -3)
    chosen = np.full((*scores.shape[:-1], k), -1)
    for row in np.ndindex(scores.shape[:-1]):
        own = np.flatnonzero(visible[row])
        own = own[np.lexsort((own, -scores[row][own], ~np.isnan(scores[row][own])))]
        best_of_blocks = own[np.sort(np.unique(own // block_size, return_index=True)[1])][:k]
        chosen[row][: len(best_of_blocks)] = np.sort(best_of_blocks)
    return products, active, scores, chosen


def top_keys(**call):
    """Takes `jax_sdpa.top_keys`'s arguments, with any mask as an array."""
    _, _, scores, chosen = _top_terms(**call)
    found = np.where(chosen < 0, -np.inf, np.take_along_axis(scores, chosen, -1))
    return found, chosen // call.get("block_size", 1)


def top_gradients(d_scores, **call):
    products, active, scores, chosen = _top_terms(**call)
    group = call["query"].shape[-2] // call["key"].shape[-2]
    is_pick = chosen[..., None] == np.arange(scores.shape[-1])
    dense = (is_pick * d_scores[..., None]).sum(-2).swapaxes(-2, -3).repeat(group, -3)
    slopes = dense * _transposed(call["head_weights"])[..., None] * call["scale"]
    slopes *= products > 0 if call.get("activation") else 1
    d_key = np.einsum("...nts,...tnh->...snh", slopes, np.float64(call["query"]))
    return {
        "query": np.einsum(
            "...nts,...snh->...tnh", slopes, np.float64(call["key"]).repeat(group, -2)
        ),
        "key": d_key.reshape(*d_key.shape[:-2], -1, group, d_key.shape[-1]).sum(-2),
        "head_weights": _transposed((dense * active).sum(-1)),
    }


def sum_to_shape(x, shape):
    """The transpose of broadcasting `shape` to `x`'s."""
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return x.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def _transposed(x):
    return x.swapaxes(-1, -2)


def _per_example(x):
    return np.asarray(x, np.int64)[..., None, None, None]


def _real(lengths, size):
    """Bool, broadcasting to [*b, heads, size, channels]: what is not padding."""
    return np.True_ if lengths is None else np.arange(size)[:, None] < _per_example(lengths)
