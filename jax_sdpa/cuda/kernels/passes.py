"""Runs a pass on the kernels, as one FFI call of the Program that a planner fills."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_sdpa.core.operands import SPECS, Operands, Results, map_present, present
from jax_sdpa.core.passes import (
    Backward,
    Forward,
    Hessian,
    Outputs,
    Pass,
    Tangent,
    Top,
    TopBackward,
    Weights,
)
from jax_sdpa.core.problem import Problem
from jax_sdpa.cuda.kernels import storage
from jax_sdpa.cuda.kernels.builder import Builder, batch_letters
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.runtime import ffi

_VECTORS = ("query", "key", "value")


def run(
    job: Job, problem: Problem, arrays: Pass, add_launches: Callable[[Builder], None]
) -> Outputs:
    """Traces the pass. `job` is what `storage.job_for` made of the problem and these arrays."""
    builder = builder_for(job, problem, arrays)
    add_launches(builder)
    cleared = {
        name: jnp.zeros(buffer.shape, buffer.dtype)
        for name, buffer in builder.buffers.items()
        if buffer.is_input and name not in builder.inputs
    }
    outputs = _launch(builder, builder.inputs | cleared)
    operands = arrays.operands
    if not isinstance(arrays, Forward | Backward | Tangent | Hessian):
        types, prefix = jax.tree.map(jax.typeof, arrays).output_types(problem), _prefix(arrays)
        return map_present(
            lambda name, x: builder.finish(prefix + name, outputs)[..., : x.shape[-1]], types
        )
    if isinstance(arrays, Backward | Hessian):
        found = {x: builder.finish(f"d_{x}", outputs) for x in problem.gradients(operands)}
        cut = {x: found[x][..., : getattr(operands, x).shape[-1]] for x in _VECTORS}
        if "bias" in found:
            found["bias"] = _summed_to(found["bias"], operands.bias, problem.mapped_axes)
        return Operands(**found | cut)
    if isinstance(arrays, Tangent):
        results = Results(*(outputs.get(f"{name}_tangent") for name in Results._fields))
    else:
        names = (*problem.results, *["selection_weights"] * problem.keeps_weights)
        results = Results(**{name: outputs[name] for name in names})
    return _with_value_dim(results, operands.value.shape[-1])


def _launch(builder: Builder, inputs: dict[str, jax.Array]) -> dict[str, jax.Array]:
    program, target = builder.program(), builder.job.target
    if builder.rounds == 1:
        return ffi.run(program, inputs, target)

    def one_round(number: jax.Array, updated: dict[str, jax.Array]) -> dict[str, jax.Array]:
        outputs = ffi.run(program, inputs | updated | {"round": jnp.int32(number)[None]}, target)
        return {name: outputs[name] for name in updated}

    updated = {name: x for name, x in inputs.items() if program.buffers[name].is_output}
    return jax.lax.fori_loop(0, builder.rounds, one_round, updated)


def _prefix(arrays: Pass) -> str:
    return "d_" if isinstance(arrays, TopBackward) else ""


def builder_for(job: Job, problem: Problem, arrays: Pass) -> Builder:
    """A Builder that has the pass's arrays and results as its buffers. Traceable."""
    job = _with_arrays(job, problem, arrays.operands)
    builder = Builder(job)
    if not isinstance(arrays, Forward | Backward | Tangent | Hessian):
        builder.output("out", (), jnp.uint8, "")  # kernels read the batch's sizes from it
    if isinstance(arrays, Weights | TopBackward):
        for name, x in present(arrays[1]):
            builder.input(_prefix(arrays) + name, x, like=name)
        return builder
    if isinstance(arrays, Forward | Top):
        if job.operands.residual_out is not None:
            builder.input("residual", job.operands.residual_out)
        for name in problem.results:
            builder.result(name)
        return builder
    assert isinstance(arrays, Backward | Tangent | Hessian), "no kernel runs the other passes"
    for name, x in present(_with_value_dim(arrays.results, job.sizes.value_dim)):
        builder.input(name, x)
    if isinstance(arrays, Tangent):
        _add_tangents(builder, arrays)
        for name, _ in present(jax.tree.map(jax.typeof, arrays).output_types(problem)):
            builder.result(f"{name}_tangent", like=name)
        return builder
    if isinstance(arrays, Hessian):
        _add_tangents(builder, arrays)
        for prefix, table in (("", arrays.result_tangents), ("d_", arrays.cotangent_tangents)):
            for name, x in present(_with_value_dim(table, job.sizes.value_dim)):
                builder.input(f"{prefix}{name}_tangent", x, like=name)
    for name, x in present(_with_value_dim(arrays.cotangents, job.sizes.value_dim)):
        builder.input(f"d_{name}", x, like=name)
    for name in _VECTORS:
        builder.result(f"d_{name}", like=name)
    return builder


def _summed_to(gradient: jax.Array, operand: jax.Array, mapped_axes: int) -> jax.Array:
    """Adds up the batch axes along which the operand was broadcast to merge them."""
    axes = [i for i in range(mapped_axes, operand.ndim) if gradient.shape[i] != operand.shape[i]]
    return gradient.sum(axes, keepdims=True).astype(operand.dtype)


def _add_tangents(builder: Builder, arrays: Tangent | Hessian) -> None:
    job, operands, tangents = builder.job, arrays.operands, arrays.tangents
    zeros = {
        x: jnp.zeros_like(getattr(operands, x)) for x in _VECTORS if getattr(tangents, x) is None
    }
    for name, x in present(tangents._replace(**zeros)):
        operand = getattr(job.operands, name)
        shape = (*x.shape[:-1], operand.shape[-1]) if name in _VECTORS else x.shape
        like = jax.ShapeDtypeStruct(shape, operand.dtype)
        builder.input(f"{name}_tangent", _conform_array(job, x, like), like=name)


def _with_value_dim(results: Results, value_dim: int) -> Results:
    """Pads or cuts the results that have that axis. The kernels need a multiple of 8."""

    def fit(name: str, x: jax.Array) -> jax.Array:
        if not SPECS[name].axes.endswith("V"):
            return x
        return _widen(x[..., :value_dim], (*x.shape[:-1], value_dim))

    return map_present(fit, results)


def _with_arrays(job: Job, problem: Problem, operands: Operands) -> Job:
    """The job with its arrays. Ordinary calls need no change, and so no copy."""
    given = storage.as_in(job, problem, operands)
    arrays = map_present(
        lambda name, like: _conform_array(job, getattr(given, name), like),
        job.operands._replace(residual_out=None),
    )
    return dataclasses.replace(job, operands=arrays._replace(residual_out=operands.residual_out))


def _conform_array(job: Job, x: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    shape, merged = like.shape, batch_letters(job).count("0")
    # Merged axes broadcast together or not at all.
    if any(size != 1 for size in shape[:merged]):
        shape = (*job.sizes.batch[:merged], *shape[merged:])
    return _widen(x, shape).astype(like.dtype)


def _widen(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Pads the last axis with zeros, and broadcasts the others."""
    if x.ndim and x.shape[-1] != shape[-1]:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, shape[-1] - x.shape[-1])])
    return x if x.shape == shape else jnp.broadcast_to(x, shape)
