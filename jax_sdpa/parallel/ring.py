"""The ring: keys and values travel from rank to rank, so that no device holds more than a shard."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_sdpa import autodiff, primitives
from jax_sdpa.merging import merge
from jax_sdpa.parallel import sequence
from jax_sdpa.parallel.schedule import Schedule, Sweep, Visit
from jax_sdpa.parallel.sequence import KEY_AXES, ROW_AXES, Ranks
from jax_sdpa.problem import Gradients, Operands, Problem, Results
from jax_sdpa.sharding.shard import widen

Pair = tuple[jax.Array, jax.Array]
State = TypeVar("State")

# With two steps in the loop's body, XLA makes one pass over the float32 sums for both, and receives
# into two buffers in turn instead of copying. More would only keep more partial results alive.
UNROLL = 2


def attend(ranks: Ranks, problem: Problem, operands: Operands) -> Pair:
    schedule = Schedule(ranks, problem, operands.query.shape[-3])
    if schedule.chunks_are_batch:
        operands = sequence.halves_as_batch(operands, ROW_AXES | KEY_AXES)
    inputs = autodiff.vary_alike((autodiff.reverse_only(operands), ranks.index()))
    results = _attend(schedule, *inputs)
    return sequence.join_halves(*results) if schedule.chunks_are_batch else results


def _forward(schedule: Schedule, operands: Operands, rank: jax.Array) -> Pair:
    def add(total: Pair, visit: Visit, rows: Operands, keys: Operands) -> Pair:
        def merged() -> Pair:
            part = primitives.forward(visit.problem, _operands_of(visit, rows, keys))
            return merge([total[0], part.out], [total[1], part.residual])

        return _if_needed(visit, merged, lambda: total)

    def step(total: Pair, keys: Operands, source: jax.Array) -> Pair:
        for visit in schedule.visits(rank, source):
            total = add(total, visit, swapped, keys)
        return total

    keys = _keys_of(operands)
    sent = {sweep: schedule.ranks.shift(keys, sweep.direction) for sweep in schedule.sweeps()}
    first, *others = schedule.own_visits(rank)
    own = primitives.forward(first.problem, operands)
    total = widen(own.out), own.residual
    for visit in others:
        total = add(total, visit, operands, keys)
    swapped = sequence.map_along(functools.partial(_swap, schedule), operands, ROW_AXES)
    total = _swap_pair(schedule, total)
    for sweep, visiting in sent.items():
        total = _sweep(schedule.ranks, sweep, rank, visiting, step, total)
    return _swap_pair(schedule, (total[0].astype(own.out.dtype), total[1]))


def _forward_rule(schedule: Schedule, operands: Operands, rank: jax.Array) -> tuple[Pair, Any]:
    results = _forward(schedule, operands, rank)
    out, residual = map(checkpoint_name, results, autodiff.CHECKPOINT_NAMES)
    return (out, residual), (operands, rank, (out, residual))


def _backward_rule(schedule: Schedule, saved: Any, cotangents: Pair) -> tuple[Operands, None]:
    return schedule.ranks.with_name_bound(
        functools.partial(_backward, schedule), *saved, cotangents
    ), None


def _backward(
    schedule: Schedule, operands: Operands, rank: jax.Array, results: Pair, cotangents: Pair
) -> Operands:
    """Given the merged results, each visit's gradients are its exact share of the whole.

    The sums for a shard of keys follow it round the ring one step behind, so they travel while the
    next kernel runs.
    """
    ranks = schedule.ranks

    def add(sums: Gradients, visit: Visit, rows: Any, keys: Operands) -> Gradients:
        def gradients() -> Gradients:
            call = _operands_of(visit, rows[0], keys)
            part = primitives.backward(visit.problem, call, Results(*rows[1]), *rows[2])
            return _cross(part, ("key", "value")) if visit.crossed else part

        # The sums stay out of the branch, or the kernel would wait for their transfer.
        part = _if_needed(visit, gradients, lambda: jax.tree.map(jnp.zeros_like, like))
        return jax.tree.map(jnp.add, sums, part)

    def step(direction: int, sums: Gradients, keys: Operands, source: jax.Array) -> Gradients:
        sums = _shift_sums(ranks, sums, direction)
        for visit in schedule.visits(rank, source):
            sums = add(sums, visit, swapped, keys)
        return sums

    keys = _keys_of(operands)
    sent = {sweep: ranks.shift(keys, sweep.direction) for sweep in schedule.sweeps()}
    first, *others = schedule.own_visits(rank)
    own = primitives.backward(first.problem, operands, Results(*results), *cotangents)
    like = own._replace(sinks=None)
    sums = jax.tree.map(widen, like)
    for visit in others:
        sums = add(sums, visit, (operands, results, cotangents), keys)
    swapped = (
        sequence.map_along(functools.partial(_swap, schedule), operands, ROW_AXES),
        _swap_pair(schedule, results),
        _swap_pair(schedule, cotangents),
    )
    sums = sums._replace(query=_swap(schedule, sums.query, -3))
    for sweep, visiting in sent.items():
        sums = _sweep(ranks, sweep, rank, visiting, functools.partial(step, sweep.direction), sums)
        if sweep == list(sent)[-1]:  # nothing more is added, so the way home costs half
            sums = jax.tree.map(lambda x, model: x.astype(model.dtype), sums, like)
        sums = _shift_sums(ranks, sums, -sweep.direction * sweep.steps)
    sums = sums._replace(query=_swap(schedule, sums.query, -3), sinks=own.sinks)
    return autodiff.to_cotangents(sums, operands)


_attend = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_attend.defvjp(_forward_rule, _backward_rule)


def _sweep(
    ranks: Ranks,
    sweep: Sweep,
    rank: jax.Array,
    visiting: Operands,
    step: Callable[[State, Operands, jax.Array], State],
    state: State,
) -> State:
    """Runs `step` on each shard of keys that arrives, starting with `visiting`."""

    def source(distance: Any) -> jax.Array:
        return (rank - sweep.direction * distance) % ranks.count

    def body(carry: tuple[State, Operands], distance: jax.Array) -> tuple[Any, None]:
        state, keys = carry
        following = ranks.shift(keys, sweep.direction)
        return (step(state, keys, source(distance)), following), None

    if sweep.steps > 1:
        distances = jnp.arange(1, sweep.steps, dtype=jnp.int32)
        (state, visiting), _ = jax.lax.scan(body, (state, visiting), distances, unroll=UNROLL)
    return step(state, visiting, source(sweep.steps))


def _keys_of(operands: Operands) -> Operands:
    return Operands(None, operands.key, operands.value, key_segments=operands.key_segments)


def _operands_of(visit: Visit, rows: Operands, keys: Operands) -> Operands:
    """A later visit's operands. Sinks count once, in the first visit."""
    if visit.crossed:
        keys = _cross(keys, tuple(KEY_AXES))
    extra = {name: sequence.per_example(x, rows) for name, x in visit.extra.items()}
    return rows._replace(sinks=None, **{name: getattr(keys, name) for name in KEY_AXES}, **extra)


def _cross(arrays: Any, names: tuple[str, ...]) -> Any:
    """Swaps the chunks that lie on the last batch axis."""
    axes = {name: KEY_AXES[name] - 1 for name in names}
    return sequence.map_along(jnp.flip, arrays, axes)


def _swap(schedule: Schedule, x: jax.Array, axis: int) -> jax.Array:
    return jnp.roll(x, schedule.length // 2, axis) if schedule.swaps_rows else x


def _swap_pair(schedule: Schedule, pair: Pair) -> Pair:
    """For an output and a residual, or their cotangents."""
    return _swap(schedule, pair[0], -3), _swap(schedule, pair[1], -2)


def _shift_sums(ranks: Ranks, sums: Gradients, steps: int) -> Gradients:
    key, value = ranks.shift((sums.key, sums.value), steps)
    return sums._replace(key=key, value=value)


def _if_needed(visit: Visit, run: Callable[[], State], skip: Callable[[], State]) -> State:
    return run() if visit.needed is None else jax.lax.cond(visit.needed, run, skip)
