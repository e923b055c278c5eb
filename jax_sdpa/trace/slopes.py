"""Gives a value a derivative that is not its own, in JAX.

This is a primitive, and not a `custom_jvp`, because JAX drops such a rule inside a `scan` when it
differentiates in reverse. Second derivatives through a program's loops would then be wrong.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir


def custom_slope(y: Any, x: Any, slope: Any) -> jax.Array:
    """`y`, with `slope * dx` added to its derivative."""
    return _custom_slope_p.bind(*jnp.broadcast_arrays(y, x, slope))


def replaced(near: Any, exact: Any) -> jax.Array:
    """`exact`, with the derivative of `near`."""
    return custom_slope(jax.lax.stop_gradient(exact), near, jnp.ones_like(near))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, Any]:
    dy, dx, _ = tangents
    if not isinstance(dx, ad.Zero):
        dy = primals[2] * dx if isinstance(dy, ad.Zero) else dy + primals[2] * dx
    return custom_slope(*primals), dy


def _batched(_: Any, operands: Sequence[Any], axes: Sequence[int | None]) -> tuple[Any, int | None]:
    if all(n is None for n in axes):
        return custom_slope(*operands), None
    pairs = zip(operands, axes, strict=True)
    return custom_slope(*(x[None] if n is None else jnp.moveaxis(x, n, 0) for x, n in pairs)), 0


_custom_slope_p = core.Primitive("jax_sdpa_custom_slope")
_custom_slope_p.def_impl(lambda y, x, slope: y)
_custom_slope_p.def_abstract_eval(lambda y, x, slope: y)
ad.primitive_jvps[_custom_slope_p] = _jvp
batching.fancy_primitive_batchers[_custom_slope_p] = _batched
mlir.register_lowering(_custom_slope_p, lambda context, y, x, slope: [y])
