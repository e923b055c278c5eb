"""The launches that come before a ragged call's forward kernel.

common/work_list.cu plans the step on the device. The decode kernel then takes the sequences that
have few rows, and the family's forward kernel takes the others from the list. On Hopper it may
take them all.
"""

import dataclasses

import numpy as np

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import splits, summaries
from jax_sdpa.cuda.kernels.config import KernelConfig
from jax_sdpa.cuda.kernels.decode import launch as decode_launch
from jax_sdpa.cuda.kernels.decode import prefixes, sharing
from jax_sdpa.cuda.kernels.decode import tilings as decode_tilings
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Struct, divisor
from jax_sdpa.cuda.kernels.shared_memory import Array, SharedMemory, Type
from jax_sdpa.cuda.kernels.tiling import Tiling, ceil_div

_LISTS = 12  # as in common/work_list.h
_PADDING_BYTES = 1 << 17  # of the output, for each CTA that clears rows


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkListConfig(KernelConfig):
    source = "common/work_list"
    features = ("query_starts", "page_table", "band")
    threads: int = 256
    used_rows: int
    block_kv: int
    may_mix: bool  # whether the forward kernel may take the short sequences too
    may_share: bool  # whether it takes the first look for shared prefixes

    def shared_memory(self, job: Job) -> SharedMemory:
        estimate = Type("Estimate", 16, 4, "common/work_list.h")
        return SharedMemory(
            512,
            estimates=Array(estimate, self.threads),
            pages=Array(sharing.NUMBER_TABLE, self.may_share),
        )


def most_entries(job: Job, tiling: Tiling, used_rows: int) -> int:
    """The most entries that the WorkList can get, for tiles with so many rows."""
    sizes = job.sizes
    tiles = sizes.queries * tiling.pack // used_rows + min(sizes.batch[-1], sizes.queries)
    return tiles + splits.ragged_parts(job, tiling)


def _reads_at_full_speed(job: Job, tiling: Tiling) -> bool:
    """Whether the forward kernel's tiles take less time for a key than memory does."""
    is_plain = not (job.widens_keys or job.is_wide or job.has_mods or job.has_lookups)
    return tiling.kernel == "sm90" and is_plain and (job.page_size or 0) % 16 == 0


def add_prelude(
    builder: Builder,
    tiling: Tiling,
    used_rows: int,
    resident_ctas: int = 1,
    add_prefixes: prefixes.AddPrefixes = prefixes.add,
) -> None:
    """Adds them, if the call is ragged. `tiling` is the forward kernel's."""
    job, sizes = builder.job, builder.job.sizes
    if not job.has_work_list:
        return
    short = decode_tilings.ragged_tilings(job) if job.may_split else []
    entries = ceil_div(_LISTS + 3, 4) + _LISTS * most_entries(job, tiling, used_rows)
    builder.scratch("work_list", (entries, 4), np.int32, "rc")
    builder.scratch("row_starts", (sizes.batch[-1] + 1,), np.int32, "c")
    out_bytes = sizes.queries * sizes.heads * sizes.value_dim * job.dtype.itemsize
    few_queries = short[-1].block_q // short[-1].pack if short else 0
    may_mix = bool(short) and _reads_at_full_speed(job, tiling)
    may_share = bool(short) and sharing.may_pay(job)
    first_look = (
        {"first_look": Struct("FirstLook", sharing.first_look(job, few_queries))}
        if may_share
        else {}
    )
    builder.launch(
        WorkListConfig(
            used_rows=used_rows, block_kv=tiling.block_kv, may_mix=may_mix, may_share=may_share
        ),
        {
            **first_look,
            "pack": divisor(tiling.pack),
            "few_queries": few_queries,
            "most_parts": splits.ragged_parts(job, tiling),
            # Of the card, for one entry of the list.
            "share": sizes.heads // tiling.pack / (job.multiprocessors * resident_ctas),
        },
        ctas_per_multiprocessor=2,
        max_ctas=1 + min(ceil_div(out_bytes, _PADDING_BYTES), job.multiprocessors),
    )
    if short:
        summaries.add(builder)
        decode_launch.add_all(builder, short, add_prefixes)
