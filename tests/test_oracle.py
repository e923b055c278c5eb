"""The test equipment itself: the oracle's gradients are derivatives, and the tolerance bites."""

import jax
import numpy as np
import pytest

from tests import oracle
from tests.harness import DIFFERENTIABLE, assert_accurate, coin, cotangents, inputs, normal


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradient_matches_finite_differences(name):
    call = inputs(6, 9, H=5, V=3, dtype=np.float64) | {
        "bias": normal((4, 1, 9), np.float64),
        "scale": np.float64(0.7),
        "sinks": normal((4,), np.float64),
        "mask": coin((6, 9)),
        "logits_soft_cap": 2.0,
        "dropout_rate": 0.3,
        "dropout_key": jax.random.key(0),
        "key_value_seq_lengths": [9, 0],
    }
    given = cotangents(call)
    direction = np.random.default_rng(0).standard_normal(call[name].shape)

    def loss(step):
        results = oracle.attention(**call | {name: call[name] + step * direction})
        return sum((results[x] * given[f"d_{x}"]).sum() for x in ("out", "residual"))

    slope = (oracle.attention(**call, **given)[f"d_{name}"] * direction).sum()
    assert slope == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-6)


@pytest.mark.parametrize("length", [2, 200])
@pytest.mark.parametrize("name", ["out", "residual", "d_query", "d_key", "d_value"])
def test_tolerance_passes_rounding_and_fails_a_small_fault(name, length):
    call = inputs(length, B=1)
    call |= cotangents(call)
    dtype = np.float32 if name == "residual" else call["query"].dtype
    exact = oracle.attention(**call)[name]
    assert_accurate({name: exact.astype(dtype)}, **call)
    with pytest.raises(AssertionError, match=f"{name} is off by"):
        assert_accurate({name: (1.04 * exact).astype(dtype)}, **call)
