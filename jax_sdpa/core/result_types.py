"""The types of each pass's results: shape, dtype, sharding and varying axes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jax_sdpa.core.problem import Gradients, Operands, Problem, Results, Sizes, accumulator_dtype

Aval = Any


def forward_types(problem: Problem, operands: Operands) -> Results:
    sizes = Sizes.of(operands)
    rows = (*sizes.batch, sizes.queries, sizes.heads)
    spec = (*_batch_spec(operands, operands.query), *operands.query.sharding.spec[-3:-1])
    make, wide = _TypeMaker(operands), accumulator_dtype(operands.query.dtype)
    axes = problem.residual_axes(len(sizes.batch))
    if operands.residual_out is None:
        residual = make([rows[i] for i in axes], wide, [spec[i] for i in axes])
    else:
        residual = make.like(operands.residual_out)
    return Results(
        out=make((*rows, sizes.value_dim), operands.query.dtype, (*spec, None)),
        residual=residual,
        residual_error=make(rows, wide, spec) if problem.keeps_residual_error else None,
    )


def backward_types(problem: Problem, operands: Operands, *others: Any) -> Gradients:
    batch = Sizes.of(operands).batch
    make = _TypeMaker((operands, others))

    def gradient(x: Aval, full_axes: int = len(batch)) -> Aval:
        if x is None:
            return None
        shape = (*batch[:full_axes], *x.shape[full_axes:])
        spec = (*_batch_spec(operands, x)[:full_axes], *x.sharding.spec[full_axes:])
        return make(shape, x.dtype, spec)

    return Gradients(
        query=gradient(operands.query),
        key=gradient(operands.key),
        value=gradient(operands.value),
        bias=gradient(operands.bias, problem.mapped_axes) if problem.bias_gradient else None,
        scale=gradient(operands.scale),
        sinks=gradient(operands.sinks),
    )


def varying_axes(avals: Any) -> frozenset[Any]:
    """The manual mesh axes along which any of `avals` differs from device to device."""
    return frozenset().union(*(x.mat.varying for x in jax.tree.leaves(avals)))


def _batch_spec(operands: Operands, model: Aval) -> list[Any]:
    """How the batch axes are sharded: as `model`, or on an axis it lacks, as another operand."""

    def names(*entries: Any) -> set[Any]:
        return set(jax.tree.leaves(entries))

    arrays = jax.tree.leaves(operands._replace(residual_out=None))
    spec, batch_rank = list(model.sharding.spec), operands.query.ndim - 3
    for axis in range(batch_rank):
        if model.shape[axis] == 1:
            entry = next((x.sharding.spec[axis] for x in arrays if x.shape[axis] != 1), None)
            # A mesh axis splits only one axis of an array.
            spec[axis] = None if names(entry) & names(*spec) else entry
    return spec[:batch_rank]


class _TypeMaker:
    """Makes types on the mesh of a pass's inputs, that vary wherever any input does."""

    def __init__(self, inputs: Any) -> None:
        avals = jax.tree.leaves(inputs)
        self._model = next((x for x in avals if not x.sharding.mesh.empty), avals[0])
        self._manual_type = self._model.mat.update(varying=varying_axes(avals))

    def __call__(self, shape: Sequence[int], dtype: Any, spec: Sequence[Any]) -> Aval:
        return self._model.update(
            shape=tuple(shape),
            dtype=jnp.dtype(dtype),
            weak_type=False,
            sharding=self._model.sharding.update(spec=PartitionSpec(*spec)),
            manual_axis_type=self._manual_type,
        )

    def like(self, x: Aval) -> Aval:
        return self(x.shape, x.dtype, x.sharding.spec)
