"""Plans and launches weights/dense.cu."""

import dataclasses
import math

import jax
import numpy as np

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import row_starts, summaries
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import divisor
from jax_sdpa.cuda.kernels.shared_memory import FLOAT, Array, Overlay, SharedMemory
from jax_sdpa.cuda.kernels.sm80 import ctas
from jax_sdpa.cuda.kernels.tiling import Tiling, ceil_div
from jax_sdpa.cuda.kernels.weights import config

_CTAS = 16  # for each multiprocessor, so that they end together
_LEAST_STEPS = 16  # of a CTA that shares its keys with others


@dataclasses.dataclass(frozen=True, kw_only=True)
class DenseTiling(Tiling):
    """A CTA holds `key_parts` blocks of keys, each with warps of its own."""

    kernel = "weights"
    key_parts: int

    @property
    def threads(self) -> int:
        return 2 * self.block_q * self.key_parts


@dataclasses.dataclass(frozen=True, kw_only=True)
class DenseConfig(config.RowStepsConfig):
    source = "weights/dense"
    key_parts: int
    resident_ctas: int  # that its registers must leave room for

    def shared_memory(self, job: Job) -> SharedMemory:
        sums = Array(FLOAT, self.key_parts * self.block_q * 17)
        return SharedMemory(
            self.record_bytes(self.key_parts),
            stages=Array(self.stage(job), self.key_parts),
            rest=Overlay({"queries": Array(self.queries(job), 2), "sums": sums}),
        )


def _config(job: Job, tiling: DenseTiling) -> DenseConfig:
    fields = config.fields_of(job, tiling)
    is_light = fields["wgmma"] and 8 % tiling.pack == 0 and not job.has_lookups
    resident = (
        3 if is_light and config.widest_block(job) == 128 and job.sizes.head_dim <= 128 else 1
    )
    return DenseConfig(**fields, key_parts=tiling.key_parts, resident_ctas=resident)


def tilings(job: Job) -> list[DenseTiling]:
    """The tilings that fit, the one expected to be fastest first."""
    sizes, widest, fitting = job.sizes, config.widest_block(job), []
    shapes = [(64, widest, 1), (64, 64, 1), (32, 32, 2), (16, 32, 4), (16, 16, 1)]
    queries = ceil_div(sizes.queries, sizes.batch[-1]) if sizes.is_ragged else sizes.queries
    for block_q, block_kv, parts in dict.fromkeys(shapes):
        if block_q >= 2 * max(queries * sizes.group, 16):
            continue
        pack = max(x for x in range(1, block_q + 1) if sizes.group % x == 0)
        if queries >= block_q:  # a thread's two rows are then of one head, and share their sums
            pack = math.gcd(pack, 8)
        tiling = DenseTiling(block_q=block_q, block_kv=block_kv, pack=pack, key_parts=parts)
        if _config(job, tiling).fits(job):
            fitting.append(tiling)
    return fitting


def add(builder: Builder, tiling: DenseTiling) -> None:
    job, sizes = builder.job, builder.job.sizes
    key_tiles = ceil_div(sizes.keys, tiling.block_kv * tiling.key_parts)
    packs = sizes.heads // tiling.pack
    tiles = math.prod(sizes.batch) * packs * key_tiles
    steps = ceil_div(sizes.queries, tiling.block_q // tiling.pack)
    splits = max(min(_CTAS * job.multiprocessors // tiles, steps // _LEAST_STEPS), 1)
    if job.problem.weights == "all":
        name = config.add_all_weights(builder)
    else:
        name = "key_weights"
        builder.output(name, (splits, sizes.keys, sizes.heads), np.float32, "crh")
        builder.finish_with(name, _summed)
    row_starts.add(builder)
    summaries.add(builder)
    members = {
        "weights": builder.tensor(name),
        "splits": divisor(splits),
        "packs": divisor(packs),
        "key_tiles": divisor(key_tiles),
    }
    ctas.launch(builder, _config(job, tiling), members, tiles * splits)


def _summed(splits: jax.Array) -> jax.Array:
    return splits.sum(-3)
