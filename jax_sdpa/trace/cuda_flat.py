"""Writes the test of whether a score_mod treats all positions of a block alike.

A table of clipped or bucketed distances does so in most blocks. Kernels then call it for one
position, and its loads leave the loop over scores.
"""

from jax_sdpa.trace import cuda_bounds
from jax_sdpa.trace.derivatives import without_gradients
from jax_sdpa.trace.graph import postorder
from jax_sdpa.trace.program import COMPARISONS, FLOAT, Mod, dependencies, needed

_POSITIONS = {"q", "kv"}
# Those that give one value for a range of operands.
_PLATEAUS = (*COMPARISONS, "min", "max", "floor_divide", "divide", "shift_right", "to_int")


def deciders(mod: Mod) -> list[int]:
    """The integers and bools by which positions enter, or none if one seldom stays the same."""
    build, plain = without_gradients(mod)
    nodes, uses = build.nodes, dependencies(build.nodes)

    def decides(x: int) -> bool:
        loads = (y for y in needed(nodes, [x]) if nodes[y].op == "load" and uses[y] & _POSITIONS)
        return nodes[x].type != FLOAT and "score" not in uses[x] and next(loads, None) is None

    def below(x: int) -> tuple[int, ...]:
        return nodes[x].operands if uses[x] & _POSITIONS and not decides(x) else ()

    def has_plateaus(x: int) -> bool:
        if nodes[x].op in _PLATEAUS or not uses[x] & _POSITIONS:
            return True
        return bool(nodes[x].operands) and all(map(has_plateaus, nodes[x].operands))

    # A custom rule may bring in positions that only the derivative uses.
    if any(node.op == "custom_slope" for node in mod.nodes):
        return []
    found = [x for x in postorder([plain[-1]], below) if uses[x] & _POSITIONS and decides(x)]
    if any(build.counters[x] for x in found):  # it has a value at each step of a loop
        return []
    return found if all(map(has_plateaus, found)) else []


def statements(mod: Mod) -> list[str]:
    """The body of `score_mod_is_flat`."""
    lines, names = cuda_bounds.intervals(mod, deciders(mod))
    return [*lines, f"return {' && '.join(f'mods::is_single({x})' for x in names)};"]
