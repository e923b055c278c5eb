"""Differentiates a program by JAX's rules, for the kernels."""

import dataclasses
import functools
import math

from jax_sdpa.trace.branches import Branches
from jax_sdpa.trace.builder import Builder
from jax_sdpa.trace.loops import length
from jax_sdpa.trace.program import ARGUMENTS, FLOAT, NARROWINGS, ROUNDINGS, Mod, Node, open_counters

_FLAT = (
    "stop_gradient",
    "to_float",
    "float_from_bits",
    "load",
    "reduce_min",
    "reduce_max",
    *ROUNDINGS,
)
_CHOICES = ("select", "branch")
# These give finite results for finite operands. So does "score": at -inf the key is hidden.
_FINITE = ("score", "to_float", "add", "subtract", "multiply", "negate", "abs", "min", "max")


@dataclasses.dataclass(frozen=True)
class Derivatives:
    """Positions in `build`, whose score stands beside one more argument, "cotangent"."""

    build: Builder
    value: int
    slope: int  # of the value by the score
    loads: dict[int, int]  # each load that has a gradient, and that at each step of its counters


def without_gradients(mod: Mod) -> tuple[Builder, list[int]]:
    """The program with no operation that only steers derivatives, and where each node went."""
    return copied(mod, keeps_gradients=False)


def copied(mod: Mod, *, keeps_gradients: bool) -> tuple[Builder, list[int]]:
    """The program in a builder, and where each node went."""
    mod.require_program()
    build = Builder(is_bounded=False)
    plain: list[int] = []
    for node in mod.nodes:
        operands = [plain[x] for x in node.operands]
        if node.op in ARGUMENTS:
            plain.append(build.argument(node.op))
        elif node.op == "constant":
            plain.append(build.constant(node.type, node.constant))
        elif node.op == "load":
            size = mod.captures[node.value].size
            plain.append(build.load(node.value, node.type, size, operands[0]))
        elif node.op == "counter":
            plain.append(build.counter(length(mod.nodes, len(plain)), node.value))
        elif not operands:
            plain.append(build.given(node.op))
        elif keeps_gradients:
            plain.append(build(node.op, *operands))
        elif node.op in ("stop_gradient", "custom_slope"):
            plain.append(operands[0])
        else:
            plain.append(build("select" if node.op == "branch" else node.op, *operands))
    return build, plain


@functools.lru_cache(maxsize=256)
def differentiate(mod: Mod) -> Derivatives:
    build, plain = without_gradients(mod)
    zero = build.real(0)

    def through(position: int, number: int, change: int) -> int:
        node = mod.nodes[position]
        operands = [plain[x] for x in node.operands]
        return _through(build, node.op, operands, plain[position], number, change)

    def accumulate(sums: dict[int, int], key: int, term: int) -> None:
        sums[key] = build("add", sums[key], term) if key in sums else term

    # Forwards for the slope: then `where(c, score + x, score)` is seen to have slope 1.
    seeds = {x: build.real(1) for x, node in enumerate(mod.nodes) if node.op == "score"}
    slope = push_forward(mod, build, plain, seeds, keeps_gradients=False)

    last = len(mod.nodes) - 1
    cotangents = {last: build.given("cotangent")}
    loads: dict[int, int] = {}
    branches = Branches(mod.nodes, plain.__getitem__, build)
    at_risk = _at_risk(mod)
    counters = [{plain[x] for x in own} for own in open_counters(mod.nodes)]

    def summed(change: int, over: set[int]) -> int:
        for counter in sorted(over, reverse=True):
            change = build("reduce_add", counter, change)
        return change

    for position, node in reversed(list(enumerate(mod.nodes))):
        if position not in cotangents:
            continue
        if node.op == "load":
            # Its index may have lost a counter along with the operations that steer derivatives.
            lost = counters[position] - build.counters[plain[position]]
            accumulate(loads, plain[position], summed(cotangents[position], lost))
        steps = set[int]().union(*(counters[x] for x in node.operands))
        for number, x in _sources(node):
            change = through(position, number, cotangents[position])
            if branches.needs_cut(position) and (position, number) in at_risk:
                change = build("select", branches.taken(position), change, zero)
            # An operand that is the same at every step of a loop gets the sum over the steps.
            accumulate(cotangents, x, summed(change, steps - counters[x]))
    return Derivatives(build, plain[last], slope, dict(sorted(loads.items())))


def push_forward(
    mod: Mod, build: Builder, copies: list[int], seeds: dict[int, int], *, keeps_gradients: bool
) -> int:
    """The tangent of the result, in the builder that `copied` gave, from those of some nodes."""
    zero, moved = build.real(0), dict(seeds)
    for position, node in enumerate(mod.nodes):
        operands = [copies[x] for x in node.operands]
        if node.op in _CHOICES and not moved.keys().isdisjoint(node.operands):
            cases = (moved.get(x, zero) for x in node.operands[1:])
            moved[position] = build(node.op if keeps_gradients else "select", operands[0], *cases)
        elif node.op == "reduce_add" and node.operands[1] in moved:
            moved[position] = build("reduce_add", operands[0], moved[node.operands[1]])
        elif terms := [
            _through(build, node.op, operands, copies[position], number, moved[x])
            for number, x in _sources(node)
            if x in moved
        ]:
            moved[position] = functools.reduce(functools.partial(build, "add"), terms)
    return moved.get(len(mod.nodes) - 1, zero)


def _at_risk(mod: Mod) -> set[tuple[int, int]]:
    """The (node, operand number) by which a cotangent of 0 can become NaN on its way to a load."""
    finite: set[int] = set()
    loaded: set[int] = set()
    found = set()
    for position, node in enumerate(mod.nodes):
        floats = [x for x in node.operands if mod.nodes[x].type == FLOAT]
        stays_finite = node.op in (*_FINITE, *_CHOICES) and finite.issuperset(floats)
        if stays_finite or (node.op == "constant" and math.isfinite(node.constant)):
            finite.add(position)
        elif node.op == "load":
            loaded.add(position)
        for number, x in _sources(node):
            if x not in loaded:
                continue
            loaded.add(position)
            other = node.operands[number - 1]
            if node.op == "divide" and number == 0 and mod.nodes[other].op == "constant":
                is_safe = abs(mod.nodes[other].constant) > 0
            else:
                is_safe = node.op == "multiply" and other in finite
            if not is_safe:
                found.add((position, number))
    return found


def _sources(node: Node) -> list[tuple[int, int]]:
    """The operands that a node's derivative comes from, with their numbers."""
    if node.type != FLOAT or node.op in _FLAT:
        return []
    skipped = {"select": 0, "branch": 0, "reduce_add": 0, "custom_slope": 2}.get(node.op)
    return [(number, x) for number, x in enumerate(node.operands) if number != skipped]


def _through(build: Builder, op: str, operands: list[int], y: int, number: int, change: int) -> int:
    """`change` times the derivative of the result `y` by one operand."""
    zero = build.real(0)
    match op, number:
        case ("add" | "reduce_add", _) | ("subtract" | "remainder" | "custom_slope", 0):
            return change
        case ("subtract", 1) | ("negate", 0):
            return build("negate", change)
        case (("select" | "branch"), _):
            return build(
                "select", operands[0], *((change, zero) if number == 1 else (zero, change))
            )
        case "abs", _:
            is_rising = build("less_equal", zero, operands[0])
            return build("select", is_rising, change, build("negate", change))
        case "divide", 0:
            return build("divide", change, operands[1])
        case _ if op in NARROWINGS:
            return change
        case _ if len(operands) == 1:
            return build("multiply", change, _function_slope(build, op, operands[0], y))
    return build("multiply", change, _partial(build, op, operands, y, number))


def _partial(build: Builder, op: str, operands: list[int], y: int, number: int) -> int:
    own, other = operands[number], operands[1 - number]
    zero, one = build.real(0), build.real(1)
    match op, number:
        case "multiply", _:
            return other
        case "custom_slope", _:
            return operands[2]
        case "divide", _:
            return build("negate", build("divide", y, own))
        case "remainder", _:
            return build("round_even", build("divide", build("subtract", y, other), own))
        case (("min" | "max"), _):
            share = build("select", build("equal", other, y), build.real(0.5), one)
            return build("select", build("equal", own, y), share, zero)
        case "pow", 0:
            slope = build("multiply", other, build("pow", own, build("subtract", other, one)))
            return build("select", build("equal", other, zero), zero, slope)
        case "pow", _:
            base = build("select", build("equal", other, zero), one, other)
            return build("multiply", y, build("log", base))
        case "atan2", _:
            norm = build("add", build("multiply", own, own), build("multiply", other, other))
            return build("divide", build("negate", other) if number else other, norm)
    raise AssertionError(op)


def _function_slope(build: Builder, op: str, x: int, y: int) -> int:
    one = build.real(1)

    def square(z: int) -> int:
        return build("multiply", z, z)

    def times(factor: float, z: int) -> int:
        return build("multiply", z, build.real(factor))

    match op:
        case "exp":
            return y
        case "exp2":
            return times(math.log(2), y)
        case "expm1":
            return build("add", y, one)
        case "log":
            return build("divide", one, x)
        case "log2":
            return build("divide", build.real(1 / math.log(2)), x)
        case "log1p":
            return build("divide", one, build("add", x, one))
        case "sqrt":
            return times(0.5, build("rsqrt", x))
        case "rsqrt":
            return times(-0.5, build("divide", y, x))
        case "cbrt":
            return build("divide", build.real(1 / 3), square(y))
        case "logistic":
            return build("multiply", y, build("subtract", one, y))
        case "erf" | "erfc":
            bell = build("exp", build("negate", square(x)))
            return times((2 if op == "erf" else -2) / math.sqrt(math.pi), bell)
        case "sin" | "sinh" | "cosh":
            return build({"sin": "cos", "sinh": "cosh", "cosh": "sinh"}[op], x)
        case "cos":
            return build("negate", build("sin", x))
        case "tan":
            return build("add", square(y), one)
        case "tanh":
            return build("subtract", one, square(y))
        case "asin" | "acos":
            return times(
                1 if op == "asin" else -1, build("rsqrt", build("subtract", one, square(x)))
            )
        case "atan":
            return build("divide", one, build("add", square(x), one))
        case "atanh":
            return build("divide", one, build("subtract", one, square(x)))
        case "asinh" | "acosh":
            return build("rsqrt", build("add" if op == "asinh" else "subtract", square(x), one))
    raise AssertionError(op)
