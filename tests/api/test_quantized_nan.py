"""A model that has diverged stays NaN through an eight-bit cache."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_sdpa import quantize
from tests.harness import inputs


@pytest.mark.parametrize(
    ("dtype", "axis", "queries", "narrow_query"),
    [
        (jnp.int8, -1, 1, False),
        (jnp.int8, (1, 3), 80, False),
        (jnp.float8_e4m3fn, -1, 1, False),
        (jnp.float8_e5m2, (1, 3), 80, False),
        (jnp.float8_e4m3fn, (1, 3), 80, True),
    ],
)
def test_what_reads_a_diverged_element_is_nan(backend, dtype, axis, queries, narrow_query):
    query, key, value = inputs(queries, 40, B=5, N=1, K=1).values()
    key[0, 7, 0, 3], key[1, 7, 0, 3] = np.nan, -np.inf
    value[2, 7, 0, 3], value[3, 7, 0, 3] = np.nan, np.inf
    query = quantize(query, dtype, axis) if narrow_query else query
    out = backend.attention(query, quantize(key, dtype, axis), quantize(value, dtype, axis))
    is_nan = np.isnan(np.float32(out))
    assert is_nan[:2].all() and is_nan[2:4, ..., 3].all() and not is_nan[4].any()
