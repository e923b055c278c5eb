"""On an accelerator the XLA path multiplies in bfloat16, and its gradients must stay precise.

A CPU runs the same program here, so that these tests need no GPU.
"""

import functools
import re

import jax
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa.core.task import Placement
from tests import oracle
from tests.backends.test_extremes import assert_weights_are_exact, huge, run
from tests.backends.test_precise_gradients import CALLS, gradient_errors, plain_attention, with_sink
from tests.harness import (
    Backend,
    check,
    check_tangents,
    cotangents,
    inputs,
    jit,
    normal,
    with_gradients,
)

XLA = Backend("xla")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def attention(request, monkeypatch):
    """A new function, since JAX keeps the programs that it has lowered for an old one."""
    monkeypatch.setattr(Placement, "on_accelerator", True)
    with jax.default_device(jax.devices(request.param)[0]):
        yield functools.partial(XLA.attention)


def product_dtypes(function, *arguments):
    text = jit(function).lower(*arguments).as_text()
    return re.findall(r"dot_general.*: \(tensor<[\dx]*(\w+)>", text)


@pytest.mark.parametrize("selection", [None, jax_sdpa.Selection(np.zeros((1, 64, 1, 2), np.int32))])
def test_a_train_step_multiplies_in_bfloat16(attention, selection):
    call = inputs(64, B=1)
    step = with_gradients(attention, call | {"selection": selection})
    assert product_dtypes(step, call, cotangents(call)["d_out"]) == 7 * ["bf16"]


@pytest.mark.parametrize("name", ["ahead-by-12", "few-queries", "shared-offsets"])
def test_within_twice_the_error_of_plain_attention(attention, name):
    plain = gradient_errors(plain_attention, CALLS[name])
    ours = gradient_errors(attention, CALLS[name])
    assert all(ours[x] <= 2 * plain[x] for x in plain), (ours, plain)


def test_within_two_percent_at_any_lead(attention):
    errors = {x: gradient_errors(attention, with_sink(x)) for x in range(0, 17, 2)}
    assert max(max(x["query"], x["key"]) for x in errors.values()) < 0.02, errors


def test_dropout_under_a_sink(attention):
    """Where the sink is kept, dP and delta still cancel, so dropout's gain must not be rounded."""
    call = with_sink(12) | {"dropout_rate": 0.1, "dropout_key": jax.random.key(0)}
    d_out = normal(call["query"].shape, seed=9)
    found = check(XLA, attention=attention, **call, d_out=d_out)
    exact = oracle.attention(**call, d_out=d_out)
    for name in ("d_query", "d_key"):
        error = np.linalg.norm(np.float64(found[name]) - exact[name])
        assert error < 0.01 * np.linalg.norm(exact[name]), name


@pytest.mark.usefixtures("attention")
def test_a_tangent_under_a_sink():
    call = CALLS["ahead-by-12"]
    tangents = {"query": normal(call["query"].shape, seed=5)}
    found = check_tangents(XLA, **call, tangents=tangents)["out_tangent"]
    exact = oracle.attention(**call, tangents=tangents)["out_tangent"]
    assert np.linalg.norm(np.float64(found) - exact) < 0.01 * np.linalg.norm(exact)


def test_the_scale_rounds_alike_in_both_passes(attention):
    call = huge(inputs(130, 1, N=1, K=1), 1e5) | {"scale": 0.11}
    d_out = cotangents(call)["d_out"]
    assert_weights_are_exact(run(attention, call, d_out), call, d_out)


def test_beside_other_features(attention):
    call = inputs(200, 300, H=40) | {"query_seq_lengths": np.int32([200, 0])}
    call |= {"bias": normal((4, 1, 300)), "sinks": normal((4,), np.float32)}
    check(XLA, attention=attention, **call, is_causal=True, scale=np.float32(0.11))
