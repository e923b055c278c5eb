"""The ring: keys and values travel from rank to rank, and no device holds more than two shards."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sdpa.context_parallel import packing, positions
from jax_sdpa.context_parallel.positions import RunPass, along, axis_of
from jax_sdpa.context_parallel.ranks import Ranks, widen
from jax_sdpa.context_parallel.schedule import Schedule, Sweep, Visit
from jax_sdpa.core import latent
from jax_sdpa.core.merging import join_out, merge_results, split_out
from jax_sdpa.core.operands import Operands, Results, map_present, present
from jax_sdpa.core.passes import Backward, Forward, Outputs, Pass, map_arrays
from jax_sdpa.core.problem import Problem

Sums = Any  # Results in the forward pass, and gradients in the backward
RunVisit = Callable[[Visit, Operands], Sums]

# With two steps in the loop's body, XLA makes one pass over the float32 sums for both, and receives
# into two buffers in turn instead of copying. More would only keep more partial results alive.
UNROLL = 2
# The Hopper kernels would hold every multiprocessor until they end, and NCCL's kernel, which cannot
# share one with them, could then start only afterwards.
SPARE_MULTIPROCESSORS = 4


def run(ranks: Ranks, run_pass: RunPass, problem: Problem, arrays: Pass) -> Outputs:
    """Runs a forward or a backward pass that has no bias and no mask."""
    if problem.value_columns:
        return latent.with_own_values(functools.partial(run, ranks, run_pass), problem, arrays)
    operands = arrays.operands
    schedule, batch_rank = Schedule(ranks, problem, operands), operands.query.ndim - 3

    def run_visit(visit: Visit, call: Pass) -> Sums:
        return run_pass(visit.problem, _arrays_of(visit, call), SPARE_MULTIPROCESSORS)

    def halve(name: str, x: jax.Array) -> jax.Array:
        if not any(axis_of(letter, operands, name, x) for letter in "TS"):
            return jnp.expand_dims(x, batch_rank)
        return x.reshape(*x.shape[:batch_rank], 2, -1, *x.shape[batch_rank + 1 :])

    def join(name: str, x: jax.Array) -> jax.Array:
        like = getattr(wanted, name)
        if schedule.chunks_are_batch:
            x = x.reshape(like.shape) if x.size == like.size else x.sum(batch_rank)
        return x.astype(like.dtype)

    wanted = jax.tree.map(jax.typeof, arrays).output_types(problem)
    own = map_arrays(halve, arrays) if schedule.chunks_are_batch else arrays
    one_pass: Any = _forward if isinstance(arrays, Forward) else _backward
    return map_present(join, one_pass(schedule, run_visit, own))


def run_evenly(ranks: Ranks, run_pass: RunPass, problem: Problem, arrays: Pass) -> Outputs:
    """The same for contiguous shards, which it first brings into zigzag order.

    Mirrored ranks swap their second halves. Each then has a zigzag shard, though not its own.
    """
    each, operands = np.arange(ranks.count), arrays.operands
    zigzag_rank = np.minimum(2 * each, 2 * (ranks.count - each) - 1)
    is_backwards = 2 * ranks.index() >= ranks.count

    def reorder(x: jax.Array, axis: int, inverse: bool) -> jax.Array:
        def in_order(first: jax.Array, second: jax.Array) -> list[jax.Array]:
            return [jnp.where(is_backwards, *pair) for pair in ((second, first), (first, second))]

        halves = jnp.split(x, 2, axis)
        first, second = in_order(*halves) if inverse else halves
        halves = [first, ranks.send(second, each[::-1])]
        return jnp.concatenate(halves if inverse else in_order(*halves), axis)

    there, back = (
        along("TS", operands, functools.partial(reorder, inverse=x)) for x in (False, True)
    )
    zigzag = Ranks(ranks.transport, ranks.groups[:, np.argsort(zigzag_rank)], is_zigzag=True)
    return map_present(back, run(zigzag, run_pass, problem, map_arrays(there, arrays)))


def _forward(
    schedule: Schedule, run_visit: Callable[[Visit, Pass], Sums], arrays: Forward
) -> Results:
    def nothing() -> Results:
        logarithms = ("residual", "max_logit")
        return map_present(
            lambda name, x: jnp.full_like(x, -jnp.inf if name in logarithms else 0), own
        )

    def visit_keys(visit: Visit, operands: Operands) -> Results:
        return _if_needed(visit, lambda: run_visit(visit, Forward(operands)), nothing)

    ring = _Ring(schedule, arrays.operands)
    own = run_visit(ring.own_visit, arrays)
    total = _swap_rows(schedule, join_out(own))
    total = ring.add_other_visits(
        total, visit_keys, lambda x, part: merge_results([x, join_out(part)])
    )
    return _swap_rows(schedule, split_out(total, own.out.dtype, own.out_error is not None))


def _backward(
    schedule: Schedule, run_visit: Callable[[Visit, Pass], Sums], arrays: Backward
) -> Operands:
    """Given the merged results, each visit's gradients are its exact share of the whole."""

    def visit_keys(visit: Visit, operands: Operands) -> Operands:
        def gradients() -> Operands:
            part = run_visit(visit, Backward(operands, *swapped))
            return _cross(part, operands) if visit.crossed else part

        return _if_needed(visit, gradients, lambda: jax.tree.map(jnp.zeros_like, summed))

    ring = _Ring(schedule, arrays.operands, travelling=("key", "value"))
    own = run_visit(ring.own_visit, arrays)
    swapped = _swap_rows(schedule, arrays.results), _swap_rows(schedule, arrays.cotangents)
    summed = _swap_rows(schedule, own._replace(sinks=None))
    add = functools.partial(jax.tree.map, jnp.add)
    sums = ring.add_other_visits(jax.tree.map(widen, summed), visit_keys, add)
    return _swap_rows(schedule, sums)._replace(sinks=own.sinks)


class _Ring:
    """One pass round the ring. Making it sends the first keys, so do that before the own visit.

    The sums named in `travelling` belong to a shard of keys. They follow it one step behind, in one
    buffer with the next shard, so that they too travel while a kernel runs.
    """

    def __init__(
        self, schedule: Schedule, operands: Operands, travelling: tuple[str, ...] = ()
    ) -> None:
        self._schedule, self._ranks = schedule, schedule.ranks
        self._rank, self._travelling = self._ranks.index(), travelling
        self.own_visit = schedule.own_visit(self._rank)
        self._keys = operands.key, operands.value
        words = packing.pack(self._keys)
        self._sent = {x: self._ranks.shift(words, x.direction) for x in schedule.sweeps()}
        # Ids and scales are too small to be worth a transfer in every step.
        self._beside_keys = {
            name: self._ranks.stack(x)
            for name, x in present(operands._replace(key=None, value=None))
            if axis_of("S", operands, name, x)
        }
        # Sinks count once, in the own visit.
        self._rows = _swap_rows(schedule, operands._replace(sinks=None))

    def add_other_visits(
        self, sums: Sums, run: RunVisit, add: Callable[[Sums, Sums], Sums]
    ) -> Sums:
        """Adds `run` of each visit after the first to `sums`, which has its rows swapped."""
        for visit in self._schedule.crossed_own_visits(self._rank):
            sums = add(sums, run(visit, self._rows))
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
        run: RunVisit,
        add: Callable[[Sums, Sums], Sums],
    ) -> Sums:
        names = self._travelling
        models = [getattr(sums, name) for name in names]
        cut = packing.width(self._keys)

        def visit_all(words: jax.Array, distance: Any) -> list[Sums]:
            source = (self._rank - sweep.direction * distance) % self._ranks.count
            key, value = packing.unpack(words, self._keys)
            beside = {name: x[source] for name, x in self._beside_keys.items()}
            operands = self._rows._replace(key=key, value=value, **beside)
            visits = self._schedule.visits(self._rank, source)
            return [run(visit, operands) for visit in visits]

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


def _arrays_of(visit: Visit, arrays: Any) -> Pass:
    operands = arrays.operands
    if visit.crossed:
        operands = _cross(operands, operands)
    if visit.lengths:
        rows, keys = (jax.lax.broadcast_to_rank(x, operands.query.ndim - 3) for x in visit.lengths)
        operands = operands._replace(query_lengths=rows, key_lengths=keys)
    arrays = arrays._replace(operands=operands)
    return positions.moved(visit.problem, arrays, *visit.corner) if visit.corner else arrays


def _cross(table: Operands, operands: Operands) -> Operands:
    """Swaps the chunks of keys, which lie on the last batch axis."""
    return map_present(along("S", operands, lambda x, axis: jnp.flip(x, axis - 1)), table)


def _swap_rows(schedule: Schedule, table: Any) -> Any:
    def swap(x: jax.Array, axis: int) -> jax.Array:
        # A reversal fuses with the sums around it, which jnp.roll's concatenation does not.
        axis %= x.ndim
        halves = x.reshape(*x.shape[:axis], 2, -1, *x.shape[axis + 1 :])
        return jnp.flip(halves, axis).reshape(x.shape)

    return map_present(along("T", schedule.operands, swap), table) if schedule.swaps_rows else table


def _if_needed(visit: Visit, run: Callable[[], Sums], skip: Callable[[], Sums]) -> Sums:
    return run() if visit.needed is None else jax.lax.cond(visit.needed, run, skip)
