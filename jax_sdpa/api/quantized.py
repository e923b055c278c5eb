"""Eight-bit queries, keys and values, and their scales."""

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
from jax_sdpa.core.operands import Shaped

EIGHT_BIT = ("float8_e4m3fn", "float8_e5m2", "int8")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A pytree that stands for `values * scale`.

    Attributes:
      values: float8_e4m3fn, float8_e5m2 or int8.
      scale: float32. It broadcasts to `values`, and has size 1 on the last axis.
    """

    values: Any
    scale: Any


def quantize(
    x: ArrayLike, dtype: DTypeLike = jnp.float8_e4m3fn, axis: int | Sequence[int] | None = -1
) -> Quantized:
    """Rounds `x` to eight bits, scaled so that its largest finite magnitude is the dtype's.

    NaN and infinities become NaN. int8 has none, so there their scale does, and with it all that
    shares that scale.

    Args:
      x: Floats.
      dtype: float8_e4m3fn, float8_e5m2 or int8.
      axis: The axes that share a scale, or None for all. The last must be among them.
    """
    x, dtype = jnp.asarray(checks.floats("x", x)), jnp.dtype(dtype)
    if dtype.name not in EIGHT_BIT:
        raise TypeError(f"dtype must be one of {EIGHT_BIT}, got {dtype.name}")
    if axis is not None and not all(isinstance(i, numbers.Integral) for i in np.ravel(axis)):
        raise TypeError(f"axis must be an int, a sequence of ints or None, got {axis!r}")
    axes = np.lib.array_utils.normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if x.ndim - 1 not in axes:
        raise ValueError(
            f"axis must include the last axis, since a vector has one scale, got {axis!r} for "
            f"x {describe(x)}"
        )
    is_integer = dtype == jnp.int8
    most = 127.0 if is_integer else float(jnp.finfo(dtype).max)
    x = x.astype(jnp.float32)
    largest = jnp.max(abs(x), axes, keepdims=True, initial=0, where=jnp.isfinite(x))
    # A subnormal scale would be flushed to zero.
    scale = jnp.where(largest == 0, 1, jnp.maximum(largest / most, jnp.finfo(jnp.float32).tiny))
    values, is_finite = jnp.clip(x / scale, -most, most), jnp.isfinite(x)
    if not is_integer:
        return Quantized(jnp.where(is_finite, values, jnp.nan).astype(dtype), scale)
    scale = jnp.where(is_finite.all(axes, keepdims=True), scale, jnp.nan)
    return Quantized(jnp.round(values).astype(dtype), scale)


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
    meaning = "its values' shape with 1 on the last axis"
    return values, checks.broadcasts(f"{name}.scale", scale, (*values.shape[:-1], 1), meaning)


def check_dtypes(**named: Any) -> tuple[list[Shaped], dict[str, Shaped]]:
    """The queries, keys and values as arrays whose dtypes go together, and the scale operands."""
    arrays, scales = zip(*(check_vectors(name, x) for name, x in named.items()), strict=True)
    (query, key, value), (_, key_name, value_name) = arrays, named
    wanted, found = checks.dtype_of(query), checks.dtype_of(key)
    if wanted.name in EIGHT_BIT and not wanted == found == jnp.float8_e4m3fn:
        raise TypeError(
            f"an eight-bit query must be float8_e4m3fn, as must {key_name} then, got query "
            f"{describe(query)} and {key_name} {describe(key)}"
        )
    if found != wanted and found.name not in EIGHT_BIT:
        raise TypeError(f"{key_name} must have query's dtype {query.dtype}, got {describe(key)}")
    if checks.dtype_of(value) != found:
        whose = "query" if found == wanted else key_name
        raise TypeError(
            f"{value_name} must have {whose}'s dtype {key.dtype}, got {describe(value)}"
        )
    return list(arrays), dict(zip(("query_scale", "key_scale", "value_scale"), scales, strict=True))
