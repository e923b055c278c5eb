"""The XLA path on a GPU, whose compiler and blocks differ from a CPU's."""

import functools
import timeit

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_sdpa import Quantized
from tests.harness import Backend, check, check_tangents, inputs, jit

pytestmark = pytest.mark.gpu
XLA = Backend("xla")


def test_it_is_as_accurate_with_its_products_in_bfloat16():
    check(XLA, **inputs(100, H=72), is_causal=True, scale=np.float32(0.11))
    check_tangents(XLA, **inputs(100, H=72))


def test_a_mask_mod_that_hides_97_percent_makes_it_five_times_as_fast():
    x = jax.random.normal(jax.random.key(0), (1, 65536, 8, 128), jnp.bfloat16)

    def seconds(mask_mod):
        attend = jit(functools.partial(XLA.attention, mask_mod=mask_mod))
        return min(timeit.repeat(lambda: attend(x, x, x).block_until_ready(), number=1, repeat=4))

    assert seconds(None) > 5 * seconds(lambda b, h, i, j: i // 2048 == j // 2048)


def test_a_paged_call_does_not_copy_a_float8_pool():
    values = jax.ShapeDtypeStruct((65536, 16, 2, 64), jnp.float8_e4m3fn)
    pool = Quantized(values, jax.ShapeDtypeStruct((65536, 16, 2, 1), np.float32))
    table, lengths = np.zeros((2, 16), np.int32), np.int32([9, 200])
    lowered = jit(XLA.paged_attention).lower(inputs(1)["query"], pool, pool, table, lengths)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < values.size / 2
