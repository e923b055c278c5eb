"""What a Mod asks of a kernel, for planning."""

import dataclasses

from jax_sdpa.trace.derivatives import differentiate, without_gradients
from jax_sdpa.trace.program import FLOAT, Mod, dependencies, needed


@dataclasses.dataclass(frozen=True)
class Site:
    """A load that has a gradient."""

    capture: int
    uses: frozenset[str]  # the arguments that its index depends on


@dataclasses.dataclass(frozen=True)
class Cost:
    """Counts are of the work for each element: not of what a row or a column shares."""

    operations: int
    loads: int
    has_slope: bool  # false where the derivative by the score is always 1, and for a mask
    sites: tuple[Site, ...]


def cost(mod: Mod) -> Cost:
    build, plain = without_gradients(mod)
    uses = dependencies(build.nodes)
    own = [
        build.nodes[x].op
        for x in needed(build.nodes, [plain[-1]])
        if build.nodes[x].operands and ("score" in uses[x] or {"q", "kv"} <= uses[x])
    ]
    if mod.nodes[-1].type != FLOAT:
        return Cost(len(own), own.count("load"), False, ())
    found = differentiate(mod)
    uses = dependencies(found.build.nodes)
    sites = tuple(Site(found.build.nodes[x].value, uses[x]) for x in found.loads)
    return Cost(len(own), own.count("load"), bool(found.build.value_of(found.slope) != 1), sites)
