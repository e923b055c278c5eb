"""Traces a user's function to a Mod and its captures, or says what is wrong with it."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_sdpa.trace import opaque, steps, storage
from jax_sdpa.trace.derivatives import without_gradients
from jax_sdpa.trace.program import ARGUMENTS, DTYPES, Capture, Mod, Unsupported, needed
from jax_sdpa.trace.scalars import type_of
from jax_sdpa.trace.steps import Kind, Term
from jax_sdpa.trace.translate import translate

# A kernel holds up to 64 copies of the function, and must still compile in seconds.
MAX_OPERATIONS = 256
MAX_CAPTURES = 8

_SIGNATURES = {
    "score_mod": "score_mod(score, b, h, q_idx, kv_idx)",
    "mask_mod": "mask_mod(b, h, q_idx, kv_idx)",
}


def score_mod(function: Callable[..., Any]) -> tuple[Mod, tuple[jax.Array, ...]]:
    """Traces `function(score, b, h, q_idx, kv_idx)`. The captures come flat."""
    return _trace("score_mod", function, list(ARGUMENTS))


def mask_mod(function: Callable[..., Any]) -> tuple[Mod, tuple[jax.Array, ...]]:
    """Traces `function(b, h, q_idx, kv_idx)`. The captures come flat."""
    return _trace("mask_mod", function, list(ARGUMENTS)[1:])


def _trace(
    role: str, function: Callable[..., Any], names: Sequence[str]
) -> tuple[Mod, tuple[jax.Array, ...]]:
    _check_signature(role, function, len(names))
    arguments = {name: Term((), DTYPES[ARGUMENTS[name]], Kind.VARYING) for name in names}
    inputs = list(arguments.values())
    (result,) = steps.flatten(_jaxpr_of(role, function, inputs), inputs)
    try:
        nodes, hoisted = translate(result, arguments)
        reason, whole = None, None
    except Unsupported as error:
        nodes, hoisted = (), [x for x in opaque.frontier(result) if x.kind == Kind.FIXED]
        if jax.sharding.get_abstract_mesh().manual_axes:
            (result,) = steps.flatten(_without_varying_axes(role, function, inputs), inputs)
        reason, whole = str(error), opaque.Opaque(result, arguments)

    _check_captures(role, hoisted)
    values = [storage.widened(value) for value in steps.compute(hoisted)]
    mod = Mod(nodes, tuple(Capture(x.shape, type_of(x.dtype)) for x in values), reason, whole)
    if (count := whole.operations if whole else _operations(mod)) > MAX_OPERATIONS:
        raise ValueError(
            f"{role} has {count} operations, and the limit is {MAX_OPERATIONS}: compute part of it "
            "beforehand, as an array that it indexes"
        )
    return mod, tuple(x.reshape(-1) for x in values)


def _operations(mod: Mod) -> int:
    build, plain = without_gradients(mod)
    return sum(bool(build.nodes[x].operands) for x in needed(build.nodes, [plain[-1]]))


def _check_signature(role: str, function: Any, count: int) -> None:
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
        return _checked_result(role, function(*arguments))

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


def _checked_result(role: str, result: Any) -> jax.Array:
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
        return result.astype(jnp.float32)
    if role == "mask_mod" and result.dtype == bool:
        return result
    if role == "mask_mod":
        advice = "return a comparison, such as `x != 0`"
    else:
        advice = "return the new score, and pass a function that hides keys as mask_mod"
    raise TypeError(f"{role} must return {wanted}, but returns {result.dtype}: {advice}")


def _check_captures(role: str, captures: Sequence[Term]) -> None:
    if len(captures) > MAX_CAPTURES:
        raise ValueError(
            f"{role} reads {len(captures)} arrays, and the limit is {MAX_CAPTURES}: stack some "
            "into one and index that, or pass fixed numbers as Python scalars"
        )
    for term in captures:
        if math.prod(term.shape) >= 2**31:
            raise ValueError(
                f"{role} reads an array of shape {term.shape}, and the limit is 2**31 - 1 "
                "elements: split it, or pass it as `bias` or `mask`"
            )
