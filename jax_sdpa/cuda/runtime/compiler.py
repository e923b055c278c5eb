"""Compiles kernel variants at first use, and remembers them in memory and on disk.

JAX_SDPA_DEBUG=1 adds line numbers, and makes a wait that never ends trap.
"""

import concurrent.futures
import dataclasses
import functools
import hashlib
import logging
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from jax_sdpa.core.cards import Target
from jax_sdpa.cuda.runtime import cache, device, nvrtc
from jax_sdpa.cuda.runtime.program import Kernel

_logger = logging.getLogger(__name__)

_PACKAGE = Path(__file__).resolve().parents[2]
# An installed package holds the sources; a checkout has them beside it.
SOURCE_ROOT = (
    _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "csrc/kernels"
)

_INCLUDE = re.compile(r'#\s*include\s*"([^"]+)"')


@dataclasses.dataclass(frozen=True)
class Compiled:
    """A kernel's machine code, and what ptxas said about it."""

    cubin: bytes
    log: str
    ptx: str = ""  # only where it was asked for


def prelude(kernel: Kernel) -> str:
    """The lines that make the kernel's source this variant."""
    lines = ['#include "ptx/types.h"', f"#define KERNEL_NAME {kernel.name}"]
    lines += [_declaration(name, value) for name, value in kernel.constants]
    return "\n".join([*lines, kernel.generated])


def _declaration(name: str, value: bool | int | str) -> str:
    if isinstance(value, str):
        return f"using {name} = {value};"
    if isinstance(value, bool):
        return f"constexpr bool {name} = {str(value).lower()};"
    return f"constexpr int {name}{{{value}}};"  # braces refuse a value that does not fit


def architecture(target: Target) -> str:
    """NVRTC's name for the target. Hopper's own instructions need the suffix."""
    major, minor = target.capability
    return f"sm_{major}{minor}" + ("a" if target.capability == (9, 0) else "")


def check_available(target: Target) -> None:
    """Raises device.Unavailable unless kernels can be compiled for the target and loaded."""
    major, minor = nvrtc.version()
    if target.capability not in nvrtc.capabilities():
        raise device.Unavailable(
            f"NVRTC {major}.{minor} cannot compile for {target.name} ({architecture(target)}): "
            + nvrtc.INSTALL_HINT
        )
    if device.has_gpu() and (driver := device.driver_version()[0]) < major:
        raise device.Unavailable(
            f"the driver supports CUDA {driver}, which is too old for NVRTC {major}.{minor}: "
            f"upgrade the driver, or pip install '.[cuda{driver}]' in jax_sdpa's source folder"
        )


def compile_kernel(kernel: Kernel, target: Target, *, with_ptx: bool = False) -> Compiled:
    """The variant's code for the target. The PTX is for checks, and is larger than the cubin."""
    options = (f"--gpu-architecture={architecture(target)}", *_options())
    options += () if kernel.fuses_multiply_adds else ("--fmad=false",)
    source = prelude(kernel) + f'#include "{kernel.source}"\n'
    return _load_or_compile(kernel.name, source, options, SOURCE_ROOT, with_ptx)


def compile_kernels(kernels: Sequence[Kernel], target: Target) -> dict[Kernel, Compiled]:
    """Compiles the kernels side by side."""
    check_available(target)
    with concurrent.futures.ThreadPoolExecutor(thread_name_prefix="jax_sdpa") as pool:
        compiled = pool.map(lambda kernel: compile_kernel(kernel, target), kernels)
        return dict(zip(kernels, compiled, strict=True))


def fingerprint() -> str:
    """A digest of all that decides a variant's code: the sources, the options and the compiler."""
    try:
        version = nvrtc.version()
    except device.Unavailable:
        version = None
    return _digest(version, _options(), _sources_digest(SOURCE_ROOT))


def _options() -> tuple[str, ...]:
    options = ("--std=c++20", "--device-as-default-execution-space", "--ptxas-options=--verbose")
    if os.environ.get("JAX_SDPA_DEBUG", "0") in ("", "0"):
        return options
    return (*options, "-DSDPA_TRAP_ON_HANG", "--generate-line-info")


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def _sources_digest(root: Path) -> str:
    return _digest([path.read_bytes() for path in sorted(root.rglob("*")) if path.is_file()])


@functools.cache
def _load_or_compile(
    name: str, source: str, options: tuple[str, ...], root: Path, with_ptx: bool
) -> Compiled:
    # The key holds no path, so a cache can move between machines.
    key = _digest(nvrtc.version(), options, source, [*included(source, [root]).values()], with_ptx)
    entry = f"kernels/{name[:128]}-{key}"
    if (content := cache.read(entry)) is not None:
        _logger.debug("found %s in the cache", name)
        stored_log, stored_ptx, cubin = content.split(b"\0", 2)
        return Compiled(cubin, stored_log.decode(), stored_ptx.decode())
    start = time.perf_counter()
    options = (*options, f"--include-path={root}")
    cubin, log, ptx = nvrtc.compile_source(source, f"{name}.cu", options)
    _logger.info("compiled %s in %.1f s", name, time.perf_counter() - start)
    _logger.debug("%s", log)
    compiled = Compiled(cubin, log, ptx if with_ptx else "")
    cache.write(entry, b"\0".join([log.encode(), compiled.ptx.encode(), cubin]))
    return compiled


def included(source: str, folders: Sequence[Path]) -> dict[Path, str]:
    """The text of every file of the folders that the source includes, directly or not."""
    texts: dict[str, str] = {}
    pending: list[tuple[str, tuple[str | Path, ...]]] = [(source, ())]
    while pending:
        text, beside = pending.pop()
        for name in _INCLUDE.findall(text):
            # Every kernel's key needs hundreds of these, for which pathlib is several times slower.
            found = (os.path.normpath(os.path.join(x, name)) for x in (*beside, *folders))
            path = next((x for x in found if x in texts or os.path.isfile(x)), None)
            if path and path not in texts:
                texts[path] = Path(path).read_text(encoding="utf-8")
                pending.append((texts[path], (os.path.dirname(path),)))
    return {Path(path): text for path, text in texts.items()}
