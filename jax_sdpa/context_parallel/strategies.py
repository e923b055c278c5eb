"""Carries out a plan on one device's shards."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_sdpa.context_parallel import gathering, halo, plans, positions, resident, ring, trading
from jax_sdpa.context_parallel.positions import RunPass, along
from jax_sdpa.context_parallel.ranks import Ranks
from jax_sdpa.core import residuals, selection, weights
from jax_sdpa.core.operands import SPECS, Operands, Results, WeightSums, map_present
from jax_sdpa.core.passes import Backward, Forward, Outputs, Pass, map_arrays
from jax_sdpa.core.problem import Problem, Sizes
from jax_sdpa.core.shards import Shards


def run(ranks: Ranks, run_pass: RunPass, problem: Problem, arrays: Pass) -> Outputs:
    """Traces a pass whose Problem has `shards`. The strategies get residuals as [*batch, T, N]."""
    if not isinstance(arrays, Forward):
        # Or XLA could keep what the forward pass gathered, for every layer, in place of a shard.
        arrays = jax.lax.optimization_barrier(arrays)
    shards, operands = problem.shards, arrays.operands
    assert shards
    sizes = Sizes.of(operands)
    plain = dataclasses.replace(
        problem,
        shards=None,
        residual_layout="BTN",
        residual_start=None,
        residual_error_layout=problem.residual_error_layout and "BTN",
    )
    # A buffer for the residual has the rows of all shards.
    is_buffer_whole = problem.residual_start is not None and shards.split != "keys"
    all_rows = shards.lengths[0] if shards.lengths else shards.count * sizes.queries

    def load(name: str, x: jax.Array) -> jax.Array | None:
        if name == "residual_out" or not SPECS[name].layout:
            return None if name == "residual_out" else x
        if name != "residual" or not is_buffer_whole:
            return residuals.load(
                problem, x, (*sizes.result_batch, sizes.queries, sizes.heads), name
            )
        rows = residuals.load(problem, x, (*sizes.batch, all_rows, sizes.heads))
        rows = positions.padded(rows, -2, 0, shards.count * sizes.queries - all_rows)
        return jax.lax.dynamic_slice_in_dim(rows, ranks.index() * sizes.queries, sizes.queries, -2)

    def store(name: str, x: jax.Array) -> jax.Array:
        if name == "residual" and is_buffer_whole:
            x = ranks.gather(x, -2)[..., :all_rows, :]
        buffer = operands.residual_out if name == "residual" else None
        return residuals.store(problem, x, buffer, name) if SPECS[name].layout else x

    run_shards = _on_padded_shards if shards.lengths else _on_shards
    outputs = run_shards(ranks, shards, run_pass, plain, map_arrays(load, arrays))
    return map_present(store, outputs)


def _on_shards(
    ranks: Ranks, shards: Shards, run_pass: RunPass, problem: Problem, arrays: Pass
) -> Any:
    operands = arrays.operands
    # Order matters only to a call that looks at positions.
    is_ordered = positions.has_window(problem) or positions.reads_positions(problem, operands)
    shards = dataclasses.replace(shards, is_zigzag=shards.is_zigzag and is_ordered)
    plan = plans.choose(shards, problem, arrays)
    if problem.keeps_weights and plan.keys in ("ring", "stay"):  # they need the merged residual
        results = weights.forward(
            functools.partial(_on_shards, ranks, shards, run_pass), problem, arrays
        )
        if plan.keys == "ring":
            return results
        return map_present(
            lambda name, x: ranks.sum(x) if name in WeightSums._fields else x, results
        )
    traders, runs = dataclasses.replace(ranks, is_zigzag=shards.is_zigzag).split(plan.traders)
    problem, refined = selection.for_cuts(problem, operands, *_cuts(shards, plan, operands))
    arrays = arrays._replace(operands=refined)
    if isinstance(arrays, Backward) and plan.keys in ("ring", "stay") and runs.count > 1:
        problem = dataclasses.replace(problem, has_other_keys=True)
    meetings: dict[str, Any] = {
        "stay": functools.partial(resident.run, runs, shards.lengths and shards.lengths[1]),
        "whole": functools.partial(gathering.on_whole_keys, runs, plan.chunks),
        "gather": functools.partial(gathering.run, runs, plan.chunks),
        "halo": functools.partial(halo.run, runs),
        "ring": functools.partial(ring.run_evenly if plan.chunks > 1 else ring.run, runs),
    }
    meet = run_pass if runs.count == 1 else functools.partial(meetings[plan.keys], run_pass)
    if plan.traders > 1:
        meet = functools.partial(trading.run, traders, meet)
    return selection.weights_like(problem, meet(problem, arrays), operands)


def _cuts(shards: Shards, plan: plans.Plan, operands: Operands) -> tuple[int, int]:
    """The plan cuts the rows and the keys only at multiples of these. 0 stands for no cut."""
    rows, keys = (x.shape[-3] for x in operands[:2])
    pieces = max(plan.chunks, 1 + shards.is_zigzag)
    of_rows = 0 if shards.split == "keys" else 1 if rows % pieces else rows // pieces
    if plan.keys in ("whole", "gather") or operands.page_table is not None:
        return of_rows, 0
    return of_rows, keys * plan.traders // pieces


def _on_padded_shards(
    ranks: Ranks, shards: Shards, run_pass: RunPass, problem: Problem, arrays: Pass
) -> Any:
    """XLA fills up the last shards of a length that the devices do not divide, with anything."""
    operands = arrays.operands
    assert shards.lengths
    if operands.page_table is not None:
        return _on_shards(ranks, shards, run_pass, problem, arrays)
    rows, keys = shards.lengths
    own_rows, own_keys = (x.shape[-3] for x in operands[:2])
    extra_keys = 0 if shards.split == "rows" else shards.count * own_keys - keys

    def clear(x: jax.Array, axis: int) -> jax.Array:
        at = jax.lax.broadcasted_iota(jnp.int32, x.shape, x.ndim + axis)
        return jnp.where(at < rows - ranks.index() * own_rows, x, jnp.zeros_like(x))

    def lengths(given: jax.Array | None, most: int) -> jax.Array:
        full = jnp.full((1,) * (operands.query.ndim - 3), most, jnp.int32)
        return full if given is None else jnp.minimum(given, full)

    def fill_up(name: str, x: jax.Array) -> jax.Array:
        return positions.padded(x, -1, 0, extra_keys) if positions.has_columns(name, x) else x

    if shards.split != "keys" and isinstance(results := getattr(arrays, "results", None), Results):
        arrays = arrays._replace(results=map_present(along("T", operands, clear), results))  # type: ignore[call-arg]
    bounded = operands._replace(
        query_lengths=lengths(operands.query_lengths, rows),
        key_lengths=lengths(operands.key_lengths, keys),
    )
    arrays = map_arrays(fill_up, arrays._replace(operands=bounded))
    outputs = _on_shards(ranks, shards, run_pass, problem, arrays)
    return map_present(lambda name, x: x[..., :keys] if name in positions.PAIRWISE else x, outputs)
