"""Eight-bit queries, keys and values, their scales, and which dtypes go together."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_sdpa.api import checks
from jax_sdpa.api.checks import describe
from jax_sdpa.core import scales
from jax_sdpa.core.operands import Shaped

EIGHT_BIT = ("float8_e4m3fn", "float8_e5m2", "int8")
_SCALE_DTYPES = ("float32", scales.EXPONENT)
_LEAST_BLOCK = 32  # columns


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A pytree that stands for `values * scale`.

    Attributes:
      values: float8_e4m3fn, float8_e5m2 or int8.
      scale: float32 or float8_e8m0fnu. Its last axis has size 1, or an entry for each block of 32
        or more columns. On its other axes it broadcasts to `values`.
    """

    values: Any
    scale: Any


def quantize(
    x: ArrayLike,
    dtype: DTypeLike = jnp.float8_e4m3fn,
    axis: int | Sequence[int] | None = -1,
    *,
    block_size: int | None = None,
    scale_dtype: DTypeLike = jnp.float32,
) -> Quantized:
    """Rounds `x` to eight bits, scaled so that its largest finite magnitude is the dtype's.

    NaN and infinities become NaN. int8 has none, so there their scale does, and with it all that
    shares that scale.

    Args:
      x: Floats.
      dtype: float8_e4m3fn, float8_e5m2 or int8.
      axis: The axes that share a scale, or None for all. The last must be among them.
      block_size: How many columns share a scale, if not all: 32 or more, and a divisor of their
        number.
      scale_dtype: float32, or float8_e8m0fnu, to whose powers of two the scales are rounded up.
        With blocks of 32, that is MXFP8.
    """
    x, dtype = jnp.asarray(checks.floats("x", x)), jnp.dtype(dtype)
    if dtype.name not in EIGHT_BIT:
        raise TypeError(f"dtype must be one of {EIGHT_BIT}, got {dtype.name}")
    if axis is not None and not all(isinstance(i, numbers.Integral) for i in np.ravel(axis)):
        raise TypeError(f"axis must be an int, a sequence of ints or None, got {axis!r}")
    axes = np.lib.array_utils.normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if x.ndim - 1 not in axes:
        raise ValueError(
            "axis must include the last axis, since a block of columns has one scale, got "
            f"{axis!r} for x {describe(x)}"
        )
    if (scale_dtype := jnp.dtype(scale_dtype)).name not in _SCALE_DTYPES:
        raise TypeError(f"scale_dtype must be one of {_SCALE_DTYPES}, got {scale_dtype.name}")
    if block_size is None:
        return _quantize(x, dtype, axes, scale_dtype)
    if isinstance(block_size, bool) or not isinstance(block_size, numbers.Integral):
        raise TypeError(f"block_size must be an int or None, got {block_size!r}")
    if block_size < _LEAST_BLOCK or x.shape[-1] % block_size:
        raise ValueError(
            f"block_size must be at least {_LEAST_BLOCK} and divide the last axis, got "
            f"{block_size} for x {describe(x)}"
        )
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // block_size, block_size)
    found = _quantize(blocks, dtype, tuple(i + (i == x.ndim - 1) for i in axes), scale_dtype)
    return Quantized(found.values.reshape(x.shape), found.scale[..., 0])


def _quantize(x: jax.Array, dtype: Any, axes: tuple[int, ...], scale_dtype: Any) -> Quantized:
    is_integer = dtype == jnp.int8
    most = 127.0 if is_integer else float(jnp.finfo(dtype).max)
    x = x.astype(jnp.float32)
    largest = jnp.max(abs(x), axes, keepdims=True, initial=0, where=jnp.isfinite(x))
    # A subnormal scale would be flushed to zero.
    scale = jnp.where(largest == 0, 1, jnp.maximum(largest / most, jnp.finfo(jnp.float32).tiny))
    if scale_dtype.name == scales.EXPONENT:  # any bit of the mantissa carries into the exponent
        bits = jax.lax.bitcast_convert_type(scale, jnp.int32) + (2**23 - 1)
        scale = jax.lax.bitcast_convert_type(bits & -(2**23), jnp.float32)
    values, is_finite = jnp.clip(x / scale, -most, most), jnp.isfinite(x)
    if is_integer:
        values = jnp.round(values)
        scale = jnp.where(is_finite.all(axes, keepdims=True), scale, jnp.nan)
    else:
        values = jnp.where(is_finite, values, jnp.nan)
    return Quantized(values.astype(dtype), scale.astype(scale_dtype))


def check_vectors(name: str, x: Any) -> tuple[Shaped, Shaped]:
    """Queries, keys or values in any accepted form, as their array and their scale or None."""
    if hasattr(x, "qvalue") and hasattr(x, "scale"):  # a qwix.QArray
        if getattr(x, "zero_point", None) is not None:
            raise ValueError(f"{name} has a zero point, and only symmetric quantisation is taken")
        x = Quantized(x.qvalue, x.scale)
    if not isinstance(x, Quantized):
        x = checks.array(name, x)
        if x.dtype == np.int8:
            raise TypeError(f"{name} has dtype int8 and no scale: pass a jax_sdpa.Quantized")
        return (x if x.dtype.name in EIGHT_BIT else checks.floats(name, x)), None
    values, scale = checks.array(f"{name}.values", x.values), checks.reals(f"{name}.scale", x.scale)
    if values.dtype.name not in EIGHT_BIT:
        raise TypeError(
            f"{name}.values must have one of the dtypes {EIGHT_BIT}, got {describe(values)}"
        )
    *rows, columns = values.shape or (1,)
    blocks = scale.shape[-1] if scale.shape else 1
    if blocks != 1 and (not blocks or columns % blocks or columns // blocks < _LEAST_BLOCK):
        raise ValueError(
            f"{name}.scale must have 1 on its last axis, or an entry for each block of "
            f"{_LEAST_BLOCK} or more of the {columns} columns, got {describe(scale)}"
        )
    if blocks > 1 and len(scale.shape) < len(values.shape) and [blocks] == rows[-1:]:
        raise ValueError(
            f"{name}.scale must have as many axes as its values, got {describe(scale)}, whose last "
            f"could count heads or blocks of columns. One for each head is [{blocks}, 1]."
        )
    meaning = f"its values' shape with {blocks} on the last axis"
    return values, checks.broadcasts(f"{name}.scale", scale, (*rows, blocks), meaning)


def check_dtypes(**named: Any) -> tuple[list[Shaped], dict[str, Shaped]]:
    """The queries, keys and values as arrays whose dtypes go together, and the scale operands."""
    arrays, factors = zip(*(check_vectors(name, x) for name, x in named.items()), strict=True)
    (query, key, value), (_, key_name, value_name) = arrays, named
    wanted, found = checks.dtype_of(query), checks.dtype_of(key)
    if wanted.name in EIGHT_BIT and not wanted == found == jnp.float8_e4m3fn:
        raise TypeError(
            f"an eight-bit query must be float8_e4m3fn, as must {key_name} then, got query "
            f"{describe(query)} and {key_name} {describe(key)}"
        )
    is_half_cache = wanted == jnp.float32 and found.name in ("bfloat16", "float16")
    if found != wanted and found.name not in EIGHT_BIT and not is_half_cache:
        raise TypeError(f"{key_name} must have query's dtype {query.dtype}, got {describe(key)}")
    if checks.dtype_of(value) != found:
        whose = "query" if found == wanted else key_name
        raise TypeError(
            f"{value_name} must have {whose}'s dtype {key.dtype}, got {describe(value)}"
        )
    return list(arrays), dict(
        zip(("query_scale", "key_scale", "value_scale"), factors, strict=True)
    )
