"""How much a function may do, if the kernels are to run it."""

from jax_sdpa.trace.builder import MAX_OPERATIONS, TooLong
from jax_sdpa.trace.derivatives import differentiate, without_gradients
from jax_sdpa.trace.loops import Loops
from jax_sdpa.trace.program import FLOAT, Mod, Unsupported, needed

# The operations that run for one score, with every step of its loops. Past this a launch would take
# minutes, where XLA can use matmuls.
MAX_WORK = 2**15
# A kernel keeps no vector, so the gradient of a nested loop runs the inner loop again at each step.
MAX_GRADIENT_WORK = 2**20


def check(mod: Mod) -> None:
    """Raises Unsupported for a program that is too long to compile or to run."""
    build, plain = without_gradients(mod)
    if sum(bool(build.nodes[x].operands) for x in needed(build.nodes, plain[-1:])) > MAX_OPERATIONS:
        raise TooLong
    if not mod.has_loops:
        return
    if Loops(build.nodes).work(plain[-1:]) > MAX_WORK:
        raise Unsupported(f"loops of more than {MAX_WORK} operations for each score")
    if mod.nodes[-1].type == FLOAT and _gradient_work(mod) > MAX_GRADIENT_WORK:
        raise Unsupported(
            f"loops whose gradient takes more than {MAX_GRADIENT_WORK} operations for each score"
        )


def _gradient_work(mod: Mod) -> int:
    found = differentiate(mod)
    loops = Loops(found.build.nodes)
    return loops.work([found.slope]) + sum(
        loops.work([x, change], sorted(loops.counters[x])) for x, change in found.loads.items()
    )
