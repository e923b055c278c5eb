"""`return_max_logits`."""

import jax
import numpy as np
import pytest

import jax_sdpa
from tests import oracle
from tests.harness import assert_identical, coin, inputs, jit, normal, poison

PADDED = inputs(150) | {"query_seq_lengths": np.int32([150, 9])}
CALLS = {
    "causal": inputs(300) | {"is_causal": True},
    "empty-rows-sinks": inputs(200, 40)
    | {"is_causal": True, "query_offset": -150, "sinks": np.full(4, 9, np.float32)},
    "bias-cap-mask": inputs(130)
    | {"bias": normal((130, 130)) - 20, "logits_soft_cap": 2.0, "mask": coin((130, 130), 0.02)},
    "negative-scale": inputs(70, B=(2, 2), H=20) | {"scale": -0.5},
    "huge": inputs(70, 300) | {"scale": 1e4},
    "padding": PADDED | {"query": poison(PADDED["query"], [150, 9])},
    "decode": inputs(2, 3000) | {"key_value_seq_lengths": np.int32([2900, 0])},
}


@pytest.mark.memcheck
@pytest.mark.parametrize("name", CALLS)
def test_is_each_rows_largest_visible_logit(backend, name):
    call = CALLS[name]
    arrays = {x: call[x] for x in ("query", "key", "value")}
    out, found = jit(lambda x: backend.attention(**call | x, return_max_logits=True))(arrays)
    exact = oracle.attention(**call)
    assert found.dtype == np.float32
    # The hardware's tanh has 11 bits.
    tolerance = 2e-3 if "logits_soft_cap" in call else 1e-5 * abs(call.get("scale", 1))
    np.testing.assert_allclose(found, exact["max_logit"], rtol=1e-5, atol=tolerance)
    np.testing.assert_allclose(np.float32(out), exact["out"], atol=0.03)


@pytest.mark.parametrize("forward_mode", [False, True])
def test_comes_last_and_has_no_gradient(backend, forward_mode):
    call = inputs(40, B=())
    config = jax_sdpa.Config(forward_mode=forward_mode, deterministic=True)

    def loss(query, weight):
        options = {"return_residual": True, "residual_layout": "BNT", "return_max_logits": True}
        out, residual, largest = backend.attention(
            **call | {"query": query}, **options, config=config
        )
        assert (residual.shape, largest.shape) == ((4, 40), (40, 4))
        return out.astype(np.float32).sum() + weight * largest.sum()

    gradient = jit(jax.grad(loss))
    assert np.any(gradient(call["query"], 0.0))
    assert_identical(gradient(call["query"], 1.0), gradient(call["query"], 0.0))
