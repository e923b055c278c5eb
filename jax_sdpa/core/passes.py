"""The passes of attention. Each is the arrays that it takes, under a name.

A back end has a traceable function of that name for each, which takes the Problem and then these
fields.
"""

from typing import Any, NamedTuple

from jax_sdpa.core import result_types
from jax_sdpa.core.operands import Operands, Results
from jax_sdpa.core.problem import Problem

Outputs = Results | Operands


class Forward(NamedTuple):
    """Gives Results."""

    operands: Operands

    def output_types(self, problem: Problem) -> Results:
        return result_types.of_results(problem, self)


class Backward(NamedTuple):
    """Gives the gradients, as Operands. A cotangent of the residual that is zero may be None."""

    operands: Operands
    results: Results
    cotangents: Results

    def output_types(self, problem: Problem) -> Operands:
        return result_types.of_gradients(problem, self)


Pass = Forward | Backward
BY_NAME: dict[str, Any] = {"forward": Forward, "backward": Backward}


def name_of(arrays: Pass) -> str:
    return type(arrays).__name__.lower()
