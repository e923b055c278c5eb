"""The XLA path's float operations against NumPy's, to the bit, on the default device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_sdpa.trace import rounding

_random = np.random.default_rng(0)
_EDGES = np.float32([0, -0.0, 1, -1, 2, 4, 7, 21, 49, 1 - 2**-24, 4 - 2**-22, np.inf, np.nan])
X, Y = (
    np.concatenate([edges, (_random.normal(size=20000) * 10 ** _random.uniform(-9, 9, 20000))])
    for edges in (_EDGES.repeat(len(_EDGES)), np.tile(_EDGES, len(_EDGES)))
)
X, Y = np.float32(X), np.float32(Y)


@np.errstate(all="ignore")
def test_quotients_and_roots():
    np.testing.assert_array_equal(jax.jit(rounding.divide)(X, Y), X / Y)
    np.testing.assert_array_equal(jax.jit(lambda x: rounding.divide(x, np.float32(7)))(X), X / 7)
    np.testing.assert_array_equal(jax.jit(rounding.sqrt)(X), np.sqrt(X))


@np.errstate(all="ignore")
@pytest.mark.parametrize("factor", [1 - 2**-23, 1 + 2**-23])
def test_an_approximate_root_is_corrected(monkeypatch, factor):
    monkeypatch.setattr(jax.lax, "sqrt", lambda x: x**0.5 * factor)
    np.testing.assert_array_equal(jax.jit(lambda x: rounding.sqrt(x))(abs(X)), np.sqrt(abs(X)))


@np.errstate(all="ignore")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrowing(dtype):
    found = jax.jit(lambda x: rounding.narrowed(x, dtype))(X)
    np.testing.assert_array_equal(found, np.float32(X.astype(dtype)))


def test_a_product_is_rounded_before_a_sum():
    # LLVM fuses only when it optimises, which the other tests turn off.
    options = {"xla_backend_optimization_level": 3}
    fused = jax.jit(lambda x: rounding.pinned(x * 0.1) + 0.3, compiler_options=options)
    steps = np.arange(5000, dtype=np.int32)
    np.testing.assert_array_equal(fused(np.float32(steps)), np.float32(steps) * 0.1 + 0.3)
