"""The real kernels give the same results on the emulator as on a GPU."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_sdpa import Config
from jax_sdpa.cuda.runtime import device
from tests import emulator, harness

CALLS = {
    "causal-gqa": lambda: harness.inputs(197, 333, H=128) | {"is_causal": True},
    "bias-lengths-f16": lambda: (
        harness.inputs(150, dtype=jnp.float16)
        | {
            "bias": harness.normal((1, 4, 150, 150), np.float32),
            "key_value_seq_lengths": np.array([150, 77], np.int32),
        }
    ),
    "mask-window": lambda: (
        harness.inputs(260, H=72, V=40)
        | {"mask": harness.coin((2, 1, 260, 260), 0.8), "local_window_size": (100, 9)}
    ),
    "split-decode": lambda: harness.inputs(1, 700, N=8, H=128),
}


@pytest.mark.backends("gpu")
@pytest.mark.parametrize("name", CALLS)
def test_the_emulator_agrees_with_the_hardware(backend, name):
    splits = 3 if name == "split-decode" else 1
    call = CALLS[name]() | {"config": Config(num_splits=splits)}
    cotangents = harness.cotangents(call)
    real = harness.compile_call(backend.attention, call)(call, **cotangents)
    # The same card, because another plan would round in other places.
    with emulator.activate(device.current_target()):
        emulated = harness.compile_call(backend.attention, call)(call, **cotangents)

    # The tensor cores' rounding and the approximate exp2 differ from the CPU's in float32's last
    # bits. That flips a few roundings to 16 bits, where another algorithm would flip about half.
    np.testing.assert_allclose(emulated.pop("residual"), real["residual"], rtol=0, atol=1e-5)
    step = float(jnp.finfo(call["query"].dtype).eps)
    for result, values in emulated.items():
        expected = np.float64(real[result])
        distance = np.abs(np.float64(values) - expected)
        assert distance.max() <= step * np.abs(expected).max(), result
        assert distance.mean() <= step / 32 * np.abs(expected).mean(), result
