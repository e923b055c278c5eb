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
    columns, operands = slice(*problem.value_columns), arrays.operands

    def split(table: Any) -> Any:
        if not isinstance(table, Operands):
            return table
        return table._replace(value=None if table.key is None else table.key[..., columns])

    outputs = run(dataclasses.replace(problem, value_columns=None), type(arrays)(*map(split, arrays)))
    return folded(problem, operands, outputs) if isinstance(outputs, Operands) else outputs


def folded(problem: Problem, operands: Operands, gradients: Operands) -> Operands:
    """The gradients of a latent call, from those of its keys and its values."""
    assert problem.value_columns
    begin, end = problem.value_columns
    widths = [(0, 0)] * (gradients.key.ndim - 1) + [(begin, gradients.key.shape[-1] - end)]
    return gradients._replace(
        key=gradients.key + jnp.pad(gradients.value, widths),
        value=jnp.zeros_like(gradients.value[..., : operands.value.shape[-3], :, :]),
    )
