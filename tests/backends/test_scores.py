"""Bias, soft cap, sinks and dropout on every back end, alone and with everything else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_sdpa import Config
from tests import oracle
from tests.harness import check, coin, inputs, normal

quick, memcheck = pytest.mark.quick, pytest.mark.memcheck
not_emulated = pytest.mark.backends("xla", "gpu")


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((2, 4, 77, 141), marks=memcheck),
        pytest.param((1, 4, 77, 141), marks=quick),
        (2, 1, 77, 141),
        pytest.param((2, 1, 1, 141), marks=memcheck),
        (4, 77, 1),
        (),
    ],
    ids=str,
)
def test_bias_shapes(backend, shape):
    check(backend, **inputs(77, 141), bias=np.asarray(normal(shape, np.float32)))


@not_emulated
def test_float32_bias_gradient_is_summed_over_the_batch(backend):
    call = inputs(128, B=8, N=4, K=4, H=32)
    check(backend, **call, bias=normal((1, 4, 128, 128), np.float32))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, pytest.param(jnp.float16, marks=not_emulated)])
def test_narrow_bias_with_causal(backend, dtype):
    check(backend, **inputs(141), bias=normal((4, 141, 141), dtype), is_causal=True)


def test_minus_infinity_in_the_bias(backend):
    bias = normal((1, 4, 77, 300), np.float32)
    bias[..., 3, :] = bias[..., 9, :260] = bias[..., 20, 10:] = bias[..., 7] = -np.inf
    check(backend, **inputs(77, 300), bias=bias)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(jnp.bfloat16, marks=not_emulated)])
def test_bias_row_of_the_most_negative_finite_value(backend, dtype):
    bias = normal((1, 4, 77, 300), dtype)
    bias[..., 3, :] = bias[..., 9, :260] = bias[..., 20, 10:] = jnp.finfo(dtype).min
    check(backend, **inputs(77, 300), bias=bias)


@pytest.mark.parametrize("cap", [1.5, 50.0])
def test_soft_cap(backend, cap):
    check(backend, **inputs(141, B=1), logits_soft_cap=cap, scale=0.5, is_causal=True)


@memcheck
def test_sinks(backend):
    """The first rows see no key: their output is 0 and their residual is the sink."""
    sinks = np.float32([-np.inf, 0.5, 4, 100])
    results = check(backend, **inputs(141, B=1), sinks=sinks, is_causal=True, query_offset=-3)
    np.testing.assert_allclose(results["residual"][0, 0], sinks, rtol=1e-6)


@pytest.mark.parametrize("rate", [pytest.param(0.1, marks=memcheck), 0.9])
def test_dropout(backend, rate):
    check(backend, **inputs(141, 203), dropout_rate=rate, dropout_key=jax.random.key(1))


@pytest.mark.parametrize("pack_gqa", [False, True])
def test_dropout_pattern_depends_on_position_alone(backend, pack_gqa):
    """With equal scores and one-hot values, the output shows which elements were kept."""
    call = inputs(150, 64)
    call["query"][:] = 0
    call["value"][:] = np.eye(64)[:, None, :]
    key = jax.random.key(2)
    out = backend.attention(
        **call, dropout_rate=0.3, dropout_key=key, config=Config(pack_gqa=pack_gqa)
    )
    kept = np.asarray(out).swapaxes(1, 2) != 0
    np.testing.assert_array_equal(kept, oracle.dropout_keep(key, 0.3, (2, 4, 150, 64)))


@quick
@memcheck
def test_everything_at_once(backend):
    T, S = 141, 203
    call = inputs(T, S, N=6, K=2)
    bias = normal((2, 1, T, S), np.float32)
    call["query"][1, 100:] = call["key"][0, 190:] = call["value"][0, 190:] = np.nan
    bias[1, :, 100:] = bias[0, ..., 190:] = np.nan
    check(
        backend,
        **call,
        bias=bias,
        mask=coin((6, T, S), 0.8),
        scale=np.float32(0.2),
        is_causal=True,
        local_window_size=(90, 3),
        query_offset=np.int32([S - T, -4]),
        query_seq_lengths=np.int32([T, 100]),
        key_value_seq_lengths=np.int32([190, S]),
        segment_ids=tuple(np.int32([np.arange(n) // 120, np.arange(n) // 70]) for n in (T, S)),
        logits_soft_cap=5.0,
        sinks=normal((6,), np.float32),
        dropout_rate=0.2,
        dropout_key=jax.random.key(3),
        residual_layout="NBT",
    )
