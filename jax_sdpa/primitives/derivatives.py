"""The JVP and transpose rules of the passes, which give forward mode and second derivatives.

    pass        its JVP                 its transpose
    Forward     Tangent
    Tangent     Tangent + Curvature     Backward
    Backward    Backward + Hessian      Tangent
    Curvature                           Hessian
    Hessian                             Hessian

A pass's `results` are those of its operands, so the rules differentiate through the operands alone.
In a table of tangents or cotangents, None is zero.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import ad

from jax_sdpa.core import residuals
from jax_sdpa.core.operands import (
    DIFFERENTIABLE,
    Operands,
    Results,
    map_present,
    obstacle_to_derivatives,
    present,
)
from jax_sdpa.core.passes import Backward, Curvature, Forward, Hessian, Tangent
from jax_sdpa.core.problem import Problem
from jax_sdpa.primitives.definitions import PRIMITIVES, run

CHECKPOINT_NAMES = ("jax_sdpa_out", "jax_sdpa_residual")


def named_for_checkpoints(results: Results) -> Results:
    out_name, residual_name = CHECKPOINT_NAMES
    return map_present(
        lambda name, x: checkpoint_name(x, out_name if name.startswith("out") else residual_name),
        results,
    )


def pull_back(
    problem: Problem,
    operands: Operands,
    results: Results,
    cotangents: Results,
    wanted: Collection[str],
) -> Operands:
    """The backward pass. It finds the costly gradients only if they are `wanted`."""
    problem = problem.wanting(wanted).of_derivative()
    cotangents = _with_out(cotangents, results.out)
    return run(problem, Backward(operands, results.for_derivatives(), cotangents))


def to_cotangents(gradients: Operands, operands: Operands) -> Operands:
    """Gives each gradient its operand's shape and dtype. Those of absent operands are left out."""

    def like_operand(name: str, gradient: jax.Array) -> jax.Array | None:
        if (operand := getattr(operands, name)) is None:
            return None
        axes = tuple(i for i, size in enumerate(operand.shape) if size != gradient.shape[i])
        return (gradient.sum(axes, keepdims=True) if axes else gradient).astype(operand.dtype)

    return map_present(like_operand, gradients)


def _with_out(cotangents: Results, like: Any) -> Results:
    return cotangents._replace(out=jnp.zeros_like(like)) if cotangents.out is None else cotangents


def _push_forward(
    problem: Problem, operands: Operands, results: Results, tangents: Operands
) -> Results:
    """The tangent pass, for any problem. `tangents` may have one of residual_out."""
    buffer, tangents = tangents.residual_out, _differentiable(tangents)
    if _is_zero(tangents):
        rows = Results(residual=jnp.zeros_like(residuals.unbuffered(problem, results).residual))
    else:
        own = operands._replace(residual_out=None), residuals.unbuffered(problem, results), tangents
        rows = run(residuals.plain(problem), Tangent(*own))
    if problem.residual_start is None:
        return rows
    buffer = jnp.zeros_like(results.residual) if buffer is None else buffer
    return rows._replace(residual=residuals.store(problem, rows.residual, buffer))


def _second_order(problem: Problem) -> Problem:
    return dataclasses.replace(residuals.plain(problem), implementation="xla")


def _differentiable(tangents: Operands) -> Operands:
    return Operands(**{name: getattr(tangents, name) for name in DIFFERENTIABLE})


def _is_zero(table: Any) -> bool:
    return not jax.tree.leaves(table)


def _total(terms: Sequence[Any], zero: Any) -> Any:
    return functools.reduce(functools.partial(jax.tree.map, jnp.add), terms) if terms else zero


def _forward_jvp(problem: Problem, arrays: Forward, moved: Forward) -> tuple[Results, Results]:
    if reason := obstacle_to_derivatives(arrays.operands):
        raise NotImplementedError(reason)
    saving = problem.before_backward()
    results = named_for_checkpoints(run(saving, arrays))
    types = jax.tree.map(jax.typeof, arrays).output_types(problem)
    asked = map_present(lambda name, _: getattr(results, name), types)
    return asked, _push_forward(saving, arrays.operands, results, moved.operands)


def _tangent_jvp(problem: Problem, arrays: Tangent, moved: Tangent) -> tuple[Results, Results]:
    terms = []
    if not _is_zero(moved.tangents):
        terms.append(run(problem, arrays._replace(tangents=moved.tangents)))
    if not _is_zero(others := _differentiable(moved.operands)):
        terms.append(
            run(_second_order(problem), Curvature(arrays.operands, arrays.tangents, others))
        )
    return run(problem, arrays), _total(terms, Results())


def _backward_jvp(problem: Problem, arrays: Backward, moved: Backward) -> tuple[Operands, Operands]:
    operands, results, cotangents = arrays
    terms = []
    if not _is_zero(moved.cotangents):
        wanted = problem.gradients(operands)
        terms.append(pull_back(problem, operands, results, moved.cotangents, wanted))
    if not _is_zero(tangents := _differentiable(moved.operands)):
        hessian = Hessian(operands, residuals.unbuffered(problem, cotangents), tangents)
        terms.append(run(_second_order(problem), hessian))
    return run(problem, arrays), _total(terms, Operands())


def _third_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("jax_sdpa has first and second derivatives, but no third derivative.")


def _tangent_transpose(
    problem: Problem, known: Tangent, linear: Tangent, given: Results
) -> Tangent:
    wanted = dict(present(linear.tangents))
    gradients = pull_back(problem, known.operands, known.results, given, wanted)
    return linear._replace(tangents=to_cotangents(gradients, linear.tangents))


def _backward_transpose(
    problem: Problem, known: Backward, linear: Backward, given: Operands
) -> Backward:
    return linear._replace(cotangents=_push_forward(problem, known.operands, known.results, given))


def _hessian_product(problem: Problem, arrays: Hessian, like: Operands) -> Operands:
    gradients = run(_second_order(problem).wanting(dict(present(like))), arrays)
    return to_cotangents(gradients, like)


def _hessian_transpose(
    problem: Problem, known: Hessian, linear: Hessian, given: Operands
) -> Hessian:
    if not _is_zero(linear.cotangents):
        curvature = Curvature(known.operands, known.tangents, given)
        return linear._replace(cotangents=run(problem, curvature))
    arrays = known._replace(tangents=given)
    return linear._replace(tangents=_hessian_product(problem, arrays, linear.tangents))


def _curvature_transpose(
    problem: Problem, known: Curvature, linear: Curvature, given: Results
) -> Curvature:
    free, fixed = ("tangents", "others") if _is_zero(linear.others) else ("others", "tangents")
    out = jax.tree.map(jax.typeof, known).output_types(problem).out
    arrays = Hessian(known.operands, _with_out(given, out), getattr(known, fixed))
    return linear._replace(**{free: _hessian_product(problem, arrays, getattr(linear, free))})


def _flat_jvp(
    rule: Callable[..., Any], primals: Any, tangents: Any, *, problem: Problem, tree: Any, **_: Any
) -> tuple[list[Any], list[Any]]:
    outputs, moved = rule(problem, tree.unflatten(primals), tree.unflatten(_nonzero(tangents)))
    given = dict(present(moved))
    return jax.tree.leaves(outputs), [
        given[name] if name in given else ad.Zero(jax.typeof(x).to_tangent_aval())
        for name, x in present(outputs)
    ]


def _flat_transpose(
    rule: Callable[..., Any], cotangents: Any, *arrays: Any, problem: Problem, tree: Any, **_: Any
) -> list[Any]:
    """The rule gets the known arrays, the types of the linear ones, and the outputs' cotangents."""
    is_linear = [ad.is_undefined_primal(x) for x in arrays]
    pairs = list(zip(arrays, is_linear, strict=True))
    types = [x.aval if linear else jax.typeof(x) for x, linear in pairs]
    outputs = jax.tree.structure(tree.unflatten(types).output_types(problem))
    given = jax.tree.unflatten(outputs, _nonzero(cotangents))
    if _is_zero(given):
        return [None] * len(arrays)
    known = tree.unflatten([None if linear else x for x, linear in pairs])
    unknown = tree.unflatten([x.aval if linear else None for x, linear in pairs])
    found = dict(jax.tree.leaves_with_path(rule(problem, known, unknown, given)))
    paths = jax.tree.leaves_with_path(tree.unflatten(is_linear))
    return [found.get(path) if linear else None for path, linear in paths]


def _nonzero(values: Sequence[Any]) -> list[Any]:
    return [None if isinstance(x, ad.Zero) else x for x in values]


_RULES: dict[str, tuple[Any, Any]] = {
    "forward": (_forward_jvp, None),
    "tangent": (_tangent_jvp, _tangent_transpose),
    "backward": (_backward_jvp, _backward_transpose),
    "curvature": (_third_derivative, _curvature_transpose),
    "hessian": (_third_derivative, _hessian_transpose),
}
for _name, (_jvp, _transpose) in _RULES.items():
    ad.primitive_jvps[PRIMITIVES[_name]] = functools.partial(_flat_jvp, _jvp)
    if _transpose:
        ad.primitive_transposes[PRIMITIVES[_name]] = functools.partial(_flat_transpose, _transpose)
