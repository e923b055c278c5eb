"""Makes an entry of the registry from a kernel's tilings and its launches."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_sdpa.core import latent
from jax_sdpa.core.entry import Choose, Unsupported
from jax_sdpa.core.operands import COSTLY_GRADIENTS, DIFFERENTIABLE, Results
from jax_sdpa.core.passes import Outputs, Pass
from jax_sdpa.core.problem import Problem
from jax_sdpa.core.task import Task
from jax_sdpa.cuda.kernels import limits, passes, storage
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.tiling import Tiling

_RESULTS = (
    *Results._fields,
    *(f"d_{x}" for x in DIFFERENTIABLE),
    *(f"{x}_tangent" for x in Results._fields),
)


@dataclasses.dataclass(frozen=True)
class KernelPlan:
    job: Job
    tiling: Tiling


@dataclasses.dataclass(frozen=True)
class KernelPlanner:
    """The Planner (core/entry.py) of a kernel.

    Attributes:
      tilings: Those that fit the card, the one expected to be fastest first. It may raise
        Unsupported.
      add_launches: Adds the pass's launches for one of them.
      defers_if: Why a later entry would be faster, if one would.
      has_fp8_products: Whether it takes eight-bit queries as they are.
      has_latent_gradient: Whether it adds a latent call's dV to dK. Other derivatives get a copy of
        the values.
    """

    tilings: Callable[[Job], Sequence[Tiling]]
    add_launches: Callable[[Builder, Any], None]
    defers_if: Callable[[Job], str | None] = lambda job: None
    has_fp8_products: bool = False
    has_latent_gradient: bool = False

    def plans(self, task: Task) -> list[KernelPlan]:
        task = self._as_taken(task)
        job = storage.job_for(task, has_fp8_products=self.has_fp8_products)
        limits.check(job)
        if not (tilings := self.tilings(job)):
            dims = f"{job.sizes.head_dim} and {job.sizes.value_dim}"
            raise Unsupported(
                f"no {task.pass_name} tile of head dims {dims} fits the card's shared memory"
            )
        return [KernelPlan(job, tiling) for tiling in tilings]

    def defers(self, task: Task, plan: KernelPlan) -> str | None:
        return self.defers_if(plan.job)

    def run(self, task: Task, plan: KernelPlan, choose: Choose) -> Outputs:
        def add_launches(builder: Builder) -> None:
            self._fill(builder, task, plan, choose)

        def run_pass(problem: Problem, arrays: Pass) -> Outputs:
            return passes.run(plan.job, problem, arrays, add_launches)

        if self._copies_values(task):
            return latent.with_own_values(run_pass, task.problem, task.arrays)
        return run_pass(task.problem, task.arrays)

    def describe(self, task: Task, plan: KernelPlan, choose: Choose) -> dict[str, object]:
        task, job, tiling = self._as_taken(task), plan.job, plan.tiling
        facts: dict[str, object] = {
            "kernel": tiling.kernel,
            **({"regime": tiling.regime} if tiling.regime else {}),
            "tile": (tiling.block_q, tiling.block_kv),
            "packing": tiling.pack,
            "splits": "chosen on the device"
            if job.has_work_list and job.may_split
            else tiling.splits,
        }

        def count_scratch(arrays: Any) -> None:
            builder = passes.builder_for(job, task.problem, arrays)
            self._fill(builder, task, plan, choose)
            facts["scratch_bytes"] = builder.scratch_bytes(_RESULTS)

        jax.eval_shape(count_scratch, task.arrays)
        if job.operands.key.dtype.itemsize == 1:
            facts["products"] = "FP8" if job.has_fp8_products else f"widened to {job.dtype.name}"
        return facts

    def _copies_values(self, task: Task) -> bool:
        is_taken = self.has_latent_gradient or not latent.needs_own_values(task.arrays)
        return bool(task.problem.value_columns) and not is_taken

    def _as_taken(self, task: Task) -> Task:
        """The task's types as the kernel gets them."""
        if not self._copies_values(task):
            return task
        arrays = jax.eval_shape(functools.partial(latent.split, task.problem), task.arrays)
        problem = dataclasses.replace(task.problem, value_columns=None)
        return dataclasses.replace(task, problem=problem, arrays=arrays)

    def _fill(self, builder: Builder, task: Task, plan: KernelPlan, choose: Choose) -> None:
        """Adds the launches, and after a backward pass's those of each costly gradient."""
        self.add_launches(builder, plan.tiling)
        for name in COSTLY_GRADIENTS.values():
            if task.pass_name == "backward" and getattr(task.problem, name):
                choice = choose(dataclasses.replace(task, part=name))
                planner = choice.entry.planner
                assert isinstance(planner, KernelPlanner)
                planner.add_launches(builder, choice.plan.tiling)
