"""Arrays inside a function of scalars, such as the row in `table[h][j]` or a gather's indices.

An array is a rule that gives the node for any one element. So only the elements that the result
needs are ever computed, and a chain of slices ends in one load.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax

from jax_sdpa.trace import ranges
from jax_sdpa.trace.builder import Builder
from jax_sdpa.trace.program import BOOL, FLOAT, Unsupported
from jax_sdpa.trace.scalars import ELEMENTWISE, Scalars, type_of
from jax_sdpa.trace.widths import Fidelity

Index = tuple[int, ...]  # a node for each axis, with a value in range
Rule = Callable[["Application", Builder, Index], int]  # gives one element of a result


@dataclasses.dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    dtype: Any
    at: Callable[[Index], int]
    fidelity: Fidelity = Fidelity.EXACT


@dataclasses.dataclass(frozen=True)
class Application:
    """One output of a primitive."""

    scalars: Scalars
    name: str
    inputs: Sequence[Array]
    params: Mapping[str, Any]
    number: int  # which output
    shape: tuple[int, ...]
    dtype: Any
    longest_unrolled: int  # a reduction of more elements is a loop

    def array(self, rule: Rule) -> Array:
        if any(0 in x.shape for x in self.inputs):
            raise Unsupported(f"{self.name} of an empty array")
        at = functools.cache(functools.partial(rule, self, self.scalars.build))
        if math.prod(self.shape) == 1:
            # Now, or a long function would be a deep recursion.
            at((self.scalars.build.integer(0),) * len(self.shape))
        return Array(self.shape, self.dtype, at)


def flat_index(build: Builder, shape: Sequence[int], index: Index) -> int:
    flat = build.integer(0)
    for axis, position in enumerate(index):
        stride = build.integer(math.prod(shape[axis + 1 :]))
        flat = build("add", flat, build("multiply", position, stride))
    return flat


def unravel(build: Builder, shape: Sequence[int], flat: int) -> Index:
    index = []
    for size in map(build.integer, reversed(shape)):
        index.append(build("modulo", flat, size))
        flat = build("floor_divide", flat, size)
    return tuple(reversed(index))


def broadcast_at(build: Builder, array: Array, index: Sequence[int]) -> int:
    """The element of a scalar, or of an array whose axes of size 1 are stretched."""
    return array.at(broadcast_index(build, array.shape, index))


def broadcast_index(build: Builder, shape: Sequence[int], index: Sequence[int]) -> Index:
    pairs = zip(shape, index, strict=False)
    return tuple(build.integer(0) if size == 1 else x for size, x in pairs)


def _elementwise(call: Application, build: Builder, index: Index) -> int:
    inputs = call.inputs[call.number :][:1] if call.name == "device_put" else call.inputs
    operands = [broadcast_at(build, x, index) for x in inputs]
    dtypes = [x.dtype for x in inputs]
    return call.scalars.apply(call.name, operands, dtypes, call.dtype, call.params)


def _broadcast_in_dim(call: Application, build: Builder, index: Index) -> int:
    kept = [index[axis] for axis in call.params["broadcast_dimensions"]]
    return broadcast_at(build, call.inputs[0], kept)


def with_axes(index: Sequence[int], inserted: Mapping[int, int]) -> Index:
    rest = iter(index)
    rank = len(index) + len(inserted)
    return tuple(inserted[axis] if axis in inserted else next(rest) for axis in range(rank))


def _squeeze(call: Application, build: Builder, index: Index) -> int:
    zeros = dict.fromkeys(call.params["dimensions"], build.integer(0))
    return call.inputs[0].at(with_axes(index, zeros))


def _unstack(call: Application, build: Builder, index: Index) -> int:
    return call.inputs[0].at(with_axes(index, {call.params["axis"]: build.integer(call.number)}))


def _reshape(call: Application, build: Builder, index: Index) -> int:
    if call.params.get("dimensions") is not None:
        raise Unsupported("reshape with dimensions")
    (operand,) = call.inputs
    return operand.at(unravel(build, operand.shape, flat_index(build, call.shape, index)))


def _transpose(call: Application, build: Builder, index: Index) -> int:
    moved = dict(zip(call.params["permutation"], index, strict=True))
    return call.inputs[0].at(with_axes((), moved))


def _rev(call: Application, build: Builder, index: Index) -> int:
    source = list(index)
    for axis in call.params["dimensions"]:
        source[axis] = build("subtract", build.integer(call.shape[axis] - 1), index[axis])
    return call.inputs[0].at(tuple(source))


def _slice(call: Application, build: Builder, index: Index) -> int:
    strides = call.params["strides"] or (1,) * len(index)
    source = [
        build("add", build("multiply", x, build.integer(stride)), build.integer(start))
        for x, start, stride in zip(index, call.params["start_indices"], strides, strict=True)
    ]
    return call.inputs[0].at(tuple(source))


def _split(call: Application, build: Builder, index: Index) -> int:
    axis, source = call.params["axis"], list(index)
    start = sum(call.params["sizes"][: call.number])
    source[axis] = build("add", index[axis], build.integer(start))
    return call.inputs[0].at(tuple(source))


def _stack(call: Application, build: Builder, index: Index) -> int:
    axis = call.params["axis"]
    rest = index[:axis] + index[axis + 1 :]
    return call.scalars.choose(index[axis], [x.at(rest) for x in call.inputs])


def _concatenate(call: Application, build: Builder, index: Index) -> int:
    axis = call.params["dimension"]
    start, result = 0, None
    for piece in call.inputs:
        inner = build("subtract", index[axis], build.integer(start))
        position = build.clamp(inner, 0, piece.shape[axis] - 1)
        element = piece.at((*index[:axis], position, *index[axis + 1 :]))
        is_earlier = build("less", index[axis], build.integer(start))
        result = element if result is None else build("select", is_earlier, result, element)
        start += piece.shape[axis]
    assert result is not None
    return result


def _signed(build: Builder, array: Array, index: Index) -> int:
    """An element to index with. An unsigned one may be past every signed number."""
    x = array.at(index)
    if array.dtype != np.uint32:
        return x
    return build("select", build("less", x, build.integer(0)), build.integer(ranges.INT_MAX), x)


def _dynamic_slice(call: Application, build: Builder, index: Index) -> int:
    operand, *starts = call.inputs
    source = [
        build("add", build.clamp(_signed(build, start, ()), 0, size - taken), x)
        for start, size, taken, x in zip(starts, operand.shape, call.shape, index, strict=True)
    ]
    return operand.at(tuple(source))


def _gather(call: Application, build: Builder, index: Index) -> int:
    operand, indices = call.inputs
    axes, mode = call.params["dimension_numbers"], call.params["mode"]
    batch = [x for axis, x in enumerate(index) if axis not in axes.offset_dims]
    dropped = dict.fromkeys(axes.collapsed_slice_dims, build.integer(0))
    for own, theirs in zip(
        axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True
    ):
        dropped[own] = batch[theirs]
    source = list(with_axes([index[axis] for axis in axes.offset_dims], dropped))
    is_inside = build.constant(BOOL, True)
    for number, axis in enumerate(axes.start_index_map):
        start = _signed(build, indices, (*batch, build.integer(number)))
        last = operand.shape[axis] - call.params["slice_sizes"][axis]
        source[axis] = build("add", build.clamp(start, 0, last), source[axis])
        is_inside = build("and", is_inside, build("less_equal", build.integer(0), start))
        is_inside = build("and", is_inside, build("less_equal", start, build.integer(last)))
    element = operand.at(tuple(source))
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        if build.value_of(is_inside):
            return element
        fill = call.scalars.literal(call.params["fill_value"], call.dtype)
        return build("select", is_inside, element, fill)
    if mode == lax.GatherScatterMode.PROMISE_IN_BOUNDS and type_of(call.dtype) == FLOAT:
        # JAX clamps such an index, but drops its gradient.
        return build("select", is_inside, element, build("stop_gradient", element))
    if mode in (lax.GatherScatterMode.PROMISE_IN_BOUNDS, lax.GatherScatterMode.CLIP):
        return element
    raise Unsupported(f"gather in the mode {mode.name}")


RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    "broadcast_in_dim": _broadcast_in_dim,
    "squeeze": _squeeze,
    "reshape": _reshape,
    "transpose": _transpose,
    "rev": _rev,
    "slice": _slice,
    "split": _split,
    "stack": _stack,
    "unstack": _unstack,
    "concatenate": _concatenate,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
}
