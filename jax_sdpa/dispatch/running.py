"""Runs a pass on one device, by the entry that is chosen for it."""

import functools
import warnings

from jax_sdpa.core import ragged, selection, weights
from jax_sdpa.core.entry import Choice, Unsupported
from jax_sdpa.core.passes import Outputs, Pass
from jax_sdpa.core.problem import Problem
from jax_sdpa.core.task import Placement, Task
from jax_sdpa.cuda.runtime import ffi  # noqa: F401  (registers the target that exported programs call)
from jax_sdpa.dispatch import choice


def run(problem: Problem, placement: Placement, arrays: Pass) -> Outputs:
    """Traces a pass on one device's arrays, whose shapes decide the entry and its plan."""
    compact = arrays._replace(operands=selection.compact(problem, arrays.operands))
    return selection.weights_like(problem, _run(problem, placement, compact), arrays.operands)


def _run(problem: Problem, placement: Placement, arrays: Pass) -> Outputs:
    if arrays.operands.query_starts is not None and problem.mapped_axes:
        return ragged.one_by_one(lambda one, own: _run(one, placement, own), problem, arrays)
    if not problem.keeps_weights:
        return _by_entry(placement, problem, arrays)
    is_kept = choice.keeps_weights(Task(problem, arrays, placement))
    return weights.forward(
        functools.partial(_by_entry, placement), problem, arrays, is_kept=is_kept
    )


def _by_entry(placement: Placement, problem: Problem, arrays: Pass) -> Outputs:
    task = Task(problem, arrays, placement)
    failed: dict[str, str] = {}
    while True:
        chosen = choose_aloud(task, failed)
        try:
            return chosen.entry.planner.run(task, chosen.plan, choice.choose)
        except Unsupported as unsupported:  # a limit that shows only in its launches
            failed[chosen.entry.name] = str(unsupported)


def choose_aloud(task: Task, failed: dict[str, str] | None = None) -> Choice:
    """`choice.choose`, with a warning where a GPU falls back to the XLA path."""
    chosen = choice.choose(task, failed)
    is_on_gpu = task.placement.platform in choice.KERNEL_PLATFORMS
    if chosen.is_xla and is_on_gpu and choice.wants_kernels(task):
        warn_once(chosen.reason)
    return chosen


@functools.cache
def warn_once(reason: str) -> None:
    warnings.warn(
        f"jax_sdpa is using its slower XLA path on this GPU: {reason}. "
        'Pass implementation="xla" to accept that silently.',
        RuntimeWarning,
        stacklevel=2,
    )
