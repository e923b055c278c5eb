"""What NVRTC makes of generated code in a loop like a kernel's."""

import importlib.metadata
import re
import subprocess

import jax.numpy as jnp
import pytest

from jax_sdpa import trace
from jax_sdpa.core.cards import Target
from jax_sdpa.cuda.runtime import compiler, device, nvrtc
from tests.cuda import ptx
from tests.trace import generated, patterns, test_derivatives, test_loops

H100 = Target("H100", (9, 0), 132, 232448)

# A thread's 64 scores of a block: two rows, and pairs of keys eight apart.
LOOP = """
struct Pointer {
  const void* address;
  template <class T>
  DEVICE const T* data(int) const { return static_cast<const T*>(address); }
};
extern "C" __global__ void loop(Pointer captures, float* scores, const int* at) {
  using namespace sdpa;
  scores += threadIdx.x, at += 8 * threadIdx.x;
  const int b = at[0], heads[] = {at[1], at[2]}, rows[] = {at[3], at[4]}, first = at[5];
#pragma unroll
  for (int n = 0; n < 64; ++n) {
    const int h = heads[n / 2 % 2], q = rows[n / 2 % 2], kv = first + n / 4 * 8 + n % 2;
    float s = scores[128 * n], slope;
    scores[128 * n] = BODY;
  }
}
"""


@pytest.fixture(autouse=True)
def needs_nvrtc():
    try:
        nvrtc.version()
    except device.Unavailable as error:
        pytest.skip(str(error))


def logit_source(function):
    mod, _ = trace.score_mod(function)
    return trace.cuda_source(mod, None) + trace.cuda_score_logit(mod)


def instructions(source, body, folder, *options):
    options = [*options, "--gpu-architecture=sm_90a", "--std=c++20", f"-I{compiler.SOURCE_ROOT}"]
    text = '#include "ptx/types.h"\n' + source + LOOP.replace("BODY", body)
    (folder / "loop.cubin").write_bytes(nvrtc.compile_source(text, "loop.cu", options)[0])
    try:
        files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-nvdisasm")
    (program,) = (file.locate() for file in files if file.name == "nvdisasm")
    code = subprocess.check_output([program, "--print-code", folder / "loop.cubin"], text=True)
    found = re.findall(r"\*/\s+(?:@!?U?P\d )?([A-Z]\w+)", code)
    return found[: found.index("EXIT")]


@pytest.mark.parametrize(
    ("name", "most"),
    [("alibi", 4.5), ("relative", 6.5), ("neighborhood", 9.5), ("block diffusion", 8)],
)
def test_instructions_for_each_score(name, most, tmp_path):
    if name in patterns.scores():
        source = logit_source(patterns.scores()[name])
        body = "score_logit(captures, s, b, h, q, kv, slope)"
    else:
        source = trace.cuda_source(None, trace.mask_mod(patterns.masks()[name])[0])
        body = "mask_mod(captures, b, h, q, kv) ? s : -1e30f"
    found = instructions(source, body, tmp_path)
    assert "BRA" not in found
    assert len(found) / 64 - 2 <= most  # the loop itself loads and stores each score


@pytest.mark.parametrize(
    "function",
    [
        lambda s, b, h, i, j: s + 0.7 * j - (0.3 * i - s * s),
        lambda s, b, h, i, j: s / 3 + s / (1 + j) + jnp.log(1.5 + i) + jnp.log1p(jnp.sinh(s)),
        lambda s, b, h, i, j: jnp.log1p(0.3 * i) + (s * jnp.cos(j * jnp.arange(20))).sum(),
    ],
    ids=["sums", "helpers", "loop"],
)
def test_a_logit_leaves_the_compiler_nothing_to_fuse(function, tmp_path):
    """It would choose differently in two kernels, and a huge logit would miss its logsumexp."""
    source = logit_source(function)
    body = "score_logit(captures, mods::Product{s, 0.11f}, b, h, q, kv, slope)"
    free, bound = (instructions(source, body, tmp_path, f"--fmad={x}") for x in ("true", "false"))
    assert sorted(free) == sorted(bound)


def test_every_helper_compiles():
    cases = test_derivatives.FUNCTIONS | test_derivatives.CASES
    mods = [test_derivatives.traced(case)[0] for case in cases.values()]
    mods += [trace.mask_mod(mask)[0] for mask in patterns.masks().values()]
    mods += [trace.mask_mod(lambda b, h, i, j: ((i / j) ** 2 % 3).astype(int) ^ i // j < h)[0]]
    kernel = generated.kernel_of(mods, [range(len(mod.captures)) for mod in mods])
    assert "warning" not in compiler.compile_kernel(kernel, H100).log


def test_loops_compile_with_hidden_counters():
    mods = [test_derivatives.traced(test_loops.CASES[name])[0] for name in ("two layers", "ties")]
    mods += [mod for (mod, _), _ in test_loops.traced_masks().values()]
    kernel = generated.kernel_of(mods, [range(len(mod.captures)) for mod in mods])
    compiled = compiler.compile_kernel(kernel, H100, with_ptx=True)
    assert "warning" not in compiled.log and not ptx.counted_loops(compiled.ptx)
