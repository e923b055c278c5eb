"""The passes of attention. Each is the arrays that it takes, under a name."""

from collections.abc import Callable
from typing import Any, NamedTuple, get_args

from jax_sdpa.core import result_types
from jax_sdpa.core.operands import Operands, Results, Shaped, Tables, WeightSums, map_present
from jax_sdpa.core.problem import Problem

Outputs = Tables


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


class Tangent(NamedTuple):
    """Gives the tangents of the output and the residual. An operand's that is zero is None."""

    operands: Operands
    results: Results
    tangents: Operands

    def output_types(self, problem: Problem) -> Results:
        return Results(*result_types.of_results(problem, self)[:2])


class Curvature(NamedTuple):
    """Gives the derivative of Tangent's outputs as the operands move along `others`."""

    operands: Operands
    tangents: Operands
    others: Operands

    def output_types(self, problem: Problem) -> Results:
        return Results(*result_types.of_results(problem, self)[:2])


class Hessian(NamedTuple):
    """Gives the derivative of Backward's outputs as the operands move along `tangents`."""

    operands: Operands
    cotangents: Results
    tangents: Operands

    def output_types(self, problem: Problem) -> Operands:
        return result_types.of_gradients(problem, self)


class Weights(NamedTuple):
    """Gives the attention weights, from the residual and its error."""

    operands: Operands
    results: Results

    def output_types(self, problem: Problem) -> WeightSums:
        return result_types.of_weights(problem, self)


class Top(NamedTuple):
    """Gives the best blocks of keys, as Results."""

    operands: Operands

    def output_types(self, problem: Problem) -> Results:
        return result_types.of_results(problem, self)


class TopBackward(NamedTuple):
    """Gives the gradients of Top's scores. The operands' selection lists the keys that had them."""

    operands: Operands
    cotangents: Results

    def output_types(self, problem: Problem) -> Operands:
        return result_types.of_gradients(problem, self)


Pass = Forward | Backward | Tangent | Curvature | Hessian | Weights | Top | TopBackward
BY_NAME: dict[str, Any] = {kind.__name__.lower(): kind for kind in get_args(Pass)}


def name_of(arrays: Pass) -> str:
    return type(arrays).__name__.lower()


def map_arrays(function: Callable[[str, Shaped], Any], arrays: Pass) -> Any:
    """Replaces each array of each of a pass's tables by `function(name, array)`."""
    tables: Any = arrays
    return type(arrays)(*(map_present(function, table) for table in tables))
