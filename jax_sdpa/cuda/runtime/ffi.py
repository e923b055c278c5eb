"""Runs a Program as one XLA FFI call, which carries its own cubins."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_sdpa.core.cards import Target
from jax_sdpa.cuda.runtime import compiler, device, encode
from jax_sdpa.cuda.runtime.program import Program

TARGET_NAME = "jax_sdpa_launch_v1"


def run(program: Program, inputs: Mapping[str, jax.Array], target: Target) -> dict[str, jax.Array]:
    """Traces the program's call, and gives every output buffer by name, scratch included."""
    compiled = compiler.compile_kernels(encode.kernels(program), target)
    cubins = {kernel: code.cubin for kernel, code in compiled.items()}
    card = encode.encode_card(target)
    return call(TARGET_NAME, program, inputs, kernels=encode.encode_kernels(cubins), card=card)


def call(
    name: str, program: Program, inputs: Mapping[str, jax.Array], **attributes: Any
) -> dict[str, jax.Array]:
    """Calls an FFI target on the program's buffers, with its description as attribute `program`."""
    operand_names, result_names = encode.operand_names(program), encode.result_names(program)
    results = [program.buffers[result] for result in result_names]
    function = jax.ffi.ffi_call(
        name,
        [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in results],
        input_output_aliases={
            index: result_names.index(operand)
            for index, operand in enumerate(operand_names)
            if operand in result_names
        },
    )
    given = {operand: _checked(program, inputs, operand) for operand in operand_names}
    operands = [x if program.buffers[key].may_be_slice else _whole(x) for key, x in given.items()]
    # Under shard_map, every result varies over each mesh axis that any operand varies over.
    varying = frozenset().union(*map(_varying_axes, operands))
    outputs = function(
        *(_vary(x, varying) for x in operands), program=encode.encode_program(program), **attributes
    )
    return {key: _vary(_whole(x), varying) for key, x in zip(result_names, outputs, strict=True)}


def _whole(x: jax.Array) -> jax.Array:
    """Keeps XLA from folding a slice or an update-slice of `x` into the call.

    Folded, an operand can be misaligned and a result can lie on an operand. The launcher then has
    to copy them, into memory outside XLA's pool. XLA looks through a barrier over a tuple.
    """
    return jax.lax.optimization_barrier(x)


def _checked(program: Program, inputs: Mapping[str, jax.Array], name: str) -> jax.Array:
    """An input, which a kernel would misread if it were not as the program says."""
    if name not in inputs:
        raise ValueError(f"the program reads {name}, which is not one of {list(inputs)}")
    given, buffer = inputs[name], program.buffers[name]
    if given.shape != tuple(buffer.shape) or given.dtype != np.dtype(buffer.dtype):
        raise ValueError(
            f"the program reads {name} as {np.dtype(buffer.dtype)}{list(buffer.shape)}, but it is "
            f"{given.dtype}{list(given.shape)}"
        )
    return given


def _varying_axes(x: jax.Array) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


def _vary(x: jax.Array, axes: frozenset[Any]) -> jax.Array:
    missing = axes - _varying_axes(x)
    return jax.lax.pcast(x, tuple(missing), to="varying") if missing else x


def _register() -> None:
    # At import, because a deserialised program runs without being lowered here. JAX holds the
    # handlers until its CUDA back end starts.
    with contextlib.suppress(device.Unavailable):  # current_target reports it where it matters
        for name, handler in device.native().handlers().items():
            jax.ffi.register_ffi_target(name, handler, platform="CUDA")


_register()
