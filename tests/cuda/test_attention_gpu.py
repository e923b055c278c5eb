"""How attention is compiled and run on a real card."""

import functools
import logging
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa import mods
from jax_sdpa.cuda.runtime import compiler, device, encode
from tests.cuda.calls import Call, array, dense, ints, programs
from tests.harness import assert_identical, inputs, normal
from tests.trace import patterns

pytestmark = pytest.mark.gpu

DETERMINISTIC = jax_sdpa.Config(deterministic=True)


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_SDPA_CACHE_DIR", str(tmp_path))
    compiler._load_or_compile.cache_clear()
    jax.clear_caches()


def test_both_passes_replay_from_a_cuda_graph(tmp_path):
    call = Call({"is_causal": True, "config": DETERMINISTIC})
    options = {"xla_dump_to": str(tmp_path), "xla_gpu_graph_min_graph_size": 1}
    recorded = jax.jit(call.train, compiler_options=options)
    plain = jax.jit(call.train, compiler_options={"xla_gpu_enable_command_buffer": ""})
    # All of these stay alive, so the graph must follow buffers that move as well as ones that stay.
    arrays = [
        jax.device_put(inputs(700, seed=seed) | {"key_value_seq_lengths": np.int32([length, 600])})
        for seed, length in enumerate((700, 1, 333))
    ]
    for index in (0, 0, 0, 1, 2, 2, 0):
        assert_identical(*jax.device_get([recorded(arrays[index]), plain(arrays[index])]))
    (thunks,) = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    # Indented lines are inside a graph.
    assert len(re.findall(r"^ +\d+: kCustomCall", thunks.read_text(), re.MULTILINE)) == 2


@pytest.mark.parametrize("layout", ["BTN", "NBT"])
def test_xla_adds_no_copy_or_transpose(layout):
    call = Call(dense(K=4, is_causal=True, return_residual=True, residual_layout=layout))
    text = jax.jit(call.train).lower(call.arrays).compile().as_text()
    assert text.count('custom_call_target="jax_sdpa_launch_v1"') == 2
    assert not re.findall(r" (?:copy|transpose|fusion)\(", text)


@pytest.mark.usefixtures("cold_cache")
def test_new_length_and_batch_size_compile_nothing(caplog):
    caplog.set_level(logging.INFO, "jax_sdpa")
    train = jax.jit(Call({"is_causal": True}).train)
    jax.block_until_ready(train(inputs(4096, B=8, N=16, K=4)))
    assert "compiled jax_sdpa_" in caplog.text
    caplog.clear()
    out, _ = train(inputs(5001, B=9, N=16, K=4))
    assert jnp.isfinite(out).all()
    assert "compiled jax_sdpa_" not in caplog.text


@pytest.mark.usefixtures("cold_cache")
@pytest.mark.parametrize(
    "arguments",
    [
        dense(128, K=4, is_causal=True),
        dense(256, segment_ids=ints(2, 4096), bias=array(1, 16, 4096, 4096), logits_soft_cap=30.0),
        dense(
            128,
            dtype=jnp.float16,
            bias=array(1, 16, 4096, 4096, dtype=jnp.float32),
            mask=array(2, 1, 4096, 4096, dtype=bool),
            segment_ids=ints(2, 4096),
            logits_soft_cap=30.0,
            dropout_rate=0.1,
            dropout_key=array(2, dtype=jnp.uint32),
        ),
    ],
    ids=["plain", "many-features", "all-features"],
)
def test_a_variant_compiles_in_under_five_seconds(arguments):
    call, target = Call(arguments), device.current_target()
    for program in programs(call.train, call.arrays, target):
        for kernel in encode.kernels(program):
            start = time.process_time()  # other tests share the cores
            compiler.compile_kernel(kernel, target)
            assert time.process_time() - start < 5, kernel.name


@pytest.mark.usefixtures("cold_cache")
@pytest.mark.parametrize(
    "arguments",
    [
        dense(64, score_mod=mods.relative_bias, capture=array(16, 65, dtype=jnp.float32)),
        dense(64, mask_mod=patterns.masks()["neighborhood"]),
    ],
    ids=["score_mod", "mask_mod"],
)
def test_a_new_mod_compiles_in_under_ten_seconds_a_pass(arguments):
    call = Call(arguments)
    for function in (call.forward, call.train):  # the second finds the forward kernel compiled
        start = time.perf_counter()
        jax.jit(function).lower(call.arrays).compile()
        assert time.perf_counter() - start < 10


@pytest.mark.parametrize(("graph_size", "head_dim"), [(1, 24), (1000, 40)])
def test_every_kernel_is_loaded_before_the_execute_stage(graph_size, head_dim):
    """In loops, branches and fusions too. No other test has loaded these head dims' kernels."""
    train = Call({"is_causal": True, "logits_soft_cap": 3.0}).train

    def step(total, layer):
        def short():
            return train(jax.tree.map(lambda x: x[:, :1], layer))[0].sum()

        return total + jax.lax.cond(total > 0, short, lambda: train(layer)[1][0]["key"].sum()), None

    def run(layers):
        return jax.lax.scan(step, jnp.bfloat16(1), layers)[0]

    options = {"xla_gpu_graph_min_graph_size": graph_size}
    assert jnp.isfinite(jax.jit(run, compiler_options=options)(inputs(256, B=(3, 2), H=head_dim)))
    assert device.native().late_loads() == 0


def test_a_pool_of_no_pages():
    pool, table = np.zeros((0, 16, 2, 64), jnp.bfloat16), np.zeros((2, 3), np.int32)
    out = jax.jit(jax_sdpa.paged_attention)(inputs(1)["query"], pool, pool, table, np.int32([0, 0]))
    assert out.shape == (2, 1, 4, 64) and not out.any()


def test_a_list_of_biases_is_stacked_as_jax_nn_stacks_it():
    call, biases = inputs(70), [normal((4, 70, 70), seed=seed) for seed in range(2)]
    attend = functools.partial(jax_sdpa.attention, **call, implementation="cuda")
    np.testing.assert_array_equal(attend(bias=biases), attend(bias=np.stack(biases)))
