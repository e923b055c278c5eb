"""Times the default plan of each workload beside every other candidate.

The fwd rows vary the forward tiling, and the train rows the backward one.
"""

import argparse
import dataclasses
import functools
import statistics
import sys
from collections.abc import Sequence
from typing import Any

import jax

from benchmarks import measure, run
from benchmarks.contender import Contender, Variant, our_arguments
from benchmarks.workloads import Inputs, Workload, input_shapes
from jax_sdpa.api.arguments import abstract_operands, to_operands
from jax_sdpa.api.validation import check_call
from jax_sdpa.core.entry import Choice
from jax_sdpa.core.operands import Results
from jax_sdpa.core.passes import Backward, Forward, Pass
from jax_sdpa.core.task import Placement, Task
from jax_sdpa.cuda.kernels.tiling import Tiling
from jax_sdpa.dispatch import choice, running, tuner
from jax_sdpa.dispatch.description import backward_task


def _task(w: Workload, train: bool) -> Task:
    """The pass under test."""
    shapes = input_shapes(w)
    problem, arguments = check_call(*shapes[:3], **our_arguments(w, shapes))
    problem = dataclasses.replace(problem, bias_gradient=train and w.bias is not None)
    arrays = Forward(abstract_operands(problem, arguments))
    forward = Task(problem, arrays, Placement("cuda", self_contained=True))
    return backward_task(forward) if train else forward


def candidates(w: Workload, train: bool) -> list[Choice]:
    """The plans of the pass under test, the default first."""
    return tuner.contenders(_task(w, train))


def _label(tiling: Tiling) -> str:
    block_q, block_kv, *others = dataclasses.asdict(tiling).items()
    fields = (f"{name}={value}" for name, value in others)
    return " ".join([tiling.kernel, f"{block_q[1]}x{block_kv[1]}", *fields])


def _contender(index: int, w: Workload, train: bool) -> list[Variant]:
    """The candidate of that rank, if there are so many."""
    plans = candidates(w, train)
    if index >= len(plans):
        return []
    task, chosen = _task(w, train), plans[index]

    def run_chosen(arrays: Pass) -> Any:
        own = dataclasses.replace(task, arrays=arrays)
        return chosen.entry.planner.run(own, chosen.plan, choice.choose)

    def attend(inputs: Inputs) -> tuple[jax.Array, ...]:
        operands = to_operands(*check_call(*inputs[:3], **our_arguments(w, inputs)))
        if not train:
            return (run_chosen(Forward(operands)).out,)
        results = running.run(task.problem.wanting(()), task.placement, Forward(operands))
        gradients = run_chosen(Backward(operands, results, Results(inputs.d_out)))
        return (results.out, *jax.tree.leaves(gradients))

    compiled = jax.jit(attend).lower(input_shapes(w)).compile()
    label = _label(chosen.plan.tiling)
    return [Variant(lambda inputs: lambda: jax.block_until_ready(compiled(inputs)), label)]


def report(row: dict[str, Any], show_all: bool = False) -> tuple[float, str]:
    """The default's time over the best one, and the lines to print. It is NaN if a plan failed."""
    title = f"{row['workload']['name']:<24}{row['pass']:<6}"
    results = [x for x in row["results"].values() if x]
    if failures := [x["failed"] for x in results if "failed" in x]:
        return float("nan"), f"{title}{len(failures)} of {len(results)} plans failed: {failures[0]}"
    default, ranked = results[0], sorted(results, key=lambda x: x["microseconds"])
    ratio = default["microseconds"] / ranked[0]["microseconds"]
    lines = [f"{title}{default['microseconds']:9.1f} us, {ratio:.3f} of the best of {len(results)}"]
    for x in ranked if show_all else ranked[: ranked[0] is not default]:
        lines.append(f"{'default' * (x is default):>30}{x['microseconds']:9.1f} us, {x['variant']}")
    return ratio, "\n".join(lines)


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.plans", description=__doc__)
    run.add_workload_options(parser)
    parser.add_argument("--all", action="store_true", help="print every candidate's time")
    options = parser.parse_args(arguments)
    chosen = run.chosen_workloads(parser, options)
    run.require_gpu()

    most = max(len(candidates(w, name == "train")) for w in chosen for name in w.passes)
    contenders: dict[str, Contender] = {
        str(index): functools.partial(_contender, index) for index in range(most)
    }
    prepared = measure.prepare(chosen, contenders, options.passes)
    if options.compile_only:
        return 0
    ratios = []
    for row in measure.measure(prepared):
        ratio, text = report(row, options.all)
        ratios.append(ratio)
        print(text, flush=True)
    if not all(ratio >= 1 for ratio in ratios):
        return 1
    mean = statistics.geometric_mean(ratios)
    print(f"\nThe default takes {mean:.3f} of the best plan's time, in geometric mean.")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
