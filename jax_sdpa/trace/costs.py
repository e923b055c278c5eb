"""What a Mod asks of a kernel, for planning."""

import dataclasses
import functools

from jax_sdpa.trace import tangents
from jax_sdpa.trace.cuda_flat import deciders
from jax_sdpa.trace.derivatives import Derivatives, differentiate, without_gradients
from jax_sdpa.trace.loops import Loops
from jax_sdpa.trace.program import FLOAT, REDUCTIONS, Mod, dependencies, needed


@dataclasses.dataclass(frozen=True)
class Site:
    """A load that has a gradient."""

    capture: int
    uses: frozenset[str]  # the arguments that its index depends on
    needs_score: bool = False  # whether that gradient depends on the score


@dataclasses.dataclass(frozen=True)
class Cost:
    """Counts are of the work for each element: not of what a row or a column shares.

    The compiler shares no loop, so every step of one counts. Its loads count once.
    """

    operations: int
    loads: int
    has_slope: bool  # false where the derivative by the score is always 1, and for a mask
    sites: tuple[Site, ...]
    # The arguments that decide whether a block is flat (cuda_flat.py). None, if it seldom is.
    flatness_uses: frozenset[str] = frozenset()


@functools.lru_cache(maxsize=256)
def cost(mod: Mod) -> Cost:
    build, plain = without_gradients(mod)
    plain_uses = dependencies(build.nodes)
    nodes, loops = build.nodes, Loops(build.nodes)

    def is_own(x: int) -> bool:
        in_loop = bool(loops.counters[x]) or nodes[x].op in REDUCTIONS
        return in_loop or "score" in plain_uses[x] or {"q", "kv"} <= plain_uses[x]

    operations = sum(loops.work_of(x) for x in loops.order(plain[-1:]) if is_own(x))
    loads = sum(nodes[x].op == "load" and is_own(x) for x in needed(nodes, plain[-1:]))
    if mod.nodes[-1].type != FLOAT:
        return Cost(operations, loads, False, ())
    found = differentiate(mod)
    flatness = frozenset().union(*(plain_uses[x] for x in deciders(mod)))
    has_slope = bool(found.build.value_of(found.slope) != 1)
    return Cost(operations, loads, has_slope, _sites(found), flatness)


def tangent_sites(mod: Mod, captures_move: bool) -> tuple[Site, ...]:
    """The loads to whose gradients' tangents a Hessian-vector product adds."""
    return _sites(tangents.gradient_tangents(mod, captures_move))


def _sites(found: Derivatives) -> tuple[Site, ...]:
    uses = dependencies(found.build.nodes)
    return tuple(
        Site(found.build.nodes[x].value, uses[x], "score" in uses[x] | uses[change])
        for x, change in found.loads.items()
    )
