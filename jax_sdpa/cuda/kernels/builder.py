"""Builds the Program of one pass: its buffers, and its launches."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_sdpa.core import residuals
from jax_sdpa.core.entry import Unsupported
from jax_sdpa.core.operands import SPECS, Shaped, present
from jax_sdpa.core.problem import result_dtype
from jax_sdpa.cuda.kernels import call, mods, params
from jax_sdpa.cuda.kernels.config import KernelConfig
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Struct, Tensor, Value
from jax_sdpa.cuda.runtime.program import Buffer, Kernel, Launch, Program

# Which of a Tensor's axes each of the operand table's is. Pages take the last batch axis.
_ROLES = {"T": "r", "S": "r", "N": "h", "K": "h", "H": "c", "V": "c", "-": "c", "P": "3"}


def batch_letters(job: Job) -> str:
    """The kernel's batch axis for each of the call's. Leading ones merge if there are too many."""
    rank, limit = len(job.sizes.batch), call.batch_axes(job)
    return "0" * max(rank - limit, 0) + "0123"[: min(rank, limit)]


def letters_of(job: Job, name: str) -> str:
    """The `Buffer.axes` of an operand or result."""
    axes = job.problem.axes(name, job.operands)
    roles: dict[Any, str] = dict(enumerate(batch_letters(job)))
    roles |= {**_ROLES, "S": "c" if "T" in axes else "r"}
    letters = "".join(roles[axis] for axis in axes)
    merged = letters.count("0")
    is_window = name == "residual" and job.problem.residual_start is not None
    if merged > 1 and ("0" * merged not in letters or is_window):
        raise Unsupported(
            f"with more than {call.MAX_BATCH_AXES} batch axes the kernels need a residual_layout "
            "that starts with B, and no residual_out"
        )
    return letters


class Builder:
    """Collects buffers and launches. The job's operands are buffers from the start."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.buffers: dict[str, Buffer] = {}
        self.inputs: dict[str, Shaped] = {}
        self.stats_block = 0  # the block of queries for which prepare.cu lays out the row stats
        self.rounds = 1
        self.launches: list[Launch] = []
        self._finishers: dict[str, Callable[[jax.Array], jax.Array]] = {}
        for name, array in present(job.operands):
            if not SPECS[name].layout:
                self.input(name, array)
        if columns := job.problem.value_columns:
            self.input("value", job.operands.key)
            start = (*[0] * (job.operands.key.ndim - 1), columns[0])
            self.buffers["value"] = dataclasses.replace(self.buffers["value"], start=start)

    def input(self, name: str, array: Shaped, like: str | None = None) -> None:
        """Adds an array with the axes of a row of the operand table, by default its namesake."""
        like = like or name
        start = residuals.corner(self.job.problem, len(array.shape), like)
        # Copying a layer of a stacked cache would take longer than attending to it.
        may_be_slice = name in ("key", "value")
        letters = letters_of(self.job, like)
        self.buffers[name] = Buffer(
            array.shape, array.dtype, letters, start, is_input=True, may_be_slice=may_be_slice
        )
        self.inputs[name] = array

    def table(self, name: str, array: jax.Array) -> Tensor:
        """Adds an input of one axis, which JAX has worked out for the kernels."""
        self.buffers[name] = Buffer(array.shape, array.dtype, "c", is_input=True)
        self.inputs[name] = array
        return Tensor(name)

    def result(self, name: str, like: str | None = None) -> None:
        """Adds an output of a row of the operand table. An input of that name is updated."""
        job, like = self.job, like or name
        if name in self.inputs:
            self.buffers[name] = dataclasses.replace(self.buffers[name], is_output=True)
            return
        shape, dtype = job.problem.result_shape(like, job.operands), result_dtype(like, job.dtype)
        self.buffers[name] = Buffer(shape, dtype, letters_of(job, like), is_output=True)

    def output(
        self,
        name: str,
        shape: Sequence[int],
        dtype: Any,
        axes: str,
        batch: Sequence[int] | None = None,
    ) -> None:
        """Adds any other output. `shape` and `axes` follow the batch axes."""
        full = (*(self.job.sizes.batch if batch is None else batch), *shape)
        letters = batch_letters(self.job) + axes
        self.buffers[name] = Buffer(full, np.dtype(dtype), letters, is_output=True)

    def zeros(
        self,
        name: str,
        shape: Sequence[int],
        dtype: Any,
        axes: str,
        batch: Sequence[int] | None = None,
    ) -> None:
        """Like `output`, for an array that XLA clears first."""
        self.output(name, shape, dtype, axes, batch)
        self.buffers[name] = dataclasses.replace(self.buffers[name], is_input=True)

    def scratch(self, name: str, shape: Sequence[int], dtype: Any, axes: str) -> Tensor:
        """Adds a scratch array that has no batch axes."""
        self.buffers[name] = Buffer(tuple(shape), np.dtype(dtype), axes, is_output=True)
        return Tensor(name)

    def repeat(self, rounds: int, results: Sequence[str]) -> Tensor:
        """Runs all launches so many times, each of which writes a part of these results.

        Gives the tensor that holds the round's number. With one round it has no data.
        """
        if rounds == 1:
            return Tensor(None)
        self.rounds = rounds
        for name in results:
            self.buffers[name] = dataclasses.replace(self.buffers[name], is_input=True)
        return self.table("round", jax.numpy.zeros(1, np.int32))

    def tile_queue(self) -> Tensor:
        """Adds the scratch of a TileQueue (common/tile_queue.h)."""
        return self.scratch("tile_queue", (2,), np.uint32, "c")

    def finish_with(self, name: str, function: Callable[[jax.Array], jax.Array]) -> None:
        """Says what turns an output, such as one in parts, into the pass's result."""
        self._finishers[name] = function

    def finish(self, name: str, outputs: Mapping[str, jax.Array]) -> jax.Array:
        return self._finishers.get(name, lambda x: x)(outputs[name])

    def tensor(self, name: str) -> Tensor:
        """The record of a buffer, which has no data if this call needs no such buffer."""
        return Tensor(name if name in self.buffers else None)

    def launch(
        self,
        config: KernelConfig,
        members: Mapping[str, Value],
        *,
        ctas_per_multiprocessor: int = 1,
        max_ctas: int | None = None,
        mask_bits: str = "mask_bits",
    ) -> None:
        """Adds a launch whose Params have `members`, and `call`."""
        job, features = self.job, config.features
        constants = call.constants(job, features, config.reads_vectors)
        title = f"jax_sdpa_{config.name}"
        if config.reads_vectors:
            dims = dict.fromkeys(str(x) for x in (job.sizes.head_dim, job.sizes.value_dim))
            title += f"_{constants['QElement']}_d{'_'.join(dims)}"
        shared = call.struct(job, features, self.tensor, mask_bits)
        layout = params.lay_out(Struct("Params", {"call": shared, **members}))
        functions = mods.source(job.problem) if features is None else ""
        kernel = Kernel(
            title,
            f"{config.source}.cu",
            tuple(constants.items()),
            layout.source + functions + config.declaration(job),
            # Which multiplies and adds are fused would differ from one variant to the next.
            fuses_multiply_adds=not constants["kBatchInvariant"],
            config=config,
        )
        self.launches.append(
            Launch(
                kernel,
                config.launched_threads,
                config.shared_bytes(job),
                ctas_per_multiprocessor,
                tuple(layout.maps),
                tuple(layout.tensors),
                layout.scalars,
                max_ctas,
            )
        )

    def program(self) -> Program:
        return Program(dict(self.buffers), tuple(self.launches))

    def scratch_bytes(self, results: Collection[str]) -> int:
        """The size of all outputs but `results`."""
        return sum(
            math.prod(buffer.shape) * buffer.dtype.itemsize
            for name, buffer in self.buffers.items()
            if buffer.is_output and name not in results
        )
