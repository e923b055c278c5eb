"""Which back end runs, what is said about it, and what `explain` reports."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa import Config
from jax_sdpa.dispatch import running
from tests.harness import assert_accurate, check, inputs

on_kernels = pytest.mark.backends("gpu", "emulated")
TOO_WIDE = inputs(9, H=584)


@pytest.fixture(autouse=True)
def forget_warnings():
    running.warn_once.cache_clear()


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("implementation", ["cuda", "cudnn"])
@pytest.mark.parametrize("function", [jax_sdpa.attention, jax_sdpa.explain])
def test_cuda_on_a_cpu_raises(function, implementation):
    with pytest.raises(ValueError, match="need an NVIDIA GPU, and this call runs on cpu"):
        function(**inputs(9), implementation=implementation)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.filterwarnings("error")
def test_a_cpu_runs_the_xla_path_silently_and_ignores_tuning():
    call = inputs(9) | {"config": Config(kernel="sm90", block_q=7, num_splits=3)}
    assert_accurate({"out": jax_sdpa.attention(**call)}, **call)
    assert jax_sdpa.explain(**call).backend == "xla"


def test_one_program_for_several_platforms():
    call = inputs(9, H=584)
    with pytest.warns(RuntimeWarning, match="not 584"):
        exported = jax.export.export(jax.jit(jax_sdpa.attention), platforms=("cpu", "cuda", "tpu"))(
            **call
        )
    assert_accurate({"out": exported.call(**call)}, **call)


def test_symbolic_shapes_fall_back():
    specs = jax.export.symbolic_args_specs(inputs(9), "b, _, _, _")
    with pytest.warns(RuntimeWarning, match="not symbolic ones"):
        exported = jax.export.export(jax.jit(jax_sdpa.attention), platforms=("cuda",))(**specs)
    assert "jax_sdpa_launch" not in exported.mlir_module()


@on_kernels
def test_fallback_warns_once_and_is_right(backend):
    with pytest.warns(RuntimeWarning, match="XLA path.*not 584") as caught:
        check(backend, attention=jax_sdpa.attention, **TOO_WIDE)
        jax_sdpa.attention(**inputs(10, H=584))
    assert len([x for x in caught if "jax_sdpa" in str(x.message)]) == 1


@on_kernels
def test_asking_for_xla_is_silent(backend):
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        plan = jax_sdpa.explain(**TOO_WIDE, implementation="xla")
        jax.jit(lambda call: jax_sdpa.attention(**call, implementation="xla")).lower(TOO_WIDE)
    assert plan.backend == "xla"


@on_kernels
def test_cuda_raises_with_the_reason(backend):
    with pytest.raises(ValueError, match=r'implementation="cuda".*up to 576, not 584'):
        backend.attention(**TOO_WIDE)


@on_kernels
@pytest.mark.parametrize("function", [jax_sdpa.attention, jax_sdpa.explain])
def test_impossible_config_is_refused_not_ignored(backend, function):
    with pytest.raises(ValueError, match=r"Config\.block_q=7 cannot be honoured"):
        function(**inputs(9), config=Config(kernel=backend.family, block_q=7))


@pytest.mark.backends("sm80", "emulated-sm80")
@pytest.mark.parametrize(
    ("precision", "expected"),
    [
        ("BF16_BF16_F32", "cuda"),
        ("F16_F16_F32", "cuda"),
        ("TF32_TF32_F32", "cuda"),
        ("TF32_TF32_F32_X3", "xla"),
        ("highest", "xla"),
    ],
)
def test_eight_bit_keys_reach_no_precision_above_tf32(backend, precision, expected):
    call = inputs(9, dtype=np.float32)
    call |= {name: jax_sdpa.quantize(call[name], np.int8) for name in ("key", "value")}
    with jax.default_matmul_precision(precision):
        assert jax_sdpa.explain(**call).backend == expected


@on_kernels
def test_more_tiles_than_an_int32_counts(backend):
    x = jax.ShapeDtypeStruct((2**30, 16, 4, 8), jnp.bfloat16)
    with pytest.raises(ValueError, match=r"up to 2\^31 tiles, and query's shape makes 4294967296"):
        jax_sdpa.explain(x, x, x, **backend.options())


def test_explain_takes_shapes(backend):
    shapes = {
        "query": jax.ShapeDtypeStruct((8, 4096, 32, 128), jnp.bfloat16),
        "key": jax.ShapeDtypeStruct((8, 4096, 8, 128), jnp.bfloat16),
        "value": jax.ShapeDtypeStruct((8, 4096, 8, 128), jnp.bfloat16),
        "scale": jax.ShapeDtypeStruct((), np.float32),
        "segment_ids": jax.ShapeDtypeStruct((8, 4096), np.int32),
        "query_seq_lengths": jax.ShapeDtypeStruct((8,), np.uint16),
        "dropout_key": jax.eval_shape(jax.random.key, 0),
    }
    plan = jax_sdpa.explain(**shapes, dropout_rate=0.1, is_causal=True, **backend.options())
    lines = dict(map(str.strip, line.split("  ", 1)) for line in str(plan).splitlines())
    assert lines["back end"] == plan.backend == ("cuda" if backend.family else "xla")
    assert {"kernel", "tile", "why"} <= set(lines)
    if backend.family:
        assert lines["kernel"] == backend.family
        assert {"packing", "splits", "scratch bytes"} <= set(lines)


@on_kernels
def test_explain_gives_the_reason_for_a_fallback(backend):
    plan = jax_sdpa.explain(**TOO_WIDE)
    assert plan.backend == "xla"
    assert "not 584" in str(plan)
