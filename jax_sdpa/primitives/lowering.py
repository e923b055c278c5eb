"""Lowers a pass, once its platform is known: to the devices, and on each to an entry."""

import dataclasses
import functools
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_sdpa import sharding
from jax_sdpa.context_parallel.positions import RunPass
from jax_sdpa.core import selection
from jax_sdpa.core.problem import Problem
from jax_sdpa.core.task import Placement, Task
from jax_sdpa.dispatch import running

_router = sharding.Router(running.run)


def register(primitive: Primitive, bind: RunPass) -> None:
    """Lowers `primitive` to its pass, on every platform. `bind` traces any pass's primitive."""
    for platform in ("cuda", "cpu", None):
        rule = functools.partial(_lower, bind, platform)
        mlir.register_lowering(primitive, rule, platform=platform)


def _lower(
    bind: RunPass,
    platform: str | None,
    ctx: mlir.LoweringRuleContext,
    *values: Any,
    problem: Problem,
    tree: Any,
    spare: int,
) -> Any:
    # An export has to allow each custom call by name, and one that names no card expects only ours.
    is_export = ctx.module_context.lowering_parameters.for_export
    placement = Placement(platform, is_export and not problem.config.target, spare)

    def traced(*leaves: jax.Array) -> list[jax.Array]:
        arrays = tree.unflatten(leaves)
        whole = selection.compact_types(problem, arrays)
        task = Task(
            dataclasses.replace(problem, shards=None, keeps_weights=False), whole, placement
        )
        # Planning the whole call raises its errors here, and not from inside XLA's partitioner.
        uses_kernels = not running.choose_aloud(task).is_xla
        outputs = _router.run(problem, placement, arrays, ctx.module_context, uses_kernels, bind)
        return jax.tree.leaves(outputs)

    # Back ends work on local data, and need not track along which mesh axes it varies.
    avals: Any = ctx.avals_in
    local = [x.update(manual_axis_type=jax.sharding.ManualAxisType()) for x in avals]
    return mlir.lower_fun(traced, multiple_results=True)(ctx.replace(avals_in=local), *values)
