"""Compiles the default plans of a covering set of calls for each architecture.

ptxas reports lost performance as mere information, so its log is the test. It says nothing when it
emits an instruction that the card refuses, so the machine code is read too. The PTX shows the loops
that NVRTC may miscompile (test_rolled_loops.py).
"""

import functools
import importlib.metadata
import re
import subprocess
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_sdpa import Config, mods
from jax_sdpa.core.cards import Target
from jax_sdpa.cuda.runtime import compiler, device
from jax_sdpa.cuda.runtime.program import Kernel
from tests.cuda import ptx
from tests.cuda.calls import (
    Call,
    array,
    crowded,
    dense,
    eight_bit,
    fp8,
    ints,
    latent,
    mxfp8,
    paged,
    programs,
    ragged,
    selected,
    top,
)
from tests.trace import patterns

TARGETS = {
    "sm_80": Target("A100", (8, 0), 108, 166912),
    "sm_86": Target("A10", (8, 6), 72, 101376),
    "sm_89": Target("L40S", (8, 9), 142, 101376),
    "sm_90a": device.H100,
    "sm_100": Target("B200", (10, 0), 148, 232448),
    "sm_120": Target("RTX 5090", (12, 0), 170, 101376),
}

KEY = jax.ShapeDtypeStruct((2,), jnp.uint32)
LENGTHS = {"query_seq_lengths": ints(2), "key_value_seq_lengths": ints(2)}
MASK = array(2, 1, 4096, 4096, dtype=bool)
MASK_MODS, TABLE = patterns.masks(), array(16, 33, dtype=jnp.float32)
IMPRECISE, FORWARD_MODE = Config(precise_gradients=False), Config(forward_mode=True)
LISTS = jnp.zeros((128, 78), int)
INVARIANT = Config(batch_invariant=True)
TOKENS = selected(dense(576, S=32768, N=64, K=1) | {"value": None, "value_dim": 512}, 1, 2048)
BLOCKS = selected(dense(128, N=32, K=2, is_causal=True), 2, 16, 64)

# Between them: every dtype, head dim class, feature and kernel.
TRAINING = {
    "d32": dense(32),
    "d64": dense(64),
    "d64-causal-gqa-f16": dense(64, K=4, is_causal=True, dtype=jnp.float16),
    "d64-bias": dense(64, bias=array(1, 16, 4096, 4096)),
    "d64-dropout-lengths": dense(64, dropout_rate=0.1, dropout_key=KEY, **LENGTHS),
    "d64-f32": dense(64, is_causal=True, dtype=jnp.float32),
    "d96-160-f32": dense(96, 160, dtype=jnp.float32),
    "d64-highest": dense(64, dtype=jnp.float32),
    "d80-window-sinks": dense(80, local_window_size=(127, 0), sinks=array(16), scale=array()),
    "d128": dense(128, return_residual=True),
    "d128-causal-gqa": dense(128, N=28, K=4, is_causal=True),
    "d128-segments": dense(128, is_causal=True, segment_ids=ints(2, 4096)),
    "d128-mask-deterministic": dense(128, mask=MASK, config=Config(deterministic=True)),
    "d64-short": dense(64, B=64, T=384),
    "d128-short": dense(128, B=16, T=1024, K=4, is_causal=True),
    "d128-f16": dense(128, is_causal=True, dtype=jnp.float16),
    "d192-128": dense(192, 128, is_causal=True),
    "d96": dense(96, is_causal=True),
    "d256": dense(256, K=8, is_causal=True),
    "d256-cap": dense(256, is_causal=True, logits_soft_cap=50.0),
    "d256-bias-dropout": dense(
        256, bias=array(1, 16, 4096, 4096), dropout_rate=0.1, dropout_key=KEY
    ),
    "d64-imprecise": dense(64, is_causal=True, config=IMPRECISE),
    "d128-imprecise": dense(128, N=32, K=8, is_causal=True, config=IMPRECISE),
    "d128-max-logits": dense(128, is_causal=True, return_max_logits=True),
    "d128-causal-mod": dense(128, N=32, K=8, mask_mod=MASK_MODS["causal"]),
    "d128-images": dense(128, B=1, T=8192, K=8, mask_mod=MASK_MODS["images"]),
    "d64-neighborhood": dense(64, mask_mod=MASK_MODS["neighborhood"]),
    "d64-block-table": dense(64, mask_mod=mods.block_sparse(np.eye(128, dtype=bool), 32)),
    "d128-alibi": dense(128, is_causal=True, score_mod=patterns.scores()["alibi"]),
    "d64-lists": dense(64, mask_mod=lambda b, h, i, j: (LISTS[i // 32] == j // 32).any()),
    "d128-dot": dense(
        128,
        score_mod=lambda t: lambda s, b, h, i, j: s + t[i] @ t[j],
        capture=array(4096, 64, dtype=jnp.float32),
    ),
    "d64-relative": dense(64, score_mod=mods.relative_bias, capture=TABLE),
    "d128-t5-deterministic": dense(
        128, score_mod=mods.t5_bias, capture=TABLE, config=Config(deterministic=True)
    ),
    "d128-long-segments": dense(128, T=32768, is_causal=True, segment_ids=ints(2, 32768)),
    "d128-invariant": dense(128, N=32, K=8, is_causal=True, config=INVARIANT),
    "few-queries": dense(128, T=8, K=4),
    "d512": dense(512, K=2, is_causal=True),
    "d576-512-lengths": dense(576, 512, K=1, **LENGTHS),
    "d320-bias-cap": dense(320, bias=array(1, 16, 4096, 4096), logits_soft_cap=30.0),
    "tokens": TOKENS,
    "tokens-d256": selected(dense(256, K=2, is_causal=True), 2, 512, 4),
    "blocks-by-group": BLOCKS,
    "blocks-by-head": selected(dense(128, is_causal=True), 16, 8, 128),
    "blocks-table": selected(
        dense(64, score_mod=mods.relative_bias, capture=TABLE, config=Config(deterministic=True)),
        16,
        8,
        64,
    ),
    "tiles": selected(dense(128), 16, 8, 128, 128),
    "top": top(dense(128, N=64, K=1, is_causal=True)),
}
TANGENTS = {
    "jvp-d64": dense(64, config=FORWARD_MODE),
    "jvp-d128-gqa": dense(128, K=4, is_causal=True, sinks=array(16), config=FORWARD_MODE),
    "jvp-d128-f16-mask": dense(128, mask=MASK, dtype=jnp.float16, config=FORWARD_MODE),
    "jvp-d64-bias-cap": dense(
        64, bias=array(1, 16, 4096, 4096), logits_soft_cap=30.0, scale=array(), config=FORWARD_MODE
    ),
    "jvp-d64-f32": dense(64, is_causal=True, dtype=jnp.float32, config=FORWARD_MODE),
    "jvp-d256-dropout": dense(256, dropout_rate=0.1, dropout_key=KEY, config=FORWARD_MODE),
}
SECOND = {f"second-{x}": TRAINING[x] for x in ("d64-f32", "d64-relative", "d128-causal-gqa")}
INFERENCE = {
    "prefill-d64-bias": TRAINING["d64-bias"],
    "prefill-d128-f32": dense(128, is_causal=True, dtype=jnp.float32),
    "prefill-d256": TRAINING["d256"],
    "prefill-d512": TRAINING["d512"],
    "decode": dense(128, T=1, S=8192, N=32, K=8, key_value_seq_lengths=ints(2)),
    "decode-d256-f32": dense(256, T=2, N=3, K=1, dtype=jnp.float32, key_value_seq_lengths=ints(2)),
    "decode-many-waves": dense(128, B=64, T=1, N=32, K=8, config=Config(num_splits=4)),
    "decode-max-logits": dense(128, T=1, K=4, return_max_logits=True),
    "paged-mods": paged(mask_mod=MASK_MODS["prefix"], score_mod=patterns.scores()["alibi"]),
    "paged-decode": paged(64, T=4),
    "paged-decode-d256": paged(256, N=8, K=1),
    "paged-prefill": paged(128, T=1024),
    "split-d64": dense(64, B=4, T=256, S=16384, N=8, K=8),
    "split-lengths": dense(128, B=1, T=64, S=32768, K=4, key_value_seq_lengths=ints(1)),
    "decode-invariant": dense(128, T=1, K=4, key_value_seq_lengths=ints(2), config=INVARIANT),
    "ragged": crowded(ragged()),
    "ragged-page-1-d64": ragged(64, page_size=1),
    "ragged-d256-cap": ragged(256, logits_soft_cap=50.0, local_window_size=1023),
    "ragged-e4m3": eight_bit(ragged()),
    "decode-int8-f32": eight_bit(paged(dtype=jnp.float32), jnp.int8),
    "prefill-e5m2-f16": eight_bit(dense(128, K=4, dtype=jnp.float16), jnp.float8_e5m2),
    "decode-d512": dense(512, T=1, S=8192, K=2, key_value_seq_lengths=ints(2)),
    "latent-16": crowded(latent(16)),
    "prefill-mxfp8": mxfp8(paged(T=1024)),
    "prefixes-f32-query": crowded(paged()) | {"query": array(64, 1, 32, 128, dtype=jnp.float32)},
    "latent-128": latent(128),
    "latent-128-e4m3": eight_bit(latent(128)),
    "tokens-prefill": TOKENS,
    "tokens-ragged": selected(
        latent(128) | {"query": array(9, 128, 576), "query_starts": ints(5)}, 1, 2048
    ),
    "blocks-prefill": BLOCKS,
    "blocks-decode-e4m3": selected(eight_bit(paged()), 8, 16, 64),
    "key-weights": dense(128, K=4, is_causal=True, return_weights="keys"),
    "key-weights-decode": paged(return_weights="keys"),
    "all-weights": dense(64, bias=array(1, 16, 4096, 4096), return_weights="all"),
    "tile-weights": TRAINING["tiles"] | {"return_weights": "selection"},
    "token-weights": TOKENS | {"return_weights": "selection"},
    "block-weights": BLOCKS | {"return_weights": "selection"},
    "top-ragged-e4m3": top(eight_bit(ragged(N=64, K=1)), block_size=4),
    "top-segments": top(dense(64, N=4, K=1, segment_ids=ints(2, 4096))),
    "fp8-d64-cap": fp8(dense(64, logits_soft_cap=30.0, **LENGTHS)),
    "fp8-d128-split": fp8(dense(128, B=1, T=4608, N=24, K=24)),
    "fp8-d128": fp8(dense(128, N=32, K=8, is_causal=True)),
    "fp8-d128-segments": fp8(dense(128, is_causal=True, segment_ids=ints(2, 4096))),
    "fp8-d256": fp8(dense(256, K=8, is_causal=True)),
}
CALLS = TRAINING | TANGENTS | SECOND | INFERENCE

# The later cards share the sm80 kernels, and differ in shared memory and instruction selection.
COVER = {
    "sm_90a": list(CALLS),
    "sm_80": [
        *("d64-bias", "d64-dropout-lengths", "d80-window-sinks", "d128-causal-gqa"),
        *(
            "d128-mask-deterministic",
            "d256-cap",
            "d128-imprecise",
            "d64-relative",
            "d128-images",
            "decode",
            "paged-prefill",
            "ragged-e4m3",
            "latent-16",
            *("blocks-by-group", "key-weights", "top", "second-d64-relative"),
        ),
    ],
    "sm_86": ["d128-segments", "d64-f32", "latent-128"],
    "sm_89": ["d192-128", "paged-decode"],
    "sm_100": ["d128", "paged-decode-d256"],
    "sm_120": ["d64-causal-gqa-f16", "decode"],
}


def launches_of(name, target, **options):
    call, is_hopper = Call(CALLS[name] | options), target.capability == (9, 0)
    if name in SECOND:
        passes = programs(call.second, call.arrays, target)
        assert len(passes) == 4
        return [x for program in passes for x in program.launches if "second" in x.kernel.name]
    trains = name in TRAINING and (is_hopper or call.arguments["query"].shape[-1] <= 256)
    function = call.train if trains else call.jvp if name in TANGENTS else call.forward
    with jax.default_matmul_precision("highest" if name.endswith("highest") else None):
        passes = programs(function, call.arrays, target)
    has_second_pass = trains or name in TANGENTS
    has_second_pass |= "return_weights" in CALLS[name] and not (
        name == "token-weights" and is_hopper
    )
    assert len(passes) == 1 + has_second_pass
    return [launch for program in passes for launch in program.launches]


def faults(log, shared_bytes, target):
    """What is wrong with a compiled kernel, given its log and its dynamic shared memory."""
    found = re.findall(r".*\bC75\d\d\b.*", log)
    spills = re.findall(r"(\d+) bytes spill stores, (\d+) bytes spill loads", log)
    assert spills, f"the log has no line on spills:\n{log}"
    found += [f"spills {stores} bytes" for stores, loads in spills if int(stores) or int(loads)]
    shared_bytes += sum(map(int, re.findall(r"(\d+) bytes smem", log)))
    if shared_bytes > target.shared_bytes:
        found.append(f"needs {shared_bytes} bytes of shared memory")
    return found


@functools.cache  # many calls share their small kernels
def disassemble(cubin):
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    (program,) = (file.locate() for file in files if file.name == "nvdisasm")
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(cubin)
        code = subprocess.check_output([program, "--print-code", file.name], text=True)
    assert "EXIT" in code
    return code


def code_faults(compiled):
    """What is wrong with the machine code, though the log does not say so."""
    # Disassembling takes half as long as compiling, and these faults need a copy or a stack.
    if not re.search(r"cp\.async\.c[ag]|\b[1-9]\d* bytes stack frame", compiled.ptx + compiled.log):
        return []
    code = disassemble(compiled.cubin)
    # A memory descriptor is a pair of registers, which cannot start at an odd one.
    found = re.findall(r"[A-Z][^/;\n]*desc\[UR\d*[13579]\][^;]*", code)
    if re.search(r"\bSTL\b(?!.*SpillRefill)", code):
        found.append("keeps an array in local memory")
    return found


@pytest.fixture(autouse=True)
def release_build(monkeypatch):
    monkeypatch.delenv("JAX_SDPA_DEBUG", raising=False)


@pytest.mark.gate
@pytest.mark.parametrize(
    ("architecture", "name"), [(arch, name) for arch, names in COVER.items() for name in names]
)
def test_default_plan_compiles_cleanly(architecture, name):
    target = TARGETS[architecture]
    assert compiler.architecture(target) == architecture
    found = {}
    for launch in launches_of(name, target):
        compiled = compiler.compile_kernel(launch.kernel, target, with_ptx=True)
        problems = faults(compiled.log, launch.shared_bytes, target)
        problems += [f"NVRTC knows the counter of {x}" for x in ptx.counted_loops(compiled.ptx)]
        if problems := problems + code_faults(compiled):
            found[launch.kernel.name] = problems
    assert not found


@pytest.mark.gate
@pytest.mark.parametrize("name", ["decode", "d128-mask-deterministic"])
@pytest.mark.parametrize("debug", ["0", "1"])
def test_a_debug_build_traps_an_endless_wait_for_another_block(name, debug, monkeypatch):
    """These kernels have no mbarrier, whose waits trap too."""
    monkeypatch.setenv("JAX_SDPA_DEBUG", debug)
    target = TARGETS["sm_80"]
    every = launches_of(name, target)
    (kernel,) = (x.kernel for x in every if re.search("decode|backward", x.kernel.name))
    code = disassemble(compiler.compile_kernel(kernel, target).cubin)
    assert ("BPT.TRAP" in code) == (debug == "1")


@pytest.mark.gate
@pytest.mark.parametrize("name", ["d64", "jvp-d64", "key-weights"])
def test_no_kernel_fuses_the_last_product_of_a_score_mod(name):
    """Or a huge logit would differ between kernels, which the emulator's compiler cannot show."""

    def score_mod(score, b, h, i, j):
        return jax.lax.stop_gradient(score) * 0.375  # no slope has this constant too

    for launch in launches_of(name, device.H100, score_mod=score_mod):
        if "score_mod(" in launch.kernel.generated:
            code = disassemble(compiler.compile_kernel(launch.kernel, device.H100).cubin)
            assert set(re.findall(r"(F[A-Z]+) [^;]* 0\.375\b", code)) == {"FMUL"}, (
                launch.kernel.name
            )


@pytest.mark.gate
def test_the_gradient_of_40_tables_is_not_unrolled():
    """With a copy of the mod for each of a thread's scores, it would take minutes to compile."""

    def score_mod(stack):
        tables = list(stack)
        return lambda s, b, h, i, j: sum((x[(i - j) & 31] for x in tables), s)

    call = Call(dense(64, score_mod=score_mod, capture=array(40, 32, dtype=jnp.float32)))
    launches = programs(call.train, call.arrays, device.H100)[1].launches
    (launch,) = (x for x in launches if "capture_gradient" in x.kernel.name)
    compiled = compiler.compile_kernel(launch.kernel, device.H100, with_ptx=True)
    assert 0 < len(re.findall(r"\b(?:atom|red)\.\S*f32", compiled.ptx)) < 3 * 40
    assert not faults(compiled.log, launch.shared_bytes, device.H100)
    assert not ptx.counted_loops(compiled.ptx) and not code_faults(compiled)


@pytest.mark.quick
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_kernels_compile_without_lost_performance(architecture):
    """CI runs this with other versions of NVRTC, whose register use differs a little."""
    target = TARGETS[architecture]
    for launch in launches_of("d128-causal-gqa", target):
        # With the PTX, it shares the gate's compiles.
        assert "C75" not in compiler.compile_kernel(launch.kernel, target, with_ptx=True).log


@pytest.mark.parametrize("architecture", ["sm_80", "sm_86"])
def test_default_plans_fit_shared_memory(architecture):
    """For these cards the gate compiles only some of the calls."""
    target = TARGETS[architecture]
    for name in CALLS:
        for launch in launches_of(name, target):
            assert launch.shared_bytes <= target.shared_bytes, (name, launch.kernel.name)


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        (
            'extern "C" __global__ void KERNEL_NAME() {'
            '  asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }',
            "C7508",
        ),
        (
            'extern "C" __global__ void __launch_bounds__(1024, 2) KERNEL_NAME(volatile int* x) {'
            "  int held[64];\n"
            "  for (int i = 0; i < 64; ++i) held[i] = x[i];\n"
            "  for (int i = 0; i < 64; ++i) x[i] = held[63 - i]; }",
            "spills",
        ),
        (
            'extern "C" __global__ void KERNEL_NAME(volatile int* x) {'
            "  volatile int held[64];\n"
            "  for (int i = 0; i < 64; ++i) held[x[i] & 63] = i;\n"
            "  x[0] = held[x[64] & 63]; }",
            "local memory",
        ),
        (
            'extern "C" __global__ void KERNEL_NAME(int i) {'
            "  __shared__ volatile int words[256]; words[i] = words[0]; }",
            "needs 233024 bytes of shared memory",
        ),
    ],
    ids=["C75", "spill", "local", "shared"],
)
def test_gate_finds_a_planted_fault(source, fault, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_SDPA_CACHE_DIR", str(tmp_path))
    (tmp_path / "planted.cu").write_text(source)
    kernel = Kernel("planted", str(tmp_path / "planted.cu"), ())
    compiled = compiler.compile_kernel(kernel, device.H100, with_ptx=True)
    (found,) = faults(compiled.log, 232000, device.H100) + code_faults(compiled)
    assert fault in found


def test_no_member_may_be_empty():
    """NVRTC 13.0 can give its struct a wrong size inside others, which the emulator cannot see."""
    sources = {x.name: x.read_text() for x in compiler.SOURCE_ROOT.rglob("*.*")}
    assert sources and not [name for name, text in sources.items() if "no_unique_address" in text]


@pytest.mark.gate
def test_gate_finds_a_miscompiled_copy(tmp_path, monkeypatch):
    """A cp.async with an eviction policy, to an address that has a uniform part."""
    monkeypatch.setenv("JAX_SDPA_CACHE_DIR", str(tmp_path))
    (tmp_path / "planted.cu").write_text(
        'extern "C" __global__ void KERNEL_NAME(const char* x, unsigned base) {'
        "  unsigned long long policy;"
        '  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));'
        '  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"'
        '      :: "r"(threadIdx.x * 16 + base), "l"(x + threadIdx.x * 16), "l"(policy)); }'
    )
    kernel = Kernel("planted", str(tmp_path / "planted.cu"), ())
    (found,) = code_faults(compiler.compile_kernel(kernel, device.H100, with_ptx=True))
    assert found.startswith("LDGSTS")
