"""The launch of common/widen.cu, before a Hopper forward kernel that has eight-bit keys."""

import dataclasses
import math

import numpy as np

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.config import KernelConfig
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Map, Value, divisor
from jax_sdpa.cuda.kernels.tiling import Tiling, ceil_div, round_up
from jax_sdpa.cuda.runtime.program import TensorMap

MOST_SCRATCH_BYTES = 512 << 20
_LEAST_TILES = 2  # that read a key, beyond which widening it ahead is faster


@dataclasses.dataclass(frozen=True, kw_only=True)
class WidenConfig(KernelConfig):
    source = "common/widen"
    features = ("page_table", "query_starts", "band", "key_scale", "value_scale")
    threads: int = 256
    block_kv: int
    with_values: bool


def _least_queries(job: Job, tiling: Tiling) -> int:
    return _LEAST_TILES * tiling.block_q // job.sizes.group + 1


def may_pay(job: Job, tiling: Tiling) -> bool:
    """Whether a sequence may have so many queries that see each key."""
    if not job.widens_keys or job.operands.selection is not None:
        return False
    # A ragged step that has no room for one beside a query of each other sequence is for decoding.
    queries = job.sizes.queries - (job.sizes.batch[-1] - 1 if job.sizes.is_ragged else 0)
    return min(queries, job.band_width or math.inf) >= _least_queries(job, tiling)


def add(builder: Builder, tiling: Tiling, with_values: bool) -> dict[str, Value]:
    """Adds it, and gives the parameters with which sm90/block_loader.h reads the scratch."""
    job, sizes, width = builder.job, builder.job.sizes, tiling.block_kv
    least = _least_queries(job, tiling)
    sequences = math.prod(sizes.batch)
    if sizes.is_ragged:
        sequences = min(sequences, sizes.queries // least)
    each = min(round_up(sizes.keys, width), round_up(job.keys_seen(sizes.queries), width) + width)
    dims = {"keys": sizes.head_dim, **({"values": sizes.value_dim} if with_values else {})}
    row_bytes = sizes.key_heads * sum(dims.values()) * job.dtype.itemsize
    rows = min(sequences * each, max(MOST_SCRATCH_BYTES // row_bytes // width, 1) * width)
    for name, dim in dims.items():
        builder.scratch(f"widened_{name}", (rows, sizes.key_heads, dim), job.dtype, "rhc")
    builder.output("widened_rows", (), np.int32, "")
    starts = {"widened_rows": builder.tensor("widened_rows")}
    scratch = {name: builder.tensor(f"widened_{name}") for name in ("keys", "values")}
    builder.launch(
        WidenConfig(block_kv=width, with_values=with_values),
        {**starts, **scratch, "least_queries": least, "key_heads": divisor(sizes.key_heads)},
        ctas_per_multiprocessor=4,
        max_ctas=ceil_div(rows * len(dims), 64),
    )
    maps = (Map(TensorMap(x.buffer, width) if x.buffer else None) for x in scratch.values())
    return {**starts, **dict(zip(("key_map", "value_map"), maps, strict=True))}
