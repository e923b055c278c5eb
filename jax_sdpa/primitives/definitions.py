"""The passes as JAX primitives, and their batching rules. derivatives.py has the others."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, xla

from jax_sdpa.core import passes
from jax_sdpa.core.operands import Results
from jax_sdpa.core.passes import Pass
from jax_sdpa.core.problem import Problem
from jax_sdpa.primitives import lowering


def run(problem: Problem, arrays: Pass, spare_multiprocessors: int = 0) -> Any:
    """Runs a pass through its primitive. The last argument is Placement's (core/task.py)."""
    leaves, tree = jax.tree.flatten(arrays)
    primitive = PRIMITIVES[passes.name_of(arrays)]
    outputs = primitive.bind(*leaves, problem=problem, tree=tree, spare=spare_multiprocessors)
    types = jax.tree.map(jax.typeof, arrays).output_types(problem)
    return jax.tree.unflatten(jax.tree.structure(types), outputs)


def _define(name: str) -> Primitive:
    primitive = Primitive(f"jax_sdpa_{name}")
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(_abstract_eval)
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive)
    lowering.register(primitive, run)
    return primitive


def _abstract_eval(*avals: Any, problem: Problem, tree: Any, spare: int) -> list[Any]:
    return jax.tree.leaves(tree.unflatten(avals).output_types(problem))


def _batch(
    primitive: Primitive,
    mapped: Any,
    arrays: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    problem: Problem,
    tree: Any,
    spare: int,
) -> tuple[list[jax.Array], list[int | None]]:
    """Adds a leading batch axis, of size 1 where an unmapped array may broadcast."""
    if (shards := problem.shards) and mapped.name in shards.axes:
        shards = dataclasses.replace(
            shards, mapped=(*shards.mapped, (mapped.name, problem.mapped_axes))
        )
        problem = dataclasses.replace(problem, shards=shards)
    elif all(axis is None for axis in axes):
        outputs = primitive.bind(*arrays, problem=problem, tree=tree, spare=spare)
        return outputs, [None] * len(outputs)
    operands, *others = tree.unflatten(range(len(arrays)))
    results = [table for table in others if isinstance(table, Results)]
    full = set(jax.tree.leaves((operands.residual_out, results)))
    # The batch's size is read from the operands, so one of them must have it.
    if all(axes[index] is None for index in set(jax.tree.leaves(operands)) - full):
        full.add(operands.query)
    arrays = [
        batching.bdim_at_front(x, axis, mapped.size, mapped.explicit_mesh_axis)
        if index in full
        else batching.bdim_at_front(x, axis, 1)
        for index, (x, axis) in enumerate(zip(arrays, axes, strict=True))
    ]
    problem = dataclasses.replace(problem, mapped_axes=problem.mapped_axes + 1)
    outputs = primitive.bind(*arrays, problem=problem, tree=tree, spare=spare)
    return outputs, [0] * len(outputs)


PRIMITIVES = {name: _define(name) for name in passes.BY_NAME}
