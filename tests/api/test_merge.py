"""`merge` on its own. The common suite merges real attention on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from tests.harness import assert_identical, normal

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("on_cpu")]


@pytest.mark.parametrize("shift", [0, -1000, 1000])
def test_weights_are_the_softmax_of_the_residuals(shift):
    outs, residuals = normal((3, 2, 5, 4, 8), np.float32), normal((3, 2, 5, 4), np.float32) + shift
    out, residual = jax_sdpa.merge(list(outs), tuple(residuals))
    total = np.logaddexp.reduce(np.float64(residuals))
    np.testing.assert_allclose(residual, total, rtol=2e-7, atol=2e-7)
    np.testing.assert_allclose(out, (np.exp(residuals - total)[..., None] * outs).sum(0), atol=1e-6)


def test_empty_parts_count_for_nothing():
    """Row 0 has one real part, and row 1 has none. Empty parts hold NaN."""
    real = normal((2, 1, 4))
    real[1] = np.nan
    outs = [np.full_like(real, np.nan), real, np.full_like(real, np.nan)]
    residuals = [np.full((2, 1), -np.inf, np.float32) for _ in outs]
    residuals[1][0] = 3
    (out, residual), pull_back = jax.vjp(jax_sdpa.merge, outs, residuals)
    assert_identical(
        (out, residual), (np.where([[[1]], [[0]]], real, real.dtype.type(0)), residuals[1])
    )

    cotangents = [x.at[0].set(1) for x in (jnp.full_like(out, np.nan), residual * np.nan)]
    d_outs, d_residuals = pull_back(tuple(cotangents))
    expected = np.float32([[0, 0], [1, 0], [0, 0]])
    np.testing.assert_array_equal(np.float32(d_outs)[:, :, 0, 0], expected)
    np.testing.assert_allclose(np.float32(d_residuals)[:, :, 0], expected, atol=1e-6)


def test_a_float32_total_stays_float32():
    residual = np.zeros((2, 1), np.float32)
    out, _ = jax_sdpa.merge([normal((2, 1, 4), np.float32), normal((2, 1, 4))], [residual] * 2)
    assert out.dtype == np.float32
