"""Writes a mask as interval arithmetic, on csrc/kernels/mods/interval.h and its neighbours."""

from collections.abc import Iterator, Sequence

from jax_sdpa.trace import cuda_values
from jax_sdpa.trace.derivatives import without_gradients
from jax_sdpa.trace.graph import postorder
from jax_sdpa.trace.loops import Loops
from jax_sdpa.trace.program import (
    COMPARISONS,
    INT,
    NARROWINGS,
    REDUCTIONS,
    ROUNDINGS,
    Mod,
    Node,
    dependencies,
    needed,
)

# Functions that never fall, exactly or but for the library's rounding.
_RISING = (*ROUNDINGS, *NARROWINGS, "sqrt")
_NEARLY_RISING = (
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "cbrt", "logistic", "erf"),
    *("asin", "atan", "sinh", "tanh", "asinh", "acosh", "atanh"),
)
# Those with a helper on intervals. Any other result may be anything.
_BOUNDED = (
    *("add", "subtract", "multiply", "divide", "remainder", "floor_divide", "modulo"),
    *("divide_unsigned", "remainder_unsigned", "wrap_index", "min", "max", "negate", "abs"),
    *("and", "or", "xor", "not", "shift_left", "shift_right", "shift_right_unsigned"),
    *(*COMPARISONS, "select", "to_float", "to_int"),
)
_SYMBOLS = dict(zip(COMPARISONS, ("<", "<=", "==", "!="), strict=True))


def bounded_captures(mask: Mod) -> frozenset[int]:
    """The captures that `mask_mod_bounds` may call `captures.bounds` on."""
    build, plain = without_gradients(mask)
    uses = dependencies(build.nodes)
    loads = [x for x in needed(build.nodes, [plain[-1]]) if build.nodes[x].op == "load"]
    ranged = (x for x in loads if uses[x] & {"q", "kv"} and not build.counters[x])
    return frozenset(build.nodes[x].value for x in ranged)


def statements(mask: Mod) -> list[str]:
    """The body of `mask_mod_bounds`."""
    lines, (result,) = intervals(mask, without_gradients(mask)[1][-1:])
    return [*lines, f"return {result};"]


def intervals(mask: Mod, results: Sequence[int]) -> tuple[list[str], list[str]]:
    """The statements that bound some nodes of `without_gradients(mask)`, and the bounds' names."""
    writer = _IntervalWriter(mask)
    return writer.statements(results), [writer.name(x) for x in results]


class _IntervalWriter:
    """What depends on neither position is one value, and is computed as the mask computes it."""

    def __init__(self, mask: Mod) -> None:
        build, plain = without_gradients(mask)
        self._mask, self._nodes = mask, build.nodes
        self._varies = [bool(uses & {"q", "kv"}) for uses in dependencies(build.nodes)]
        self._values = cuda_values.Writer(build, plain[-1])
        self._loops = Loops(
            build.nodes,
            lambda x: build.nodes[x].operands if self._varies[x] else self._values.reads(x),
        )

    def name(self, x: int) -> str:
        name = self._values.name(x)
        return name if self._varies[x] else f"mods::exactly({name})"

    def statements(self, results: Sequence[int], counter: int | None = None) -> list[str]:
        order = sorted(self._loops.order(results, counter), key=self._varies.__getitem__)
        return [line for x in order for line in self._definition(x)]

    def _definition(self, x: int) -> list[str]:
        node = self._nodes[x]
        if not self._varies[x] or not node.operands:
            return self._values.definition(x)
        names = [self.name(operand) for operand in node.operands]
        head = f"Interval<{node.type}> v{x} ="
        if node.op not in REDUCTIONS:
            in_loop = bool(self._loops.counters[x])
            line = f"{head} {_expression(self._mask, node, names, in_loop)};"
            return [line] if in_loop else [line, *self._narrowings(x)]
        counter, element = node.operands
        body = self.statements([element], counter)
        body.append(f"v{x} = {cuda_values.helper(REDUCTIONS[node.op])}(v{x}, {names[1]});")
        start = f"{head} mods::exactly({cuda_values.literal(node.identity)});"
        return [start, *cuda_values.loop(self._nodes, counter, body)]

    def _narrowings(self, x: int) -> Iterator[str]:
        for sides, test in _guarded_matches(self._nodes, x):
            # The index of a single value has no interval, and may have no name either.
            if all(self._varies[side] for side in sides):
                kept = ", ".join(self._passing(side, test) for side in sides)
                yield f"if (v{x}.high && !v{x}.low) v{x}.high = mods::meet({kept});"

    def _passing(self, load: int, test: str) -> str:
        _, _, (index,), capture = self._nodes[load]
        return (
            f"mods::passing(captures, {capture}, {self.name(index)}, "
            f"{self._mask.captures[capture].size}, {self.name(load)}, "
            f"[](int x) {{ return {test}; }})"
        )


def _expression(mask: Mod, node: Node, names: Sequence[str], in_loop: bool) -> str:
    if node.op == "load":
        stored, size = cuda_values.STORED_TYPES[node.type], mask.captures[node.value].size
        gather = "gather_one" if in_loop else "gather"
        return f"mods::{gather}<{node.type}, {stored}>(captures, {node.value}, {names[0]}, {size})"
    if node.op == "multiply" and node.operands[0] == node.operands[1]:
        return f"mods::square({names[0]})"
    if node.op in _BOUNDED:
        return f"{cuda_values.helper(node.op)}({', '.join(names)})"
    if node.op in _RISING + _NEARLY_RISING:
        function = f"[](float x) {{ return {cuda_values.library_function(node.op)}(x); }}"
        bounds = f"mods::rising({names[0]}, {function})"
        return bounds if node.op in _RISING else f"mods::widened({bounds})"
    return f"mods::anything<{node.type}>()"


def _guarded_matches(nodes: Sequence[Node], x: int) -> Iterator[tuple[tuple[int, ...], str]]:
    """Finds `(ids[i] > 0) & (ids[i] == ids[j])` and the like, as the two loads and the test.

    Such ids set a value aside for "none". It lies between the others all along the sequence, so
    plain bounds could not tell one span from another.
    """
    if nodes[x].op != "and":
        return
    terms = postorder([x], lambda y: nodes[y].operands if nodes[y].op == "and" else ())
    comparisons = [nodes[y] for y in terms if nodes[y].op in COMPARISONS]
    for match in comparisons:
        if match.op != "equal" or any(nodes[y][:2] != ("load", INT) for y in match.operands):
            continue
        for guard in comparisons:
            constants = [y for y in guard.operands if nodes[y].op == "constant"]
            if constants and set(guard.operands) & set(match.operands):
                sides = [
                    cuda_values.literal(nodes[y]) if y in constants else "x" for y in guard.operands
                ]
                yield match.operands, f" {_SYMBOLS[guard.op]} ".join(sides)
