"""Chooses how a pass reaches the devices: directly, in a shard_map, or by the partitioner."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jax_sdpa.context_parallel.positions import RunPass
from jax_sdpa.core import residuals, selection
from jax_sdpa.core.passes import Backward, Forward, Outputs, Pass
from jax_sdpa.core.problem import Problem, Sizes
from jax_sdpa.core.task import Placement
from jax_sdpa.cuda.runtime import device
from jax_sdpa.sharding import bound, explicit, labels, partitioner, placeholder


class Router:
    """Spreads a function that runs a pass on one device over any mesh. There is only one."""

    def __init__(self, local_pass: partitioner.LocalPass) -> None:
        self._local_pass = local_pass
        # Now, because a deserialised program is compiled without being lowered here.
        self._registered = partitioner.register(local_pass)

    def run(
        self,
        problem: Problem,
        placement: Placement,
        arguments: Pass,
        module: mlir.ModuleContext,
        uses_kernels: bool,
        bind: RunPass,
    ) -> Outputs:
        """Traces a pass from within its lowering rule. `bind` traces another as a primitive."""
        sizes, platform = Sizes.of(arguments.operands), placement.platform
        mesh = explicit.mesh_of(arguments)
        # A function that only JAX can run has no stored form, so XLA splits that call itself.
        is_split = _auto_devices(module, mesh) > 1 and not problem.unsupported_mod
        partitioned = is_split and self._can_partition(platform, sizes, module, uses_kernels)

        def on_auto_axes(problem: Problem, shards: Pass) -> Outputs:
            if partitioned and not (problem.shards and problem.shards.mapped):
                return placeholder.run(problem, placement, shards)
            if problem.shards:
                return bound.run(bind, problem, shards)
            return self._local_pass(problem, placement, shards)

        def on_all_axes(problem: Problem, arguments: Pass) -> Outputs:
            if mesh:
                return explicit.run(on_auto_axes, problem, arguments, mesh)
            return on_auto_axes(problem, arguments)

        given = arguments.operands
        if mesh or partitioned or problem.shards:
            arguments = arguments._replace(operands=selection.spread(problem, given))
        if (mesh or partitioned) and _buffer_splits_differently(problem, arguments, sizes):
            outputs = _run_beside_buffer(on_all_axes, problem, arguments)
        else:
            outputs = on_all_axes(problem, arguments)
        return selection.weights_like(problem, outputs, given)

    def _can_partition(
        self, platform: str | None, sizes: Sizes, module: mlir.ModuleContext, uses_kernels: bool
    ) -> bool:
        if not uses_kernels:
            # XLA can split plain JAX by itself, if with collectives inside the loops. That is
            # better for an exported program, which then needs nothing from this package.
            exported = module.lowering_parameters.for_export
            return platform in self._registered and not exported and not sizes.is_empty
        # With no GPU here, the program is for another process to compile.
        if platform in self._registered or (self._registered and not device.has_gpu()):
            return True
        warnings.warn(
            f"jax_sdpa cannot register its partitioner with JAX {jax.__version__}, so on Auto mesh "
            "axes every device computes the whole call. Use Explicit axes or shard_map.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False


def _auto_devices(module: mlir.ModuleContext, explicit_mesh: AbstractMesh | None) -> int:
    """Over how many devices XLA may split the call as it likes."""
    if explicit_mesh:
        return math.prod(explicit_mesh.shape[name] for name in explicit_mesh.auto_axes)
    context = module.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        shape = context.mesh.shape
        return math.prod(size for name, size in shape.items() if name not in context.manual_axes)
    return getattr(context, "num_devices", 1)


def _buffer_splits_differently(problem: Problem, arguments: Pass, sizes: Sizes) -> bool:
    """Whether the residual is a window of a buffer that has more batch entries or heads."""
    if problem.residual_start is None:
        return False
    operands = arguments.operands
    buffer = (
        arguments.results.residual if isinstance(arguments, Backward) else operands.residual_out
    )
    lengths = labels.letter_sizes(sizes)
    axes = zip(labels.of_name(problem, operands, "residual"), buffer.shape, strict=True)
    return any(lengths.get(letter, length) != length for letter, length in axes)


def _run_beside_buffer(
    run: Callable[[Problem, Pass], Any], problem: Problem, arguments: Pass
) -> Outputs:
    """A device's rows may belong in another device's part of the buffer, so XLA moves them."""
    plain = dataclasses.replace(problem, residual_layout="BTN", residual_start=None)
    if isinstance(arguments, Forward):
        operands = arguments.operands
        results = run(plain, Forward(operands._replace(residual_out=None)))
        buffer = residuals.store(problem, results.residual, operands.residual_out)
        return results._replace(residual=buffer)
    assert isinstance(arguments, Backward), "the other passes get no buffer"
    loaded = (residuals.from_buffer(problem, x) for x in arguments[1:])
    return run(plain, Backward(arguments.operands, *loaded))
