"""Derivatives of derivatives, against central differences of the float64 oracle."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jax_sdpa
from jax_sdpa.cuda.runtime import device
from tests import oracle
from tests.cuda.calls import array, dense, programs, selected
from tests.harness import (
    coin,
    cotangents,
    inputs,
    jit,
    normal,
    random_tangents,
)
from tests.second_order import (
    difference,
    half_square,
    wide,
)

pytestmark = pytest.mark.usefixtures("derivatives_on_kernels")

FORWARD_MODE = jax_sdpa.Config(forward_mode=True)
CALL = inputs(70, 90, H=16) | {
    "bias": normal((4, 1, 90)),
    "scale": np.float32(0.3),
    "sinks": normal((4,), np.float32),
}
OPTIONS = {
    "logits_soft_cap": 5.0,
    "is_causal": True,
    "mask": coin((70, 90), 0.9),
    "query_seq_lengths": np.int32([70, 50]),
}


def exact_gradients(point, d_out, d_residual=None):
    found = oracle.attention(**point, **OPTIONS, d_out=d_out, d_residual=d_residual)
    return {name: found[f"d_{name}"] for name in point}


def exact_gradients_of_square(point):
    return exact_gradients(point, oracle.attention(**point, **OPTIONS)["out"])


def inner(x, y):
    return sum(jnp.sum(x[name].astype(jnp.float32) * np.float32(y[name])) for name in y)


def assert_close(found, exact):
    """Within a few roundings to bfloat16."""
    assert found.keys() == exact.keys()
    for name, x in exact.items():
        assert found[name].dtype == CALL.get(name, CALL["query"]).dtype, name
        error = np.linalg.norm(np.float64(found[name]) - x) / np.linalg.norm(x)
        assert error < 0.01, (name, error)


@pytest.mark.parametrize("order", ["jvp-of-grad", "grad-of-grad", "grad-of-jvp"])
def test_hessian_vector_product(backend, order):
    direction = random_tangents(CALL)
    config = FORWARD_MODE if order == "grad-of-jvp" else None

    def loss(point):
        return half_square(backend.attention(**point, **OPTIONS, config=config))

    product = {
        "jvp-of-grad": lambda x: jax.jvp(jax.grad(loss), (x,), (direction,))[1],
        "grad-of-grad": jax.grad(lambda x: inner(jax.grad(loss)(x), direction)),
        "grad-of-jvp": jax.grad(lambda x: jax.jvp(loss, (x,), (direction,))[1]),
    }[order]
    assert_close(jit(product)(CALL), difference(exact_gradients_of_square, CALL, direction))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (dense(128, sinks=array(16), bias=array(4096)), "second/hessian"),
        (dense(64, dtype=np.float32), "second/hessian"),
        (
            dense(512),
            "the XLA path, since the kernels of this pass take head dims up to 256, not 512",
        ),
        (selected(dense(128), 16, 8, 128), "the XLA path, since it does not take a selection"),
        (
            dense(64, bias=array(4096), config=jax_sdpa.Config(deterministic=True)),
            "second/hessian, but in the bias the XLA path, since the kernel adds to a broadcast "
            "bias's gradient in no fixed order",
        ),
    ],
    ids=["bias", "float32", "wide", "selection", "deterministic"],
)
def test_explain_says_what_runs_them(call, words):
    config = dataclasses.replace(call.get("config", jax_sdpa.Config()), target="H100")
    assert jax_sdpa.explain(**call | {"config": config}).details["second_derivatives"] == words


def test_a_gradient_penalty_takes_one_pass_of_each_kind():
    def penalty(point):
        attend = functools.partial(jax_sdpa.attention, implementation="cuda")
        gradients = jax.vjp(attend, point["query"], point["key"], point["value"])[1](point["d_out"])
        return sum(map(half_square, gradients))

    point = dense(64) | {"d_out": dense(64)["query"]}
    found = programs(jax.grad(penalty), point, device.H100)
    kernels = [x.launches[-1].kernel.name for x in found]
    assert len(kernels) == 4, kernels
    assert "second_tangent" in kernels[2] and "second_dk_dv" in kernels[3]


@pytest.mark.backends("xla", "sm90")
def test_a_mixed_partial_needs_no_switch(backend):
    direction = random_tangents(CALL, ["key"])

    def gradient(moved):
        def loss(query):
            return half_square(backend.attention(**CALL | moved | {"query": query}, **OPTIONS))

        return {"query": jax.grad(loss)(CALL["query"])}

    found = jit(lambda x: jax.jvp(gradient, (x,), (direction,))[1])({"key": CALL["key"]})
    assert_close(found, {"query": difference(exact_gradients_of_square, CALL, direction)["query"]})


@pytest.mark.backends("xla", "sm90")
@pytest.mark.parametrize("order", ["jvp-of-grad", "grad-of-grad"])
def test_through_a_residual_in_a_buffer(backend, order):
    direction, given = random_tangents(CALL), cotangents(CALL)
    window = {"residual_out": np.zeros((4, 2, 80), np.float32), "residual_start": (0, 0, 3)}
    d_buffer = np.pad(given["d_residual"].transpose(2, 0, 1), [(0, 0), (0, 0), (3, 7)])

    def gradients(point):
        def attend(x):
            options = OPTIONS | window | {"residual_layout": "NBT", "return_residual": True}
            return backend.attention(**x, **options)

        return jax.vjp(attend, point)[1]((given["d_out"], d_buffer))[0]

    product = {
        "jvp-of-grad": lambda x: jax.jvp(gradients, (x,), (direction,))[1],
        "grad-of-grad": jax.grad(lambda x: inner(gradients(x), direction)),
    }[order]
    exact = difference(lambda x: exact_gradients(x, **given), CALL, direction)
    assert_close(jit(product)(CALL), exact)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("precise", [False, True])
def test_check_grads_in_every_order(precise):
    call = wide(inputs(9, 70, B=1, H=4) | {"bias": normal((9, 70)), "sinks": normal((4,))})
    options = {"dropout_rate": 0.2, "dropout_key": jax.random.key(0), "logits_soft_cap": 3.0}
    config = jax_sdpa.Config(forward_mode=True, precise_gradients=precise)

    @jax.jit
    def attend(point):
        return jax_sdpa.attention(**point, **options, local_window_size=(3, 60), config=config)

    with jax.enable_x64():
        check_grads(attend, (call | {"scale": np.float64(0.4)},), order=2)


@pytest.mark.usefixtures("on_cpu")
def test_merge_has_second_derivatives():
    outputs = [normal((1, 3, 2, 4), np.float32, seed) for seed in (0, 1)]
    residuals = [normal((1, 3, 2), np.float32, seed) for seed in (0, 1)]
    hidden = np.where(np.eye(3, 2, dtype=bool), -np.inf, 0).astype(np.float32)

    def merge(outputs, residuals):
        return jax_sdpa.merge(outputs, [residuals[0] + hidden, residuals[1]])

    check_grads(merge, (outputs, residuals), order=2, eps=1e-2)


def hessian_vector_product(query, **options):
    def loss(x):
        return half_square(jax_sdpa.attention(x, x, x, is_causal=True, **options))

    return jax.jvp(jax.grad(loss), (query,), (query,))[1]


@pytest.mark.usefixtures("on_cpu")
def test_memory_is_linear_in_length():
    def scratch(length):
        query = jax.ShapeDtypeStruct((1, length, 2, 64), jnp.bfloat16)
        compiled = jit(hessian_vector_product).lower(query).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(65536) < 4.5 * scratch(16384) < 2**30


@pytest.mark.backends("sm90")
def test_64k_tokens_fit(backend):
    """The first rows depend only on each other, where later rows have no cotangent."""
    query = normal((1, 65536, 2, 64))

    def product(query):
        def loss(x):
            return half_square(backend.attention(x, x / 4, x, is_causal=True)[:, :512])

        return jax.jvp(jax.grad(loss), (query,), (query,))[1]

    whole, start = (np.float32(jit(product)(x)) for x in (query, query[:, :512]))
    assert np.linalg.norm(whole[:, :512] - start) < 0.01 * np.linalg.norm(start)
    assert not whole[:, 512:].any()
