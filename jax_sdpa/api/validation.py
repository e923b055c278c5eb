"""Checks a call's arguments against each other and sorts them into static and traced ones."""

import dataclasses
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sdpa import trace
from jax_sdpa.api import array_scale, checks, mod_calls, quantized, xla_flags
from jax_sdpa.api import selection as selections
from jax_sdpa.api.arguments import Arguments, batch_rank_of, padded_shape
from jax_sdpa.api.checks import describe
from jax_sdpa.core.config import Config
from jax_sdpa.core.operands import Operands, Shaped
from jax_sdpa.core.problem import FAR, Problem, Sizes, accumulator_dtype

_IMPLEMENTATIONS = {None: None, "cuda": "cuda", "cudnn": "cuda", "xla": "xla"}
_LAYOUTS = ("BTN", "BNT", "TBN", "TNB", "NBT", "NTB")
# The values of jax_default_matmul_precision that TF32 satisfies.
_REDUCED_PRECISIONS = (
    *(None, "default", "high", "bfloat16", "tensorfloat32", "TF32_TF32_F32"),
    *("BF16_BF16_F32", "BF16_BF16_BF16", "F16_F16_F32", "F16_F16_F16"),
    *("ANY_F8_ANY_F8_F32", "ANY_F8_ANY_F8_F32_FAST_ACCUM"),
    *("ANY_F8_ANY_F8_ANY", "ANY_F8_ANY_F8_ANY_FAST_ACCUM"),
)


def check_call(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: Any = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: Any = None,
    implementation: Any = None,
    return_residual: Any = False,
    query_offset: Any = 0,
    segment_ids: Any = None,
    logits_soft_cap: Any = None,
    sinks: Any = None,
    dropout_rate: Any = 0.0,
    dropout_key: Any = None,
    residual_layout: Any = "BTN",
    residual_out: Any = None,
    residual_start: Any = None,
    config: Any = None,
    return_max_logits: Any = False,
    score_mod: Any = None,
    mask_mod: Any = None,
    selection: Any = None,
    value_dim: Any = None,
    return_weights: Any = None,
    arrangement: mod_calls.Arrangement | None = None,
) -> tuple[Problem, Arguments]:
    """Takes `attention`'s arguments, or ShapeDtypeStructs in place of its arrays."""
    is_latent = value is None
    (query, key, value), scales = quantized.check_dtypes(
        query=query, key=key, value=key if is_latent else value
    )
    value_dim = check_value_dim(value_dim, is_latent, value, ("key", "value"))
    sizes = dataclasses.replace(_check_shapes(query, key, value), value_dim=value_dim)
    wide = jnp.finfo(accumulator_dtype(checks.dtype_of(query)))
    scale, factors = array_scale.split(scale)
    static_scale, scale = _check_scale(scale, sizes.head_dim, wide)
    static_offset, query_offset = _check_offset(query_offset, sizes)
    left, right, traced_window = _check_window(local_window_size)
    if checks.flag("is_causal", is_causal):
        right = min(right, 0)
    query_segments, key_segments = _check_segments(segment_ids, sizes)
    arrangement = arrangement or mod_calls.Arrangement()
    scores = (*sizes.batch, sizes.heads, sizes.queries, sizes.keys * arrangement.shards)
    indices, of_selection = selections.check(selection, sizes, arrangement.shards)
    arrays = Operands(
        query,
        key,
        None if is_latent else value,
        bias=None if bias is None else _check_pairwise("bias", checks.reals("bias", bias), scores),
        mask=_check_mask(mask, scores),
        scale=scale,
        query_offset=query_offset,
        query_lengths=_check_lengths("query_seq_lengths", query_seq_lengths, sizes),
        key_lengths=_check_lengths("key_value_seq_lengths", key_value_seq_lengths, sizes),
        query_segments=query_segments,
        key_segments=key_segments,
        sinks=_check_sinks(sinks, sizes),
        selection=indices,
        **scales,
    )
    call = mod_calls.Call(extent := mod_calls.Extent(sizes, static_offset, arrays, arrangement))
    if factors is not None:
        cap = _check_soft_cap(logits_soft_cap, wide)
        score_mod = array_scale.as_score_mod(factors, cap, score_mod, extent, wide.dtype)
        arrays, logits_soft_cap = arrays._replace(bias=None), None
    score_program, of_score = (
        (None, ()) if score_mod is None else trace.score_mod(call.watch(score_mod), wide.dtype)
    )
    mask_program, of_mask = (None, ()) if mask_mod is None else trace.mask_mod(call.watch(mask_mod))
    call.check_draft(has_window=left < FAR or right < 0 or traced_window is not None)
    if any(x and "q" in x.uses for x in (score_program, mask_program)):
        rows = sizes.queries if isinstance(sizes.queries, int) else 1
        if not -checks.INT32.max <= static_offset <= checks.INT32.max - max(rows - 1, 0):
            raise ValueError(
                f"query_offset must fit q_idx, an int32, in all {rows} rows, got {static_offset}"
            )
    elif left == right == math.inf and traced_window is None:
        static_offset, query_offset = 0, None
    # How far from key 0 a query or a key can be.
    horizon = FAR + (abs(static_offset) if query_offset is None else 2**31)
    dropout_rate, dropout_key = _check_dropout(dropout_rate, dropout_key)
    if not isinstance(residual_layout, str) or residual_layout not in _LAYOUTS:
        raise ValueError(f"residual_layout must be one of {_LAYOUTS}, got {residual_layout!r}")
    if not checks.flag("return_residual", return_residual) and residual_out is not None:
        raise ValueError("residual_out is returned as the residual: pass return_residual=True")
    residual_out, residual_start = _check_residual_out(
        residual_out, residual_start, residual_layout, query
    )
    problem = Problem(
        scale=static_scale,
        window_left=_bound(left, horizon),
        window_right=_bound(right, horizon),
        query_offset=static_offset,
        soft_cap=_check_soft_cap(logits_soft_cap, wide),
        dropout_rate=dropout_rate,
        residual_layout=residual_layout,
        residual_start=residual_start,
        full_precision=checks.dtype_of(query) == np.float32
        and jax.config.values["jax_default_matmul_precision"] not in _REDUCED_PRECISIONS,
        implementation=_check_implementation(implementation),
        config=_check_config(config),
        max_logits=checks.flag("return_max_logits", return_max_logits),
        score_mod=score_program,
        mask_mod=mask_program,
        value_columns=(0, value_dim) if is_latent else None,
        weights=selections.check_weights(return_weights, selection),
        **of_selection,
    )
    arrays = arrays._replace(query_offset=query_offset, residual_out=residual_out)
    if sum(x.size for x in (*of_score, *of_mask)) > checks.INT32.max:
        raise ValueError("score_mod and mask_mod may read at most 2**31 - 1 elements between them")
    return problem, Arguments(arrays, traced_window, dropout_key, (*of_score, *of_mask))


def check_heads(query: Shaped, key: Shaped, key_name: str) -> None:
    """Checks the last two axes of the queries and keys."""
    heads, head_dim = padded_shape(query, 2)[-2:]
    key_heads, key_dim = padded_shape(key, 2)[-2:]
    given = f"query {describe(query)} and {key_name} {describe(key)}"
    if key_dim != head_dim:
        raise ValueError(f"{key_name} must have query's head dim (the last axis), got {given}")
    if heads % key_heads if key_heads else heads:
        raise ValueError(
            f"query's heads ({heads}) must be a multiple of {key_name}'s ({key_heads}), got "
            f"{given}. The axes are [batch, sequence, heads, head dim]."
        )


def check_value_dim(value_dim: Any, is_latent: bool, values: Shaped, names: tuple[str, str]) -> int:
    """V. In a latent call, `values` are the keys. `names` are those of the two arguments."""
    (key_name, value_name), columns = names, padded_shape(values, 1)[-1]
    if not is_latent:
        if value_dim is not None:
            raise ValueError(f"value_dim takes the values from the keys: pass {value_name}=None")
        return columns
    if isinstance(value_dim, bool) or not isinstance(value_dim, numbers.Integral):
        raise TypeError(
            f"{value_name}=None needs a static int value_dim, got {describe(value_dim)}"
        )
    if not 0 < int(value_dim) <= columns:
        raise ValueError(
            f"value_dim must be from 1 to {key_name}'s last axis, {columns}, got {value_dim}"
        )
    return int(value_dim)


def _check_shapes(query: Shaped, key: Shaped, value: Shaped) -> Sizes:
    rank = batch_rank_of(query, key, value) + 3
    *batch, queries, heads, head_dim = padded_shape(query, rank)
    *key_batch, keys, key_heads, _ = padded_shape(key, rank)
    # Like jax.nn, a call with one batch axis may leave out leading axes of size 1.
    if key_batch != batch or (rank > 4 and len(query.shape) != len(key.shape)):
        raise ValueError(
            f"key must have query's batch axes, got query {describe(query)} and key {describe(key)}"
        )
    check_heads(query, key, "key")
    *leading, value_dim = padded_shape(value, rank)
    if leading != [*batch, keys, key_heads]:
        raise ValueError(
            "value must have key's shape on all axes but the last, got "
            f"key {describe(key)} and value {describe(value)}"
        )
    for name, x, count, what, most in (
        ("query", query, math.prod(batch), "batch entries", checks.INT32.max),
        ("query", query, queries, "tokens", FAR),
        ("key", key, keys, "tokens", FAR),
    ):
        if isinstance(count, int) and count > most:
            raise ValueError(f"{name} may have at most {most} {what}, got {describe(x)}")
    return Sizes(tuple(batch), queries, keys, heads, key_heads, head_dim, value_dim)


def _check_scale(scale: Any, head_dim: int, limits: Any) -> tuple[float | None, Shaped]:
    if scale is None:
        return 1 / math.sqrt(max(head_dim, 1)), None
    if not checks.is_on_device(scale):
        static = checks.number("scale", scale)
        if abs(static) > float(limits.max):
            raise ValueError(f"scale must be finite in {limits.dtype}, got {static}")
        return float(static), None
    return None, scale


def _check_offset(offset: Any, sizes: Sizes) -> tuple[int, Shaped]:
    if isinstance(offset, numbers.Integral):
        return int(offset), None
    return 0, checks.counts("query_offset", offset, (sizes.batch, ()), "[] or [B]")


def _check_window(window: Any) -> tuple[float, float, tuple[Shaped, Shaped] | None]:
    """The static left and right bounds, and the traced ones if there are any."""
    name = "local_window_size"
    if window is None:
        return math.inf, math.inf, None
    if isinstance(window, numbers.Integral) or getattr(window, "shape", None) == ():
        window = (window, window)
    if isinstance(window, str) or not hasattr(window, "__len__") or len(window) != 2:
        raise TypeError(f"{name} must be an int or a pair (left, right), got {describe(window)}")

    def sort(bound: Any) -> tuple[float, Shaped]:
        if isinstance(bound, jax.core.Tracer | jax.ShapeDtypeStruct):
            return math.inf, checks.broadcasts(name, checks.reals(name, bound), (), "[]")
        return checks.number(name, bound), None

    (left, traced_left), (right, traced_right) = map(sort, window)
    is_static = traced_left is None and traced_right is None
    return left, right, None if is_static else (traced_left, traced_right)


def _bound(reach: float, horizon: int) -> int | None:
    return None if reach >= horizon else math.floor(max(reach, -horizon - 1))


def _check_pairwise(name: str, x: Shaped, scores: tuple[int, ...]) -> Shaped:
    return checks.broadcasts(name, x, scores, "[B, N, T, S]")


def _check_mask(mask: Any, scores: tuple[int, ...]) -> Shaped:
    if mask is None:
        return None
    mask = checks.array("mask", mask)
    if mask.dtype != bool:
        raise TypeError(
            f"mask must have dtype bool, got {describe(mask)}. Pass an additive mask as bias."
        )
    return _check_pairwise("mask", mask, scores)


def _check_lengths(name: str, lengths: Any, sizes: Sizes) -> Shaped:
    if lengths is None:
        return None
    lengths = checks.array(name, lengths)
    lengths = checks.counts(name, lengths, [lengths.shape], "[B]")
    return checks.broadcasts(name, lengths, sizes.batch, "[B]")


def _check_segments(segment_ids: Any, sizes: Sizes) -> tuple[Shaped, Shaped]:
    if segment_ids is None:
        return None, None

    def check(name: str, ids: Any, length: int, meaning: str) -> Shaped:
        ids = checks.broadcasts(name, checks.array(name, ids), (*sizes.batch, length), meaning)
        return checks.integers(name, ids, [(*ids.shape[:-1], length)], meaning)

    if _is_pair_of_arrays(segment_ids):
        pair = [
            check("segment_ids[0]", segment_ids[0], sizes.queries, "[B, T]"),
            check("segment_ids[1]", segment_ids[1], sizes.keys, "[B, S]"),
        ]
    elif sizes.queries != sizes.keys:
        raise ValueError(
            f"segment_ids must be a pair ([B, T], [B, S]) when T ({sizes.queries}) and "
            f"S ({sizes.keys}) differ, got {describe(segment_ids)}"
        )
    else:
        pair = [check("segment_ids", segment_ids, sizes.queries, "[B, T]")] * 2
    query_ids, key_ids = _renumber_wide_ids(pair)
    return query_ids, key_ids


def _is_pair_of_arrays(x: Any) -> bool:
    # A nested list with two rows is one [2, T] array.
    if isinstance(x, list):
        return len(x) == 2 and all(getattr(part, "ndim", 0) > 0 for part in x)
    return isinstance(x, tuple) and len(x) == 2 and not isinstance(x[0], numbers.Integral)


def _renumber_wide_ids(pair: list[Shaped]) -> list[Shaped]:
    """Keeps 64-bit NumPy ids apart, which JAX would narrow to their low halves."""
    on_host = [x for x in pair if not checks.is_on_device(x)]
    if all(np.array_equal(x, x.astype(checks.dtype_of(x))) for x in on_host):
        return pair
    if len(on_host) == 1:
        raise ValueError(
            "segment_ids has values beyond 32 bits in a NumPy array, beside a JAX array: "
            "pass both as NumPy arrays"
        )
    pair = [x.astype(np.int64) for x in pair]
    known = np.union1d(*pair)
    return [np.searchsorted(known, x).astype(np.int32) for x in pair]


def _check_soft_cap(cap: Any, limits: Any) -> float | None:
    if cap is None:
        return None
    cap = checks.number("logits_soft_cap", cap)
    if not 0 < cap <= float(limits.max):
        raise ValueError(
            f"logits_soft_cap must be positive and finite in {limits.dtype}, or None, got {cap}"
        )
    # Dividing by a cap beyond these bounds underflows or overflows. In float32 the upper one
    # changes no score below 10^26, and under the lower one all weights are equal.
    highest, lowest = 2.0 ** (limits.maxexp - 28), 2.0 ** (limits.minexp // 2)
    return None if cap > highest else max(float(cap), lowest)


def _check_sinks(sinks: Any, sizes: Sizes) -> Shaped:
    if sinks is None:
        return None
    sinks = checks.floats("sinks", sinks)
    if tuple(sinks.shape) != (sizes.heads,):
        raise ValueError(f"sinks must have shape [N] = [{sizes.heads}], got {describe(sinks)}")
    return sinks


def _check_dropout(rate: Any, key: Any) -> tuple[float, Shaped]:
    rate = float(checks.number("dropout_rate", rate))
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_rate must be at least 0 and below 1, got {rate}")
    if key is None:
        if rate:
            raise ValueError(f"dropout_rate={rate} needs a dropout_key, got None")
        return 0.0, None
    dtype: Any = getattr(key, "dtype", object)
    is_typed = jnp.issubdtype(dtype, jax.dtypes.prng_key) and key.shape == ()
    if not is_typed and not (dtype == np.uint32 and key.shape in ((2,), (4,))):
        raise TypeError(f"dropout_key must be a single key from jax.random, got {describe(key)}")
    return (rate, key) if rate else (0.0, None)


def _check_residual_out(
    buffer: Any, start: Any, layout: str, query: Shaped
) -> tuple[Shaped, tuple[int, ...] | None]:
    """The buffer, and the residual's corner in it once absent axes are put in."""
    if buffer is None:
        if start is not None:
            raise ValueError(f"residual_start={start!r} needs a residual_out, got None")
        return None, None
    buffer = checks.array("residual_out", buffer)
    if checks.dtype_of(buffer) != np.float32:
        raise TypeError(f"residual_out must have dtype float32, got {describe(buffer)}")
    if len(query.shape) < 3:
        raise ValueError(f"residual_out needs a query with axes [T, N, H], got {describe(query)}")
    *batch, queries, heads, _ = query.shape
    axes = {"B": batch, "T": [queries], "N": [heads]}
    shape = [size for letter in layout for size in axes[letter]]
    start = (0,) * len(shape) if start is None else start
    if not isinstance(start, tuple | list) or not all(
        isinstance(index, numbers.Integral) for index in start
    ):
        raise TypeError(f"residual_start must be a tuple of static ints, got {describe(start)}")
    if len(start) != len(shape) or min(start) < 0:
        raise ValueError(
            f"residual_start must hold {len(shape)} ints of at least 0, in {layout} order, "
            f"got {start}"
        )
    needed = [int(index) + size for index, size in zip(start, shape, strict=True)]
    if len(buffer.shape) != len(needed) or np.less(buffer.shape, needed).any():
        raise ValueError(
            f"residual_out must have shape {needed} or larger, to hold the {layout} residual "
            f"{shape} at residual_start={tuple(start)}, got {describe(buffer)}"
        )
    corner = [int(index) for index in start]
    if not batch:
        corner.insert(layout.index("B"), 0)
    return buffer, tuple(corner)


def _check_implementation(implementation: Any) -> str | None:
    if not isinstance(implementation, str | None) or implementation not in _IMPLEMENTATIONS:
        raise ValueError(
            f"implementation must be one of {tuple(_IMPLEMENTATIONS)}, got {implementation!r}"
        )
    return _IMPLEMENTATIONS[implementation]


def _check_config(config: Any) -> Config:
    if not isinstance(config, Config | None):
        raise TypeError(f"config must be a jax_sdpa.Config or None, got {config!r}")
    config = config or Config()
    if xla_flags.ask_for_determinism():
        return dataclasses.replace(config, deterministic=True)
    return config
