"""Writes a program's nodes as C++ statements, on the helpers of csrc/kernels/mods/."""

import math
from collections.abc import Iterable, Sequence

from jax_sdpa.trace import ranges
from jax_sdpa.trace.builder import Builder
from jax_sdpa.trace.loops import Loops, length
from jax_sdpa.trace.program import (
    BOOL,
    COMPARISONS,
    FLOAT,
    FUNCTIONS,
    INT,
    REDUCTIONS,
    Node,
    deciding,
    dependencies,
)

STORED_TYPES = {FLOAT: "float", INT: "int", BOOL: "u8"}

_ARITHMETIC = {"add": "+", "subtract": "-", "multiply": "*"}
_INFIX = {
    **_ARITHMETIC,
    **dict(zip(COMPARISONS, ("<", "<=", "==", "!="), strict=True)),
    **{"and": "&", "or": "|", "xor": "^"},
}
# These round once, so the compiler cannot fuse them differently in two kernels.
_UNFUSED = {"add": "__fadd_rn", "subtract": "__fsub_rn", "multiply": "__fmul_rn"}
_APPROXIMATED = (
    *("exp", "exp2", "expm1", "log", "log2", "log1p"),
    *("divide", "sqrt", "logistic", "tanh", "sin", "cos"),
)
_LIBRARY = {
    **{name: f"{name}f" for name in (*FUNCTIONS, "floor", "ceil", "pow", "atan2")},
    "logistic": "mods::logistic",
    "round_even": "rintf",
    "round_away": "roundf",
    "to_float": "float",
    "to_int": "__float2int_rz",
    "float_from_bits": "__int_as_float",
    "bits_of_float": "__float_as_int",
    "count_ones": "__popc",
    "count_leading_zeros": "__clz",
}
# C++ keeps these words for itself, or CUDA has functions of the name.
_HELPERS = {"min": "minimum", "max": "maximum", "abs": "absolute", "remainder": "remainder_of"}
_HELPERS |= {op: f"bit_{op}" for op in ("and", "or", "xor", "not")}


def helper(op: str) -> str:
    return f"mods::{_HELPERS.get(op, op)}"


def library_function(op: str) -> str:
    """The accurate form of an operation that is a plain call."""
    return _LIBRARY.get(op) or helper(op)


def literal(node: Node) -> str:
    value = node.constant.item()
    if node.type == BOOL:
        return str(value).lower()
    if node.type == FLOAT and not math.isfinite(value):
        return f"__uint_as_float({node.value:#x}u)"
    if node.type == INT and value == ranges.INT_MIN:
        return "mods::kIntMin"
    text = f"{value:.9e}f" if node.type == FLOAT else str(value)
    return f"({text})" if text.startswith("-") else text


def loop(nodes: Sequence[Node], counter: int, body: Iterable[str]) -> list[str]:
    return [
        f"for_rolled<{length(nodes, counter)}>([&]([[maybe_unused]] int v{counter}) {{",
        *(f"  {line}" for line in body),
        "});",
    ]


class Writer:
    """Names and defines the nodes of a builder. `result` is the function's value.

    With `has_parts`, the positions are also there as `q_parts` and `kv_parts`.
    """

    def __init__(self, build: Builder, result: int, has_parts: bool = False) -> None:
        self._has_parts = has_parts
        self._build = build
        self._nodes = nodes = build.nodes
        self._uses = dependencies(nodes)
        self._accurate = deciding(nodes, result)
        self.loops = Loops(nodes, self.reads)

    def name(self, x: int) -> str:
        node = self._nodes[x]
        if node.op == "constant":
            return literal(node)
        return f"v{x}" if node.operands else node.op

    def statements(self, results: Iterable[int], counter: int | None = None) -> list[str]:
        """Those outside all loops, or those in a loop over the counter."""
        return [line for x in self.loops.order(results, counter) for line in self.definition(x)]

    def definition(self, x: int) -> list[str]:
        node = self._nodes[x]
        if not node.operands or node.op == "counter":
            return []
        if node.op not in REDUCTIONS:
            return [f"const {node.type} v{x} = {self._expression(x)};"]
        counter, element = node.operands
        body = [*self.statements([element], counter), f"v{x} = {self._joined(x)};"]
        return [f"{node.type} v{x} = {literal(node.identity)};", *loop(self._nodes, counter, body)]

    def _joined(self, x: int) -> str:
        """A reduction's result so far, with one more element."""
        node = self._nodes[x]
        op, total, element = REDUCTIONS[node.op], self.name(x), self.name(node.operands[1])
        if op in _ARITHMETIC and node.type == INT:
            return f"int(u32({total}) {_ARITHMETIC[op]} u32({element}))"
        if op in _UNFUSED and x in self._accurate:
            return f"{_UNFUSED[op]}({total}, {element})"
        if op in _INFIX:
            return f"{total} {_INFIX[op]} {element}"
        return f"{helper(op)}({total}, {element})"

    def reads(self, x: int) -> Iterable[int]:
        """The nodes that a node's expression names."""
        node = self._nodes[x]
        if node.op == "load":
            return self._addends(node.operands[0])
        band = self._band(node)
        return band[:1] if band else node.operands

    def _addends(self, index: int) -> list[int]:
        """An index's terms, the steadiest first, so that most of an address is found once."""
        addends: list[int] = []
        pending = [index]
        while pending:
            x = pending.pop()
            node = self._nodes[x]
            is_sum = node.op == "add" and not self._build.may_wrap("add", *node.operands)
            if is_sum and len(addends) + len(pending) < 8:
                pending += node.operands
            else:
                addends.append(x)
        return sorted(addends, key=lambda x: (len(self._uses[x] - {"b", "h"}), x))

    def _band(self, node: Node) -> tuple[int, int] | None:
        """(x, reach) if the node is `abs(x) <= reach`, which is one unsigned comparison."""
        if node.op not in ("less", "less_equal"):
            return None
        left, right = (self._nodes[x] for x in node.operands)
        if (left.op, left.type, right.op) != ("abs", INT, "constant"):
            return None
        reach = right.value - (node.op == "less")
        if reach < 0 or self._build.may_wrap("abs", *left.operands):
            return None
        return left.operands[0], reach

    def _expression(self, x: int) -> str:
        node = self._nodes[x]
        names = [self.name(operand) for operand in node.operands]
        if node.op == "load":
            data = f"captures.template data<{STORED_TYPES[node.type]}>({node.value})"
            *steady, last = map(self.name, self.reads(x))
            return f"mods::load({' + '.join([data, *steady])}, {last})"
        if node.op == "select":
            return f"{names[0]} ? {names[1]} : {names[2]}"
        if node.op in ("not", "negate"):
            return ("!" if node.op == "not" else "-") + names[0]
        if band := self._band(node):
            return f"u32({self.name(band[0])}) + {band[1]}u <= {2 * band[1]}u"
        if node.type == FLOAT:
            special = self._float_form(node, names, x in self._accurate)
        else:
            special = self._integer_form(node, names) if node.type == INT else None
        if special:
            return special
        if node.op in _INFIX:
            return f" {_INFIX[node.op]} ".join(names)
        return f"{library_function(node.op)}({', '.join(names)})"

    def _float_form(self, node: Node, names: list[str], is_accurate: bool) -> str | None:
        if is_accurate:
            return f"{_UNFUSED[node.op]}({', '.join(names)})" if node.op in _UNFUSED else None
        if factors := self._as_product(node):
            return " * ".join(factors)
        first = self._build.value_of(node.operands[0])
        if node.op == "pow" and first is not None and 0 < first < math.inf and first != 1:
            return f"ptx::exp2({names[1]} * ({math.log2(first):.9e}f))"
        return f"mods::fast_{node.op}({', '.join(names)})" if node.op in _APPROXIMATED else None

    def _as_product(self, node: Node) -> tuple[str, str] | None:
        """The factors of a multiplication, or of a division by a constant."""
        if node.op not in ("multiply", "divide"):
            return None
        left, right = map(self.name, node.operands)
        if node.op == "multiply":
            return left, right
        divisor = self._build.value_of(node.operands[1])
        is_plain = divisor is not None and 1e-30 < abs(divisor) < 1e30
        return (left, f"(1 / {right})") if is_plain else None

    def _integer_form(self, node: Node, names: list[str]) -> str | None:
        first, last = (self._build.ranges[node.operands[n]] for n in (0, -1))
        parted = next((x for x in names if x in ("q", "kv")), None) if self._has_parts else None
        if parted and node.op == "and" and (first[0] == first[1] or last[0] == last[1]):
            mask = names[names[0] == parted]
            return f"({parted}_parts.base & {mask}) + ({parted}_parts.rest & {mask})"
        if parted == names[0] and node.op == "shift_right" and 0 <= last[0] == last[1] < 32:
            return f"({parted}_parts.base >> {last[0]}) + ({parted}_parts.rest >> {last[0]})"
        if node.op in _ARITHMETIC and self._build.may_wrap(node.op, *node.operands):
            return f"int(u32({names[0]}) {_ARITHMETIC[node.op]} u32({names[1]}))"
        if node.op in ("floor_divide", "modulo") and last[0] > 0:
            if first[0] >= 0:
                return f"int(u32({names[0]}) {'%' if node.op == 'modulo' else '/'} u32({names[1]}))"
            return f"mods::{node.op}_by_positive({names[0]}, {names[1]})"
        return None
