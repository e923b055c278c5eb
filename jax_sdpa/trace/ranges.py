"""What is known about an integer or a bool before the kernel runs: its least and greatest value."""

import operator
from collections.abc import Callable

Range = tuple[int, int]  # both ends included

INT_MIN, INT_MAX = -(2**31), 2**31 - 1
ANY: Range = (INT_MIN, INT_MAX)
EITHER: Range = (0, 1)
# A query's position includes an offset, which may be anything.
ARGUMENT_RANGES = {"b": (0, 2**30 - 1), "h": (0, 2**30 - 1), "kv": (0, 2**30 - 1), "q": ANY}

# In each operand, while the other is held.
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "min": min,
    "max": max,
}
_BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def wrapped(x: int) -> int:
    return (x - INT_MIN) % 2**32 + INT_MIN


def fits(x: Range) -> bool:
    return x[0] >= INT_MIN and x[1] <= INT_MAX


def in_32_bits(x: Range) -> Range:
    if x[0] == x[1]:
        return wrapped(x[0]), wrapped(x[0])
    return x if fits(x) else ANY


def unwrapped(op: str, *operands: Range) -> Range:
    """The range of an operation's result if integers did not wrap."""
    x, y = operands[-2:] if len(operands) > 1 else (operands[0], ANY)
    match op:
        case _ if op in _MONOTONIC:
            return _corners(_MONOTONIC[op], x, y)
        case "abs":
            return max(x[0], -x[1], 0), max(-x[0], x[1])
        case "floor_divide" if y[0] > 0 or y[1] < 0:
            return _corners(operator.floordiv, x, y)
        case "divide" if y[0] > 0 or y[1] < 0:
            return _corners(lambda a, b: a // b if a * b > 0 else -(-a // b), x, y)
        case "modulo" if y[0] > 0:
            if y[0] == y[1] and x[0] // y[0] == x[1] // y[0]:
                return x[0] % y[0], x[1] % y[0]
            return 0, y[1] - 1
        case "remainder" if y[0] > 0:
            return max(min(x[0], 0), 1 - y[1]), min(max(x[1], 0), y[1] - 1)
        case "remainder_unsigned" if y[0] > 0:
            return 0, y[1] - 1
        case "wrap_index" if x[0] < 0 <= x[1]:
            return min(x[0] + y[0], 0), max(x[1], y[1] - 1)
        case "shift_left":
            # Any amount past 31 leaves the same low bits, all zero.
            amounts = (min(y[0], 32), min(y[1], 32)) if y[0] >= 0 else (0, 32)
            return _corners(operator.lshift, x, amounts)
        case "shift_right" if y[0] >= 0:
            return _corners(operator.rshift, x, y)
        case "shift_right_unsigned" if y[0] > 0:
            return 0, (2**32 - 1) >> y[0]
        case "count_ones" | "count_leading_zeros":
            return 0, 32
        case "and" | "or" | "xor":
            return _bitwise(op, x, y)
        case "not":
            return 1 - x[1], 1 - x[0]
        case "less":
            return int(x[1] < y[0]), int(x[0] < y[1])
        case "less_equal":
            return int(x[1] <= y[0]), int(x[0] <= y[1])
        case "equal":
            return int(x[0] == x[1] == y[0] == y[1]), int(x[0] <= y[1] and y[0] <= x[1])
        case "not_equal":
            return unwrapped("not", unwrapped("equal", x, y))
        case "select":
            return min(x[0], y[0]), max(x[1], y[1])
        case "reduce_add":
            return (x[1] + 1) * y[0], (x[1] + 1) * y[1]
        case "reduce_min" | "reduce_max":
            return y
        case "reduce_and" | "reduce_or" | "reduce_xor" | "reduce_multiply" if 0 <= y[0] <= y[1] < 2:
            return EITHER
    return ANY


def _corners(function: Callable[[int, int], int], x: Range, y: Range) -> Range:
    values = [function(a, b) for a in x for b in y]
    return min(values), max(values)


def _bitwise(op: str, x: Range, y: Range) -> Range:
    if x[0] == x[1] and y[0] == y[1]:
        return _corners(_BITWISE[op], x, y)
    tops = [high for low, high in (x, y) if low >= 0]
    if op == "and" and tops:
        return 0, min(tops)
    if len(tops) == 2:
        return max(x[0], y[0]) if op == "or" else 0, 2 ** max(tops).bit_length() - 1
    return ANY
