"""What `explain` says of a call: the choice for each of its passes."""

import dataclasses

import jax

from jax_sdpa.core import weights
from jax_sdpa.core.entry import Choice
from jax_sdpa.core.operands import Operands, Results, obstacle_to_derivatives
from jax_sdpa.core.passes import Backward, Forward, Hessian, Pass, Tangent
from jax_sdpa.core.problem import Problem
from jax_sdpa.core.task import Placement, Task
from jax_sdpa.dispatch.choice import choose, keeps_weights


def describe(
    problem: Problem, operands: Operands, placement: Placement
) -> tuple[bool, dict[str, object]]:
    """Whether the forward pass takes the XLA path, and the facts."""
    forward = Task(problem, Forward(operands), placement)
    chosen = choose(forward)
    facts = _facts(forward, chosen)
    refusals = dict(chosen.refusals)
    if operands.query.dtype.itemsize == 1 and facts.get("products", "FP8") != "FP8":
        facts["no_fp8_with"] = refusals.get("sm90/fp8_forward", "another kernel family")
    if problem.weights == "selection" and keeps_weights(forward):
        facts["weights"] = "kept by the forward kernel"
    elif problem.weights:
        of_weights = _choice_for_weights(forward)
        facts["weights"] = of_weights.entry.name
        refusals |= of_weights.refusals
    if not chosen.is_xla and not obstacle_to_derivatives(operands):
        backward = backward_task(forward)
        of_backward = choose(backward)
        facts |= _backward_facts(backward, of_backward)
        refusals |= of_backward.refusals
        if problem.config.forward_mode:
            assert isinstance(backward.arrays, Backward)
            arrays = Tangent(operands, backward.arrays.results, Operands(*operands[:3]))
            of_tangent = choose(dataclasses.replace(backward, arrays=arrays))
            facts["tangent"] = (
                "the XLA path" if of_tangent.is_xla else of_tangent.plan.tiling.kernel
            )
            refusals |= of_tangent.refusals
        facts["second_derivatives"] = _second_derivatives(backward)
    return chosen.is_xla, facts | {"why": chosen.reason, "refusals": refusals}


def backward_task(forward: Task) -> Task:
    """The backward pass of a gradient of the output, by shapes alone."""
    problem, operands = forward.problem.before_backward().of_derivative(), forward.operands
    operands = operands._replace(residual_out=None)
    problem = dataclasses.replace(problem, residual_start=None)

    def plain(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype)

    types = jax.tree.map(jax.typeof, Forward(jax.tree.map(plain, operands)))
    results = jax.tree.map(plain, types.output_types(problem))
    arrays = Backward(operands, results, Results(results.out))
    return dataclasses.replace(forward, problem=problem, arrays=arrays)


def _second_derivatives(backward: Task) -> str:
    assert isinstance(backward.arrays, Backward)
    operands, results, _ = backward.arrays
    arrays = Hessian(*backward.arrays, Operands(*operands[:3]), Results(*results[:2]), Results())
    task = dataclasses.replace(backward, arrays=arrays)
    if (chosen := choose(task)).is_xla:
        return f"the XLA path, since {chosen.reason}"
    if operands.bias is not None:
        with_bias = choose(dataclasses.replace(task, problem=task.problem.wanting(["bias"])))
        if with_bias.is_xla:
            return f"{chosen.entry.name}, but in the bias the XLA path, since {with_bias.reason}"
    return chosen.entry.name


def _choice_for_weights(forward: Task) -> Choice:
    backward, found = backward_task(forward), []
    assert isinstance(backward.arrays, Backward)
    problem = dataclasses.replace(backward.problem, weights=forward.problem.weights)

    def plan(problem: Problem, arrays: Pass) -> None:
        found.append(choose(Task(problem, arrays, forward.placement)))

    jax.eval_shape(lambda *x: weights.after(plan, problem, *x), *backward.arrays[:2])
    return found[0]


def _facts(task: Task, chosen: Choice) -> dict[str, object]:
    return {"entry": chosen.entry.name} | chosen.entry.planner.describe(task, chosen.plan, choose)


def _backward_facts(task: Task, chosen: Choice) -> dict[str, object]:
    if chosen.is_xla:
        return {"backward": f"the XLA path, since {chosen.reason}"}
    own = _facts(task, chosen)
    facts = {f"backward_{x}": own[x] for x in ("tile", "scratch_bytes") if x in own}
    facts = {"backward": "cudnn" if "cudnn" in chosen.entry.families else own["entry"]} | facts
    imprecise = choose(task.configured(precise_gradients=False)).entry
    if imprecise is not chosen.entry:
        facts["faster"] = (
            f"with Config(precise_gradients=False), training would run on {imprecise.families[0]}"
        )
    return facts
