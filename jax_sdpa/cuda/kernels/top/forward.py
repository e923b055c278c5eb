"""Plans and launches top/scores.cu and top/select.cu, in rounds that share a bounded scratch."""

import dataclasses

import numpy as np

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import mma_tiles, row_starts, summaries
from jax_sdpa.cuda.kernels.config import KernelConfig
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Struct, divisor
from jax_sdpa.cuda.kernels.shared_memory import Array, SharedMemory, Type
from jax_sdpa.cuda.kernels.sm80 import ctas
from jax_sdpa.cuda.kernels.tiling import Tiling, ceil_div, round_up

SCRATCH_BYTES = 1 << 29
_CTAS = 32  # for each multiprocessor, so that they end together
_LEAST_KEYS = 512  # that a CTA scores, to pay for loading its queries
_BINS = 2048  # as in top/select.cu


@dataclasses.dataclass(frozen=True, kw_only=True)
class TopTiling(Tiling):
    """`block_q` counts a tile's columns: `pack` heads, with padding, for each of its tokens."""

    kernel = "top"
    tokens: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoresConfig(KernelConfig):
    source = "top/scores"
    block_q: int
    block_kv: int
    tokens: int
    pack: int
    group: int
    relu: bool
    wgmma: bool

    def shared_memory(self, job: Job) -> SharedMemory:
        return SharedMemory(
            128 + 3 * 8 * self.block_kv,
            queries=mma_tiles.vectors(job, self.block_q, wgmma=self.wgmma),
            stages=Array(mma_tiles.vectors(job, self.block_kv, wgmma=self.wgmma), 2),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelectConfig(KernelConfig):
    source = "top/select"
    reads_vectors = False
    tokens: int
    block: int

    def shared_memory(self, job: Job) -> SharedMemory:
        return SharedMemory(512, bins=Array(Type("int", 4, 4), _BINS))


def _config(job: Job, tiling: TopTiling) -> ScoresConfig:
    return ScoresConfig(
        **{name: getattr(tiling, name) for name in ("block_q", "block_kv", "tokens", "pack")},
        threads=2 * tiling.block_kv,
        group=job.sizes.group,
        relu=job.problem.top_relu,
        wgmma=tiling.block_kv == 64 and mma_tiles.has_wgmma(job, widens_in_memory=True),
    )


def tilings(job: Job) -> list[TopTiling]:
    """The tilings that fit, the one expected to be fastest first."""
    pack, fitting = round_up(job.sizes.group, 8), []
    for block_kv in (64, 16):
        # With more columns than 128, too few CTAs would fit to hide each other's sums.
        for columns in (128 if pack <= 128 else 256, 64, 32, 16):
            # A token's sums cost registers too.
            if tokens := min(columns // pack, job.sizes.queries, 16):
                block_q = round_up(tokens * pack, 16)
                fitting.append(
                    TopTiling(block_q=block_q, block_kv=block_kv, pack=pack, tokens=tokens)
                )
    return [x for x in dict.fromkeys(fitting) if _config(job, x).fits(job)]


def add(builder: Builder, tiling: TopTiling) -> None:
    job, sizes, tokens = builder.job, builder.job.sizes, tiling.tokens
    tiles_of_a_list = ceil_div(sizes.queries, tokens)
    tiles, width = job.batch_heads * tiles_of_a_list, round_up(sizes.keys, job.problem.top_block)
    rounds = ceil_div(tiles, max(SCRATCH_BYTES // (4 * tokens * width), 1))
    at_once = ceil_div(tiles, rounds)
    span = max(ceil_div(at_once * sizes.keys, _CTAS * job.multiprocessors), _LEAST_KEYS)
    spans = ceil_div(sizes.keys, span)
    members = {
        "ranks": builder.scratch("ranks", (at_once * tokens, width), np.uint32, "rc"),
        "round": builder.repeat(rounds, job.problem.results),
        "rounds": Struct(
            "Rounds",
            {
                "tiles": tiles,
                "at_once": divisor(at_once),
                "tiles_of_a_list": divisor(tiles_of_a_list),
                "span": round_up(ceil_div(sizes.keys, spans), tiling.block_kv),
            },
        ),
    }
    row_starts.add(builder)
    summaries.add(builder)
    ctas.launch(builder, _config(job, tiling), members, at_once * spans)
    # Where rows are few, only more threads can hide the time that loads take.
    blocks, is_few = width // job.problem.top_block, at_once * tokens < 4 * job.multiprocessors
    threads = 1024 if is_few and blocks > 4096 else 256
    select = SelectConfig(threads=threads, tokens=tokens, block=job.problem.top_block)
    ctas.launch(builder, select, members, at_once * tokens)
