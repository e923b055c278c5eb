"""Runs the CUDA kernels' unchanged sources on the CPU. docs/testing.md says what it checks."""

import concurrent.futures
import contextlib
import ctypes
import functools
import os
from unittest import mock

import jax
import numpy as np

from jax_sdpa.core.cards import Target
from jax_sdpa.cuda.runtime import device, encode, ffi
from jax_sdpa.dispatch import choice

from . import build

# Three multiprocessors are enough for blocks to share out tiles and wait for each other.
TARGETS = {
    "sm90": Target("emulated H100", (9, 0), 3, 232448),
    "sm80": Target("emulated A100", (8, 0), 3, 166912),
}

_TARGET_NAME = "jax_sdpa_emulator"
# A part of the keys of JAX's caches, so that no emulated program serves another back end.
_setting = jax.make_user_context()


class KernelError(RuntimeError):
    """A kernel broke a rule of the hardware, or deadlocked."""


def run(program, inputs, target=TARGETS["sm90"], seed=None):
    """Runs a Program on NumPy arrays, and gives every output buffer by name.

    `seed` chooses the order in which warps run. It defaults to $JAX_SDPA_EMULATOR_SEED, or 0.
    """
    on_cpu = jax.device_put(dict(inputs), jax.devices("cpu")[0])
    try:
        with jax.default_device(jax.devices("cpu")[0]):
            outputs = jax.jit(lambda arrays: call(program, arrays, target, seed))(on_cpu)
        return {name: np.asarray(array) for name, array in outputs.items()}
    except jax.errors.JaxRuntimeError as error:
        raise KernelError(str(error)) from None


def call(program, inputs, target, seed=None):
    """The emulator's `ffi.run`. A kernel's fault is a JaxRuntimeError when the result is used."""
    kernels = encode.kernels(program)
    _register()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        paths = list(pool.map(lambda k: str(build.kernel_library(k, target.capability)), kernels))
    if seed is None:
        seed = int(os.environ.get("JAX_SDPA_EMULATOR_SEED") or 0)
    return ffi.call(
        _TARGET_NAME,
        program,
        inputs,
        buffers="\n".join(program.buffers),
        kernels="\n".join(kernel.name for kernel in kernels),
        libraries="\n".join(paths),
        multiprocessors=np.int64(target.multiprocessors),
        shared_bytes=np.int64(target.shared_bytes),
        seed=np.int64(seed),
    )


@contextlib.contextmanager
def activate(family, seed=None):
    """Inside, `jax_sdpa` runs its CUDA back end on the CPU, which becomes the default device.

    `family` is "sm90", "sm80" or a Target.
    """
    target = TARGETS[family] if isinstance(family, str) else family
    with (
        mock.patch.object(choice, "KERNEL_PLATFORMS", {*choice.KERNEL_PLATFORMS, "cpu"}),
        mock.patch.object(ffi, "run", functools.partial(call, seed=seed)),
        mock.patch.object(device, "current_target", lambda: target),
        jax.default_device(jax.devices("cpu")[0]),
        _setting((target, seed)),
    ):
        yield target


@functools.cache
def _register():
    machine, handler = build.runtime()
    # Global, so that the handler and the kernels find its symbols.
    ctypes.CDLL(str(machine), mode=os.RTLD_GLOBAL)
    capsule = jax.ffi.pycapsule(ctypes.CDLL(str(handler)).emulator_handler)
    jax.ffi.register_ffi_target(_TARGET_NAME, capsule, platform="cpu")
