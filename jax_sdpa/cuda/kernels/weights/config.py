"""What the kernels in csrc/kernels/weights have in common."""

import dataclasses
from typing import Any

import numpy as np

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import mma_tiles
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.shared_memory import Array, Struct, Type
from jax_sdpa.cuda.kernels.sm80 import ctas


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightsConfig(ctas.WarpConfig):
    """Each warp has 16 rows."""

    pack: int
    wgmma: bool
    wants_lists: bool
    wants_all: bool
    wants_keys: bool
    latent: bool = True  # a stage has no values to load

    def queries(self, job: Job) -> Type:
        return mma_tiles.vectors(job, self.block_q, wgmma=self.wgmma)

    def stage(self, job: Job) -> Struct:
        whole = mma_tiles.stage(job, self.block_kv, wgmma=self.wgmma)
        keys = whole.members["keys"]
        assert isinstance(keys, Type)
        return Struct(whole.name, {**whole.members, "values": Array(keys, 0)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowStepsConfig(WeightsConfig):
    """Of a kernel that has one more warp, to load its rows (weights/row_steps.h)."""

    @property
    def launched_threads(self) -> int:
        return self.threads + 32

    def record_bytes(self, key_parts: int) -> int:
        return 192 + 8 * key_parts * self.block_kv + 2 * 28 * self.block_q


def fields_of(job: Job, tiling: Any) -> dict[str, Any]:
    return {
        **{name: getattr(tiling, name) for name in ("threads", "block_q", "block_kv", "pack")},
        "wgmma": tiling.block_q % 64 == 0 and mma_tiles.has_wgmma(job),
        "wants_lists": job.problem.weights == "selection",
        "wants_all": job.problem.weights == "all",
        "wants_keys": job.problem.weights == "keys",
    }


def widest_block(job: Job) -> int:
    """The keys that a warp can hold the scores of."""
    return 128 if ctas.accumulators(job) >= 192 and not job.has_mods else 64


def add_all_weights(builder: Builder) -> str:
    """Adds the result of "all", of which the kernels write what is visible, and names it."""
    sizes = builder.job.sizes
    shape = (sizes.heads, sizes.queries, sizes.keys)
    builder.zeros("all_weights", shape, np.float32, "hrc", sizes.result_batch)
    return "all_weights"
