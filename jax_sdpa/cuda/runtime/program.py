"""What one FFI call does: its buffers and its kernel launches, as plain data."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One compiled variant of a source file.

    The source is compiled after a prelude that includes ptx/types.h, defines `KERNEL_NAME` and
    declares the constants in the global namespace: a bool or an int as `constexpr`, a str as a
    `using` alias of the type it names. `generated` follows them.
    """

    name: str  # a C identifier; profiles show it
    source: str  # relative to csrc/kernels
    constants: tuple[tuple[str, bool | int | str], ...]
    generated: str = ""  # C++, such as the declaration of its Params
    fuses_multiply_adds: bool = True  # beyond those that the source spells out
    config: Any = dataclasses.field(default=None, compare=False)  # what `generated` was made from


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An operand, result or scratch array, and how a kernel sees it.

    A kernel sees every array as a `Tensor` (common/tensor.h) with batch, row, head and column
    axes. `axes` has a letter for each axis of `shape`, which is in memory order:

      0 to 3   that batch axis
      r, h, c  the row, head or column axis

    Neighbouring axes with the same letter merge. An axis that is absent or has size 1 gets
    stride 0, so it broadcasts.
    """

    shape: tuple[int, ...]
    dtype: Any
    axes: str
    start: tuple[int, ...] | None = None  # where the kernel's index 0 lies, for each axis
    is_input: bool = False
    is_output: bool = False  # an input that is also an output is updated in place
    may_be_slice: bool = False  # whether XLA may hand over a part of a larger array as this input


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor of a buffer, indexed by (column, head, row, flat batch index).

    The flat index runs over the buffer's own batch axes, which lead in memory. Boxes are 128 bytes
    wide, land with 128-byte swizzle, and read zeros outside the buffer.
    """

    buffer: str
    box_rows: int
    box_heads: int = 1


@dataclasses.dataclass(frozen=True)
class Launch:
    """One kernel launch. Its one argument is maps, then tensors, then scalars, end to end.

    The grid is one-dimensional: `ctas_per_multiprocessor` for each of the card's, up to
    `max_ctas`.
    """

    kernel: Kernel
    threads: int
    shared_bytes: int
    ctas_per_multiprocessor: int
    maps: tuple[TensorMap | None, ...]  # None leaves a record of zeros
    tensors: tuple[str | None, ...]
    scalars: bytes
    max_ctas: int | None = None


@dataclasses.dataclass(frozen=True)
class Program:
    """Launches that run in order on one stream. Outputs start uninitialised."""

    buffers: Mapping[str, Buffer]
    launches: tuple[Launch, ...]
