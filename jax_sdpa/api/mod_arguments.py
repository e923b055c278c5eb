"""Checks and converts the arguments of the ready-made mods' factories."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sdpa.api import checks
from jax_sdpa.api.checks import INT32, describe
from jax_sdpa.core.operands import Shaped


def static_int(name: str, x: Any, least: int) -> int:
    """A Python int, since NumPy's wrap round. It saturates: int32 holds every position."""
    number = checks.number(name, x)
    if not isinstance(number, numbers.Integral):
        raise TypeError(f"{name} must be an int, got {x!r}")
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    return min(int(number), INT32.max)


def size(name: str, x: Any) -> Any:
    """A positive int, which may be traced."""
    return counts(name, x, (0,), "[]") if checks.is_on_device(x) else static_int(name, x, 1)


def bound(name: str, x: Any) -> Any:
    """A window's bound: any real number, which may be traced."""
    if not checks.is_on_device(x):
        return checks.number(name, x)
    x = with_rank(name, x, (0,), "[]")
    return checks.to_int32(x) if jnp.issubdtype(x.dtype, jnp.integer) else x


def with_rank(name: str, x: Any, ranks: tuple[int, ...], meaning: str) -> Shaped:
    x = checks.reals(name, x)
    if x.ndim not in ranks:
        raise ValueError(f"{name} must have the shape {meaning}, got {describe(x)}")
    return x


def counts(name: str, x: Any, ranks: tuple[int, ...], meaning: str) -> Shaped:
    """Saturated to int32. What is on the host stays there, where it can be checked."""
    x = with_rank(name, x, ranks, meaning)
    return checks.to_int32(x) if jnp.issubdtype(x.dtype, jnp.integer) else x.astype(np.int32)


def labels(name: str, x: Any, ranks: tuple[int, ...], meaning: str) -> jax.Array:
    """Ids or positions, as int32 if that is known to keep them apart."""
    x = with_rank(name, x, ranks, meaning)
    if checks.is_on_device(x):
        return x.astype(jnp.int32) if np.can_cast(x.dtype, np.int32) else x
    if (lost := x[(x < INT32.min) | (x > INT32.max) | (x != np.floor(x))]).size:
        raise ValueError(f"{name} must hold ints that fit int32, but holds {lost[0]}")
    return jnp.asarray(x.astype(np.int32))
