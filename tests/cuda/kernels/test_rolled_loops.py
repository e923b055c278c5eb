"""NVRTC miscompiles loops whose counter it knows. `for_rolled` (common/basics.h) says how."""

import dataclasses
import pathlib
import re

import numpy as np
import pytest

from jax_sdpa.cuda.runtime import compiler, device
from jax_sdpa.cuda.runtime.program import Kernel
from tests.cuda import ptx
from tests.cuda.calls import Call, dense, programs

pytestmark = pytest.mark.quick
PROBE = str(pathlib.Path(__file__).with_name("mask_probe.cu"))


def ptx_of(kernel):
    return compiler.compile_kernel(kernel, device.H100, with_ptx=True).ptx


@pytest.mark.parametrize(
    ("block", "unrolling", "width", "transposed"),
    [(32, 16, 128, False), (16, 16, 128, True), (8, 2, 128, False), (8, 16, 80, False)],
)
def test_a_partly_unrolled_mask_mod_keeps_the_right_keys(block, unrolling, width, transposed):
    def mask_mod(b, h, i, j):
        return (i // block + 2 * (j // block)) % 3 == 0

    call = Call(dense(mask_mod=mask_mod))
    ((launch,),) = (x.launches for x in programs(call.forward, call.arrays, device.H100))
    constants = dict(launch.kernel.constants) | {
        "kMaskModUnrolling": unrolling,
        "kProbeWidth": width,
        "kProbeTransposed": transposed,
    }
    probe = dataclasses.replace(
        launch.kernel, name="probe", source=PROBE, constants=tuple(constants.items())
    )
    kernel, slots = ptx.Kernel(ptx_of(probe), "probe"), np.arange(width // 4)
    for lane in (0, 13, 31):
        memory = bytearray(16)
        kernel.run([0, 48, 2 * width], memory, lane)
        kept = np.frombuffer(memory, np.int64)[:, None] >> slots & 1
        rows = 48 + lane // 4 + np.array([[0], [8]])
        columns = 2 * width + 2 * (lane % 4) + slots // 2 * 8 + slots % 2
        at = (columns, rows) if transposed else (rows, columns)
        np.testing.assert_array_equal(kept, mask_mod(0, 0, *at))


@pytest.mark.parametrize(
    ("loop", "is_counted"),
    [
        ('_Pragma("unroll 8") for (int s = 0; s < 32; ++s) out[s] = (4 * s & 127) >> 5;', True),
        ('_Pragma("unroll 1") for (int s = 0; s < 32; s += 8) out[s] = 0;', True),
        ('_Pragma("unroll 1") for (int s = 0; s < n; s += 8) out[s] = 0;', False),
        ("sdpa::for_rolled<32, 8>([&](int s) { out[s] = 0; });", False),
    ],
)
def test_the_gate_finds_a_counted_loop(loop, is_counted, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_SDPA_CACHE_DIR", str(tmp_path))
    (tmp_path / "planted.cu").write_text(
        '#include "common/basics.h"\n'
        f'extern "C" __global__ void KERNEL_NAME(volatile int* out, int n) {{ {loop} }}'
    )
    code = ptx_of(Kernel("planted", str(tmp_path / "planted.cu"), ()))
    assert bool(ptx.counted_loops(code)) == is_counted


def test_no_source_asks_for_a_loop_to_be_partly_unrolled():
    """The gate sees only the variants that it compiles, and this sees them all."""
    partly = re.compile(r"#pragma unroll +(?!1\b)\S")
    assert partly.search("#pragma unroll 16") and not partly.search("#pragma unroll 1\n")
    assert not [x.name for x in compiler.SOURCE_ROOT.rglob("*.*") if partly.search(x.read_text())]
