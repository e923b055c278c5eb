"""Writes a Program as the bytes that csrc/ffi/program.h reads.

Numbers are little-endian 64-bit words; byte strings and lists start with their length. Shapes are
left out: the launcher takes them from the arrays that it is given.
"""

import hashlib
import itertools
import struct
from collections.abc import Iterable, Mapping

import numpy as np

from jax_sdpa.core.cards import Target
from jax_sdpa.cuda.runtime.program import Buffer, Kernel, Launch, Program, TensorMap

_VERSION = 1
_NONE = -1
_ROLES = "0123rhc"
_MAX_BOX = 256


def operand_names(program: Program) -> list[str]:
    """The buffers that the call takes, in order."""
    return [name for name, buffer in program.buffers.items() if buffer.is_input]


def result_names(program: Program) -> list[str]:
    """The buffers that the call returns, in order."""
    return [name for name, buffer in program.buffers.items() if buffer.is_output]


def kernels(program: Program) -> list[Kernel]:
    """The distinct kernels, in the order in which the description numbers them."""
    return list(dict.fromkeys(launch.kernel for launch in program.launches))


def encode_program(program: Program) -> bytes:
    """The description of the program's buffers and launches."""
    buffers = (_buffer(program, name) for name in program.buffers)
    launches = (_launch(program, launch) for launch in program.launches)
    return _words(_VERSION) + _list(buffers) + _list(launches)


def encode_kernels(cubins: Mapping[Kernel, bytes]) -> bytes:
    """The compiled kernels. The launcher knows a cubin by its digest, and loads it once."""
    return _list(
        _bytes(hashlib.sha256(cubin).digest()) + _bytes(kernel.name.encode()) + _bytes(cubin)
        for kernel, cubin in cubins.items()
    )


def encode_card(target: Target) -> str:
    """What the launcher's errors call the card, where its capability is not the running one's."""
    return "{} (compute capability {}.{})".format(target.name, *target.capability)


def _buffer(program: Program, name: str) -> bytes:
    buffer = program.buffers[name]
    _check_buffer(name, buffer)
    names = result_names(program) if buffer.is_output else operand_names(program)
    axes = zip(buffer.axes, buffer.start or (0,) * len(buffer.shape), strict=True)
    return _words(buffer.is_output, names.index(name), np.dtype(buffer.dtype).itemsize) + _list(
        _words(_ROLES.index(role), start) for role, start in axes
    )


def _check_buffer(name: str, buffer: Buffer) -> None:
    if not (buffer.is_input or buffer.is_output):
        raise ValueError(f"buffer {name} is neither an input nor an output")
    if len(buffer.axes) != len(buffer.shape) or not set(buffer.axes) <= set(_ROLES):
        raise ValueError(
            f"buffer {name} has shape {buffer.shape} and axes {buffer.axes!r}: expected one of "
            f"{_ROLES!r} for each axis"
        )
    merged = [role for role, _ in itertools.groupby(buffer.axes)]
    if len(merged) != len(set(merged)):
        raise ValueError(f"buffer {name} has axes {buffer.axes!r}: equal letters must be adjacent")


def _launch(program: Program, launch: Launch) -> bytes:
    return (
        _words(
            kernels(program).index(launch.kernel),
            launch.threads,
            launch.shared_bytes,
            launch.ctas_per_multiprocessor,
            _NONE if launch.max_ctas is None else min(launch.max_ctas, 2**31 - 1),
        )
        + _list(_map(program, tensor_map) for tensor_map in launch.maps)
        + _list(_words(_index(program, name)) for name in launch.tensors)
        + _bytes(launch.scalars)
    )


def _map(program: Program, tensor_map: TensorMap | None) -> bytes:
    if tensor_map is None:
        return _words(_NONE, 0, 0)
    index = _index(program, tensor_map.buffer)
    box = tensor_map.box_rows, tensor_map.box_heads
    if not all(1 <= side <= _MAX_BOX for side in box):
        raise ValueError(f"{tensor_map} needs a box whose sides are from 1 to {_MAX_BOX}")
    if np.dtype(program.buffers[tensor_map.buffer].dtype).itemsize > 4:
        raise ValueError(f"{tensor_map} needs elements of 1, 2 or 4 bytes")
    return _words(index, *box)


def _index(program: Program, name: str | None) -> int:
    if name is None:
        return _NONE
    if name not in program.buffers:
        raise ValueError(f"a launch uses {name}, which is not one of {list(program.buffers)}")
    return list(program.buffers).index(name)


def _words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)


def _bytes(data: bytes) -> bytes:
    return _words(len(data)) + data


def _list(items: Iterable[bytes]) -> bytes:
    parts = list(items)
    return _words(len(parts)) + b"".join(parts)
