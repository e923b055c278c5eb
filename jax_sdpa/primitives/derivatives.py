"""The JVP and transpose rules of the passes, which give forward mode and derivatives of any order.

The passes form two series, by the number of directions that they differentiate along:

    directions    0           1          2 or more
    F             Forward     Tangent    Curvature
    B             Backward    Hessian    BackwardCurvature

Each is linear in each direction and symmetric in them all, and B is linear in its cotangents. So
the JVP of one is a sum of its like and of the next in its series. F(n) transposes to B(n - 1), and
B(n) to itself in a direction and to F(n + 1) in its cotangents. Hessian also takes the tangents of
the cotangents, which saves a backward pass.

A pass's `results` are those of its operands, and its `result_tangents` those of its tangents, so
the rules differentiate through neither. In a table of tangents or cotangents, None is zero.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import ad

from jax_sdpa.core import passes, residuals
from jax_sdpa.core.operands import (
    DIFFERENTIABLE,
    Operands,
    Results,
    map_present,
    obstacle_to_derivatives,
    present,
)
from jax_sdpa.core.passes import Backward, BackwardCurvature, Curvature, Forward, Hessian, Tangent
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
    problem: Problem,
    operands: Operands,
    results: Results,
    tangents: Operands,
    *,
    is_precise: bool = False,
) -> Results:
    """The tangent pass, for any problem. `tangents` may have one of residual_out.

    With `is_precise`, the outputs are fit to be a Hessian's `result_tangents`.
    """
    buffer, tangents = tangents.residual_out, _differentiable(tangents)
    if _is_zero(tangents):
        rows = Results(residual=jnp.zeros_like(residuals.unbuffered(problem, results).residual))
    else:
        own = operands._replace(residual_out=None), residuals.unbuffered(problem, results), tangents
        plain = dataclasses.replace(residuals.plain(problem), precise_tangent=is_precise)
        rows = run(plain, Tangent(*own))
    if problem.residual_start is None:
        return rows
    buffer = jnp.zeros_like(results.residual) if buffer is None else buffer
    return rows._replace(residual=residuals.store(problem, rows.residual, buffer))


def _of_forward(problem: Problem, at: Any, directions: Sequence[Operands]) -> Results:
    """F along one or more directions, at the operands of another pass that has some."""
    if len(directions) == 1:
        return _push_forward(problem, at.operands, at.results, directions[0])
    return run(problem.of_derivative(), passes.with_directions(Curvature, at[:2], directions))


def _of_backward(
    problem: Problem, at: Any, cotangents: Results, directions: Sequence[Operands]
) -> Operands:
    """The same for B, along any number of directions."""
    problem = problem.of_derivative()
    fixed = at.operands, at.results, _with_out(Results(*cotangents[:2]), at.results.out)
    if not directions:
        return run(problem, Backward(*fixed))
    if len(directions) > 1:
        return run(problem, passes.with_directions(BackwardCurvature, fixed, directions))
    moved = _result_tangents(problem, at, directions[0])
    return run(problem, Hessian(*fixed, directions[0], moved, Results()))


def _result_tangents(problem: Problem, at: Any, tangents: Operands) -> Results:
    problem = problem.wanting(())
    return _push_forward(problem, at.operands, at.results, tangents, is_precise=problem.is_precise)


def _directions(arrays: Any) -> list[Operands]:
    return [table for table in arrays[1:] if isinstance(table, Operands)]


def _moved_directions(arrays: Any, moved: Any) -> list[list[Operands]]:
    """The directions of each term of a pass's JVP, where its cotangents stand still."""
    own = _directions(arrays)
    terms = [[*own[:i], x, *own[i + 1 :]] for i, x in enumerate(_directions(moved))]
    terms.append([*own, _differentiable(moved.operands)])
    return [term for term in terms if not any(map(_is_zero, term))]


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
    # Results that were already saved for a derivative are moving for a second one.
    return asked, _push_forward(
        saving, arrays.operands, results, moved.operands, is_precise=problem.is_precise
    )


def _backward_jvp(problem: Problem, arrays: Backward, moved: Backward) -> tuple[Operands, Operands]:
    operands, results, cotangents = arrays
    gradients, tangents = run(problem, arrays), _differentiable(moved.operands)
    if _is_zero(tangents):
        if _is_zero(moved.cotangents):
            return gradients, Operands()
        wanted = problem.gradients(operands)
        return gradients, pull_back(problem, operands, results, moved.cotangents, wanted)

    def unbuffered(table: Results) -> Results:
        rows = residuals.unbuffered(problem, table._replace(out=results.out))  # for its shape
        return rows._replace(out=table.out)

    hessian = Hessian(
        operands,
        unbuffered(results),
        unbuffered(cotangents),
        tangents,
        unbuffered(moved.results._replace(residual_error=None)),
        unbuffered(moved.cotangents),
    )
    return gradients, run(residuals.plain(problem), hessian)


def _jvp_of_forward_series(problem: Problem, arrays: Any, moved: Any) -> tuple[Results, Results]:
    terms = [_of_forward(problem, arrays, x) for x in _moved_directions(arrays, moved)]
    return run(problem, arrays), _total(terms, Results())


def _jvp_of_backward_series(problem: Problem, arrays: Any, moved: Any) -> tuple[Operands, Operands]:
    terms = [(arrays.cotangents, x) for x in _moved_directions(arrays, moved)]
    terms.append((moved.cotangents, _directions(arrays)))
    if isinstance(arrays, Hessian):
        terms.append((moved.cotangent_tangents, []))
        terms.append((arrays.cotangent_tangents, [_differentiable(moved.operands)]))
    found = [
        _of_backward(problem, arrays, cotangents, directions)
        for cotangents, directions in terms
        if not any(map(_is_zero, (cotangents, *directions)))
    ]
    return run(problem, arrays), _total(found, Operands())


def _backward_transpose(
    problem: Problem, known: Backward, linear: Backward, given: Operands
) -> dict[str, Any]:
    return {"cotangents": _push_forward(problem, known.operands, known.results, given)}


def _hessian_transpose(
    problem: Problem, known: Hessian, linear: Hessian, given: Operands
) -> dict[str, Any]:
    if not _is_zero(linear.cotangents):
        return _transpose_of_backward_series(problem, known, linear, given)
    # One tangent pass serves both.
    moved = _result_tangents(problem, known, given)
    found: dict[str, Any] = {"cotangent_tangents": moved}
    if wanted := dict(present(linear.tangents)):
        arrays = Hessian(*known[:3], given, moved, Results())
        found["tangents"] = to_cotangents(run(problem.wanting(wanted), arrays), linear.tangents)
    return found


def _transpose_of_forward_series(
    problem: Problem, known: Any, linear: Any, given: Results
) -> dict[str, Any]:
    return _to_direction(problem, known, linear, given, [])


def _transpose_of_backward_series(
    problem: Problem, known: Any, linear: Any, given: Operands
) -> dict[str, Any]:
    if _is_zero(linear.cotangents):
        return _to_direction(problem, known, linear, known.cotangents, [given])
    directions = [*_directions(known), given]
    return {"cotangents": _of_forward(problem.wanting(()), known, directions)}


def _to_direction(
    problem: Problem, known: Any, linear: Any, cotangents: Results, more: list[Operands]
) -> dict[str, Any]:
    """The cotangent of the direction that is linear: B along the others, and along `more`."""
    names = [name for name in known._fields[1:] if isinstance(getattr(known, name), Operands)]
    (free,) = (name for name in names if not _is_zero(getattr(linear, name)))
    directions = [*(getattr(known, name) for name in names if name != free), *more]
    like = getattr(linear, free)
    gradients = _of_backward(problem.wanting(dict(present(like))), known, cotangents, directions)
    return {free: to_cotangents(gradients, like)}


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
    """The rule gets the known arrays, the types of the linear ones, and the outputs' cotangents.

    It gives tables of cotangents, by their names in the pass.
    """
    is_linear = [ad.is_undefined_primal(x) for x in arrays]
    pairs = list(zip(arrays, is_linear, strict=True))
    types = [x.aval if linear else jax.typeof(x) for x, linear in pairs]
    outputs = jax.tree.structure(tree.unflatten(types).output_types(problem))
    given = jax.tree.unflatten(outputs, _nonzero(cotangents))
    if _is_zero(given):
        return [None] * len(arrays)
    known = tree.unflatten([None if linear else x for x, linear in pairs])
    unknown = tree.unflatten([x.aval if linear else None for x, linear in pairs])
    empty = type(known)(*(type(table)() for table in known))
    found = dict(jax.tree.leaves_with_path(empty._replace(**rule(problem, known, unknown, given))))
    paths = jax.tree.leaves_with_path(tree.unflatten(is_linear))
    return [found.get(path) if linear else None for path, linear in paths]


def _nonzero(values: Sequence[Any]) -> list[Any]:
    return [None if isinstance(x, ad.Zero) else x for x in values]


_RULES: dict[str, tuple[Any, Any]] = {
    "forward": (_forward_jvp, None),
    "tangent": (_jvp_of_forward_series, _transpose_of_forward_series),
    "curvature": (_jvp_of_forward_series, _transpose_of_forward_series),
    "backward": (_backward_jvp, _backward_transpose),
    "hessian": (_jvp_of_backward_series, _hessian_transpose),
    "backwardcurvature": (_jvp_of_backward_series, _transpose_of_backward_series),
}
for _name, (_jvp, _transpose) in _RULES.items():
    ad.primitive_jvps[PRIMITIVES[_name]] = functools.partial(_flat_jvp, _jvp)
    if _transpose:
        ad.primitive_transposes[PRIMITIVES[_name]] = functools.partial(_flat_transpose, _transpose)
