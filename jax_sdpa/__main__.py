"""`python -m jax_sdpa`: shows what is installed, checks a result, and says how to fix what is not.

The exit status is 1 if the check fails, or if there is a GPU that the kernels cannot use.
"""

import argparse
import importlib.metadata
import os
import platform
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jax_sdpa
from jax_sdpa.cuda.runtime import cache, compiler, device, nvrtc

# Several times bfloat16's rounding, and far below the error of any wrong result.
_TOLERANCE = 0.03


def _show(label: str, text: str) -> None:
    print(f"{label:<14}{text}", flush=True)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _has_unused_gpu() -> bool:
    return os.path.exists("/dev/nvidiactl") and not device.has_gpu()


def _card() -> str:
    if _has_unused_gpu():
        raise device.Unavailable(
            "this machine has an NVIDIA driver, but JAX uses no GPU: check JAX_PLATFORMS and "
            f"CUDA_VISIBLE_DEVICES, or {nvrtc.INSTALL_HINT}"
        )
    if not device.has_gpu():
        return f"no NVIDIA GPU; calls take the XLA path on {jax.default_backend()}"
    target = device.current_target()
    major, minor = device.driver_version()
    return (
        f"{target.name} ({compiler.architecture(target)}, {target.multiprocessors} "
        f"multiprocessors), driver for CUDA {major}.{minor}"
    )


def _launcher() -> str:
    return str(device.native().__file__)


def _compiler() -> str:
    compiler.check_available(device.current_target())
    return "NVRTC {}.{}".format(*nvrtc.version())


def _cache() -> str:
    folder = cache.directory().absolute()
    try:
        cache.check_folder(cache.directory() / "kernels")
    except cache.Untrusted as reason:
        return f"passed over, since {reason}: set JAX_SDPA_CACHE_DIR to keep compiled kernels"
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        return f"{folder} cannot be written: set JAX_SDPA_CACHE_DIR to keep compiled kernels"
    return f"{folder} ({len(list(folder.glob('kernels/[!.]*')))} kernels)"


def _largest_error(implementation: str) -> float:
    """The largest relative error of an output or gradient, against jax.nn in float32."""
    random = np.random.default_rng(0)
    shapes = [(2, 200, heads, 64) for heads in (4, 2, 2, 4)]
    arrays = [random.normal(size=shape).astype(jnp.bfloat16) for shape in shapes]

    def run(attention: Callable[..., jax.Array], dtype: DTypeLike, name: str) -> list[np.ndarray]:
        def passes(*operands: jax.Array) -> tuple[jax.Array, ...]:
            out, backward = jax.vjp(
                lambda *qkv: attention(*qkv, is_causal=True, implementation=name), *operands[:3]
            )
            return out, *backward(operands[3])

        results = jax.jit(passes)(*(x.astype(dtype) for x in arrays))
        return [np.asarray(x, np.float32) for x in results]

    ours = run(jax_sdpa.attention, jnp.bfloat16, implementation)
    theirs = run(jax.nn.dot_product_attention, jnp.float32, "xla")
    errors = [np.abs(a - b).max() / np.abs(b).max() for a, b in zip(ours, theirs, strict=True)]
    return float(np.max(errors))


def _self_check(implementation: str) -> bool:
    try:
        error = _largest_error(implementation)
    except (RuntimeError, ValueError) as failure:
        _show("self-check", f'FAILED with implementation="{implementation}": {failure}')
        return False
    passed = error <= _TOLERANCE
    _show(
        "self-check",
        f'{"passed" if passed else "FAILED"} with implementation="{implementation}": output and '
        f"gradients in bfloat16 are within {error:.1%} of jax.nn's in float32",
    )
    return passed


def main() -> int:
    _show("jax_sdpa", _version("jax_sdpa"))
    _show("JAX", f"{jax.__version__} (jaxlib {_version('jaxlib')})")
    _show("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    wants_kernels = device.has_gpu() or _has_unused_gpu()
    complete = True
    for label, describe in (("card", _card), ("launcher", _launcher), ("compiler", _compiler)):
        try:
            _show(label, describe())
        except device.Unavailable as missing:
            complete = False
            _show(label, f"{'MISSING' if wants_kernels else 'only a GPU needs it'}: {missing}")
    _show("cache", _cache())
    passed = _self_check("cuda" if complete and wants_kernels else "xla")
    return 0 if passed and (complete or not wants_kernels) else 1


if __name__ == "__main__":
    argparse.ArgumentParser("python -m jax_sdpa", description=__doc__).parse_args()
    sys.exit(main())
