"""Builds a program node by node, sharing repeated work and dropping what ranges make needless."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jax_sdpa.trace import ranges
from jax_sdpa.trace.program import (
    ARGUMENTS,
    BOOL,
    COMPARISONS,
    FLOAT,
    INT,
    Node,
    Unsupported,
    next_open_counters,
)
from jax_sdpa.trace.ranges import ANY, EITHER, Range

# A kernel holds up to 64 copies of a function, and must still compile in seconds.
MAX_OPERATIONS = 256
# Most nodes are constants or are folded away, but no function within the limit makes this many.
_MOST_NODES = 32 * MAX_OPERATIONS

_COMMUTATIVE = ("add", "multiply", "min", "max", "and", "or", "xor", "equal", "not_equal")
_RESULT_TYPES = {
    **dict.fromkeys(COMPARISONS, BOOL),
    **dict.fromkeys(("to_float", "float_from_bits"), FLOAT),
    **dict.fromkeys(("to_int", "bits_of_float"), INT),
}
# The right operand that leaves the left one as it is.
_NEUTRAL: dict[str, dict[str, int]] = {
    FLOAT: {"multiply": 1, "divide": 1},
    BOOL: {"and": True, "or": False, "xor": False, "equal": True, "not_equal": False},
    INT: {"multiply": 1, "and": -1, "add": 0, "or": 0, "xor": 0, "shift_left": 0, "shift_right": 0},
}
# Integers are folded by their ranges. What is not here is left to the compiler.
_FLOAT_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", *COMPARISONS)},
    **{name: getattr(np, name) for name in ("abs", "floor", "ceil", "exp", "log", "sqrt")},
    "negate": np.negative,
    "to_float": np.float32,
    "stop_gradient": np.float32,
}


class TooLong(Unsupported):
    def __init__(self) -> None:
        super().__init__(f"more than {MAX_OPERATIONS} operations")


class Builder:
    """`builder("add", x, y)` gives the position of a node with that value."""

    def __init__(self, *, is_bounded: bool = True) -> None:
        self._is_bounded = is_bounded
        self.nodes: list[Node] = []
        self.ranges: list[Range] = []  # meaningless for floats
        self.counters: list[frozenset[int]] = []  # those that each node depends on
        self._positions: dict[Node, int] = {}
        # Unrolling asks for the same index arithmetic over and over.
        self._integers: dict[int, int] = {}
        self._results: dict[tuple[str, tuple[int, ...]], int] = {}

    def argument(self, name: str) -> int:
        return self._add(Node(name, ARGUMENTS[name]), ranges.ARGUMENT_RANGES.get(name, ANY))

    def given(self, name: str) -> int:
        """A float that a derivative takes beside the function's own arguments."""
        return self._add(Node(name, FLOAT), ANY)

    def counter(self, length: int, depth: int) -> int:
        return self._add(Node("counter", INT, (self.integer(length),), depth), (0, length - 1))

    def counter_within(self, index: Iterable[int], length: int) -> int:
        """A counter that none of these nodes depends on. Equal loops get the same one."""
        depths = [self.nodes[counter].value for x in index for counter in self.counters[x]]
        return self.counter(length, max([-1, *depths]) + 1)

    def constant(self, kind: str, value: Any) -> int:
        if kind == FLOAT:
            with np.errstate(over="ignore"):
                bits = int(np.float32(value).view(np.uint32))
            return self._add(Node("constant", FLOAT, value=bits), ANY)
        number = ranges.wrapped(int(value))
        return self._add(Node("constant", kind, value=number), (number, number))

    def integer(self, value: int) -> int:
        if value not in self._integers:
            self._integers[value] = self.constant(INT, value)
        return self._integers[value]

    def real(self, value: float) -> int:
        return self.constant(FLOAT, value)

    def load(self, capture: int, kind: str, size: int, index: int, known: Range = ANY) -> int:
        """Every load passes through this clamp, so one that lacks it is proven to be in range."""
        node = Node("load", kind, (self.clamp(index, 0, size - 1),), capture)
        return self._add(node, EITHER if kind == BOOL else known)

    def clamp(self, x: int, low: int, high: int) -> int:
        return self("min", self("max", x, self.integer(low)), self.integer(high))

    def value_of(self, x: int) -> Any:
        """The node's value if it is a constant, or None."""
        node = self.nodes[x]
        return node.constant if node.op == "constant" else None

    def may_wrap(self, op: str, *operands: int) -> bool:
        return not ranges.fits(ranges.unwrapped(op, *(self.ranges[x] for x in operands)))

    def __call__(self, op: str, *operands: int) -> int:
        if (op, operands) not in self._results:
            self._results[op, operands] = self._result(op, operands)
        return self._results[op, operands]

    def _result(self, op: str, operands: tuple[int, ...]) -> int:
        if op in _COMMUTATIVE and self.value_of(operands[0]) is not None:
            operands = operands[::-1]
        source = self.nodes[operands[-1]].type
        kind = _RESULT_TYPES.get(op, source)
        known = EITHER if kind == BOOL else ANY
        if FLOAT in (source, kind):
            values = [self.value_of(x) for x in operands]
            if op in _FLOAT_FOLDS and all(value is not None for value in values):
                with np.errstate(all="ignore"):
                    return self.constant(kind, _FLOAT_FOLDS[op](*values))
        else:
            known = ranges.in_32_bits(ranges.unwrapped(op, *(self.ranges[x] for x in operands)))
            if known[0] == known[1]:
                return self.constant(kind, known[0])
        simpler = self._simplified(op, source, *operands)
        return self._add(Node(op, kind, operands), known) if simpler is None else simpler

    def _add(self, node: Node, known: Range) -> int:
        if node not in self._positions:
            if self._is_bounded and len(self.nodes) == _MOST_NODES:
                raise TooLong
            self._positions[node] = len(self.nodes)
            self.nodes.append(node)
            self.ranges.append(known)
            self.counters.append(next_open_counters(self.counters, node))
        return self._positions[node]

    def _simplified(self, op: str, source: str, *operands: int) -> int | None:
        x, y = operands[0], operands[-1]
        if op in ("select", "branch"):
            return self._simplified_select(*operands)
        if op == "abs" and source == INT and self.ranges[x][0] >= 0:
            return x
        if op == "not" == self.nodes[x].op:
            return self.nodes[x].operands[0]
        if op in _NEUTRAL[source] and self.value_of(y) == _NEUTRAL[source][op]:
            return x
        return self._simplified_integers(op, x, y) if source == INT else None

    def _simplified_select(self, condition: int, x: int, y: int) -> int | None:
        if (value := self.value_of(condition)) is not None:
            return x if value else y
        if x == y:
            return x
        test, shifted = self.nodes[condition], self.nodes[x]
        # JAX's treatment of a negative index. As one operation it has a tighter range.
        if (
            (test.op, shifted.op, shifted.type) == ("less", "add", INT)
            and test.operands[0] == shifted.operands[0] == y
            and self.value_of(test.operands[1]) == 0
            and self.ranges[shifted.operands[1]][0] > 0
        ):
            return self("wrap_index", *shifted.operands)
        return None

    def _simplified_integers(self, op: str, x: int, y: int) -> int | None:
        (low, high), (least, greatest) = self.ranges[x], self.ranges[y]
        is_power_of_two = least == greatest > 0 and least.bit_count() == 1
        match op:
            case "min" | "max" if high <= least or greatest <= low:
                return x if (op == "min") == (high <= least) else y
            case "subtract" if least == greatest != ranges.INT_MIN:
                return self("add", x, self.integer(-least))
            case "divide" | "divide_unsigned" if low >= 0 and least > 0:
                return self("floor_divide", x, y)
            case "remainder" | "remainder_unsigned" if low >= 0 and least > 0:
                return self("modulo", x, y)
            case "shift_right_unsigned" if low >= 0:
                return self("shift_right", x, y)
            case "floor_divide" if is_power_of_two:
                return self("shift_right", x, self.integer(least.bit_length() - 1))
            case "modulo" if low >= 0 and high < least:
                return x
            case "modulo" if is_power_of_two:
                return self("and", x, self.integer(least - 1))
            case "and" if 0 <= low <= high <= least == greatest and (least + 1).bit_count() == 1:
                return x
            case "wrap_index" if low >= 0:
                return x
        return None
