"""Builds the Program of one pass: its buffers, and the `Call` of common/call.h for each launch."""

import dataclasses
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_sdpa.core.problem import Shaped
from jax_sdpa.cuda.kernels.tiling import Job, Unsupported, ceil_div
from jax_sdpa.cuda.runtime.program import Buffer, Kernel, Launch, Program, TensorMap

MAX_BATCH_AXES = 4
ELEMENT_TYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "float"}

# The tensors of `Call`, in order.
_CALL_TENSORS = (
    *("query", "key", "value", "out", "lse", "lse_error", "bias"),
    *("scale", "query_offset", "query_lengths", "key_lengths"),
    *("query_segments", "key_segments", "sinks", "dropout_seeds", "page_table", "band"),
    *("query_summary", "key_summary", "mask_summary", "mask_bits"),
)

# Each operand's axes after the batch.
_OPERAND_AXES = {
    **dict.fromkeys(("query", "key", "value"), "rhc"),
    **dict.fromkeys(("bias", "mask"), "hrc"),
    **dict.fromkeys(("scale", "query_offset", "query_lengths", "key_lengths"), ""),
    **dict.fromkeys(("query_segments", "key_segments", "page_table"), "r"),
    "sinks": "h",
    "band": "c",
    "dropout_seeds": "hc",
}

_NO_BOUND = 1 << 40  # past any position, whatever int32 offset is added

Constants = Mapping[str, bool | int | str]


def batch_letters(job: Job) -> str:
    """The kernel's batch axis for each of the call's. Leading ones merge if there are too many."""
    rank = len(job.sizes.batch)
    limit = _batch_axes(job)
    return "0" * max(rank - limit, 0) + "0123"[: min(rank, limit)]


def _batch_axes(job: Job) -> int:
    if len(job.sizes.batch) <= 1:
        return 1
    return MAX_BATCH_AXES - (job.operands.page_table is not None)  # pages take the last


def residual_letters(job: Job) -> str:
    """The axes of the residual, in memory order."""
    logical = batch_letters(job) + "rh"
    letters = "".join(logical[axis] for axis in job.problem.residual_axes(len(job.sizes.batch)))
    merged = letters.count("0")
    if merged > 1 and ("0" * merged not in letters or job.operands.residual_out is not None):
        raise Unsupported(
            f"with more than {MAX_BATCH_AXES} batch axes the kernels need a residual_layout that "
            "starts with B, and no residual_out"
        )
    return letters


def divisors(*values: int) -> Iterator[int]:
    """The fields of a `Divisor` (common/divisor.h) for each value, as int32s."""
    for value in values:
        shift = (value - 1).bit_length()
        yield from (value, ceil_div(1 << (31 + shift), value) - (1 << 32), shift)


class Builder:
    """Collects buffers and launches. The job's operands are buffers from the start."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.batch = job.sizes.batch
        self.buffers: dict[str, Buffer] = {}
        self.inputs: dict[str, Shaped] = {}
        self._letters = batch_letters(job)
        self._launches: list[Launch] = []
        for name, axes in _OPERAND_AXES.items():
            if (array := getattr(job.operands, name)) is not None:
                paged = name in ("key", "value") and job.operands.page_table is not None
                self.input(name, array, "3" + axes if paged else axes)

    def input(self, name: str, array: Shaped, axes: str) -> None:
        """Adds an array that has the batch axes and then `axes`."""
        # Copying a layer of a stacked cache would take longer than attending to it.
        may_be_slice = name in ("key", "value")
        self.buffers[name] = Buffer(
            array.shape, array.dtype, self._letters + axes, is_input=True, may_be_slice=may_be_slice
        )
        self.inputs[name] = array

    def output(
        self,
        name: str,
        shape: Sequence[int],
        dtype: Any,
        axes: str,
        batch: Sequence[int] | None = None,
    ) -> None:
        """Adds a result or scratch array. `shape` and `axes` follow the batch axes."""
        full = (*(self.batch if batch is None else batch), *shape)
        self.buffers[name] = Buffer(full, np.dtype(dtype), self._letters + axes, is_output=True)

    def zeros(self, name: str, shape: Sequence[int], dtype: Any, axes: str) -> None:
        """Like `output`, for an array that XLA clears first."""
        self.output(name, shape, dtype, axes)
        self.buffers[name] = dataclasses.replace(self.buffers[name], is_input=True)

    def residual(self, name: str, array: Shaped | None, *, is_output: bool) -> None:
        """Adds an array in the residual's layout. With no `array`, a new one that just fits."""
        job, start = self.job, None
        if array is None:
            logical = (*self.batch, job.sizes.queries, job.sizes.heads)
            shape = tuple(logical[axis] for axis in job.problem.residual_axes(len(self.batch)))
        else:
            shape = array.shape
            self.inputs[name] = array
            if job.problem.residual_start is not None:
                start = (0,) * job.problem.mapped_axes + job.problem.residual_start
        self.buffers[name] = Buffer(
            shape, np.dtype(np.float32), residual_letters(job), start, array is not None, is_output
        )

    def scratch(self, name: str, shape: Sequence[int], dtype: Any, axes: str) -> None:
        """Adds a scratch array that has no batch axes."""
        self.buffers[name] = Buffer(tuple(shape), np.dtype(dtype), axes, is_output=True)

    def tile_queue(self, name: str = "tile_queue") -> str:
        """Adds the scratch of a TileQueue (common/scheduler.h), and gives its name."""
        self.scratch(name, (4,), np.uint32, "c")
        return name

    def launch(
        self,
        name: str,
        source: str,
        constants: Constants,
        *,
        threads: int,
        shared_bytes: int = 0,
        blocks_per_multiprocessor: int = 1,
        max_blocks: int | None = None,
        maps: Sequence[TensorMap | None] = (),
        tensors: Sequence[str] = (),
        stand_ins: Mapping[str, str] | None = None,
        scalars: Sequence[int] = (),
    ) -> None:
        """Adds a launch whose Params are `maps`, `tensors`, a `Call`, and `scalars` as ints.

        A tensor whose buffer was never added has no data, and `stand_ins` gives a tensor another
        buffer than that of its name. The kernel also gets the constants that call.h lists, which
        `constants` may override, and `kThreads`.
        """
        merged = {**self._constants(), "kThreads": threads, **constants}
        title = f"jax_sdpa_{name}"
        if merged["kHeadDim"]:
            dims = dict.fromkeys(str(merged[dim]) for dim in ("kHeadDim", "kValueDim"))
            title += f"_{merged['Element']}_d{'_'.join(dims)}"
        names = [(stand_ins or {}).get(x, x) for x in (*tensors, *_CALL_TENSORS)]
        self._launches.append(
            Launch(
                Kernel(title, source, tuple(merged.items())),
                threads,
                shared_bytes,
                blocks_per_multiprocessor,
                tuple(maps),
                tuple(x if x in self.buffers else None for x in names),
                self._scalars() + struct.pack(f"<{len(scalars)}i", *scalars),
                max_blocks,
            )
        )

    def program(self) -> Program:
        return Program(dict(self.buffers), tuple(self._launches))

    def scratch_bytes(self, results: Sequence[str]) -> int:
        """The size of all outputs but `results`."""
        return sum(
            math.prod(buffer.shape) * buffer.dtype.itemsize
            for name, buffer in self.buffers.items()
            if buffer.is_output and name not in results
        )

    def _constants(self) -> dict[str, bool | int | str]:
        problem, operands, sizes = self.job.problem, self.job.operands, self.job.sizes
        bias_dtype = np.float32 if operands.bias is None else operands.bias.dtype
        return {
            "Element": ELEMENT_TYPES[self.job.dtype.name],
            "BiasElement": ELEMENT_TYPES[jnp.dtype(bias_dtype).name],
            "kHeadDim": sizes.head_dim,
            "kValueDim": sizes.value_dim,
            "kBatchAxes": _batch_axes(self.job),
            "kSegments": operands.query_segments is not None,
            "kMask": operands.mask is not None,
            "kBias": operands.bias is not None,
            "kSoftCap": problem.soft_cap is not None,
            # Only a known positive scale commutes with a row's maximum.
            "kScaleFirst": problem.scale is None or not 1e-20 < problem.scale < 1e20,
            "kDropout": problem.dropout_rate > 0,
            "kBand": operands.band is not None,
            "kPaged": operands.page_table is not None,
        }

    def _scalars(self) -> bytes:
        problem = self.job.problem
        left, right = problem.window_left, problem.window_right
        low = -_NO_BOUND if left is None else problem.query_offset - left
        high = _NO_BOUND if right is None else problem.query_offset + right
        rate = problem.dropout_rate
        return struct.pack(
            "<2q3fI",
            *(max(-_NO_BOUND, min(bound, _NO_BOUND)) for bound in (low, high)),
            np.float32(problem.scale or 0.0),
            np.float32(problem.soft_cap or 0.0),
            1 / (1 - rate) if rate < 1 else 0.0,
            min(round(rate * 2**32), 2**32 - 1),
        )
