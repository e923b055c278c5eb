"""The launcher on a real driver."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable

from jax_sdpa.cuda.runtime import device, ffi
from jax_sdpa.cuda.runtime.program import Buffer
from tests.cuda.runtime import probe

pytestmark = pytest.mark.gpu

X = np.arange(1000 * 70, dtype=np.float32).reshape(1000, 70)


def add(x, addend, **options):
    program = probe.program(x.shape, addend, **options)
    return ffi.run(program, {"source": x}, device.current_target())["target"]


@pytest.mark.memcheck
@pytest.mark.parametrize("rows", [0, 1, 1000])
def test_launch(rows):
    np.testing.assert_array_equal(add(jnp.asarray(X[:rows]), 2.0), X[:rows] + 2)


@pytest.mark.memcheck
def test_window_is_written_in_place():
    target = Buffer((80, 1005), jnp.float32, "cr", (3, 5), is_input=True, is_output=True)
    program = probe.program(X.shape, 1.0, target)
    inputs = {"source": X, "target": jnp.full(target.shape, -1.0)}
    outputs = jax.jit(lambda arrays: ffi.run(program, arrays, device.current_target()))(inputs)
    expected = np.full(target.shape, -1.0, np.float32)
    expected[3:73, 5:] = X.T + 1
    np.testing.assert_array_equal(outputs["target"], expected)


def test_failed_launch_raises_and_the_next_one_works():
    with pytest.raises(jax.errors.JaxRuntimeError, match="probe: cuLaunchKernel failed with CUDA"):
        add(jnp.asarray(X), 1.0, threads=2048).block_until_ready()
    np.testing.assert_array_equal(add(jnp.asarray(X), 1.0), X + 1)


def test_serialised_programs_carry_their_kernels():
    function = jax.jit(lambda x: add(x, 4.0))
    stored = serialize_executable.serialize(function.lower(X).compile())
    executable = serialize_executable.deserialize_and_load(
        *stored, execution_devices=jax.devices()[:1]
    )
    np.testing.assert_array_equal(executable(X), X + 4)

    allowed = [jax.export.DisabledSafetyCheck.custom_call(ffi.TARGET_NAME)]
    exported = jax.export.export(function, disabled_checks=allowed)(X)
    np.testing.assert_array_equal(exported.call(X), X + 4)
