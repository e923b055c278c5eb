"""The C++ functions that kernels call. Only numbers and our own names go into them.

They read captures through `captures.data<T>(n)`, and stay in bounds for any `q`, and for `b`, `h`
and `kv` from 0 to 2**30 - 1.
"""

from jax_sdpa.trace import cuda_bounds, cuda_flat, tangents
from jax_sdpa.trace.cuda_logit import LogitWriter
from jax_sdpa.trace.cuda_values import Writer, loop
from jax_sdpa.trace.derivatives import Derivatives, differentiate, without_gradients
from jax_sdpa.trace.program import Mod

_INDICES = "int b, int h, int q, int kv"
_PARTS = "int b, int h, mods::Position q_parts, mods::Position kv_parts"
_INTERVALS = "int b, int h, Interval<int> q, Interval<int> kv"


def cuda_source(score: Mod | None, mask: Mod | None) -> str:
    """The part of a kernel's prelude that defines the given functions."""
    if not score and not mask:
        return ""
    headers = ("capture_bounds", "float_bounds", "integer_bounds")
    lines = [f'#include "mods/{name}.h"' for name in ("floats", "integers", *headers)]
    if any(mod and mod.has_loops for mod in (score, mask)):
        lines.append('#include "common/basics.h"')
    lines.append("namespace sdpa {")
    if score:
        lines += _score_functions(score)
    if mask:
        lines += _mask_functions(mask)
    return "\n".join([*lines, "}  // namespace sdpa", ""])


def cuda_score_logit(mod: Mod) -> str:
    """The form of a `score_mod` that all kernels take logits from. It follows `cuda_source`."""
    found = differentiate(mod)
    writer = LogitWriter(found.build, found.value)
    body = ["[[maybe_unused]] const float score = float(input);", *_with_slope(found, writer)]
    function = _function("float score_logit", f"auto input, {_INDICES}, float& slope", body)
    return "\n".join(["namespace sdpa {", *function, "}  // namespace sdpa", ""])


def cuda_tangents(mod: Mod, captures_move: bool) -> str:
    """A `score_mod`'s functions for second derivatives (tangents.py). They follow `cuda_source`."""
    parameters = f"float score, {_INDICES}, float score_tangent"
    build, plain = without_gradients(tangents.tangent(mod, captures_move))
    found = tangents.gradient_tangents(mod, captures_move)
    writer = Writer(found.build, found.value)
    of_gradient = f"{parameters}, float gradient, float gradient_tangent"
    lines = [
        "namespace sdpa {",
        *_function(
            "float score_mod_tangent", parameters, _giving(Writer(build, plain[-1]), plain[-1])
        ),
        *_function("float score_mod_gradient_tangent", of_gradient, _giving(writer, found.slope)),
        *_function(
            "void score_mod_capture_tangents",
            f"{of_gradient}, Add&& add",
            ["[[maybe_unused]] const float cotangent = 1;", *_capture_gradients(found, writer)],
            ", class Add",
        ),
    ]
    return "\n".join([*lines, "}  // namespace sdpa", ""])


def _giving(writer: Writer, result: int) -> list[str]:
    return [*writer.statements([result]), f"return {writer.name(result)};"]


def _with_slope(found: Derivatives, writer: Writer) -> list[str]:
    return [
        *writer.statements([found.value, found.slope]),
        f"slope = {writer.name(found.slope)};",
        f"return {writer.name(found.value)};",
    ]


def _function(head: str, parameters: str, body: list[str], types: str = "") -> list[str]:
    return [
        f"template <class Captures{types}>",
        f"DEVICE {head}(const Captures& captures, {parameters}) {{",
        *(f"  {line}" for line in body),
        "}",
    ]


def _score_functions(mod: Mod) -> list[str]:
    found = differentiate(mod)
    writer = Writer(found.build, found.value)
    parameters = f"float score, {_INDICES}"
    flat = []
    if cuda_flat.deciders(mod):
        flat = _function("bool score_mod_is_flat", _INTERVALS, cuda_flat.statements(mod))
    return [
        *flat,
        *_function("float score_mod", parameters, _giving(writer, found.value)),
        *_function("float score_mod", f"{parameters}, float& slope", _with_slope(found, writer)),
        *_function(
            "void score_mod_capture_gradients",
            f"{parameters}, float cotangent, Add&& add",
            _capture_gradients(found, writer),
            ", class Add",
        ),
    ]


def _capture_gradients(found: Derivatives, writer: Writer) -> list[str]:
    """Calls `add` for each load, at every step of its counters. Loads share a loop if they can."""
    nodes = found.build.nodes
    nests: dict[frozenset[int], tuple[list[int], list[str]]] = {}
    for site, (x, change) in enumerate(found.loads.items()):
        results, lines = nests.setdefault(writer.loops.counters[x], ([], []))
        (index,) = nodes[x].operands
        results += [index, change]
        lines.append(f"add({site}, {nodes[x].value}, {writer.name(index)}, {writer.name(change)});")
    outside: list[int] = []
    calls: list[str] = []
    for counters, (results, lines) in nests.items():
        for counter in sorted(counters, reverse=True):
            lines = loop(nodes, counter, [*writer.statements(results, counter), *lines])
            results = writer.loops.invariants(results, counter)
        outside += results
        calls += lines
    return [*writer.statements(outside), *calls]


def _mask_functions(mod: Mod) -> list[str]:
    build, plain = without_gradients(mod)
    writer = Writer(build, plain[-1], has_parts=True)
    value = [
        f"[[maybe_unused]] const int {x} = {x}_parts.base + {x}_parts.rest;" for x in ("q", "kv")
    ]
    value += [*writer.statements([plain[-1]]), f"return {writer.name(plain[-1])};"]
    return [
        *_function("bool mask_mod", _PARTS, value),
        *_function(
            "Interval<bool> mask_mod_bounds",
            _INTERVALS,
            cuda_bounds.statements(mod),
        ),
    ]
