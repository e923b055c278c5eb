"""Traces a user's function to a Mod and its captures, or says what is wrong with it."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sdpa.trace import limits, opaque, replay, steps, storage, widths
from jax_sdpa.trace.builder import TooLong
from jax_sdpa.trace.program import DOUBLE, Capture, Mod, Node, Unsupported
from jax_sdpa.trace.scalars import type_of
from jax_sdpa.trace.steps import Kind, Term
from jax_sdpa.trace.translate import translate

_INDICES = dict.fromkeys(("b", "h", "q", "kv"), np.dtype(np.int32))
_LONGEST_UNROLLED = 16  # elements of a reduction
_SIGNATURES = {
    "score_mod": "score_mod(score, b, h, q_idx, kv_idx)",
    "mask_mod": "mask_mod(b, h, q_idx, kv_idx)",
}


def score_mod(
    function: Callable[..., Any], dtype: Any = np.float32
) -> tuple[Mod, tuple[jax.Array, ...]]:
    """Traces `function(score, b, h, q_idx, kv_idx)` on scores of `dtype`. Captures come flat."""
    return _trace("score_mod", function, {"score": np.dtype(dtype), **_INDICES})


def mask_mod(function: Callable[..., Any]) -> tuple[Mod, tuple[jax.Array, ...]]:
    """Traces `function(b, h, q_idx, kv_idx)`. The captures come flat."""
    return _trace("mask_mod", function, _INDICES)


def _trace(
    role: str, function: Callable[..., Any], dtypes: Mapping[str, np.dtype]
) -> tuple[Mod, tuple[jax.Array, ...]]:
    check_signature(role, function)
    arguments = {name: Term((), dtype, Kind.VARYING) for name, dtype in dtypes.items()}
    inputs = list(arguments.values())
    (result,) = steps.flatten(_jaxpr_of(role, function, inputs), inputs)
    if not jax.enable_x64.value:
        widths.check_nothing_was_cut(role, function, result)
    decisive = replay.deciding([result])
    try:
        try:
            nodes, hoisted = _program(role, result, arguments, _LONGEST_UNROLLED)
        except TooLong:
            # It may fit with every reduction as a loop.
            nodes, hoisted = _program(role, result, arguments, 1)
        reason, whole = None, None
    except Unsupported as error:
        nodes, hoisted = (), [x for x in opaque.frontier(result) if x.kind == Kind.FIXED]
        _check_sizes(role, hoisted)
        if jax.sharding.get_abstract_mesh().manual_axes:
            (result,) = steps.flatten(_without_varying_axes(role, function, inputs), inputs)
        reason, whole = str(error), opaque.Opaque(result, arguments)

    values = [storage.stored(x, bool(whole)) for x in replay.compute(hoisted, {}, decisive)]
    captures = (
        Capture(x.shape, DOUBLE if x.dtype == np.float64 else type_of(x.dtype)) for x in values
    )
    return Mod(nodes, tuple(captures), reason, whole), tuple(x.reshape(-1) for x in values)


def _program(
    role: str, result: Term, arguments: Mapping[str, Term], longest_unrolled: int
) -> tuple[tuple[Node, ...], list[Term]]:
    try:
        nodes, hoisted = translate(result, arguments, longest_unrolled)
    except RecursionError as error:
        # Each step of a chain on vectors is a few calls deep.
        raise TooLong from error
    _check_sizes(role, hoisted)
    limits.check(Mod(nodes, tuple(Capture(x.shape, type_of(x.dtype)) for x in hoisted)))
    return nodes, hoisted


def check_signature(role: str, function: Any) -> None:
    """Raises TypeError unless `function` can be called as a "score_mod" or as a "mask_mod"."""
    count = len(_INDICES) + (role == "score_mod")
    if not callable(function):
        raise TypeError(
            f"{role} must be a function, {_SIGNATURES[role]}, but got {type(function).__name__}; "
            f"pass an array as `{'bias' if role == 'score_mod' else 'mask'}`"
        )
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:
        return  # some builtins have none
    try:
        signature.bind(*range(count))
    except TypeError as error:
        raise TypeError(
            f"{role} must take {count} arguments, as {_SIGNATURES[role]}, but takes {signature}"
        ) from error


def _jaxpr_of(role: str, function: Callable[..., Any], inputs: Sequence[Term]) -> Any:
    # A new function each time, or JAX would reuse an earlier trace with the captures it had then.
    def checked(*arguments: jax.Array) -> jax.Array:
        return _checked_result(role, function(*arguments), inputs[0].dtype)

    try:
        return jax.make_jaxpr(checked)(*(jax.ShapeDtypeStruct((), x.dtype) for x in inputs))
    except (
        jax.errors.TracerArrayConversionError,
        jax.errors.TracerIntegerConversionError,
    ) as error:
        raise TypeError(
            f"{role} gives a traced value to NumPy or Python, as in indexing a NumPy array or a "
            "list with it: wrap the array in jnp.asarray, and call jax.numpy in place of NumPy"
        ) from error
    except jax.errors.ConcretizationTypeError as error:
        raise TypeError(
            f"{role} branches in Python on a traced value, or needs it as a number: use jnp.where "
            "for `if`; &, | and ~ for `and`, `or` and `not`; (a < b) & (b < c) for a < b < c; "
            "jnp.minimum and jnp.maximum for min and max; and jax.numpy for `math`"
        ) from error


def _without_varying_axes(role: str, function: Callable[..., Any], inputs: Sequence[Term]) -> Any:
    """The jaxpr, with no record of the shard_map axes that its values vary along.

    Back ends work on local data, which the body of a loop or a custom rule would otherwise refuse.
    """
    # Only a shard_map turns this off publicly, and JAX 0.12 refuses one with no axis left to take.
    from jax._src.config import _check_vma

    with _check_vma(False):
        return _jaxpr_of(role, function, inputs)


def _checked_result(role: str, result: Any, score_dtype: Any) -> jax.Array:
    wanted = "a float scalar" if role == "score_mod" else "a bool scalar"
    if not (isinstance(result, bool | int | float) or hasattr(result, "dtype")):
        raise TypeError(f"{role} must return {wanted}, but returns {type(result).__name__}")
    result = jnp.asarray(result)
    if result.shape:
        raise ValueError(
            f"{role} must return {wanted}, but returns the shape {result.shape}: its arguments are "
            "scalars, so index each array that it reads down to one element"
        )
    if role == "score_mod" and jnp.issubdtype(result.dtype, jnp.floating):
        return result.astype(score_dtype)
    if role == "mask_mod" and result.dtype == bool:
        return result
    if role == "mask_mod":
        advice = "return a comparison, such as `x != 0`"
    else:
        advice = "return the new score, and pass a function that hides keys as mask_mod"
    raise TypeError(f"{role} must return {wanted}, but returns {result.dtype}: {advice}")


def _check_sizes(role: str, captures: Sequence[Term]) -> None:
    for term in captures:
        if math.prod(term.shape) >= 2**31:
            raise ValueError(
                f"{role} reads an array of shape {term.shape}, and the limit is 2**31 - 1 "
                "elements: split it, or pass it as `bias` or `mask`"
            )
