"""JAX's elementwise primitives, on any of its dtypes, as operations on the program's three types.

A narrower number is held in 32 bits, and rounded or wrapped after each operation. A uint32 is held
as its bits. An int64 is computed as int32 where that is the same, and a float64 as float32 where
widths.py allows it.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sdpa.trace import ranges
from jax_sdpa.trace.builder import Builder
from jax_sdpa.trace.program import BOOL, FLOAT, FUNCTIONS, INT, Unsupported
from jax_sdpa.trace.steps import IDENTITIES

_TYPES = {
    "bool": BOOL,
    **dict.fromkeys(("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"), INT),
    **dict.fromkeys(("bfloat16", "float16", "float32", "float64"), FLOAT),
}
_OPERATIONS = {
    **{name: name for name in (*FUNCTIONS, "floor", "ceil", "abs", "min", "max", "atan2")},
    **{name: name for name in ("add", "and", "or", "xor", "shift_left")},
    "add_any": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "rem": "remainder",
    "shift_right_arithmetic": "shift_right",
}
_COMPARISONS = {"lt": "less", "le": "less_equal", "eq": "equal", "ne": "not_equal"}
_MIRRORED = {"gt": "lt", "ge": "le"}
_COUNTS = {"population_count": "count_ones", "clz": "count_leading_zeros"}
_TOTAL_ORDER = {"lt_to": "less", "le_to": "less_equal", "eq_to": "equal"}
_ON_BOOLS = {"min": "and", "multiply": "and", "max": "or", "add": "or"}
ELEMENTWISE = {
    *_OPERATIONS,
    *_COMPARISONS,
    *_MIRRORED,
    *_TOTAL_ORDER,
    *_COUNTS,
    *IDENTITIES,
    *("neg", "not", "sign", "square", "integer_pow", "pow", "round", "is_finite", "clamp"),
    *("one_minus_square", "select_n", "shift_right_logical", "stop_gradient"),
    *("convert_element_type", "bitcast_convert_type"),
}
INT64 = "int64 arithmetic that may not fit int32"


@functools.cache
def type_of(dtype: Any) -> str:
    """The program's type that holds the dtype. Any float can be loaded and widened."""
    if str(dtype) in _TYPES:
        return _TYPES[str(dtype)]
    if jnp.issubdtype(dtype, jnp.floating):
        return FLOAT
    raise Unsupported(f"the dtype {dtype}")


class Scalars:
    """Adds the nodes for one element of a primitive's result."""

    def __init__(self, build: Builder) -> None:
        self.build = build
        self.truncated: set[int] = set()  # nodes that stand for an int64 and may differ from it

    def literal(self, value: Any, dtype: Any) -> int:
        if dtype == np.int64 and not ranges.fits((int(value), int(value))):
            raise Unsupported(INT64)
        return self.build.constant(type_of(dtype), np.asarray(value).astype(dtype))

    def apply(
        self, name: str, operands: Sequence[int], dtypes: Sequence[Any], dtype: Any, params: Mapping
    ) -> int:
        """`dtypes` are those of the operands, and `dtype` is the result's."""
        result = self._apply(name, operands, dtypes, dtype, params)
        if any(x == np.int64 for x in dtypes) and not self.truncated.isdisjoint(operands):
            # Its range is unknown, so whatever was simplified by its 32-bit range is in doubt too.
            # A choice is not, which is how JAX treats a negative index.
            is_new_choice = self.build.nodes[result].op == "select" and result not in operands
            if name != "select_n" or is_new_choice:
                self._mark_truncated(result)
        return result

    def _apply(
        self, name: str, operands: Sequence[int], dtypes: Sequence[Any], dtype: Any, params: Mapping
    ) -> int:
        build, x, kind = self.build, operands[0], type_of(dtype)
        if name in _TOTAL_ORDER:
            return build(_TOTAL_ORDER[name], *(self._sort_key(y, dtypes[0]) for y in operands))
        if name in _MIRRORED:
            name, operands = _MIRRORED[name], operands[::-1]
        if name in _COMPARISONS:
            return build(_COMPARISONS[name], *(self._ordered(y, dtypes[0]) for y in operands))
        match name:
            case _ if name in IDENTITIES:
                return x
            case _ if name in _OPERATIONS:
                same = [
                    self.convert(y, own, dtype) for y, own in zip(operands, dtypes, strict=True)
                ]
                return self.operate(_OPERATIONS[name], dtype, *same)
            case _ if name in _COUNTS and dtype.itemsize == 4:
                return build(_COUNTS[name], x)
            case "convert_element_type":
                return self.convert(x, dtypes[0], dtype)
            case "bitcast_convert_type" if dtype.itemsize == dtypes[0].itemsize == 4:
                if type_of(dtypes[0]) == kind:
                    return x
                return build("float_from_bits" if kind == FLOAT else "bits_of_float", x)
            case "stop_gradient":
                return build(name, x) if kind == FLOAT else x
            case "neg" if kind == FLOAT:
                return build("negate", x)
            case "neg":
                return self.operate("subtract", dtype, build.integer(0), x)
            case "not" if kind == BOOL:
                return build("not", x)
            case "not":
                return self.operate("subtract", dtype, build.integer(-1), x)
            case "sign":
                return self._sign(x, dtype)
            case "square" | "integer_pow":
                return self._power(x, params.get("y", 2), dtype)
            case "one_minus_square":
                one = build.constant(kind, 1)
                factors = (self.operate(op, dtype, one, x) for op in ("add", "subtract"))
                return self.operate("multiply", dtype, *factors)
            case "pow":
                return self.operate("pow", dtype, x, self.convert(operands[1], dtypes[1], dtype))
            case "round":
                to_even = params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
                return build("round_even" if to_even else "round_away", x)
            case "is_finite":
                return build("less", build("abs", x), build.real(np.inf))
            case "clamp":
                return self._clamp(operands[0], operands[1], operands[2], dtype)
            case "select_n":
                return self.choose(x, operands[1:])
            case "shift_right_logical":
                if dtype.itemsize < 4:
                    x = build("and", x, build.integer(2 ** (8 * dtype.itemsize) - 1))
                return self.operate("shift_right_unsigned", dtype, x, operands[1])
        raise Unsupported(f"{name} on {dtypes[0]}")

    def choose(self, which: int, cases: Sequence[int], op: str = "select") -> int:
        """The case that a bool or an integer numbers."""
        build = self.build
        if build.nodes[which].type == BOOL:
            return build(op, which, cases[-1], cases[0])
        chosen = cases[-1]
        for number in reversed(range(len(cases) - 1)):
            is_it = build("less_equal", which, build.integer(number))
            chosen = build(op, is_it, cases[number], chosen)
        return chosen

    def operate(self, op: str, dtype: Any, *operands: int) -> int:
        """An operation whose operands and result have the one dtype."""
        build = self.build
        if dtype == np.bool_:
            op = _ON_BOOLS.get(op, op)
        elif op == "shift_right" and dtype in (np.uint8, np.uint16):
            raise Unsupported(f"shift_right_arithmetic on {dtype}")
        elif dtype == np.uint32 and op in ("min", "max"):
            return self._ordered(build(op, *(self._ordered(x, dtype) for x in operands)), dtype)
        elif dtype == np.uint32 and op in ("divide", "remainder"):
            op += "_unsigned"
        result = build(op, *operands)
        if dtype == np.int64:
            shifts_sign = op == "shift_right_unsigned" and build.ranges[operands[0]][0] < 0
            if shifts_sign or build.may_wrap(op, *operands):
                self._mark_truncated(result)
        return self._narrowed(result, dtype)

    def reduce(self, op: str, dtype: Any, counter: int, x: int) -> int:
        """`x` at every step of the counter, joined by an operation. It is narrowed at the end."""
        build = self.build
        if dtype == np.bool_:
            op = _ON_BOOLS.get(op, op)
        elif op in ("min", "max"):
            return self._ordered(build(f"reduce_{op}", counter, self._ordered(x, dtype)), dtype)
        result = build(f"reduce_{op}", counter, x)
        if dtype == np.int64 and op == "multiply" and build.ranges[result] != ranges.EITHER:
            self._mark_truncated(result)
        if dtype == np.int64 and build.may_wrap(f"reduce_{op}", counter, x):
            self._mark_truncated(result)
        return self._narrowed(result, dtype)

    def convert(self, x: int, source: Any, target: Any) -> int:
        build, before, after = self.build, type_of(source), type_of(target)
        if source == target:
            return x
        if before == BOOL:
            return build("select", x, build.constant(after, 1), build.constant(after, 0))
        if after == BOOL:
            return build("not_equal", x, build.constant(before, 0))
        if (before, after) == (FLOAT, INT):
            if target == np.uint32:
                raise Unsupported("a conversion from float to uint32")
            x = build("to_int", x)
            if target == np.int64:
                return self._mark_truncated(x)
            return build.clamp(x, np.iinfo(target).min, np.iinfo(target).max)
        if source == np.uint32 and build.ranges[x][0] < 0:
            if after == FLOAT:
                high = build("to_float", build("shift_right_unsigned", x, build.integer(16)))
                low = build("to_float", build("and", x, build.integer(0xFFFF)))
                x = build("add", build("multiply", high, build.real(2**16)), low)
            elif target == np.int64:
                self._mark_truncated(x)
        elif (before, after) == (INT, FLOAT):
            x = build("to_float", x)
        return self._narrowed(x, target)

    def _mark_truncated(self, x: int) -> int:
        """Such a node is an error only if the result comes to depend on it."""
        if self.build.value_of(x) is not None:
            raise Unsupported(INT64)
        self.truncated.add(x)
        return x

    def _narrowed(self, x: int, dtype: Any) -> int:
        build, kind = self.build, type_of(dtype)
        if kind == BOOL or dtype.itemsize >= 4:
            return x
        if kind == FLOAT:
            if str(dtype) not in _TYPES:
                raise Unsupported(f"arithmetic in {dtype}")
            if (value := build.value_of(x)) is None:
                return build(f"round_to_{dtype}", x)
            with np.errstate(over="ignore"):
                return self.literal(value, dtype)
        least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
        if least <= build.ranges[x][0] and build.ranges[x][1] <= greatest:
            return x
        from_least = build("subtract", x, build.integer(least))
        kept = build("and", from_least, build.integer(greatest - least))
        return build("add", kept, build.integer(least))

    def _ordered(self, x: int, dtype: Any) -> int:
        """Flipping the top bit puts unsigned numbers in signed order, and back."""
        flip = self.build.integer(ranges.INT_MIN)
        return self.build("xor", x, flip) if dtype == np.uint32 else x

    def _sort_key(self, x: int, dtype: Any) -> int:
        """An integer in the total order of sorting, which puts -0 before 0 and NaN at the ends."""
        build = self.build
        if type_of(dtype) != FLOAT:
            return self._ordered(x, dtype)
        bits = build("bits_of_float", x)
        sign = build("shift_right", bits, build.integer(31))
        return build("xor", bits, build("and", sign, build.integer(ranges.INT_MAX)))

    def _sign(self, x: int, dtype: Any) -> int:
        build = self.build
        if dtype == np.uint32:
            return self.operate("min", dtype, x, build.integer(1))
        if type_of(dtype) == INT:
            return build.clamp(x, -1, 1)
        zero = build.real(0)
        rest = build("select", build("less", x, zero), build.real(-1), build("stop_gradient", x))
        return build("select", build("less", zero, x), build.real(1), rest)

    def _power(self, x: int, exponent: int, dtype: Any) -> int:
        multiply = functools.partial(self.operate, "multiply", dtype)
        one = result = self.build.constant(type_of(dtype), 1)
        for bit in f"{abs(exponent):b}":
            result = multiply(result, result)
            if bit == "1":
                result = multiply(result, x)
        return self.operate("divide", dtype, one, result) if exponent < 0 else result

    def _clamp(self, low: int, x: int, high: int, dtype: Any) -> int:
        build = self.build
        result = self.operate("min", dtype, self.operate("max", dtype, x, low), high)
        if type_of(dtype) != FLOAT:
            return result
        # Unlike min and max, lax.clamp passes no gradient at a tie.
        result = build("stop_gradient", result)
        for source, is_chosen in (
            (low, build("and", build("less", x, low), build("less", low, high))),
            (x, build("and", build("less", low, x), build("less", x, high))),
            (high, build("less", high, x)),
        ):
            slope = build("select", is_chosen, build.real(1), build.real(0))
            result = build("custom_slope", result, source, slope)
        return result
