"""A `score_mod`'s derivative as a program of its own, which can be differentiated again.

The programs here are never stored. Capture `n + len(mod.captures)` is the tangent of capture `n`,
and they take these arguments too:

    score_tangent       the tangent of the score
    gradient            the cotangent of the function's result
    gradient_tangent    the tangent of that
"""

import dataclasses
import functools

from jax_sdpa.trace import derivatives
from jax_sdpa.trace.builder import Builder
from jax_sdpa.trace.derivatives import Derivatives
from jax_sdpa.trace.program import FLOAT, Mod


@functools.lru_cache(maxsize=64)
def tangent(mod: Mod, captures_move: bool) -> Mod:
    """The tangent of the function's result."""
    build, _, moved = _with_tangent(mod, captures_move)
    return _program(mod, build, moved)


@functools.lru_cache(maxsize=64)
def gradient_tangents(mod: Mod, captures_move: bool) -> Derivatives:
    """Its slope and its loads' gradients are the tangents of the function's gradients.

    Those are the gradients of `gradient_tangent * result + gradient * (the result's tangent)`.
    """
    build, value, moved = _with_tangent(mod, captures_move)
    terms = (
        build("multiply", value, build.given("gradient_tangent")),
        build("multiply", moved, build.given("gradient")),
    )
    found = derivatives.differentiate(_program(mod, build, build("add", *terms)))
    nodes, count = found.build.nodes, len(mod.captures)
    loads = {x: change for x, change in found.loads.items() if nodes[x].value < count}
    return dataclasses.replace(found, loads=loads)


def _with_tangent(mod: Mod, captures_move: bool) -> tuple[Builder, int, int]:
    """A copy of the program, and the positions of its result and of that one's tangent."""
    build, copies = derivatives.copied(mod, keeps_gradients=True)
    seeds = {}
    for position, node in enumerate(mod.nodes):
        if node.op == "score":
            seeds[position] = build.given("score_tangent")
        elif node.op == "load" and node.type == FLOAT and captures_move:
            size, index = mod.captures[node.value].size, copies[node.operands[0]]
            seeds[position] = build.load(node.value + len(mod.captures), FLOAT, size, index)
    moved = derivatives.push_forward(mod, build, copies, seeds, keeps_gradients=True)
    return build, copies[-1], moved


def _program(mod: Mod, build: Builder, result: int) -> Mod:
    return Mod(tuple(build.nodes[: result + 1]), 2 * mod.captures)
