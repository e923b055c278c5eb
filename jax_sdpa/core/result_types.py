"""The types of each pass's results: shape, dtype, sharding and varying axes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jax_sdpa.core.operands import COSTLY_GRADIENTS, SPECS, Operands, Results, WeightSums, present
from jax_sdpa.core.problem import Problem, Sizes, result_dtype

Aval = Any


def of_results(problem: Problem, inputs: Any) -> Results:
    """`inputs` are the types of a pass's arrays."""
    operands = inputs.operands
    query, sizes, make = operands.query, Sizes.of(operands), _TypeMaker(inputs)
    rows, heads, _ = query.sharding.spec[-3:]
    splits: dict[Any, Any] = dict(enumerate(_batch_spec(operands, query)))
    splits |= {"T": rows, "N": heads, "K": heads if sizes.heads == sizes.key_heads else None}

    def result(name: str) -> Aval:
        if name == "residual" and operands.residual_out is not None:
            return make.like(operands.residual_out)
        spec = [splits.get(x) for x in problem.axes(name, operands)]
        return make(problem.result_shape(name, operands), result_dtype(name, query.dtype), spec)

    kept = dict(present(of_weights(problem, inputs))) if problem.keeps_weights else {}
    return Results(**{name: result(name) for name in problem.results}, **kept)


def of_weights(problem: Problem, inputs: Any) -> WeightSums:
    operands, make = inputs.operands, _TypeMaker(inputs)
    query, sizes, shards = operands.query, Sizes.of(operands), problem.shards
    (rows, heads, _), is_paged = query.sharding.spec[-3:], operands.page_table is not None
    batch = sizes.result_batch
    if problem.weights == "all":
        keys = sizes.keys
        if shards and shards.split != "rows" and not is_paged:
            keys *= shards.count
        name, shape, own = "all", (sizes.heads, sizes.queries, keys), (heads, rows, None)
    elif problem.weights == "keys":
        batch, along_keys = sizes.batch, None if is_paged else operands.key.sharding.spec[-3]
        name, shape, own = "key", (sizes.keys, sizes.heads), (along_keys, heads)  # type: ignore[assignment]
    else:
        name = "key_head_selection" if operands.selection is None else "selection"
        lists = getattr(operands, name)
        shape, own = lists.shape[-3:], lists.sharding.spec[-3:]
    spec = _batch_spec(operands, query)
    for entry in own:
        spec.append(None if _names(entry) & _names(*spec) else entry)
    dtype = result_dtype("all_weights", query.dtype)
    return WeightSums(**{f"{name}_weights": make((*batch, *shape), dtype, spec)})


def of_gradients(problem: Problem, inputs: Any) -> Operands:
    operands, make = inputs.operands, _TypeMaker(inputs)

    def gradient(name: str) -> Aval:
        x, full = getattr(operands, name), _full_axes(problem, operands, name)
        spec = (*_batch_spec(operands, x)[:full], *x.sharding.spec[full:])
        return make(gradient_shape(problem, operands, name), x.dtype, spec)

    return Operands(**{name: gradient(name) for name in problem.gradients(operands)})


def gradient_shape(problem: Problem, operands: Operands, name: str) -> tuple[int, ...]:
    full = _full_axes(problem, operands, name)
    return (*Sizes.of(operands).batch[:full], *getattr(operands, name).shape[full:])


def _full_axes(problem: Problem, operands: Operands, name: str) -> int:
    """On how many axes a gradient has the batch's size. A bias's would be too large on all."""
    return problem.mapped_axes if name in COSTLY_GRADIENTS else len(operands.query.shape) - 3


def varying_axes(avals: Any) -> frozenset[Any]:
    """The manual mesh axes along which any of `avals` differs from device to device."""
    return frozenset().union(*(x.mat.varying for x in jax.tree.leaves(avals)))


def _names(*entries: Any) -> set[Any]:
    """The mesh axes in these entries of a spec. Each may split only one axis of an array."""
    return set(jax.tree.leaves(entries))


def _batch_spec(operands: Operands, model: Aval) -> list[Any]:
    """How the batch axes are sharded: as `model`, or on an axis it lacks, as another operand."""
    arrays = [x for name, x in present(operands) if not SPECS[name].layout]
    spec, batch_rank = list(model.sharding.spec), operands.query.ndim - 3
    for axis in range(batch_rank - (operands.query_starts is not None)):
        if model.shape[axis] == 1:
            entry = next((x.sharding.spec[axis] for x in arrays if x.shape[axis] != 1), None)
            spec[axis] = None if _names(entry) & _names(*spec) else entry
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
