"""The CUDA back end: each pass is one FFI call that runs a planned Program."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_sdpa.core.problem import Gradients, Operands, Problem, Results, Shaped
from jax_sdpa.cuda.kernels import bias_gradient, plan
from jax_sdpa.cuda.kernels.builder import Builder, batch_letters
from jax_sdpa.cuda.kernels.tiling import Job, Plan, Tiling, Unsupported
from jax_sdpa.cuda.runtime import compiler, device, ffi
from jax_sdpa.cuda.runtime.program import Target
from jax_sdpa.cuda.tuning import autotune_cache

_FORWARD_RESULTS = ("out", "lse", "lse_error")
_BACKWARD_RESULTS = ("d_query", "d_key", "d_value", "d_bias")


def plan_for(problem: Problem, operands: Operands) -> Plan:
    """The plan that the call runs with on the current card: `autotune`'s, or else the default.

    Raises:
      Unsupported: the kernels cannot run the call, or something they need is not installed.
      BadConfig: they can, but not as `problem.config` asks.
    """
    target = available_target()
    plans = plan.candidates(problem, operands, target)
    return autotune_cache.choose(plan.job_for(problem, operands, target), plans)


def available_target() -> Target:
    """The current card. Raises Unsupported if this installation cannot drive it."""
    try:
        target = device.current_target()
        if device.has_gpu() and target.capability >= (8, 0):
            compiler.check_available(target)
    except device.Unavailable as error:
        raise Unsupported(str(error)) from error
    return target


def describe(problem: Problem, operands: Operands) -> dict[str, object]:
    """The facts about the call's plan that `explain` prints."""
    chosen = plan_for(problem, operands)
    job = plan.job_for(problem, operands, available_target())
    tiling = chosen.forward
    facts: dict[str, object] = {
        "kernel": tiling.kernel,
        "tile": (tiling.block_q, tiling.block_kv),
        "packing": tiling.pack,
        "splits": tiling.splits,
        "scratch_bytes": build_forward(job, tiling).scratch_bytes(_FORWARD_RESULTS),
    }
    if chosen.backward is not None:
        builder = build_backward(job, chosen.backward, _result_shapes(job), None, None)
        facts["backward_tile"] = (chosen.backward.block_q, chosen.backward.block_kv)
        facts["backward_scratch_bytes"] = builder.scratch_bytes(_BACKWARD_RESULTS)
    return {**facts, "why": chosen.reason}


def forward(problem: Problem, operands: Operands, tiling: Tiling | None = None) -> Results:
    """The forward pass, with the planned tiling unless one is given."""
    job = _conform(problem, operands)
    outputs = _run(build_forward(job, tiling or plan_for(problem, operands).forward))
    out = outputs["out"][..., : operands.value.shape[-1]]
    return Results(out, outputs["lse"], outputs.get("lse_error"))


def backward(
    problem: Problem,
    operands: Operands,
    results: Results,
    d_out: jax.Array,
    d_residual: jax.Array | None,
    tiling: Tiling | None = None,
) -> Gradients:
    """The backward pass, with the planned tiling unless one is given."""
    job = _conform(problem, operands)
    tiling = tiling or plan_for(problem, operands).backward
    if tiling is None:
        raise Unsupported("no backward tile fits the card's shared memory")
    sizes = job.sizes
    shape = (*sizes.batch, sizes.queries, sizes.heads, sizes.value_dim)
    out, d_out = (_widen(x, shape) for x in (results.out, d_out))
    outputs = _run(build_backward(job, tiling, results._replace(out=out), d_out, d_residual))
    d_bias, d_scale, d_sinks = map(outputs.get, ("d_bias", "d_scale", "d_sinks"))
    if d_bias is not None:
        d_bias = bias_gradient.collect(d_bias, operands.bias, problem.mapped_axes)
    return Gradients(
        **{name: outputs[f"d_{name}"][..., : x.shape[-1]] for name, x in _vectors(operands)},
        bias=d_bias,
        scale=None if d_scale is None else d_scale.sum((-2, -1)),
        sinks=None if d_sinks is None else d_sinks.sum(-1),
    )


def build_forward(job: Job, tiling: Tiling) -> Builder:
    """The buffers and launches of a forward pass."""
    sizes = job.sizes
    builder = Builder(job)
    builder.output("out", (sizes.queries, sizes.heads, sizes.value_dim), job.dtype, "rhc")
    builder.residual("lse", job.operands.residual_out, is_output=True)
    if job.problem.keeps_residual_error:
        builder.output("lse_error", (sizes.queries, sizes.heads), jnp.float32, "rh")
    plan.add_forward(builder, tiling)
    return builder


def build_backward(
    job: Job, tiling: Tiling, results: Results, d_out: Shaped, d_residual: Shaped
) -> Builder:
    """The buffers and launches of a backward pass. A `d_out` of None stands for its shape."""
    builder = Builder(job)
    builder.input("out", results.out, "rhc")
    builder.input("d_out", results.out if d_out is None else d_out, "rhc")
    builder.residual("lse", results.residual, is_output=False)
    if d_residual is not None:
        builder.residual("d_lse", d_residual, is_output=False)
    if results.residual_error is not None:
        builder.input("lse_error", results.residual_error, "rh")
    for name, x in _vectors(job.operands):
        builder.output(f"d_{name}", x.shape[-3:], job.dtype, "rhc")
    plan.FAMILIES[tiling.kernel].add_backward(builder, tiling)
    if job.problem.bias_gradient:
        bias_gradient.add(builder, tiling.block_q)
    return builder


def _result_shapes(job: Job) -> Results:
    buffers = build_forward(job, plan.choose(job.problem, job.operands, job.target).forward).buffers
    shapes = (buffers.get(name) for name in _FORWARD_RESULTS)
    return Results(*(x and jax.ShapeDtypeStruct(x.shape, x.dtype) for x in shapes))


def _vectors(operands: Operands) -> tuple[tuple[str, Shaped], ...]:
    return (("query", operands.query), ("key", operands.key), ("value", operands.value))


def _run(builder: Builder) -> dict[str, jax.Array]:
    cleared = {
        name: jnp.zeros(buffer.shape, buffer.dtype)
        for name, buffer in builder.buffers.items()
        if buffer.is_input and name not in builder.inputs
    }
    return ffi.run(builder.program(), builder.inputs | cleared, builder.job.target)


def _conform(problem: Problem, operands: Operands) -> Job:
    """The job with its arrays. Ordinary calls need no change, and so no copy."""
    job = plan.job_for(problem, operands, available_target())
    merged = batch_letters(job).count("0")
    leading = job.sizes.batch[:merged]

    def conform(x: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
        shape = like.shape
        if any(
            size != 1 for size in shape[:merged]
        ):  # merged axes broadcast together or not at all
            shape = (*leading, *shape[merged:])
        return _widen(x, shape).astype(like.dtype)

    arrays = jax.tree.map(
        conform, operands._replace(residual_out=None), job.operands._replace(residual_out=None)
    )
    return dataclasses.replace(job, operands=arrays._replace(residual_out=operands.residual_out))


def _widen(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Pads the last axis with zeros, and broadcasts the others."""
    if x.ndim and x.shape[-1] != shape[-1]:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, shape[-1] - x.shape[-1])])
    return x if x.shape == shape else jnp.broadcast_to(x, shape)
