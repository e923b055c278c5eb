"""Checks of single arguments. Every error names the argument, what came and what was expected."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sdpa.core.operands import Shaped

INT32 = np.iinfo(np.int32)
FLOATS = ("bfloat16", "float16", "float32", "float64")


def is_on_device(x: Any) -> bool:
    """Whether `x` is, or stands for, an array whose value Python must not wait for."""
    return isinstance(x, jax.Array | jax.ShapeDtypeStruct)


def describe(x: Any) -> str:
    if hasattr(x, "shape") and hasattr(x, "dtype"):
        return f"{x.dtype}{list(x.shape)}"
    return repr(x)


def array(name: str, x: Any) -> Shaped:
    """`x` as something with a shape and a dtype. Nothing moves to the device."""
    if is_on_device(x):
        return x
    if hasattr(x, "__jax_array__"):
        return x.__jax_array__()
    if isinstance(x, list | tuple):
        shapes = dict.fromkeys(str(list(part.shape)) for part in x if hasattr(part, "shape"))
        if len(shapes) > 1:
            raise TypeError(
                f"{name} must be one array, got a {type(x).__name__} of arrays with the shapes "
                f"{' and '.join(shapes)}, which do not stack: combine them first"
            )
    try:
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)):
            return jnp.asarray(x)
        host = np.asarray(x)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, got {type(x).__name__}: {error}") from None
    if host.dtype != bool and not jnp.issubdtype(host.dtype, jnp.number):
        raise TypeError(f"{name} must be an array of numbers, got {describe(x)}")
    return host


def dtype_of(x: Shaped) -> np.dtype:
    """The dtype that `x` has inside JAX, where 64-bit types are usually narrowed."""
    return np.dtype(jax.dtypes.canonicalize_dtype(x.dtype))


def floats(name: str, x: Any) -> Shaped:
    x = array(name, x)
    if x.dtype.name not in FLOATS:
        raise TypeError(f"{name} must have one of the dtypes {FLOATS}, got {describe(x)}")
    return x


def reals(name: str, x: Any) -> Shaped:
    x = array(name, x)
    if not any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise TypeError(f"{name} must be real, got {describe(x)}")
    return x


def integers(name: str, x: Any, shapes: Sequence[tuple[int, ...]], meaning: str) -> Shaped:
    """An integer array with one of `shapes`, the first of which `meaning` explains."""
    x = array(name, x)
    if not jnp.issubdtype(x.dtype, jnp.integer) and 0 not in x.shape:
        raise TypeError(f"{name} must have an integer dtype, got {describe(x)}")
    if tuple(x.shape) not in shapes:
        raise ValueError(f"{name} must have shape {meaning} = {list(shapes[0])}, got {describe(x)}")
    return x


def to_int32(x: Shaped) -> Shaped:
    """Saturates rather than wraps, so that a huge length stays an over-long one."""
    limits = jnp.iinfo(x.dtype)
    return x.clip(max(limits.min, INT32.min), min(limits.max, INT32.max)).astype(np.int32)


def replicated(x: jax.Array) -> jax.Array:
    """For a table that a mod reads: indexing refuses an array that Explicit axes split."""
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def counts(name: str, x: Any, shapes: Sequence[tuple[int, ...]], meaning: str) -> Shaped:
    """Like `integers`, for lengths, offsets and page numbers, which may be clamped."""
    x = integers(name, x, shapes, meaning)
    if is_on_device(x):
        return x
    # JAX would wrap 64-bit values on their way to the device.
    return to_int32(x) if x.size else x.astype(np.int32)


def flag(name: str, x: Any) -> bool:
    if isinstance(x, jax.core.Tracer):
        raise TypeError(f"{name} must be known while tracing, got a traced {describe(x)}")
    if x is not None and (isinstance(x, str | list | tuple) or np.size(x) != 1):
        raise TypeError(f"{name} must be a bool, got {describe(x)}")
    return bool(x)


def number(name: str, x: Any) -> float:
    """A real number that is known while tracing."""
    if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
        raise TypeError(f"{name} must be known while tracing, got a traced {describe(x)}")
    if not isinstance(x, numbers.Real):
        x = reals(name, x)
        if x.size != 1:
            raise ValueError(f"{name} must be a single number, got {describe(x)}")
        x = x.item()
    if isinstance(x, np.generic):
        x = x.item()  # NumPy's own arithmetic would wrap
    if x != x:
        raise ValueError(f"{name} must be a number, got nan")
    return x


def can_broadcast(own: Sequence[int], shape: Sequence[int]) -> bool:
    return len(own) <= len(shape) and all(
        size in (1, full) for size, full in zip(own[::-1], shape[::-1], strict=False)
    )


def broadcasts(name: str, x: Shaped, shape: tuple[int, ...], meaning: str) -> Shaped:
    if not can_broadcast(x.shape, shape):
        raise ValueError(f"{name} must broadcast to {meaning} = {list(shape)}, got {describe(x)}")
    return x
