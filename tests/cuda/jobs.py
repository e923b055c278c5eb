"""Calls given by their shapes alone."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_sdpa.api.arguments import abstract_operands
from jax_sdpa.api.validation import check_call
from jax_sdpa.core.entry import Unsupported
from jax_sdpa.core.operands import obstacle_to_derivatives
from jax_sdpa.core.passes import Forward
from jax_sdpa.core.task import Placement, Task
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.tiling import Tiling
from jax_sdpa.cuda.runtime import device
from jax_sdpa.dispatch import choice, tuner
from jax_sdpa.dispatch.description import backward_task


def stand_in(*shape, dtype=np.int32):
    return jax.ShapeDtypeStruct(shape, dtype)


def shapes(T, S, *, B=2, N=4, K=2, H=64, dtype=jnp.bfloat16):
    cache = stand_in(B, S, K, H, dtype=dtype)
    return {"query": stand_in(B, T, N, H, dtype=dtype), "key": cache, "value": cache}


class Plan(NamedTuple):
    forward: Tiling
    backward: Tiling | None


def _task(problem, operands, target):
    return Task(problem, Forward(operands), Placement("cuda", self_contained=True), target)


def _on_kernels(choices):
    if choices[0].is_xla:
        raise Unsupported(choices[0].reason)
    return choices


def job_for(problem, operands, target):
    """The call as the kernel that runs its forward pass gets it."""
    return _on_kernels(choice.candidates(_task(problem, operands, target)))[0].plan.job


def job_of(target=device.H100, **call):
    problem, arguments = check_call(**call)
    return job_for(problem, abstract_operands(problem, arguments), target)


def task_of(job):
    return _task(job.problem, job.operands, job.target)


def _backward(job, find):
    if obstacle_to_derivatives(job.operands):
        return []
    return [x.plan.tiling for x in find(backward_task(task_of(job))) if not x.is_xla]


def plans_of(job):
    """What autotune would time: the default, and then those that differ from it in one pass."""
    forward = [x.plan.tiling for x in _on_kernels(tuner.contenders(task_of(job)))]
    first, *others = _backward(job, tuner.contenders) or [None]
    return [Plan(x, first) for x in forward] + [Plan(forward[0], x) for x in others]


def chosen_plan(job):
    """With the winners that autotune has stored."""
    backward = _backward(job, lambda task: [choice.choose(task)])
    return Plan(choice.choose(task_of(job)).plan.tiling, next(iter(backward), None))


def forward_program(job, tiling):
    task = task_of(job)
    (entry,) = (x.entry for x in choice.candidates(task) if x.plan.tiling == tiling)
    builder = Builder(job)
    for name in job.problem.results:
        builder.result(name)
    entry.planner.add_launches(builder, tiling)
    return builder.program()
