"""Runs a pass on the shards of a sequence whose axes a shard_map, a pmap or a vmap binds."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sdpa import context_parallel
from jax_sdpa.context_parallel.positions import RunPass
from jax_sdpa.context_parallel.transports import MappedAxes, MeshAxes
from jax_sdpa.core.passes import Outputs, Pass
from jax_sdpa.core.problem import Problem


def run(run_pass: RunPass, problem: Problem, arrays: Pass) -> Outputs:
    """`run_pass` must be one that vmap can map."""
    from jax._src.config import _check_vma

    assert problem.shards
    transport = (MappedAxes if problem.shards.mapped else MeshAxes)(problem.shards.axes)
    ranks = context_parallel.Ranks(transport, np.arange(problem.shards.count)[None])
    # The types no longer say along which axes the arrays vary.
    with _check_vma(False):
        return _with_names_bound(ranks, run_pass, problem, arrays)


def _with_names_bound(
    ranks: context_parallel.Ranks, run_pass: RunPass, problem: Problem, arrays: Pass
) -> Any:
    """Turns the batch axes that vmap has made of the sequence's axes into named ones again."""
    assert problem.shards
    if not problem.shards.mapped:
        return context_parallel.run(ranks, run_pass, problem, arrays)
    *others, (name, inside) = problem.shards.mapped
    axis = problem.mapped_axes - 1 - inside
    shards = dataclasses.replace(problem.shards, mapped=tuple(others))
    inner = dataclasses.replace(problem, shards=shards, mapped_axes=problem.mapped_axes - 1)
    size = max(x.shape[axis] for x in jax.tree.leaves(arrays))
    full = jax.tree.map(lambda x: jnp.repeat(x, size // x.shape[axis], axis), arrays)
    return jax.vmap(
        lambda x: _with_names_bound(ranks, run_pass, inner, x), axis, axis, axis_name=name
    )(full)
