"""Choosing keys, as a function whose scores have gradients."""

import dataclasses
import functools
from typing import Any, NoReturn

import jax
from jax.interpreters import ad

from jax_sdpa.core.operands import Operands, Results, obstacle_to_derivatives
from jax_sdpa.core.passes import Top, TopBackward
from jax_sdpa.core.problem import Problem
from jax_sdpa.primitives import definitions, derivatives, guards
from jax_sdpa.primitives.autodiff import vary_alike

_ONLY_GRADIENTS = (
    "the scores of jax_sdpa.top_keys have gradients, but no forward-mode or second derivative. "
    "Where only the indices are wanted, wrap the inputs in jax.lax.stop_gradient."
)


def choose(problem: Problem, operands: Operands) -> tuple[jax.Array, jax.Array]:
    """The best blocks' scores, and the best key of each."""
    if obstacle_to_derivatives(operands):
        return _run(problem, operands)
    return _choose(problem, vary_alike(guards.reverse_only(operands, _ONLY_GRADIENTS)))


def _run(problem: Problem, operands: Operands) -> tuple[jax.Array, jax.Array]:
    results = definitions.run(problem, Top(operands))
    return results.top_scores, results.top_keys


def _forward_rule(problem: Problem, operands: Operands) -> tuple[Any, Operands]:
    scores, keys = _run(problem, operands)
    return (scores, keys), Operands(
        *operands[:3], selection=keys, head_weights=operands.head_weights
    )


def _backward_rule(problem: Problem, operands: Operands, cotangents: Any) -> tuple[Operands]:
    # The chosen keys were visible.
    unmasked = dataclasses.replace(problem, window_right=None, query_offset=0, mask_mod=None)
    found = definitions.run(unmasked, TopBackward(operands, Results(top_scores=cotangents[0])))
    return (derivatives.to_cotangents(found, operands),)


def _refuse(primals: Any, tangents: Any, *, tree: Any, **_: Any) -> NoReturn:
    reason = obstacle_to_derivatives(tree.unflatten(primals).operands)
    raise NotImplementedError(reason or _ONLY_GRADIENTS)


_choose = functools.partial(jax.custom_vjp, nondiff_argnums=(0,))(_run)
_choose.defvjp(_forward_rule, _backward_rule)
for _name in ("top", "topbackward"):
    ad.primitive_jvps[definitions.PRIMITIVES[_name]] = _refuse
