"""`override` routes jax.nn.dot_product_attention here, and only while it is open."""

import concurrent.futures
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa

pytestmark = pytest.mark.quick

ORIGINAL = jax.nn.dot_product_attention
X = np.ones((1, 2, 1, 8), jnp.bfloat16)


def model(x):
    """0 here and 1 in jax.nn: they differ, by design, on a row that sees no key."""
    return jax.nn.dot_product_attention(x, x, x, mask=np.zeros((2, 2), bool))[0, 0, 0, 0]


def is_routed(function=model):
    return {0.0: True, 1.0: False}[float(function(X))]


def test_it_nests_and_restores():
    with jax_sdpa.override():
        with jax_sdpa.override():
            assert is_routed()
        assert is_routed()
    assert jax.nn.dot_product_attention is ORIGINAL
    assert not is_routed()


def test_it_restores_after_an_exception():
    with pytest.raises(KeyError), jax_sdpa.override():
        raise KeyError
    assert jax.nn.dot_product_attention is ORIGINAL


def test_it_decorates_inside_or_outside_jit():
    for function in jax_sdpa.override()(jax.jit(model)), jax.jit(jax_sdpa.override()(model)):
        assert is_routed(function) and is_routed(function)


@pytest.mark.parametrize(
    "function",
    [
        jax.jit(model),
        jax.checkpoint(model),
        lambda x: jax.lax.cond(True, model, model, x),
        lambda x: jax.value_and_grad(jax.jit(model))(x)[0],
    ],
    ids=["jit", "checkpoint", "cond", "grad"],
)
def test_no_earlier_trace_is_reused_on_the_other_side(function):
    assert not is_routed(function)
    with jax_sdpa.override():
        assert is_routed(function)
    assert not is_routed(function)


def test_the_residual_has_the_dtype_of_jax_nn():
    expected = ORIGINAL(X, X, X, is_causal=True, return_residual=True)
    with jax_sdpa.override():
        results = jax.nn.dot_product_attention(X, X, X, is_causal=True, return_residual=True)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def test_a_name_imported_inside_follows_later_overrides():
    with jax_sdpa.override():
        from jax.nn import dot_product_attention

    def imported(x):
        return dot_product_attention(x, x, x, mask=np.zeros((2, 2), bool))[0, 0, 0, 0]

    assert not is_routed(imported)
    with jax_sdpa.override():
        assert is_routed(imported)


def test_threads_are_independent_whichever_leaves_first():
    entered, left = threading.Event(), threading.Event()

    def other_thread():
        before = is_routed()
        with jax_sdpa.override():
            entered.set()
            assert left.wait(60)
            return before, is_routed()

    with concurrent.futures.ThreadPoolExecutor() as pool:
        with jax_sdpa.override():
            answers = pool.submit(other_thread)
            assert entered.wait(60)
        left.set()
        assert answers.result() == (False, True)
    assert jax.nn.dot_product_attention is ORIGINAL
