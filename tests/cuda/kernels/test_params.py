"""Python declares each kernel's parameters, and C++ cannot disagree with it."""

import dataclasses
import enum
import re
import subprocess

import jax.numpy as jnp
import numpy as np
import pytest

from jax_sdpa.core.operands import Operands
from jax_sdpa.core.problem import Problem
from jax_sdpa.cuda.kernels import params
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import mma_tiles
from jax_sdpa.cuda.kernels.config import KernelConfig
from jax_sdpa.cuda.kernels.params import COMPILED_OUT, Struct, Tensor
from jax_sdpa.cuda.kernels.sm90 import memory
from jax_sdpa.cuda.runtime import compiler, device, nvrtc
from tests import emulator
from tests.cuda.calls import Call, dense, programs
from tests.cuda.jobs import job_for
from tests.cuda.kernels.test_compile_gate import CALLS, TARGETS, launches_of
from tests.emulator import build


class Colour(enum.IntEnum):
    DARK_RED = 3


def run_source(folder, body, members, operands=None):
    """Runs `body` in one thread of the emulator, with `out` its eight floats."""
    (folder / "probe.cu").write_text(
        '#include "common/call.h"\n'
        'extern "C" __global__ void KERNEL_NAME(const sdpa::Params params) {\n'
        f"  float* out = static_cast<float*>(params.out.data);\n  {body}\n}}\n"
    )
    vectors = [np.zeros((1, 5, 1, 8), jnp.bfloat16)] * 3
    job = job_for(Problem(1.0), Operands(*vectors), emulator.TARGETS["sm80"])
    builder = Builder(dataclasses.replace(job, operands=Operands(*vectors, **operands or {})))
    members |= {"out": builder.scratch("probed", (8,), np.float32, "c")}
    config = type("Probe", (KernelConfig,), {"source": str(folder / "probe"), "name": "probe"})
    builder.launch(config(threads=32), members, max_ctas=1)
    return emulator.run(builder.program(), builder.inputs, job.target)["probed"]


@pytest.mark.emulator
def test_each_value_arrives_under_its_name(tmp_path):
    inner = Struct("Inner", {"small": 7, "wide": np.int64(1 << 40), "by": params.divisor(3)})
    members = {"half": 0.5, "inner": inner, "absent": Tensor(None), "colour": Colour.DARK_RED}
    members |= {"first": COMPILED_OUT, "second": COMPILED_OUT}
    reads = [
        *("params.half", "params.inner.small", "params.inner.wide", "100 / params.inner.by"),
        "params.absent.data || params.first.data || params.second.data",
        "params.colour == sdpa::Colour::kDarkRed",
        "params.call.queries",
        "static_cast<const float*>(params.call.float_captures.data)[2]",
    ]
    body = "".join(f"out[{i}] = {x};" for i, x in enumerate(reads))
    out = run_source(tmp_path, body, members, {"float_captures": np.float32([[1, 2, 9]])})
    assert out.tolist() == [0.5, 7, 2**40, 33, 0, 1, 5, 9]


def forward_kernel():
    call = Call(dense())
    (program,) = programs(call.forward, call.arrays, device.H100)
    return program.launches[0].kernel


def test_a_parameter_that_python_lacks_does_not_compile():
    kernel = forward_kernel()
    renamed = dataclasses.replace(kernel, generated=kernel.generated.replace("last_tile", "other"))
    with pytest.raises(nvrtc.CompileError, match='has no member "last_tile"'):
        compiler.compile_kernel(renamed, device.H100)


@pytest.mark.parametrize(
    ("module", "name", "value", "error"),
    [
        (memory, "RECORD_BYTES", 0, "too little room for the records"),
        (mma_tiles, "ceil_div", lambda a, b: a // b - 1, "static assertion failed"),
    ],
    ids=["records", "tile"],
)
def test_too_little_shared_memory_does_not_compile(module, name, value, error, monkeypatch):
    monkeypatch.setattr(module, name, value)
    with pytest.raises(nvrtc.CompileError, match=error):
        compiler.compile_kernel(forward_kernel(), device.H100)


@pytest.mark.slow
def test_every_header_can_be_read_alone(tmp_path):
    """It gets what all of a call's kernels share, and nothing that is one kernel's own."""
    kernel = forward_kernel()
    of_the_call = re.findall(r"struct (?:Divisor|Call) {.*?\n};", kernel.generated, re.DOTALL)
    generated = f'#include "common/tensor.h"\nnamespace sdpa {{ {" ".join(of_the_call)} }}\n'
    prelude = compiler.prelude(dataclasses.replace(kernel, generated=generated))

    def errors(header):
        source = f'#include "cuda_builtins.h"\n{prelude}#include "{header}"\n'
        options = ["-std=c++20", "-fsyntax-only", "-D__CUDA_ARCH__=900", "-xc++", "-"]
        folders = [f"-I{x}" for x in (build.INCLUDE, compiler.SOURCE_ROOT)]
        done = subprocess.run(
            ["g++", *folders, *options], input=source.encode(), capture_output=True
        )
        return done.returncode and done.stderr.decode()[:500]

    (tmp_path / "planted.h").write_text("template <class T> int rows() { return kBlockQ; }")
    assert "kBlockQ" in errors(tmp_path / "planted.h")
    headers = [x for x in compiler.SOURCE_ROOT.rglob("*.h") if x.parent.name != "ptx"]
    assert not {x.name: found for x in headers if (found := errors(x))}


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_the_kernels_read_every_parameter_that_python_gives(architecture):
    sources = "".join(x.read_text() for x in compiler.SOURCE_ROOT.rglob("*.*"))
    words = set(re.findall(r"\w+", re.sub(r"//.*", "", sources)))
    given = set()
    for name in CALLS:
        for launch in launches_of(name, TARGETS[architecture]):
            declared = re.split("mods/|struct Config", launch.kernel.generated)[0]
            given |= set(re.findall(r"(\w+)[,;]", declared))
            given |= set(re.findall(r"constexpr \w+ (k\w+)", launch.kernel.generated))
            given |= set(dict(launch.kernel.constants))
    assert {"dropout_threshold", "kBlockQ", "band"} <= given
    # Key segments come with the queries', and the generated functions know their captures.
    # The last ones only size shared memory, or keep an array out of other kernels' parameters.
    unread = {"kKeySegments", "kMostEntries", "kHeadWeights", "kTopScores", "kTopKeys"}
    unread |= {"kSelectionWeights", "kKeyHeadSelectionWeights", "key_head_selection_weights"}
    assert not [x for x in given - words if x not in unread and "Capture" not in x]
