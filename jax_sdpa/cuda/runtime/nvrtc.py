"""NVRTC, through cuda-python."""

import ctypes
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jax_sdpa.cuda.runtime.device import Unavailable

INSTALL_HINT = (
    "install jax_sdpa with the extra that matches JAX's CUDA: pip install '.[cuda13]' (driver 580 "
    "or later) or pip install '.[cuda12]' in its source folder"
)


class CompileError(RuntimeError):
    """NVRTC refused a source. The message holds its log."""


@functools.cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()  # the first call loads the shared library
        _load_builtins(major, minor)
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise Unavailable(f"NVRTC cannot be loaded ({cause}): {INSTALL_HINT}") from error
    return nvrtc


def _load_builtins(major: int, minor: int) -> None:
    """Loads the library that lies beside NVRTC, which NVRTC itself opens by its bare name.

    cuda-python does this only if it is the first to load NVRTC, but JAX's CUDA plugin is.
    """
    mapped = Path("/proc/self/maps").read_text(errors="surrogateescape")
    for folder in set(re.findall(r"(/.*)/libnvrtc\.so", mapped)):
        builtins = Path(folder, f"libnvrtc-builtins.so.{major}.{minor}")
        if builtins.exists():
            ctypes.CDLL(str(builtins))


def _call(name: str, *arguments: Any) -> Any:
    status, *values = getattr(_library(), name)(*arguments)
    if status != 0:
        raise CompileError(f"{name} failed with {status!r}")
    return values[0] if len(values) == 1 else tuple(values)


def version() -> tuple[int, int]:
    """The CUDA version of the compiler."""
    return _call("nvrtcVersion")


def capabilities() -> list[tuple[int, int]]:
    """The compute capabilities that it can compile for."""
    return [divmod(number, 10) for number in _call("nvrtcGetSupportedArchs")]


def compile_source(source: str, name: str, options: Sequence[str]) -> tuple[bytes, str, str]:
    """The cubin, the log and the PTX. Other threads run meanwhile."""
    if version() >= (12, 9):
        # NVRTC's own cache starts the driver, and has no ptxas log to give on a hit.
        options = [*options, "--no-cache"]
    program = _call("nvrtcCreateProgram", source.encode(), name.encode(), 0, [], [])
    try:
        encoded = [option.encode() for option in options]
        (status,) = _library().nvrtcCompileProgram(program, len(encoded), encoded)
        log = _text("nvrtcGetProgramLog", program)
        if status != 0:
            raise CompileError(f"compiling {name} failed with {status!r}:\n{log}")
        return _fetch("nvrtcGetCUBIN", program), log, _text("nvrtcGetPTX", program)
    finally:
        _call("nvrtcDestroyProgram", program)


def _fetch(name: str, program: Any) -> bytes:
    data = bytearray(_call(name + "Size", program))
    _call(name, program, data)
    return bytes(data)


def _text(name: str, program: Any) -> str:
    return _fetch(name, program).rstrip(b"\0").decode(errors="replace")
