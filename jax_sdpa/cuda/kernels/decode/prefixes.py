"""The launch of prefix/forward.cu, which finds and reads shared prefixes on any card."""

import dataclasses
from collections.abc import Callable, Mapping

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.config import KernelConfig
from jax_sdpa.cuda.kernels.decode import sharing
from jax_sdpa.cuda.kernels.decode.config import KeyLoop, SplitTiling
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Value
from jax_sdpa.cuda.kernels.shared_memory import Array, Overlay, SharedMemory, Type

# Adds such a launch, for sequences with at most so many queries. Gives the plan's parameters.
AddPrefixes = Callable[[Builder, int], Mapping[str, Value]]

_RECORD_BYTES = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrefixConfig(KernelConfig):
    source = "prefix/forward"
    loop: KeyLoop
    block_kv: int
    pack: int = 1
    splits_keys: bool = True

    @property
    def name(self) -> str:
        return "prefixes"

    def shared_memory(self, job: Job) -> SharedMemory:
        search = Array(Type("u8", 1, 1), sharing.SEARCH_BYTES)
        both = Overlay({"tiles": self.loop.tiles(job), "search": search})
        return SharedMemory(_RECORD_BYTES, both=both)


def _config(job: Job) -> PrefixConfig:
    """The tallest tile that fits. One that is no larger than the decode kernel's does."""
    has_registers = job.sizes.value_dim <= 128 and not job.has_mods
    widths = (64, 32, 16) if has_registers else (16,) if job.is_wide else (32, 16)
    tilings = (
        SplitTiling(block_q=rows, block_kv=keys, stages=stages, warp_keys=keys, resident_ctas=1)
        for rows in (128, 64, 32, 16)[job.is_wide :]
        for keys in widths
        for stages in (3, 2)
    )
    loops = (KeyLoop.of(job, tiling) for tiling in tilings)
    configs = (PrefixConfig(threads=x.threads, loop=x, block_kv=x.warp_keys) for x in loops)
    return next(config for config in configs if config.fits(job))


def add(builder: Builder, most_queries: int) -> Mapping[str, Value]:
    job = builder.job
    config = _config(job)
    plan = sharing.add_scratch(builder, most_queries, config.loop.block_q, 1)
    members = {**plan, "partials": builder.tensor("prefix_parts")}
    builder.launch(config, members, max_ctas=job.multiprocessors)
    return plan
