"""Ties the backward pass to the forward pass."""

import dataclasses
import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_sdpa.core import primitives, residuals, result_types
from jax_sdpa.core.operands import DIFFERENTIABLE, Operands, Results, map_present
from jax_sdpa.core.passes import Backward, Forward
from jax_sdpa.core.problem import Problem

Arrays = TypeVar("Arrays")

CHECKPOINT_NAMES = ("jax_sdpa_out", "jax_sdpa_residual")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Saved:
    """What the backward pass needs from the forward pass."""

    operands: Operands
    results: Results
    bias_gradient: bool = dataclasses.field(metadata={"static": True})


def attend(problem: Problem, operands: Operands) -> tuple[jax.Array, jax.Array]:
    """The output and the residual, both differentiable."""
    return _attend(problem, vary_alike(reverse_only(operands)))


def reverse_only(operands: Operands) -> Operands:
    """Marks the differentiable operands, so that forward mode is refused with our reason."""
    differentiable = {
        name: jax.tree.map(primitives.reverse_only, getattr(operands, name))
        for name in (*DIFFERENTIABLE, "residual_out")
    }
    return operands._replace(**differentiable)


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


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(problem: Problem, operands: Operands) -> tuple[jax.Array, jax.Array]:
    return primitives.run(problem, Forward(operands))[:2]


def _forward_rule(problem: Problem, primals: Operands) -> tuple[Any, _Saved]:
    operands = custom_vjp_primal_tree_values(primals)
    results = named_for_checkpoints(primitives.run(before_backward(problem), Forward(operands)))
    bias_gradient = primals.bias is not None and primals.bias.perturbed
    # Keeping residual_out alive would stop the forward pass from updating it in place.
    return results[:2], _Saved(operands._replace(residual_out=None), results, bias_gradient)


def before_backward(problem: Problem) -> Problem:
    """The problem of a forward pass whose results a backward pass will read."""
    return dataclasses.replace(problem, residual_error_layout=problem.residual_layout)


def named_for_checkpoints(results: Results) -> Results:
    out, *rows = results
    out_name, residual_name = CHECKPOINT_NAMES
    return Results(checkpoint_name(out, out_name), *checkpoint_name(rows, residual_name))


def _backward_rule(problem: Problem, saved: _Saved, cotangents: Any) -> tuple[Operands]:
    operands, results = saved.operands, saved.results
    d_out, d_residual = cotangents
    if isinstance(d_out, SymbolicZero):
        d_out = jnp.zeros_like(results.out)
    if isinstance(d_residual, SymbolicZero):
        d_residual = None
    problem = dataclasses.replace(before_backward(problem), bias_gradient=saved.bias_gradient)
    gradients = primitives.run(problem, Backward(operands, results, Results(d_out, d_residual)))
    named = to_cotangents(gradients, operands)
    if problem.residual_start is not None and d_residual is not None:
        overwritten = jnp.zeros_like(residuals.load(problem, d_residual, d_out.shape[:-1]))
        named = named._replace(residual_out=residuals.store(problem, overwritten, d_residual))
    return (named,)


def to_cotangents(gradients: Operands, operands: Operands) -> Operands:
    """Gives each gradient its operand's shape and dtype."""

    def like_operand(name: str, gradient: jax.Array) -> jax.Array:
        operand = getattr(operands, name)
        return _sum_to_shape(gradient, operand.shape).astype(operand.dtype)

    return map_present(like_operand, gradients)


def _sum_to_shape(gradient: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    axes = tuple(axis for axis, size in enumerate(shape) if size != gradient.shape[axis])
    return gradient.sum(axes, keepdims=True) if axes else gradient


_attend.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
