"""Compiling with the real NVRTC, and the disk cache."""

import concurrent.futures
import dataclasses
import logging
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from jax_sdpa.cuda.runtime import cache, compiler, device, nvrtc
from tests.cuda.runtime import probe

pytestmark = pytest.mark.usefixtures("cache_folder")

AMPERE = dataclasses.replace(device.H100, capability=(8, 0))


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_SDPA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("JAX_SDPA_DEBUG", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def compiles(caplog):
    """Whether a kernel would be compiled in a process that had just started."""
    caplog.set_level(logging.INFO, "jax_sdpa")

    def check(kernel, target=device.H100):
        compiler._load_or_compile.cache_clear()
        caplog.clear()
        assert compiler.compile_kernel(kernel, target).cubin.startswith(b"\x7fELF")
        return f"compiled {kernel.name} in" in caplog.text

    return check


def test_prelude():
    assert compiler.prelude(probe.kernel()).splitlines() == [
        '#include "ptx/types.h"',
        "#define KERNEL_NAME probe",
        "using Element = float;",
        "constexpr int kThreads{64};",
        "constexpr bool kNegate = false;",
    ]


@pytest.mark.quick
@pytest.mark.parametrize(("target", "name"), [(device.H100, "sm_90a"), (AMPERE, "sm_80")])
def test_log_survives_the_cache(target, name, compiles):
    assert compiles(probe.kernel(), target)
    fresh = compiler.compile_kernel(probe.kernel(), target)
    assert f"Compiling entry function 'probe' for '{name}'" in fresh.log
    assert not compiles(probe.kernel(), target)
    assert compiler.compile_kernel(probe.kernel(), target) == fresh


def test_key_covers_all_that_decides_the_code(compiles, tmp_path, monkeypatch):
    root = shutil.copytree(compiler.SOURCE_ROOT, tmp_path / "kernels")
    assert compiles(probe.kernel())
    monkeypatch.setattr(compiler, "SOURCE_ROOT", root)
    assert not compiles(probe.kernel())
    assert compiles(probe.kernel(negate=True))
    assert compiles(probe.kernel(), AMPERE)
    for header, is_included in [("common/tensor.h", True), ("ptx/wgmma.h", False)]:
        (root / header).write_text((root / header).read_text() + "// edited\n")
        assert compiles(probe.kernel()) == is_included
    monkeypatch.setenv("JAX_SDPA_DEBUG", "1")
    assert compiles(probe.kernel())
    major, minor = nvrtc.version()
    monkeypatch.setattr(nvrtc, "version", lambda: (major, minor + 1))
    assert compiles(probe.kernel())


def test_fingerprint_follows_sources_and_options(tmp_path, monkeypatch):
    original = compiler.fingerprint()
    copy, edited = (shutil.copytree(compiler.SOURCE_ROOT, tmp_path / name) for name in "ab")
    (edited / "ptx/types.h").write_text("")
    monkeypatch.setattr(compiler, "SOURCE_ROOT", edited)
    assert compiler.fingerprint() != original
    monkeypatch.setattr(compiler, "SOURCE_ROOT", copy)
    assert compiler.fingerprint() == original
    monkeypatch.setenv("JAX_SDPA_DEBUG", "1")
    assert compiler.fingerprint() != original


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-100], lambda data: data[:-1] + b"?"]
)
def test_damaged_entry_is_replaced(damage, compiles, cache_folder):
    assert compiles(probe.kernel())
    (entry,) = (cache_folder / "kernels").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiles(probe.kernel())
    assert not compiles(probe.kernel())


def test_folder_that_cannot_be_written_warns_once(compiles, cache_folder, caplog):
    cache_folder.touch()  # unlike a folder's mode, a file in its place stops root too
    assert compiles(probe.kernel())
    assert re.search("cannot be written .* Set JAX_SDPA_CACHE_DIR", caplog.text)
    assert compiles(probe.kernel())
    assert "JAX_SDPA_CACHE_DIR" not in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep caches elsewhere")
def test_default_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_SDPA_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.directory() == tmp_path / ".cache/jax_sdpa"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
    assert cache.directory() == tmp_path / "elsewhere/jax_sdpa"


def test_cache_is_made_for_its_user_alone_whatever_the_umask(cache_folder):
    umask = os.umask(0)
    try:
        assert cache.write("kernels/entry", b"code")
    finally:
        os.umask(umask)
    modes = [(cache_folder / x).stat().st_mode & 0o777 for x in (".", "kernels", "kernels/entry")]
    assert modes == [0o700, 0o700, 0o644]


@pytest.mark.parametrize("part", [".", "kernels", "kernels/*"])
def test_what_all_may_write_to_is_passed_over(part, compiles, cache_folder, caplog):
    assert compiles(probe.kernel())
    (path,) = [cache_folder] if part == "." else cache_folder.glob(part)
    path.chmod(0o1777)
    assert compiles(probe.kernel())
    assert caplog.text.count(f"all users may write to {path}.") == 1
    # An entry is replaced by a good one. A folder stays out of use.
    assert compiles(probe.kernel()) == path.is_dir()
    assert cache.write("kernels/new", b"") == path.is_file()


@pytest.mark.parametrize("part", [".", "kernels", "kernels/entry"])
def test_what_another_user_owns_is_passed_over(part, cache_folder, monkeypatch, caplog):
    assert cache.write("kernels/entry", b"code")
    if os.geteuid() == 0:
        os.chown(cache_folder / part, 12345, -1)
    else:  # only root can give a file away, so this user becomes the stranger
        part = "."
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert cache.read("kernels/entry") is None
    assert f"{cache_folder / part} belongs to another user" in caplog.text


@pytest.mark.parametrize(
    ("name", "members", "is_trusted"),
    [("me", [], True), ("me", ["me", "you"], False), ("staff", [], False)],
)
def test_only_a_group_of_one_may_write(name, members, is_trusted, cache_folder, monkeypatch):
    assert cache.write("entry", b"code")
    cache_folder.chmod(0o775)
    monkeypatch.setattr("pwd.getpwuid", lambda _: SimpleNamespace(pw_name="me"))
    monkeypatch.setattr("grp.getgrgid", lambda _: SimpleNamespace(gr_name=name, gr_mem=members))
    assert cache.read("entry") == (b"code" if is_trusted else None)


def test_processes_never_see_a_part_of_an_entry(cache_folder):
    script = """
import runpy, sys
cache = runpy.run_path(sys.argv[1])
for _ in range(200):
    assert cache["write"]("entry", sys.argv[2].encode() * 100_000)
    assert len(set(cache["read"]("entry"))) == 1
"""

    def hammer(letter):
        subprocess.run([sys.executable, "-c", script, cache.__file__, letter], check=True)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(hammer, "abc"))
    assert [path.name for path in cache_folder.iterdir()] == ["entry"]


def test_kernels_compile_side_by_side(monkeypatch):
    both_started, original = threading.Barrier(2, timeout=30), nvrtc.compile_source

    def compile_source(*arguments):
        both_started.wait()
        return original(*arguments)

    monkeypatch.setattr(nvrtc, "compile_source", compile_source)
    compiled = compiler.compile_kernels([probe.kernel("left"), probe.kernel("right")], device.H100)
    assert [f"'{kernel.name}'" in code.log for kernel, code in compiled.items()] == [True, True]


def test_compiles_after_jax_has_loaded_nvrtc():
    """JAX's CUDA plugin loads NVRTC by its path, which leaves its builtins off the search path."""
    nvrtc.version()
    library = re.search(r"/.*/libnvrtc\.so.*", Path("/proc/self/maps").read_text()).group()
    script = f"""
import ctypes
ctypes.CDLL({library!r})
from jax_sdpa.cuda.runtime import nvrtc
nvrtc.compile_source("", "empty.cu", ["--gpu-architecture=sm_80"])
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_compile_error_holds_the_log(tmp_path):
    (tmp_path / "bad.cu").write_text("int broken = undeclared_name;\n")
    with pytest.raises(nvrtc.CompileError, match=r'bad\.cu\(1\).*"undeclared_name" is undefined'):
        compiler.compile_kernel(probe.kernel(source=tmp_path / "bad.cu"), device.H100)


def test_card_that_nvrtc_does_not_know():
    future = dataclasses.replace(device.H100, name="Future", capability=(99, 0))
    with pytest.raises(device.Unavailable, match=r"cannot compile for Future \(sm_990\)"):
        compiler.check_available(future)


def test_missing_nvrtc_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    nvrtc._library.cache_clear()
    with pytest.raises(device.Unavailable, match=r"NVRTC cannot be loaded .*\[cuda13\]"):
        compiler.check_available(device.H100)


def test_missing_native_module_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax_sdpa._native", None)
    with pytest.raises(device.Unavailable, match=r"install a C\+\+20 compiler"):
        device.native()
