"""Latent attention, where the values are columns of the keys."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_sdpa.core.operands import Operands
from jax_sdpa.core.passes import Backward, Directed, Outputs, Pass
from jax_sdpa.core.problem import Problem


def stand_in(key: jax.Array, columns: int, is_paged: bool) -> jax.Array:
    """One token of zeros that stands for the values, sharded like the keys' batch and heads."""
    key = jax.lax.broadcast_to_rank(key, max(key.ndim, 3))
    tokens = range(key.ndim - 3 - is_paged, key.ndim - 2)
    sharding = jax.typeof(key).sharding
    shape = [1 if i in tokens else size for i, size in enumerate((*key.shape[:-1], columns))]
    spec = [None if i in tokens else x for i, x in enumerate(sharding.spec[:-1])]
    placed = sharding.update(spec=jax.P(*spec, None)) if sharding.mesh.explicit_axes else None
    return jnp.zeros(shape, key.dtype, out_sharding=placed)


def needs_own_values(arrays: Pass) -> bool:
    """Whether the pass tells the keys' two uses apart, as attention's derivatives do."""
    return isinstance(arrays, Backward | Directed)


def with_own_values(
    run: Callable[[Problem, Pass], Outputs], problem: Problem, arrays: Pass
) -> Outputs:
    """Runs a pass on a copy of the keys' value columns, and adds their gradient to the keys'."""
    if not problem.value_columns:
        return run(problem, arrays)
    outputs = run(dataclasses.replace(problem, value_columns=None), split(problem, arrays))
    if not isinstance(outputs, Operands):
        return outputs
    begin, end = problem.value_columns
    widths = [(0, 0)] * (outputs.key.ndim - 1) + [(begin, outputs.key.shape[-1] - end)]
    return outputs._replace(
        key=outputs.key + jnp.pad(outputs.value, widths),
        value=jnp.zeros_like(outputs.value[..., : arrays.operands.value.shape[-3], :, :]),
    )


def split(problem: Problem, arrays: Pass) -> Any:
    """The arrays, with the values and their tangents cut from the keys and theirs."""
    assert problem.value_columns
    columns = slice(*problem.value_columns)

    def with_values(table: Any) -> Any:
        if not isinstance(table, Operands):
            return table
        return table._replace(value=None if table.key is None else table.key[..., columns])

    return type(arrays)(*map(with_values, arrays))
