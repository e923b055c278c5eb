"""The pass that finds the attention weights, as it follows from a forward pass."""

import dataclasses

from jax_sdpa.core import latent
from jax_sdpa.core.operands import Operands, Results
from jax_sdpa.core.passes import Weights
from jax_sdpa.core.problem import Problem

FORMS = ("selection", "keys", "all")


def arrays_of(operands: Operands, results: Results) -> Weights:
    """It reads no values, so it is a latent call, and none are sent or copied."""
    columns = min(operands.query.shape[-1], 8)
    value = latent.stand_in(operands.key, columns, operands.page_table is not None)
    unread = dict.fromkeys(("value_scale", "sinks", "dropout_seeds", "residual_out"))
    own = Results(residual=results.residual, residual_error=results.residual_error)
    return Weights(operands._replace(value=value, **unread), own)


def problem_of(problem: Problem, arrays: Weights) -> Problem:
    columns = (0, arrays.operands.value.shape[-1])
    return dataclasses.replace(problem, value_columns=columns, dropout_rate=0.0)
