"""The launches of a tangent and of a Hessian-vector product.

The buffers of tangents are named like "query_tangent" and "d_out_tangent". A Hessian-vector
product's results have the names of the gradients that they are the tangents of.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import (
    capture_sums,
    gradients,
    scheduler,
    small_kernels,
    summaries,
)
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Map, Struct, Tensor, Value, divisor
from jax_sdpa.cuda.kernels.second import config, tilings
from jax_sdpa.cuda.kernels.second.config import Moves, SweepConfig
from jax_sdpa.cuda.kernels.second.tilings import SweepTiling
from jax_sdpa.cuda.kernels.sm80 import ctas
from jax_sdpa.cuda.kernels.sm90 import memory
from jax_sdpa.cuda.kernels.tiling import ceil_div, round_up
from jax_sdpa.cuda.runtime.program import TensorMap

_SIDE = ("front", "front_tangent", "back", "back_tangent")
_OF_QUERIES = ("query", "query_tangent", "d_out", "d_out_tangent")
_OF_KEYS = ("key", "key_tangent", "value", "value_tangent")
_RESULTS = ("front", "back", "error", "per_row", "bias")
_LEAST_VISITS = 8  # of a CTA that shares its keys with others


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrepareConfig(small_kernels.SmallConfig):
    source = "second/prepare"
    features = ("out_error",)
    leading_positions: int = tilings.LEADING_POSITIONS


def add_tangent(builder: Builder, tiling: SweepTiling) -> None:
    summaries.add(builder)
    sweep = tilings.best(builder.job, config.TANGENT, _moves(builder))
    assert sweep
    sweep = dataclasses.replace(sweep, saves_error="out_error_tangent" in builder.buffers)
    results = {"back": "out_tangent", "error": "out_error_tangent", "per_row": "residual_tangent"}
    _launch(builder, sweep, results)


def add_hessian(builder: Builder, tiling: SweepTiling) -> None:
    job, sizes = builder.job, builder.job.sizes
    _add_prepare(builder)
    if job.operands.scale is not None:
        builder.output("d_scale", (sizes.heads, sizes.queries), np.float32, "hr")
        builder.finish_with("d_scale", functools.partial(jnp.sum, axis=(-2, -1)))
    if job.problem.bias_gradient:
        shape = gradients.bias_shape(job)
        builder.zeros("d_bias", shape[-3:], np.float32, "hrc", shape[:-3])
    if job.problem.capture_gradient:
        capture_sums.add(builder)

    of_queries, *of_keys = tilings.hessian_launches(job, _moves(builder))
    summaries.add(builder)
    if _sums_along_rows(job) and job.problem.config.precise_gradients:
        _launch(builder, dataclasses.replace(of_queries, role=config.REFINE), {})
    _launch(builder, of_queries, {"front": "d_query", "per_row": "d_scale", "bias": "d_bias"})
    if job.operands.mask is not None:
        summaries.add(builder, transposed=True, mask_bits="transposed_mask_bits")
    splits = _splits(job, of_keys[0])
    if splits > 1:
        for name, dim in (("d_key", sizes.head_dim), ("d_value", sizes.value_dim)):
            builder.output(name, (sizes.keys, sizes.key_heads * splits, dim), np.float32, "rhc")
            builder.finish_with(name, functools.partial(_add_splits, splits, job.dtype))
        of_keys = [dataclasses.replace(x, result="float") for x in of_keys]
    for sweep in of_keys:
        _launch(builder, sweep, {"front": "d_key", "back": "d_value", "bias": "d_bias"}, splits)
    if job.problem.capture_gradient:
        capture_sums.add_rounding(builder)


def _sums_along_rows(job: Job) -> bool:
    """Whether some result adds up the gradients of a row's logits (second/refine.h)."""
    problem, operands = job.problem, job.operands
    has_row_bias = problem.bias_gradient and operands.bias.shape[-1] == 1
    return has_row_bias or problem.capture_gradient or operands.scale is not None


def _moves(builder: Builder) -> Moves:
    names = ("d_out", "bias", "scale", "float_captures")
    return Moves(*(f"{name}_tangent" in builder.buffers for name in names))


def _add_prepare(builder: Builder) -> None:
    job, sizes = builder.job, builder.job.sizes
    positions = tilings.LEADING_POSITIONS + round_up(sizes.queries, 16)
    shape = (sizes.heads, positions // 16, config.STAT_STRIP.size // 4)
    builder.output("row_stats", shape, np.float32, "hrc")
    if job.operands.sinks is not None:
        builder.output("d_sinks", (sizes.heads, positions), np.float32, "hr")
        builder.finish_with("d_sinks", functools.partial(jnp.sum, axis=-1))
    moving = ("out", "out_error", "residual", "d_out", "d_residual", "sinks")
    names = ("row_stats", "d_sinks", "d_out", "d_residual", *(f"{x}_tangent" for x in moving))
    warps = job.batch_heads * sizes.group * positions // 8
    small_kernels.launch(
        builder, PrepareConfig(), {x: builder.tensor(x) for x in names}, warps=warps
    )


def _splits(job: Job, sweep: SweepConfig) -> int:
    """Among how many CTAs a tile of keys shares its visits, where tiles would not fill the card."""
    sizes = job.sizes
    tiles = job.batch_heads * ceil_div(sizes.keys, sweep.rows)
    visits = sizes.group * ceil_div(sizes.queries, sweep.columns)
    return max(min(2 * job.multiprocessors // tiles, visits // _LEAST_VISITS), 1)


def _add_splits(splits: int, dtype: Any, parts: jax.Array) -> jax.Array:
    return parts.reshape(*parts.shape[:-2], -1, splits, parts.shape[-1]).sum(-2).astype(dtype)


def _launch(
    builder: Builder, sweep: SweepConfig, results: Mapping[str, str], splits: int = 1
) -> None:
    job, sizes, owns_keys = builder.job, builder.job.sizes, sweep.role.owns_keys
    own, streamed = (_OF_KEYS, _OF_QUERIES) if owns_keys else (_OF_QUERIES, _OF_KEYS)
    heads, length = (sizes.key_heads, sizes.keys) if owns_keys else (sizes.heads, sizes.queries)
    batch_heads, tiles = math.prod(sizes.batch) * heads, ceil_div(length, sweep.rows)
    moving = ("bias", "scale", "sinks", "float_captures")
    members: dict[str, Value] = {
        "moves": Struct("Moves", {x: builder.tensor(f"{x}_tangent") for x in moving}),
        "results": Struct("Results", {x: builder.tensor(results.get(x, "")) for x in _RESULTS}),
        "row_stats": builder.tensor("row_stats"),
        **sweep.capture_sums.members(builder),
        "order": scheduler.order(batch_heads, tiles * splits, _section_width(job, tiles * splits)),
        "heads": divisor(heads),
        "group": divisor(sizes.group),
        "splits": divisor(splits),
        "last_tile": tiles - 1,
    }
    if sweep.role.refines:
        members |= {x: builder.tensor(x) for x in ("d_residual", "d_residual_tangent")}
    for side, names, rows in (("own", own, sweep.rows), ("streamed", streamed, sweep.columns)):
        tensors = dict(zip(_SIDE, map(builder.tensor, names), strict=True))
        members[side] = Struct("Vectors", tensors)
        if sweep.wgmma:
            maps = {name: _map(x, rows) for name, x in tensors.items()}
            members[f"{side}_maps"] = Struct("VectorMaps", maps)
    mask_bits = "transposed_mask_bits" if owns_keys else "mask_bits"
    tickets = batch_heads * tiles * splits
    if sweep.wgmma:
        members["tile_queue"] = builder.tile_queue()
        builder.launch(sweep, members, max_ctas=job.persistent_ctas(tickets), mask_bits=mask_bits)
    else:
        ctas.launch(builder, sweep, members, tickets, mask_bits=mask_bits)


def _map(tensor: Tensor, rows: int) -> Map:
    return Map(TensorMap(tensor.buffer, rows) if tensor.buffer else None)


def _section_width(job: Job, tiles: int) -> int:
    """See Order (common/scheduler.h). A few tiles for each CTA even out the finish."""
    if not memory.is_triangular(job):
        return 1
    sizes = job.sizes
    vectors = 2 * max(sizes.queries, sizes.keys) * (sizes.head_dim + sizes.value_dim)
    return min(
        ceil_div(4 * job.multiprocessors, tiles), memory.L2_BYTES // (vectors * job.dtype.itemsize)
    )
