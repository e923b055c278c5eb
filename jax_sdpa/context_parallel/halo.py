"""Under a static window, a rank gets only the keys beside its own that the window reaches."""

import jax
import jax.numpy as jnp

from jax_sdpa.context_parallel import positions
from jax_sdpa.context_parallel.positions import RunPass, along, padded
from jax_sdpa.context_parallel.ranks import Ranks, widen
from jax_sdpa.core.operands import Operands, map_present
from jax_sdpa.core.passes import Outputs, Pass, map_arrays
from jax_sdpa.core.problem import Problem


def reach(problem: Problem, operands: Operands) -> tuple[int, int]:
    """How many keys a shard's rows see before and after its own, where it has as many as rows."""
    low, high = positions.static_band(problem, operands)
    block = problem.selection_block  # a halo holds whole ones
    return -(min(low, 0) // block) * block, -(-max(high, 0) // block) * block


def run(ranks: Ranks, run_pass: RunPass, problem: Problem, arrays: Pass) -> Outputs:
    """The halo and a shard together must be no longer than the sequence."""
    operands = arrays.operands
    length, (before, after) = operands.key.shape[-3], reach(problem, operands)
    width, own_start = before + length + after, ranks.index() * length
    # At the sequence's ends the range moves inwards, off the halo that wraps round and onto zeros
    # that no row sees.
    first = jnp.clip(own_start - before, 0, ranks.count * length - width)
    skipped = after + first - (own_start - before)
    # Each piece is a range of the shard that lies so many ranks ahead.
    pieces = [
        (ahead, max(-before - ahead * length, 0), min(length + after - ahead * length, length))
        for ahead in range(-before // length, 1 - -after // length)
    ]

    def with_halo(x: jax.Array, axis: int) -> jax.Array:
        parts = [
            ranks.shift(jax.lax.slice_in_dim(x, begin, end, axis=axis), -ahead)
            for ahead, begin, end in pieces
        ]
        wider = padded(jnp.concatenate(parts, axis), axis, after, before)
        return jax.lax.dynamic_slice_in_dim(wider, skipped, width, axis)

    def to_owners(x: jax.Array, axis: int) -> jax.Array:
        wider = padded(x, axis, before + after, before + after)
        parts = jax.lax.dynamic_slice_in_dim(wider, before + 2 * after - skipped, width, axis)
        terms = []
        for ahead, begin, end in pieces:
            at = before + ahead * length
            part = jax.lax.slice_in_dim(parts, at + begin, at + end, axis=axis)
            terms.append(padded(widen(ranks.shift(part, ahead)), axis, begin, length - end))
        return sum(terms[1:], terms[0]).astype(x.dtype)

    own = map_arrays(along("S", operands, with_halo), arrays)
    own = map_arrays(positions.columns_from(first, width), own)
    outputs = run_pass(problem, positions.moved(problem, own, own_start, first))
    outputs = map_present(along("S", own.operands, to_owners), outputs)
    return positions.with_all_columns(outputs, first, operands, ranks.count * length)
