"""No cache, JAX's or the emulator's own, serves stale code."""

import jax
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa.cuda.runtime import compiler
from jax_sdpa.cuda.runtime.program import Kernel
from tests import emulator, harness
from tests.emulator import build
from tests.emulator.mutations import MUTATIONS

pytestmark = pytest.mark.emulator


def test_one_jitted_function_follows_the_activation(on_cpu):
    attend = jax.jit(jax_sdpa.attention)
    call = harness.inputs(192)

    def kernels():
        text = attend.lower(**call).as_text()
        return [family for family in emulator.TARGETS if f"jax_sdpa_{family}_forward" in text]

    assert kernels() == []
    plain = attend(**call)
    for family in emulator.TARGETS:
        with emulator.activate(family):
            assert kernels() == [family]
            assert not np.array_equal(attend(**call), plain)
    assert kernels() == []
    harness.assert_identical(attend(**call), plain)


def test_a_variant_is_compiled_again_when_a_header_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_SDPA_EMULATOR_CACHE_DIR", str(tmp_path / "cache"))
    source, header = tmp_path / "empty.cu", tmp_path / "params.h"
    source.write_text('#include "params.h"\nextern "C" __global__ void KERNEL_NAME(Params) {}\n')

    def library(text):
        header.write_text(text)
        path = build.kernel_library.__wrapped__(Kernel("empty", str(source), ()), (9, 0))
        return path, path.stat().st_mtime_ns

    first = library("struct Params { int x; };")
    assert library("struct Params { int x, y; };")[0] != first[0]
    assert library("struct Params { int x; };") == first
    with pytest.raises(build.CompileError, match=r"params\.h:1.*Missing"):
        library("struct Params { Missing x; };")


@pytest.mark.parametrize("name", MUTATIONS)
def test_each_mutation_still_finds_its_place(name):
    source, old, _ = MUTATIONS[name]
    assert (compiler.SOURCE_ROOT / source).read_text().count(old) == 1
