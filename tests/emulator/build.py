"""Compiles the emulator and kernel variants with g++, into a cache that processes share."""

import concurrent.futures
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import filelock
import jax

from jax_sdpa.cuda.runtime import cache, compiler

HERE = Path(__file__).resolve().parent
INCLUDE = HERE / "include"
REPOSITORY = HERE.parent.parent
# Found once, since some tests point JAX_SDPA_CACHE_DIR at empty folders.
_CACHE = Path(os.environ.get("JAX_SDPA_EMULATOR_CACHE_DIR") or cache.directory() / "emulator")

_COMMON = ("-std=c++20", "-fPIC", "-pipe", "-fno-strict-aliasing")
# runtime/memory.cc answers the calls that these sanitizers insert.
_CHECKS = (
    "-fsanitize=thread,bounds,integer-divide-by-zero,signed-integer-overflow,shift",
    "-fsanitize-undefined-trap-on-error",
    "--param=tsan-instrument-func-entry-exit=0",
)
_KERNEL = (
    *_CHECKS,
    "-O0",
    "-g1",  # for the lines in messages
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-plt",
    "-fno-stack-protector",
    "-Werror=return-type",
)


class CompileError(RuntimeError):
    """g++ refused a source."""


def cache_directory():
    """Makes the folder, and refuses one that others could put a library in."""
    cache.make_folder(_CACHE)
    return _CACHE


@functools.cache
def runtime():
    """The paths of the emulated machine's library and of the FFI handler's."""
    machine = "".join(
        f'#include "runtime/{path.name}"\n' for path in sorted(HERE.glob("runtime/*.cc"))
    )
    speed = ("-O2", "-ftree-vectorize", "-march=native", "-fvisibility=hidden", "-Wno-psabi")
    launcher = (REPOSITORY / "csrc/ffi", compiler.SOURCE_ROOT, Path(jax.ffi.include_dir()))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        first = pool.submit(_library, "machine", machine, (HERE, INCLUDE), speed)
        handler = _library(
            "handler", '#include "handler.cc"\n', (HERE, INCLUDE, *launcher), ("-w",)
        )
        return first.result(), handler


@functools.cache
def kernel_library(kernel, capability):
    """The path of a variant's library. Its source may also be an absolute path."""
    source = (
        '#include "cuda_builtins.h"\n'
        + compiler.prelude(kernel)
        + f'#include "{kernel.source}"\n#include "entry.h"\n'
    )
    flags = (*_KERNEL, f"-D__CUDA_ARCH__={capability[0]}{capability[1]}0")
    # The process already has the standard libraries, and reading them takes most of a link.
    return _library(
        kernel.name[:100], source, (INCLUDE, compiler.SOURCE_ROOT), flags, ["-nostdlib"]
    )


def _library(name, source, folders, flags, links=()):
    # The key holds no folder, so checkouts share whatever they have in common.
    headers = list(compiler.included(source, folders).values())
    key = repr((_toolchain(), _COMMON, flags, source, headers))
    path = cache_directory() / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.so"
    if path.exists():
        return path
    lock, code, draft = (path.with_suffix(suffix) for suffix in (".lock", ".o", ".draft"))
    with filelock.FileLock(lock):
        if not path.exists():
            paths = (*(f"-I{folder}" for folder in folders), f"-ffile-prefix-map={REPOSITORY}=.")
            _gxx(*_COMMON, *flags, *paths, "-xc++", "-c", "-", "-o", code, source=source)
            # Apart from compiling, or g++ would link the real sanitizers.
            _gxx("-shared", *links, code, "-o", draft)
            code.unlink()
            draft.replace(path)
    return path


@functools.cache
def _toolchain():
    """The compiler's version and what -march=native means here."""
    return sorted(_gxx("-march=native", "-dM", "-E", "-xc++", "-").splitlines())


def _gxx(*arguments, source=""):
    command = ["g++", *map(str, arguments)]
    try:
        done = subprocess.run(command, input=source, capture_output=True, text=True, cwd=REPOSITORY)
    except FileNotFoundError as error:
        raise CompileError("the emulator needs g++ 11 or later") from error
    if done.returncode:
        raise CompileError(f"{' '.join(command)}\n{source}\n{done.stderr[:8000]}")
    return done.stdout
