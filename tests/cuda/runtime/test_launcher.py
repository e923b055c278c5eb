"""The launcher without a GPU, and the description that it reads."""

import dataclasses
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from jax_sdpa.cuda.runtime import encode, ffi
from jax_sdpa.cuda.runtime.program import Buffer, Kernel, Launch, Program, TensorMap

HERE = Path(__file__).parent
BUFFER = Buffer((2, 8), jnp.float32, "rc", (0, 4), is_input=True, is_output=True)
LAUNCH = Launch(Kernel("k", "k.cu", ()), 128, 64, 2, (TensorMap("x", 8), None), ("x", None), b"abc")


@pytest.mark.quick
@pytest.mark.skipif(sys.platform != "linux", reason="the launcher is built on Linux only")
def test_launcher_against_a_mock_driver(tmp_path):
    # The mock takes the driver's name, so it needs a process that has not loaded the real one.
    mock = tmp_path / "libcuda.so.1"
    flags = ["-std=c++20", "-shared", "-fPIC", f"-Wl,-soname,{mock.name}"]
    source = ["-isystem", jax.ffi.include_dir(), HERE / "mock_driver.cc"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *source, "-o", mock], check=True)
    environment = {**os.environ, "MOCK_DRIVER": str(mock), "JAX_PLATFORMS": "cpu"}
    # A CUDA plugin would probe the mock.
    hide_plugins = "import sys; sys.modules['jax_plugins.xla_cuda12'] = None; "
    hide_plugins += "sys.modules['jax_plugins.xla_cuda13'] = None; "
    command = [sys.executable, "-c", hide_plugins + "import pytest; sys.exit(pytest.main())"]
    cases = ["-q", "--noconftest", "-p", "no:cacheprovider", HERE / "launcher_cases.py"]
    result = subprocess.run([*command, *cases], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_description_keeps_its_form():
    """Exported programs hold these bytes: a change needs a new FFI target name."""
    description = encode.encode_program(Program({"x": BUFFER}, (LAUNCH,)))
    words = memoryview(description[:-3]).cast("q").tolist()
    buffers = [1, *(1, 0, 4), 2, *(4, 0), *(6, 4)]
    launches = [1, *(0, 128, 64, 2, -1), 2, *(0, 8, 1), *(-1, 0, 0), 2, *(0, -1), 3]
    assert (words, description[-3:]) == ([1, *buffers, *launches], b"abc")

    one, two, long = (n.to_bytes(8, "little") for n in (1, 2, 32))
    expected = one + long + hashlib.sha256(b"xy").digest() + one + b"k" + two + b"xy"
    assert encode.encode_kernels({LAUNCH.kernel: b"xy"}) == expected


@pytest.mark.parametrize(
    ("buffer", "launch", "message"),
    [
        ({"is_input": False, "is_output": False}, {}, "x is neither an input nor an output"),
        ({"axes": "r"}, {}, "for each axis"),
        ({"axes": "rx"}, {}, "for each axis"),
        ({"shape": (2, 2, 2), "axes": "rcr", "start": None}, {}, "must be adjacent"),
        ({"dtype": jnp.complex64}, {}, "1, 2 or 4 bytes"),
        ({}, {"maps": (TensorMap("x", 257),)}, "from 1 to 256"),
        ({}, {"tensors": ("y",)}, "uses y, which is not one of"),
    ],
)
def test_bad_program_is_refused(buffer, launch, message):
    buffers = {"x": dataclasses.replace(BUFFER, **buffer)}
    with pytest.raises(ValueError, match=message):
        encode.encode_program(Program(buffers, (dataclasses.replace(LAUNCH, **launch),)))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "reads x, which is not one of"),
        ({"x": jax.ShapeDtypeStruct((8, 2), jnp.float32)}, r"it is float32\[8, 2\]"),
        ({"x": jax.ShapeDtypeStruct((2, 8), jnp.int32)}, r"it is int32\[2, 8\]"),
    ],
)
def test_input_that_differs_from_its_buffer_is_refused(inputs, message):
    program = Program({"x": BUFFER}, (LAUNCH,))
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda arrays: ffi.call("unused", program, arrays), inputs)
