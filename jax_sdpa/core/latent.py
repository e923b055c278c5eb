"""Latent attention, for a pass that needs its values in an array of their own."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jax_sdpa.core.operands import Operands
from jax_sdpa.core.passes import Outputs, Pass
from jax_sdpa.core.problem import Problem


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
