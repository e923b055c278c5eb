"""Installs the package as users do, in clean environments outside the checkout.

These tests download packages, so `make test` leaves them out. Run them with `pytest -m install`.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.install,
    pytest.mark.skipif(sys.platform != "linux", reason="the launcher is built on Linux only"),
]

ROOT = Path(__file__).parents[2]
NVRTC = ["cuda-bindings==13.*", "nvidia-cuda-nvrtc==13.*"]

COMPILES_THE_KERNELS = """
import pathlib, sys
import jax, jax.numpy as jnp, jax_sdpa

package = pathlib.Path(jax_sdpa.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()
x = jax.ShapeDtypeStruct((1, 256, 2, 64), jnp.bfloat16)
gradient = jax.grad(lambda x: jax_sdpa.attention(x, x, x, implementation="cuda").sum())
print(jax.jit(gradient).trace(x).lower(lowering_platforms=("cuda",)).as_text())
"""


class Environment:
    """A new virtual environment, whose commands run far from the checkout."""

    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)

    def python(self, *arguments, **variables):
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        cache = {"JAX_SDPA_CACHE_DIR": str(self.folder / "cache")}
        result = subprocess.run(
            [self.folder / "venv/bin/python", *arguments],
            cwd=self.folder,
            env={**inherited, **cache, **variables},
            capture_output=True,
            text=True,
        )
        # With a GPU and no CUDA extra, `python -m jax_sdpa` rightly exits with 1.
        assert result.returncode == 0 or "uses no GPU" in result.stdout, (
            result.stdout + result.stderr
        )
        return result.stdout

    def install(self, *requirements, **variables):
        self.python("-m", "pip", "install", "--no-compile", *requirements, **variables)

    def check_complete(self):
        report = self.python("-m", "jax_sdpa")
        assert f"launcher      {self.folder}" in report
        assert "self-check    passed" in report
        assert self.python("-c", COMPILES_THE_KERNELS).count("@jax_sdpa_launch_v1") == 2


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


def test_wheel_built_from_the_sdist(environment, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, ROOT], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    environment.install(wheel, *NVRTC)
    environment.check_complete()


def test_pip_install_from_git(environment):
    environment.install(f"git+{ROOT.as_uri()}", *NVRTC)
    environment.check_complete()


def test_xla_path_works_without_a_compiler(environment):
    environment.install(ROOT, CXX="no-such-compiler", CC="no-such-compiler")
    report = environment.python("-m", "jax_sdpa")
    assert "install a C++20 compiler" in report
    assert 'self-check    passed with implementation="xla"' in report
