"""The ring: keys and values travel from rank to rank, and no device holds more than two shards."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_sdpa.context_parallel import packing, sequence
from jax_sdpa.context_parallel.schedule import Schedule, Sweep, Visit
from jax_sdpa.context_parallel.sequence import KEY_AXES, ROW_AXES, Ranks
from jax_sdpa.core.merging import join_out, merge_results, split_out
from jax_sdpa.core.operands import Operands, Results
from jax_sdpa.core.passes import Backward, Forward
from jax_sdpa.core.problem import Problem
from jax_sdpa.primitives import autodiff, definitions, derivatives, guards
from jax_sdpa.sharding.shard import widen

Pair = tuple[jax.Array, jax.Array]  # an output and a residual, or their cotangents
Sums = Any  # Results in the forward pass, and gradients in the backward

# With two steps in the loop's body, XLA makes one pass over the float32 sums for both, and receives
# into two buffers in turn instead of copying. More would only keep more partial results alive.
UNROLL = 2
# The Hopper kernels would hold every multiprocessor until they end, and NCCL's kernel, which cannot
# share one with them, could then start only afterwards.
SPARE_MULTIPROCESSORS = 4

_LACKS = 'jax_sdpa.context_parallel_attention has no {} with strategy="ring". Use {}.'
_OTHERS = '"all_gather" or "all_to_all"'
_NO_FORWARD_MODE = _LACKS.format("forward-mode derivative", f"{_OTHERS}, and forward_mode=True")
_NO_SECOND_DERIVATIVE = _LACKS.format("second derivative", _OTHERS)


def attend(ranks: Ranks, problem: Problem, operands: Operands) -> Pair:
    schedule = Schedule(ranks, problem, operands.query.shape[-3], operands.key.shape[-3])
    if schedule.chunks_are_batch:
        operands = sequence.halves_as_batch(operands, ROW_AXES | KEY_AXES)
    own = Visit(problem, schedule.origins(ranks.index(), ranks.index()))
    operands = _operands_of(own, operands)
    inputs = autodiff.vary_alike((guards.reverse_only(operands, _NO_FORWARD_MODE), ranks.index()))
    results = _attend(schedule, *inputs)
    return sequence.join_halves(*results) if schedule.chunks_are_batch else results


def _run(problem: Problem, arrays: Forward | Backward) -> Any:
    return definitions.run(problem, arrays, SPARE_MULTIPROCESSORS)


def _forward(schedule: Schedule, operands: Operands, rank: jax.Array) -> Results:
    def run(visit: Visit, call: Operands) -> Results:
        def nothing() -> Results:
            zeros = jax.tree.map(jnp.zeros_like, own)
            return zeros._replace(residual=jnp.full_like(own.residual, -jnp.inf))

        return _if_needed(visit, lambda: _run(visit.problem, Forward(call)), nothing)

    ring = _Ring(schedule, rank, operands)
    own = _run(schedule.problem, Forward(operands))
    total = _swap_rows(schedule, join_out(own))
    total = ring.add_other_visits(total, run, lambda x, part: merge_results([x, join_out(part)]))
    return _swap_rows(schedule, split_out(total, own.out.dtype, own.out_error is not None))


def _backward(
    schedule: Schedule, operands: Operands, rank: jax.Array, results: Results, cotangents: Results
) -> Operands:
    """Given the merged results, each visit's gradients are its exact share of the whole."""

    def run(visit: Visit, call: Operands) -> Operands:
        def gradients() -> Operands:
            part = _run(visit.problem, Backward(call, *swapped))
            return _cross(part, ("key", "value")) if visit.crossed else part

        return _if_needed(visit, gradients, lambda: jax.tree.map(jnp.zeros_like, summed))

    ring = _Ring(schedule, rank, operands, travelling=("key", "value"))
    own = _run(schedule.problem, Backward(operands, results, cotangents))
    swapped = _swap_rows(schedule, results), _swap_rows(schedule, cotangents)
    summed = own._replace(query=_swap(schedule, own.query, -3), sinks=None)
    add = functools.partial(jax.tree.map, jnp.add)
    sums = ring.add_other_visits(jax.tree.map(widen, summed), run, add)
    sums = sums._replace(query=_swap(schedule, sums.query, -3), sinks=own.sinks)
    return derivatives.to_cotangents(sums, operands)


def _before_backward(schedule: Schedule) -> Schedule:
    return dataclasses.replace(schedule, problem=schedule.problem.before_backward())


def _forward_rule(schedule: Schedule, primals: Operands, rank: Any) -> tuple[Pair, Any]:
    operands = custom_vjp_primal_tree_values(primals)
    results = _forward(_before_backward(schedule), operands, rank.value)
    results = derivatives.named_for_checkpoints(results)
    return results[:2], (autodiff.Saved(operands, results, autodiff.perturbed(primals)), rank.value)


def _backward_rule(schedule: Schedule, kept: Any, cotangents: Any) -> tuple[Operands, None]:
    pairs = zip(cotangents, kept[0].results, strict=False)
    given = Results(
        *(jnp.zeros_like(like) if isinstance(x, SymbolicZero) else x for x, like in pairs)
    )
    # The rules of a backward pass hold only for the results of its own keys.
    (saved, rank), given = guards.constant((kept, given), _NO_SECOND_DERIVATIVE)
    schedule = dataclasses.replace(schedule, problem=schedule.problem.wanting(saved.perturbed))
    backward = functools.partial(_backward, _before_backward(schedule))
    return schedule.ranks.with_name_bound(
        backward, saved.operands, rank, saved.results, given
    ), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(schedule: Schedule, operands: Operands, rank: jax.Array) -> Pair:
    return _forward(schedule, operands, rank)[:2]


_attend.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


class _Ring:
    """One pass round the ring. Making it sends the first keys, so do that before the own visit.

    The sums named in `travelling` belong to a shard of keys. They follow it one step behind, in one
    buffer with the next shard, so that they too travel while a kernel runs.
    """

    def __init__(
        self,
        schedule: Schedule,
        rank: jax.Array,
        operands: Operands,
        travelling: tuple[str, ...] = (),
    ) -> None:
        self._schedule, self._ranks, self._rank = schedule, schedule.ranks, rank
        self._travelling = travelling
        self._keys = operands.key, operands.value
        words = packing.pack(self._keys)
        self._sent = {x: self._ranks.shift(words, x.direction) for x in schedule.sweeps()}
        # Ids are too small to be worth a transfer in every step.
        ids = operands.key_segments
        self._all_ids = None if ids is None else self._ranks.gather(ids[None], 0)
        # Sinks count once, in the own visit.
        rows = operands._replace(sinks=None)
        self._rows = sequence.map_along(functools.partial(_swap, schedule), rows, ROW_AXES)

    def add_other_visits(
        self, sums: Sums, run: Callable[[Visit, Operands], Sums], add: Callable[[Sums, Sums], Sums]
    ) -> Sums:
        """Adds `run` of each visit after the first to `sums`, which has its rows swapped."""
        for visit in self._schedule.crossed_own_visits(self._rank):
            sums = add(sums, run(visit, _operands_of(visit, self._rows)))
        for sweep, arrived in self._sent.items():
            sums = self._sweep(sweep, arrived, sums, run, add)
            if self._travelling:
                home = [getattr(sums, name) for name in self._travelling]
                if sweep == list(self._sent)[-1]:  # nothing more is added, so send half the bytes
                    home = [x.astype(self._keys[0].dtype) for x in home]
                words = self._ranks.shift(packing.pack(home), -sweep.direction * sweep.steps)
                home = packing.unpack(words, home)
                sums = sums._replace(**dict(zip(self._travelling, home, strict=True)))
        return sums

    def _sweep(
        self,
        sweep: Sweep,
        arrived: jax.Array,
        sums: Sums,
        run: Callable[[Visit, Operands], Sums],
        add: Callable[[Sums, Sums], Sums],
    ) -> Sums:
        names = self._travelling
        models = [getattr(sums, name) for name in names]
        cut = packing.width(self._keys)

        def visit_all(words: jax.Array, distance: Any) -> list[Sums]:
            source = (self._rank - sweep.direction * distance) % self._ranks.count
            key, value = packing.unpack(words, self._keys)
            ids = None if self._all_ids is None else self._all_ids[source]
            operands = self._rows._replace(key=key, value=value, key_segments=ids)
            visits = self._schedule.visits(self._rank, source)
            return [run(visit, _operands_of(visit, operands)) for visit in visits]

        def pack_with_keys(sums: Sums, keys: jax.Array) -> tuple[Sums, jax.Array]:
            words = packing.pack([keys, *(getattr(sums, name) for name in names)])
            return sums._replace(**dict.fromkeys(names)), words

        def take_and_add(sums: Sums, words: jax.Array, parts: list[Sums]) -> Sums:
            taken = dict(zip(names, packing.unpack(words, models), strict=True))
            return functools.reduce(add, parts, sums._replace(**taken))

        def step(carry: tuple[Sums, jax.Array], distance: jax.Array) -> tuple[Any, None]:
            sums, words = carry
            following = self._ranks.shift(words, sweep.direction)
            # Or XLA would wait for this transfer first, and hide two steps' kernels in the next.
            parts, words = jax.lax.optimization_barrier((visit_all(words, distance), following))
            return pack_with_keys(
                take_and_add(sums, words[..., cut:], parts), words[..., :cut]
            ), None

        sums, words = pack_with_keys(sums, arrived)
        if sweep.steps > 1:
            distances = jnp.arange(1, sweep.steps, dtype=jnp.int32)
            (sums, words), _ = jax.lax.scan(step, (sums, words), distances, unroll=UNROLL)
        last = self._ranks.shift(words[..., cut:], sweep.direction) if names else words
        return take_and_add(sums, last, visit_all(words, sweep.steps))


def _operands_of(visit: Visit, operands: Operands) -> Operands:
    if visit.crossed:
        operands = _cross(operands, tuple(KEY_AXES))
    extra = {name: sequence.per_example(x, operands) for name, x in visit.extra.items()}
    return operands._replace(**extra)


def _cross(arrays: Any, names: tuple[str, ...]) -> Any:
    """Swaps the chunks that lie on the last batch axis."""
    return sequence.map_along(jnp.flip, arrays, {name: KEY_AXES[name] - 1 for name in names})


def _swap(schedule: Schedule, x: jax.Array, axis: int) -> jax.Array:
    if not schedule.swaps_rows:
        return x
    # A reversal fuses with the sums around it, which jnp.roll's concatenation does not.
    axis %= x.ndim
    halves = x.reshape(*x.shape[:axis], 2, -1, *x.shape[axis + 1 :])
    return jnp.flip(halves, axis).reshape(x.shape)


def _swap_rows(schedule: Schedule, results: Results) -> Results:
    rows = results.residual.ndim - 2
    return jax.tree.map(lambda x: _swap(schedule, x, rows), results)


def _if_needed(visit: Visit, run: Callable[[], Sums], skip: Callable[[], Sums]) -> Sums:
    return run() if visit.needed is None else jax.lax.cond(visit.needed, run, skip)
