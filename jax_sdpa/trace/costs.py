"""What a Mod asks of a kernel, for planning."""

import dataclasses
import functools

from jax_sdpa.trace.cuda_flat import deciders
from jax_sdpa.trace.derivatives import differentiate, without_gradients
from jax_sdpa.trace.program import FLOAT, Mod, dependencies, needed


@dataclasses.dataclass(frozen=True)
class Site:
    """A load that has a gradient."""

    capture: int
    uses: frozenset[str]  # the arguments that its index depends on
    needs_score: bool = False  # whether that gradient depends on the score


@dataclasses.dataclass(frozen=True)
class Cost:
    """Counts are of the work for each element: not of what a row or a column shares."""

    operations: int
    loads: int
    has_slope: bool  # false where the derivative by the score is always 1, and for a mask
    sites: tuple[Site, ...]
    # The arguments that decide whether a block is flat (cuda_flat.py). None, if it seldom is.
    flatness_uses: frozenset[str] = frozenset()


@functools.lru_cache(maxsize=256)
def cost(mod: Mod) -> Cost:
    build, plain = without_gradients(mod)
    uses = plain_uses = dependencies(build.nodes)
    own = [
        build.nodes[x].op
        for x in needed(build.nodes, [plain[-1]])
        if build.nodes[x].operands and ("score" in uses[x] or {"q", "kv"} <= uses[x])
    ]
    if mod.nodes[-1].type != FLOAT:
        return Cost(len(own), own.count("load"), False, ())
    found = differentiate(mod)
    uses = dependencies(found.build.nodes)
    sites = tuple(
        Site(found.build.nodes[x].value, uses[x], "score" in uses[x] | uses[change])
        for x, change in found.loads.items()
    )
    flatness = frozenset().union(*(plain_uses[x] for x in deciders(mod)))
    has_slope = bool(found.build.value_of(found.slope) != 1)
    return Cost(len(own), own.count("load"), has_slope, sites, flatness)
