"""Importing the package, and `python -m jax_sdpa`."""

import os
import subprocess
import sys

import pytest

import jax_sdpa
from jax_sdpa import __main__ as command
from jax_sdpa.cuda.runtime import device, nvrtc


@pytest.mark.quick
def test_import_starts_no_back_end_and_loads_nothing_of_cuda():
    script = """
import pathlib, sys
import jax, jax_sdpa
jax.config.update("jax_num_cpu_devices", 3)  # raises once a back end has started
assert "cuda.bindings" not in sys.modules
if sys.platform == "linux":
    assert "libcuda.so" not in pathlib.Path("/proc/self/maps").read_text()
assert len(jax.devices("cpu")) == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_report(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_SDPA_CACHE_DIR", str(tmp_path / "new"))
    monkeypatch.setattr(command, "_has_unused_gpu", lambda: False)
    assert command.main() == 0
    report = {line[:14].strip(): line[14:] for line in capsys.readouterr().out.splitlines()}
    assert report["compiler"] == "NVRTC {}.{}".format(*nvrtc.version())
    assert report["cache"] == f"{tmp_path / 'new'} (0 kernels)"
    implementation = "cuda" if device.has_gpu() else "xla"
    assert report["self-check"].startswith(f'passed with implementation="{implementation}"')


@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_wrong_result_fails_the_self_check(factor, capsys, monkeypatch):
    def attention(query, key, value, **_):
        return factor * real(query, key, value, is_causal=True)

    real = jax_sdpa.attention
    monkeypatch.setattr(jax_sdpa, "attention", attention)
    assert command.main() == 1
    assert "self-check    FAILED" in capsys.readouterr().out


def test_says_how_to_fix_an_unused_gpu_and_a_bad_cache(capsys, monkeypatch):
    monkeypatch.setattr(command, "_has_unused_gpu", lambda: True)
    monkeypatch.setattr(command, "_self_check", lambda implementation: True)
    monkeypatch.setenv("JAX_SDPA_CACHE_DIR", os.path.join(__file__, "cache"))
    assert command.main() == 1
    report = capsys.readouterr().out
    assert "MISSING: this machine has an NVIDIA driver" in report
    assert "pip install '.[cuda13]'" in report
    assert "cannot be written: set JAX_SDPA_CACHE_DIR" in report


def test_says_why_a_cache_is_passed_over(tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("JAX_SDPA_CACHE_DIR", str(tmp_path))
    assert command._cache().startswith(f"passed over, since all users may write to {tmp_path}")
