"""How the attention weights follow from a forward pass.

They are a pass of their own. But a kernel may find those of "selection" in its forward pass for
less, so that form is a result of the forward pass, and the pass is added where no such kernel runs.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax_sdpa.core import latent, residuals
from jax_sdpa.core.operands import Operands, Results, present
from jax_sdpa.core.passes import Pass, Weights
from jax_sdpa.core.problem import Problem

FORMS = ("selection", "keys", "all")

RunPass = Callable[[Problem, Pass], Any]


def after(run_pass: RunPass, problem: Problem, operands: Operands, results: Results) -> Any:
    """Runs the pass. It reads no values, so it is a latent call, and none are sent or copied."""
    columns, results = min(operands.query.shape[-1], 8), residuals.unbuffered(problem, results)
    value = latent.stand_in(operands.key, columns, operands.page_table is not None)
    unread = dict.fromkeys(("value_scale", "sinks", "dropout_seeds", "residual_out"))
    own = Results(residual=results.residual, residual_error=results.residual_error)
    problem = dataclasses.replace(
        residuals.plain(problem), value_columns=(0, columns), dropout_rate=0.0
    )
    return run_pass(problem, Weights(operands._replace(value=value, **unread), own))


def forward(run_pass: RunPass, problem: Problem, arrays: Pass, *, is_kept: bool = False) -> Results:
    """The forward pass of a problem with `keeps_weights`. With `is_kept`, the kernel finds them."""
    inner = dataclasses.replace(problem, keeps_weights=is_kept)
    if not problem.residual_error_layout:
        layout = problem.residual_layout
        inner = dataclasses.replace(inner, weights="selection", residual_error_layout=layout)
    results = run_pass(inner, arrays)
    if not is_kept:
        inner = dataclasses.replace(inner, weights="selection")
        results = results._replace(
            **dict(present(after(run_pass, inner, arrays.operands, results)))
        )
    return results if problem.residual_error_layout else results._replace(residual_error=None)
