"""A small program on a kernel that belongs to the tests."""

import struct
from pathlib import Path

import jax.numpy as jnp

from jax_sdpa.cuda.runtime.program import Buffer, Kernel, Launch, Program

SOURCE = Path(__file__).parent / "kernels" / "probe.cu"


def kernel(name="probe", threads=64, negate=False, source=SOURCE):
    constants = (("Element", "float"), ("kThreads", threads), ("kNegate", negate))
    return Kernel(name, str(source), constants)


def program(shape, addend, target=None, threads=64):
    """target = source + addend."""
    buffers = {
        "source": Buffer(shape, jnp.float32, "rc", is_input=True),
        "target": target or Buffer(shape, jnp.float32, "rc", is_output=True),
    }
    scalars = struct.pack("<f", addend)
    return Program(buffers, (Launch(kernel(), threads, 0, 2, (), tuple(buffers), scalars),))
