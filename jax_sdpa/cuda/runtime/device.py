"""The card that programs are planned for, and whether this installation can drive it."""

import functools
import importlib
from pathlib import Path
from types import ModuleType

import jax

from jax_sdpa.core.cards import CARDS, Target

# Stands in where there is no card, so that a program can be lowered for CUDA anywhere.
H100 = CARDS["H100"]


class Unavailable(RuntimeError):
    """Something that the CUDA kernels need is missing. The message says what to install."""


def native() -> ModuleType:
    """The compiled launcher. Importing it needs no driver."""
    try:
        return importlib.import_module("jax_sdpa._native")
    except ImportError as error:
        raise Unavailable(
            f"jax_sdpa's native module is missing from {Path(__file__).parents[2]} ({error}): on "
            "Linux, install a C++20 compiler (such as g++ 11 or later) and the Python headers, "
            "then install jax_sdpa again, with pip install -e if that folder is a clone"
        ) from error


def _gpus() -> list[jax.Device]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def has_gpu() -> bool:
    """Whether JAX has an NVIDIA GPU. This starts JAX's back ends."""
    return bool(_gpus())


def driver_version() -> tuple[int, int]:
    """The newest CUDA version that the driver supports."""
    module = native()
    try:
        version = module.driver_version()
    except RuntimeError as error:
        raise Unavailable(str(error)) from error
    return version // 1000, version % 1000 // 10


def current_target() -> Target:
    """JAX's default GPU, or an H100 where it has none.

    Raises:
      Unavailable: there is a GPU, but the native module or a recent driver is missing.
    """
    gpus = _gpus()
    if not gpus:
        return H100
    default = jax.config.values["jax_default_device"]
    return _describe(default if default in gpus else gpus[0])


def target_named(name: str | None) -> Target:
    """The card that `Config.target` names, or else the current one."""
    return CARDS[name] if name else current_target()


@functools.cache
def _describe(gpu: jax.Device) -> Target:
    driver_version()  # turns a missing driver into Unavailable
    major, minor, multiprocessors, shared_bytes = native().card(gpu.local_hardware_id)
    return Target(gpu.device_kind, (major, minor), multiprocessors, shared_bytes)
