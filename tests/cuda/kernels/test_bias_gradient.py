"""What the bias gradient's kernel has to get right beyond the common suite's broadcast shapes."""

import math

import jax.numpy as jnp
import numpy as np
import pytest

from jax_sdpa.cuda.runtime import device
from tests.cuda.calls import Call, array, dense, programs
from tests.harness import assert_identical, check, compile_call, cotangents, inputs, normal

on_kernels = pytest.mark.backends("gpu", "emulated")


@on_kernels
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("keys", "dtype"), [(141, np.float32), (140, np.float32), (136, jnp.bfloat16)]
)
def test_shared_bias_with_nan_past_every_length(backend, keys, dtype):
    """Rows of 140 and 136 are aligned, and so pass through shared memory."""
    bias = normal((4, 150, keys), dtype)
    bias[:, 131:], bias[:, :, 135:] = np.nan, np.nan
    lengths = {
        "query_seq_lengths": np.array([131, 0, 37]),
        "key_value_seq_lengths": np.array([128, 70, 135]),
    }
    check(backend, **inputs(150, keys, B=3), bias=bias, **lengths)


@on_kernels
def test_many_terms_for_one_tile_add_up_alike_on_every_run(backend):
    """Blocks share the terms, and each goes through more than one list of them."""
    batch = 1100 if backend.kind == "gpu" else 26
    call = inputs(20, B=batch, N=4, K=2, H=16) | {"bias": normal((20, 20), np.float32)}
    first = check(backend, **call)
    again = compile_call(backend.attention, call)(call, **cotangents(call))
    assert_identical(again["d_bias"], first["d_bias"])


@on_kernels
def test_more_batch_axes_than_the_kernels_have(backend):
    call = inputs(20, B=(2, 2, 1, 2, 1), N=2, K=2, H=16)
    check(backend, **call, bias=normal((2, 1, 1, 1, 1, 2, 20, 20), np.float32))


@pytest.mark.parametrize("shape", [(1, 16, 4096, 4096), (2, 1, 1, 4096), (1, 16, 4096, 1), ()])
def test_no_buffer_is_larger_than_the_bias_or_the_vectors(shape):
    call = Call(dense(64, bias=array(*shape)))
    _, backward = programs(call.train, call.arrays, device.H100)
    largest = max(math.prod(buffer.shape) for buffer in backward.buffers.values())
    assert "d_bias" in backward.buffers
    assert largest <= max(math.prod(shape), 2 * 4096 * 16 * 64)
