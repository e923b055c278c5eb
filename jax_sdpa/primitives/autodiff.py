"""Attention as a differentiable function: by a custom VJP, or by the rules in derivatives.py."""

import dataclasses
import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_sdpa.core import residuals, result_types, weights
from jax_sdpa.core.operands import Operands, Results, obstacle_to_derivatives, present
from jax_sdpa.core.passes import Forward
from jax_sdpa.core.problem import Problem
from jax_sdpa.primitives import definitions, derivatives, guards

Arrays = TypeVar("Arrays")
# The output, the residual and, if they are asked for, the max logits and the weights.
Returned = tuple[jax.Array, ...]

_NO_FORWARD_MODE = (
    "jax_sdpa.attention has no forward-mode derivative (jax.jvp, jax.jacfwd, jax.linearize) by "
    "default. Pass config=jax_sdpa.Config(forward_mode=True)."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Saved:
    """What the backward pass needs from the forward pass."""

    operands: Operands
    results: Results
    perturbed: tuple[str, ...] = dataclasses.field(metadata={"static": True})


def attend(problem: Problem, operands: Operands) -> Returned:
    if problem.shards:  # the results differ from shard to shard, even where the operands do not
        operands, _ = vary_alike((operands, [jax.lax.axis_index(x) for x in problem.shards.axes]))
    if problem.weights in (None, "selection"):
        plain = dataclasses.replace(problem, weights=None, keeps_weights=bool(problem.weights))
        return _differentiable(plain, operands)
    problem = dataclasses.replace(problem, residual_error_layout=problem.residual_layout)
    *returned, error = _differentiable(problem, operands)
    fixed = jax.lax.stop_gradient((operands, Results(returned[0], returned[1], error)))
    return (*returned, *jax.tree.leaves(weights.after(definitions.run, problem, *fixed)))


def _differentiable(problem: Problem, operands: Operands) -> Returned:
    """In place of weights that take a pass of their own, it gives the residual's error."""
    # The passes' own rules also refuse the derivatives that a call does not have.
    if problem.config.forward_mode or obstacle_to_derivatives(operands):
        return _run(problem, vary_alike(operands))
    return _attend(problem, vary_alike(guards.reverse_only(operands, _NO_FORWARD_MODE)))


def vary_alike(operands: Arrays) -> Arrays:
    """Under shard_map, makes all operands vary along the same mesh axes.

    This must happen outside the custom VJP: its transpose is what sums the gradient of a
    replicated operand over the devices.
    """
    axes = result_types.varying_axes(jax.tree.map(jax.typeof, operands))

    def cast(x: jax.Array) -> jax.Array:
        missing = axes - jax.typeof(x).mat.varying
        return jax.lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x

    return jax.tree.map(cast, operands)


def _run(problem: Problem, operands: Operands) -> Returned:
    return _returned(problem, definitions.run(problem, Forward(operands)))


def _returned(problem: Problem, results: Results) -> Returned:
    error = results.residual_error if problem.weights else None
    kept = results.selection_weights, results.key_head_selection_weights
    return tuple(jax.tree.leaves((results.out, results.residual, results.max_logit, error, kept)))


def _perturbed(primals: Operands) -> tuple[str, ...]:
    """The operands that a custom VJP is asked to differentiate."""
    return tuple(name for name, x in present(primals) if x.perturbed)


def _forward_rule(problem: Problem, primals: Operands) -> tuple[Returned, Saved]:
    operands = custom_vjp_primal_tree_values(primals)
    results = definitions.run(problem.before_backward(), Forward(operands))
    results = derivatives.named_for_checkpoints(results)
    # Keeping residual_out alive would stop the forward pass from updating it in place.
    kept = operands._replace(residual_out=None), results.for_derivatives()
    return _returned(problem, results), Saved(*kept, _perturbed(primals))


def _backward_rule(problem: Problem, saved: Saved, cotangents: Any) -> tuple[Operands]:
    operands, results = saved.operands, saved.results
    given = Results(*(None if isinstance(x, SymbolicZero) else x for x in cotangents[:2]))
    problem = problem.before_backward()
    gradients = derivatives.pull_back(problem, operands, results, given, saved.perturbed)
    named = derivatives.to_cotangents(gradients, operands)
    if problem.residual_start is not None and given.residual is not None:
        rows = residuals.load(problem, given.residual, results.out.shape[:-1])
        rest = residuals.store(problem, jnp.zeros_like(rows), given.residual)
        named = named._replace(residual_out=rest)
    return (named,)


_attend = functools.partial(jax.custom_vjp, nondiff_argnums=(0,))(_run)
_attend.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
