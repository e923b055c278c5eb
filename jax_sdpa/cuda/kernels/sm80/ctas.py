"""What the kernels in csrc/kernels/sm80 have in common: a CTA's resources, and its launch."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jax_sdpa.core.entry import Unsupported
from jax_sdpa.cuda.kernels import registers
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import gradients, mma_tiles
from jax_sdpa.cuda.kernels.config import KernelConfig
from jax_sdpa.cuda.kernels.job import MAX_PITCH, Job
from jax_sdpa.cuda.kernels.params import Value
from jax_sdpa.cuda.kernels.shared_memory import Member, Type
from jax_sdpa.cuda.kernels.tiling import Tiling, round_up

SIZES = (128, 64, 32, 16)  # of a block, in queries or keys
RECORD_BYTES = 256  # what describes a CTA's tile

_RESERVED_BYTES = 1024  # of shared memory, by the driver for each CTA
_CACHED_BYTES = 16 << 20  # of L2, for the key heads of a section
_MOST_FOR_A_MULTIPROCESSOR = (1 << 20) - 1  # CTAs, by the launcher's limit


@dataclasses.dataclass(frozen=True, kw_only=True)
class WarpTiling(Tiling):
    kernel = "sm80"
    threads: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class WarpConfig(KernelConfig):
    block_q: int
    block_kv: int

    def bias_tile(self, job: Job) -> Type:
        bias = job.operands.bias
        dtype = np.dtype(np.float32 if bias is None else bias.dtype)
        return mma_tiles.tile("BiasElement", dtype, self.block_q, self.block_kv)

    def derivative_tiles(self, job: Job) -> dict[str, Member]:
        """What sm80/derivatives.h takes for a block of scores."""

        def vectors(rows: int, columns: int) -> Type:
            return mma_tiles.tile("QElement", job.dtype, rows, columns, _unit(columns))

        dim, value_dim, rows = job.sizes.head_dim, job.sizes.value_dim, self.block_q
        return {
            "keys": vectors(self.block_kv, dim),
            "values": vectors(self.block_kv, value_dim),
            "queries": vectors(rows, dim),
            "d_out": vectors(rows, value_dim),
            "stats": Type(
                f"BlockStats<{rows}>", 4 * gradients.STATS * rows, 16, "common/gradients.h"
            ),
        }


def accumulators(job: Job) -> int:
    """How many of a thread's 255 registers results may take."""
    addresses = registers.cost(job, stages_bias=has_aligned_bias(job)).addresses
    most = 192 - max(addresses, 2 * registers.STEP * job.widens_keys)
    if job.problem.full_precision:  # low parts take more, but the smallest tile must still fit
        smallest = mma_tiles.OutputColumns.of(job).own_columns // 2 + registers.STEP
        most = min(most, max(most - 3 * registers.STEP, smallest))
    return most


def is_busy(job: Job, config: WarpConfig) -> bool:
    """Whether a multiprocessor holds two warps for each tensor core, so that one can feed it."""
    shared_bytes = config.shared_bytes(job)
    resident = (job.target.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)
    return resident * config.threads >= 256


def has_aligned_bias(job: Job) -> bool:
    """Whether there is a bias whose rows can be copied 16 bytes at a time."""
    bias = job.operands.bias
    pitch = 0 if bias is None else bias.shape[-1] * bias.dtype.itemsize
    return 0 < pitch < MAX_PITCH and pitch % 16 == 0


def _unit(columns: int) -> int:
    """Wide rows are padded until two warps can share them."""
    return 32 if columns > 128 else 16


def padded_width(columns: int) -> int:
    """Of a vector in `derivative_tiles`."""
    return round_up(columns, _unit(columns))


def vector_width(job: Job) -> int:
    """The padded columns of a key and its value."""
    return padded_width(job.sizes.head_dim) + padded_width(job.sizes.value_dim)


def section_width(head_bytes: int) -> int:
    """See Order (common/scheduler.h): as many key heads as stay in L2."""
    return min(max(_CACHED_BYTES // head_bytes, 1), 256)


def launch(
    builder: Builder,
    config: KernelConfig,
    members: Mapping[str, Value],
    tiles: int,
    mask_bits: str = "mask_bits",
) -> None:
    """Adds a launch with a CTA for each tile."""
    if tiles > _MOST_FOR_A_MULTIPROCESSOR * builder.job.target.multiprocessors:
        raise Unsupported(f"the call has {tiles} tiles, which is more than one launch can take")
    builder.launch(
        config,
        members,
        ctas_per_multiprocessor=_MOST_FOR_A_MULTIPROCESSOR,
        max_ctas=tiles,
        mask_bits=mask_bits,
    )
