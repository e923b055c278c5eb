"""A traced function as plain data: scalar operations on float32, int32 and bool.

Exported programs hold the JSON form, so an operation keeps its name and meaning for good.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_sdpa.trace.graph import postorder
from jax_sdpa.trace.opaque import Opaque

VERSION = 2  # the first with loops. A program that has none is stored as version 1.

FLOAT, INT, BOOL = "float", "int", "bool"
DOUBLE = "double"  # only a capture of a function that has no program
DTYPES: dict[str, np.dtype] = {
    FLOAT: np.dtype(np.float32),
    INT: np.dtype(np.int32),
    BOOL: np.dtype(np.bool_),
}
_EXTREMES = {FLOAT: (-math.inf, math.inf), INT: (-(2**31), 2**31 - 1), BOOL: (0, 1)}
ARGUMENTS = {"score": FLOAT, "b": INT, "h": INT, "q": INT, "kv": INT}

# Float functions of one argument, by the names of JAX's primitives.
FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log1p"),
    *("sqrt", "rsqrt", "cbrt", "logistic", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
ROUNDINGS = ("floor", "ceil", "round_even", "round_away")
NARROWINGS = ("round_to_bfloat16", "round_to_float16")
COMPARISONS = ("less", "less_equal", "equal", "not_equal")
# Each reduction, and the operation that joins its elements, from the first to the last.
REDUCTIONS = {f"reduce_{op}": op for op in ("add", "multiply", "min", "max", "and", "or", "xor")}
# Operations that can turn the last bit of an operand into a large difference. An extreme can, since
# its derivative compares each element with it.
_JUMPS = (
    *(*COMPARISONS, *ROUNDINGS, "to_int", "remainder", "bits_of_float"),
    *("reduce_min", "reduce_max"),
)

# Each operation's number of operands. Integers behave as in XLA: they wrap, x / 0 is -1, the
# remainder of that is x, and a shift by 32 or more shifts every bit out.
OPERANDS = {
    **dict.fromkeys(ARGUMENTS, 0),
    "constant": 0,  # `value` is the number, or a float's bits
    "load": 1,  # from the capture numbered `value`, at a flat index that is in range
    **dict.fromkeys(("add", "subtract", "multiply", "min", "max", "pow", "atan2"), 2),
    **dict.fromkeys(("divide", "remainder"), 2),  # as in C
    **dict.fromkeys(("floor_divide", "modulo"), 2),  # as jax.numpy's // and % on integers
    **dict.fromkeys(("divide_unsigned", "remainder_unsigned"), 2),
    "wrap_index": 2,  # x < 0 ? x + n : x
    **dict.fromkeys(("and", "or", "xor", "shift_left", "shift_right", "shift_right_unsigned"), 2),
    **dict.fromkeys(("negate", "abs", "not", "count_ones", "count_leading_zeros"), 1),
    **dict.fromkeys(COMPARISONS, 2),
    "select": 3,  # condition, if true, if false
    "branch": 3,  # the same, and the side that is not taken has no part in the derivative
    **dict.fromkeys(("to_float", "to_int", "float_from_bits", "bits_of_float"), 1),
    **dict.fromkeys((*FUNCTIONS, *ROUNDINGS, *NARROWINGS), 1),
    "stop_gradient": 1,
    "custom_slope": 3,  # (y, x, slope) is y, with slope * dx added to its derivative
    "counter": 1,  # runs from 0 to below a constant; `value` tells those of nested loops apart
    # (counter, element). Of the reductions of floats, only the sum has a derivative.
    **dict.fromkeys(REDUCTIONS, 2),
}


class Unsupported(Exception):
    """The function has no program. The message names the operation that the kernels lack."""


class Node(NamedTuple):
    """One operation. Its operands are the positions of earlier nodes."""

    op: str
    type: str
    operands: tuple[int, ...] = ()
    value: int = 0

    @property
    def constant(self) -> Any:
        """A constant's value, as a NumPy scalar."""
        if self.type == FLOAT:
            return np.uint32(self.value).view(np.float32)
        return DTYPES[self.type].type(self.value)

    @property
    def identity(self) -> "Node":
        """The constant that a reduction starts from."""
        least, greatest = _EXTREMES[self.type]
        every_bit = -1 if self.type == INT else 1
        starts = {"multiply": 1, "min": greatest, "max": least, "and": every_bit}
        start = starts.get(REDUCTIONS[self.op], 0)
        bits = np.float32(start).view(np.uint32) if self.type == FLOAT else start
        return Node("constant", self.type, value=int(bits))


@dataclasses.dataclass(frozen=True)
class Capture:
    """An array that the function reads. It is passed flat, as storage.py says."""

    shape: tuple[int, ...]
    type: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64) if self.type == DOUBLE else DTYPES[self.type]


@dataclasses.dataclass(frozen=True)
class Mod:
    """A `score_mod` or `mask_mod` apart from the values of its captures.

    The last node is the result. A function that the kernels cannot run has no nodes: `unsupported`
    says why, and `opaque` holds it for JAX.
    """

    nodes: tuple[Node, ...] = dataclasses.field(repr=False)
    captures: tuple[Capture, ...]
    unsupported: str | None = None
    opaque: Opaque | None = dataclasses.field(default=None, repr=False)

    @property
    def uses(self) -> frozenset[str]:
        """Those of "score", "b", "h", "q" and "kv" that the result depends on."""
        if self.opaque:
            return self.opaque.uses
        return frozenset(node.op for node in self.nodes if node.op in ARGUMENTS)

    @property
    def score_dtype(self) -> np.dtype:
        """That of the scores which a `score_mod` was traced for."""
        return self.opaque.dtype if self.opaque else DTYPES[FLOAT]

    @property
    def has_loops(self) -> bool:
        return any(node.op in REDUCTIONS for node in self.nodes)

    def require_program(self) -> None:
        if self.unsupported:
            raise ValueError(f"only JAX can run a function that uses {self.unsupported}")

    def to_json(self) -> dict[str, Any]:
        self.require_program()
        return {
            "version": VERSION if self.has_loops else 1,
            "captures": [[list(x.shape), x.type] for x in self.captures],
            "nodes": [[x.op, x.type, list(x.operands), x.value] for x in self.nodes],
        }

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Mod":
        if value["version"] not in range(1, VERSION + 1):
            raise ValueError(
                f"a stored score_mod or mask_mod has version {value['version']!r}, and this "
                f"release reads versions up to {VERSION}: upgrade jax_sdpa"
            )
        captures = tuple(Capture(tuple(map(int, shape)), kind) for shape, kind in value["captures"])
        nodes = tuple(
            Node(op, kind, tuple(map(int, operands)), int(number))
            for op, kind, operands, number in value["nodes"]
        )
        # Names from here go into source code.
        for position, node in enumerate(nodes):
            if (
                OPERANDS.get(node.op) != len(node.operands)
                or node.type not in DTYPES
                or not all(0 <= x < position for x in node.operands)
                or (node.op == "load" and not 0 <= node.value < len(captures))
                or (node.op == "counter" and nodes[node.operands[0]][:2] != ("constant", INT))
                or (node.op in REDUCTIONS and nodes[node.operands[0]].op != "counter")
            ):
                raise ValueError(f"a stored score_mod or mask_mod has an unknown operation: {node}")
        is_whole = nodes and not open_counters(nodes)[-1]
        if not is_whole or any(capture.type not in DTYPES for capture in captures):
            raise ValueError("a stored score_mod or mask_mod is damaged")
        return cls(nodes, captures)


def needed(nodes: Sequence[Node], results: Iterable[int]) -> list[int]:
    """The positions of the nodes that the results depend on, in an order to compute them in."""
    return postorder(results, lambda position: nodes[position].operands)


def deciding(nodes: Sequence[Node], result: int) -> set[int]:
    """The nodes whose last bit can make a large difference to the result."""
    return set(needed(nodes, (x for x in needed(nodes, [result]) if nodes[x].op in _JUMPS)))


def dependencies(nodes: Sequence[Node]) -> list[frozenset[str]]:
    """For each node, the arguments that it depends on."""
    found: list[frozenset[str]] = []
    for node in nodes:
        own = frozenset({node.op} & ARGUMENTS.keys())
        found.append(own.union(*(found[x] for x in node.operands)))
    return found


def open_counters(nodes: Sequence[Node]) -> list[frozenset[int]]:
    """For each node, the counters that it depends on. A reduction does not depend on its own."""
    found: list[frozenset[int]] = []
    for node in nodes:
        found.append(next_open_counters(found, node))
    return found


def next_open_counters(earlier: Sequence[frozenset[int]], node: Node) -> frozenset[int]:
    """Those of a node, given those of all the nodes before it."""
    if node.op == "counter":
        return frozenset({len(earlier)})
    found = frozenset[int]().union(*(earlier[x] for x in node.operands))
    return found - {node.operands[0]} if node.op in REDUCTIONS else found
