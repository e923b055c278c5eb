"""Reductions and dot products of arrays. A short one is unrolled, and a long one is a loop."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from jax_sdpa.trace.arrays import Application, Index, Rule, unravel, with_axes
from jax_sdpa.trace.builder import MAX_OPERATIONS, Builder, TooLong
from jax_sdpa.trace.program import FLOAT
from jax_sdpa.trace.scalars import type_of

_OPERATIONS = {
    "reduce_sum": "add",
    "reduce_prod": "multiply",
    **{f"reduce_{op}": op for op in ("min", "max", "and", "or", "xor")},
}


def _sizes(call: Application, axes: Sequence[int]) -> list[int]:
    return [call.inputs[0].shape[axis] for axis in axes]


def _is_loop(call: Application, sizes: Sequence[int]) -> bool:
    return math.prod(sizes) > call.longest_unrolled


def _every_index(build: Builder, sizes: Sequence[int]) -> list[Index]:
    if math.prod(sizes) > MAX_OPERATIONS:
        raise TooLong
    return list(itertools.product(*([build.integer(n) for n in range(size)] for size in sizes)))


def _loop(
    build: Builder, index: Index, sizes: Sequence[int], element: Callable[[Index], int]
) -> tuple[int, int]:
    """A counter for the result at `index`, and the element that it counts to."""
    counter = build.counter_within(index, math.prod(sizes))
    return counter, element((counter,) if len(sizes) == 1 else unravel(build, sizes, counter))


def _reduce(call: Application, build: Builder, index: Index) -> int:
    axes, op = call.params["axes"], _OPERATIONS[call.name]
    sizes, is_float = _sizes(call, axes), type_of(call.dtype) == FLOAT

    def element(inner: Index) -> int:
        return call.inputs[0].at(with_axes(index, dict(zip(axes, inner, strict=True))))

    # The derivative of a product needs the product of all the other elements, which no loop keeps.
    if _is_loop(call, sizes) and not (is_float and op == "multiply"):
        counter, x = _loop(build, index, sizes, element)
        if is_float and op in ("min", "max"):
            return _extreme_in_a_loop(build, op, counter, x)
        return call.scalars.reduce(op, call.dtype, counter, x)
    elements = list(map(element, _every_index(build, sizes)))
    result = functools.reduce(functools.partial(call.scalars.operate, op, call.dtype), elements)
    if op not in ("min", "max") or not is_float or len(elements) <= 2:
        return result
    # Elements that tie share the gradient equally, which a chain of pairs would not give.
    shares = [_ties(build, x, result) for x in elements]
    count = functools.reduce(functools.partial(build, "add"), shares)
    result = build("stop_gradient", result)
    for x, share in zip(elements, shares, strict=True):
        result = build("custom_slope", result, x, build("divide", share, count))
    return result


def _ties(build: Builder, x: int, extreme: int) -> int:
    return build("select", build("equal", x, extreme), build.real(1), build.real(0))


def _extreme_in_a_loop(build: Builder, op: str, counter: int, x: int) -> int:
    """Its derivative is the mean of those of the elements that tie for it."""
    result = build(f"reduce_{op}", counter, build("stop_gradient", x))
    share = _ties(build, x, result)
    # A sum of zeros, which is there for its derivative alone.
    tied = build("reduce_add", counter, build("custom_slope", build.real(0), x, share))
    weight = build("divide", build.real(1), build("reduce_add", counter, share))
    return build("custom_slope", result, tied, weight)


def _arg_extreme(call: Application, build: Builder, index: Index) -> int:
    """The position of the first greatest or least element, or of the first NaN."""
    (axis,), (operand,) = call.params["axes"], call.inputs
    sizes, is_float = _sizes(call, (axis,)), type_of(operand.dtype) == FLOAT

    def element(inner: Index) -> int:
        return operand.at(with_axes(index, {axis: inner[0]}))

    def compare(name: str, x: int, y: int) -> int:
        return call.scalars.apply(name, (x, y), (operand.dtype,) * 2, np.dtype(bool), {})

    if _is_loop(call, sizes):
        counter, x = _loop(build, index, sizes, element)
        best = call.scalars.reduce(call.name.removeprefix("arg"), operand.dtype, counter, x)
        wins = compare("eq", x, best)
        if is_float:
            wins = build("or", wins, compare("ne", x, x))
        last = build.integer(sizes[0] - 1)
        return build("reduce_min", counter, build("select", wins, counter, last))
    (found,), *rest = _every_index(build, sizes)
    best = element((found,))
    for (position,) in rest:
        x = element((position,))
        wins = compare("gt" if call.name == "argmax" else "lt", x, best)
        if is_float:
            wins = build("or", wins, build("and", compare("ne", x, x), compare("eq", best, best)))
        best, found = build("select", wins, x, best), build("select", wins, position, found)
    return found


def _dot_general(call: Application, build: Builder, index: Index) -> int:
    contracted, batched = call.params["dimension_numbers"]
    batch, free = index[: len(batched[0])], index[len(batched[0]) :]
    split = len(call.inputs[0].shape) - len(contracted[0]) - len(batch)
    # A matmul of narrow floats rounds once, at the end.
    wide = np.dtype(np.float32) if type_of(call.dtype) == FLOAT else call.dtype

    def factor(side: int, inner: Index) -> int:
        array, axes = call.inputs[side], (*contracted[side], *batched[side])
        shared = dict(zip(axes, (*inner, *batch), strict=True))
        element = array.at(with_axes(free[split:] if side else free[:split], shared))
        return call.scalars.convert(element, array.dtype, call.dtype)

    def product(inner: Index) -> int:
        return call.scalars.operate("multiply", wide, factor(0, inner), factor(1, inner))

    sizes = _sizes(call, contracted[0])
    if _is_loop(call, sizes):
        total = call.scalars.reduce("add", wide, *_loop(build, index, sizes, product))
    else:
        products = list(map(product, _every_index(build, sizes)))
        total = functools.reduce(functools.partial(call.scalars.operate, "add", wide), products)
    return call.scalars.convert(total, wide, call.dtype)


RULES: dict[str, Rule] = {
    "argmax": _arg_extreme,
    "argmin": _arg_extreme,
    "dot_general": _dot_general,
    **dict.fromkeys(_OPERATIONS, _reduce),
}
