"""The passes of attention. Each is the arrays that it takes, under a name."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, get_args, get_type_hints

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
    """Gives the tangents of the output and the residual. An operand's that is zero is None.

    With Problem.precise_tangent, its `out_error` is what rounding to 16 bits took from the first.
    """

    operands: Operands
    results: Results
    tangents: Operands

    def output_types(self, problem: Problem) -> Results:
        found = result_types.of_results(problem, self)
        has_error = problem.precise_tangent and found.out.dtype.itemsize == 2
        return Results(*found[:2], out_error=found.out_error if has_error else None)


class Hessian(NamedTuple):
    """Gives the tangents of Backward's outputs. `result_tangents` are Tangent's outputs."""

    operands: Operands
    results: Results
    cotangents: Results
    tangents: Operands
    result_tangents: Results
    cotangent_tangents: Results

    def output_types(self, problem: Problem) -> Operands:
        return result_types.of_gradients(problem, self)


class Curvature(NamedTuple):
    """Gives Forward's derivative along these two directions, and any more (`with_directions`)."""

    operands: Operands
    results: Results
    tangents: Operands
    others: Operands

    def output_types(self, problem: Problem) -> Results:
        return Results(*result_types.of_results(problem, self)[:2])


class BackwardCurvature(NamedTuple):
    """Gives Backward's derivative along these two directions, and any more."""

    operands: Operands
    results: Results
    cotangents: Results
    tangents: Operands
    others: Operands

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


# The passes that move the operands along some direction.
Directed = Tangent | Hessian | Curvature | BackwardCurvature
Pass = Forward | Backward | Directed | Weights | Top | TopBackward
BY_NAME: dict[str, Any] = {kind.__name__.lower(): kind for kind in get_args(Pass)}


_MORE = "direction_"


def with_directions(kind: Any, fixed: Sequence[Tables], directions: Sequence[Operands]) -> Any:
    """A Curvature or BackwardCurvature along these directions. `fixed` are its other tables."""
    return _extended(kind, len(directions) - 2)(*fixed, *directions)


def stored_kind(name: str, tables: Collection[str]) -> Any:
    """The type of the pass with that name, whose tables' names are among these."""
    return _extended(BY_NAME[name], sum(x.startswith(_MORE) for x in tables))


@functools.cache
def _extended(kind: Any, more: int) -> Any:
    """A subclass with the same name, and so many more directions."""
    if not more:
        return kind
    fields = [*get_type_hints(kind).items(), *((f"{_MORE}{i}", Operands) for i in range(more))]
    define: Any = NamedTuple
    return type(kind.__name__, (define(kind.__name__, fields), kind), {"__slots__": ()})


def name_of(arrays: Pass) -> str:
    return type(arrays).__name__.lower()


def map_arrays(function: Callable[[str, Shaped], Any], arrays: Pass) -> Any:
    """Replaces each array of each of a pass's tables by `function(name, array)`."""
    tables: Any = arrays
    return type(arrays)(*(map_present(function, table) for table in tables))
