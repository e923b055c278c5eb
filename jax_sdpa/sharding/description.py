"""What `explain` says of a call whose sequence is sharded."""

import math
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jax_sdpa.context_parallel import plans
from jax_sdpa.core.operands import Operands, map_present
from jax_sdpa.core.passes import Forward
from jax_sdpa.core.problem import Problem
from jax_sdpa.sharding import explicit, labels, shard


def describe(problem: Problem, operands: Operands, given: Operands) -> dict[str, object]:
    """`given` are the caller's arrays, of which the queries' and the keys' shardings count."""
    placed = {name: x for name in ("query", "key") if (x := _sharding_of(getattr(given, name)))}
    if not placed:
        return {}
    mesh = next(iter(placed.values())).mesh.abstract_mesh

    def typed(name: str, x: Any) -> jax.ShapeDtypeStruct:
        added = x.ndim - getattr(given, name).ndim if name in placed else 0
        spec = PartitionSpec(*[None] * added, *(placed[name].spec if name in placed else ()))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    shards, settled, axes = explicit.assign_axes(
        problem, Forward(map_present(typed, operands)), mesh
    )
    if not shards:
        return {}

    def parts(letter: str) -> int:
        return math.prod(mesh.shape[x] for factor in labels.factors(letter) for x in axes[factor])

    def own(x: Any, label: str) -> jax.ShapeDtypeStruct:
        shape = [-(-size // parts(letter)) for size, letter in zip(x.shape, label, strict=True)]
        return jax.ShapeDtypeStruct(tuple(shape), x.dtype)

    local = jax.tree.map(own, Forward(operands), settled)
    found = []

    def choose(arrays: Any) -> Operands:
        found.append(plans.choose(shards, problem, arrays))
        return Operands()

    # A device that shares key heads with others plans for those that it picks out.
    heads = jax.ShapeDtypeStruct(local.operands.query.shape[-2:-1], "int32")
    jax.eval_shape(lambda *x: shard.run(choose, x[0], x[1], parts(labels.GROUP)), local, heads)
    (plan,) = found
    return {"strategy": str(plan), "bytes_sent": plan.sent}


def _sharding_of(x: Any) -> NamedSharding | None:
    sharding = (
        jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    )
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None
