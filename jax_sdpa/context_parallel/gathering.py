"""Each rank attends with some rows to all keys. Dealing chunks of rows round evens out the work."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_sdpa.context_parallel import positions
from jax_sdpa.context_parallel.positions import RunPass, along, axis_of
from jax_sdpa.context_parallel.ranks import Ranks, widen
from jax_sdpa.core.operands import Operands, map_present, present
from jax_sdpa.core.passes import Outputs, Pass, map_arrays
from jax_sdpa.core.problem import Problem


class _Chunk(NamedTuple):
    """The same rows of every rank's shard."""

    begin: int
    end: int
    workers: np.ndarray  # for each rank, the one that works on its rows
    starts: np.ndarray  # for each rank, where its rows lie in the sequence


def run(ranks: Ranks, chunks: int, run_pass: RunPass, problem: Problem, arrays: Pass) -> Outputs:
    """Gathers the keys first."""
    operands = arrays.operands
    whole = map_arrays(along("S", operands, ranks.gather), arrays)
    outputs = _by_chunks(ranks, chunks, run_pass, problem, whole)
    return _rounded(map_present(along("S", whole.operands, ranks.scatter_sum), outputs), operands)


def on_whole_keys(
    ranks: Ranks, chunks: int, run_pass: RunPass, problem: Problem, arrays: Pass
) -> Outputs:
    return _rounded(_by_chunks(ranks, chunks, run_pass, problem, arrays), arrays.operands)


def _rounded(outputs: Outputs, operands: Operands) -> Outputs:
    if not isinstance(outputs, Operands):
        return outputs
    return map_present(lambda name, x: x.astype(getattr(operands, name).dtype), outputs)


def _by_chunks(ranks: Ranks, chunks: int, run_pass: RunPass, problem: Problem, arrays: Pass) -> Any:
    """`chunks` is 1, or an even number of them to deal out. Sums over them stay wide."""
    operands = arrays.operands
    wanted = jax.tree.map(jax.typeof, arrays).output_types(problem)
    row_axes = {name: axis_of("T", operands, name, x) for name, x in present(wanted)}
    pieces: dict[str, list[jax.Array]] = {name: [] for name, axis in row_axes.items() if axis}
    sums: dict[str, jax.Array] = {}
    for chunk in _chunks(ranks, chunks, operands.query.shape[-3]):
        if sums:  # or XLA would hold all chunks' inputs and gradients at once
            arrays, pieces, sums = jax.lax.optimization_barrier((arrays, pieces, sums))
        own = map_arrays(along("T", operands, functools.partial(_deal, ranks, chunk)), arrays)
        owners = np.argsort(chunk.workers)
        own = positions.moved(problem, own, jnp.int32(chunk.starts[owners])[ranks.index()], 0)
        for name, x in present(run_pass(problem, own)):
            if name in pieces:
                pieces[name].append(ranks.send(x, owners))
            else:
                sums[name] = widen(sums[name]) + widen(x) if name in sums else x
    joined = {name: jnp.concatenate(x, row_axes[name]) for name, x in pieces.items()}
    return type(wanted)(**joined, **sums)


def _chunks(ranks: Ranks, count: int, length: int) -> list[_Chunk]:
    """Each rank gets pairs of chunks from mirrored ranks, and its pairs from all over."""
    each, starts = np.arange(ranks.count), ranks.starts(length)
    if ranks.is_zigzag and count <= 2:
        half = length // 2
        return [_Chunk(i * half, (i + 1) * half, each, starts[:, i]) for i in range(2)]
    found = []
    cuts = [length * i // count for i in range(count + 1)]
    for i, (begin, end) in enumerate(itertools.pairwise(cuts)):
        # In zigzag order a chunk lies in one half of a shard.
        half = int(ranks.is_zigzag and i >= count // 2)
        turn = i // 2 * 2 * ranks.count // count
        workers = ((each[::-1] if i % 2 else each) + turn) % ranks.count
        found.append(_Chunk(begin, end, workers, starts[:, half] + begin - half * (length // 2)))
    return found


def _deal(ranks: Ranks, chunk: _Chunk, x: jax.Array, axis: int) -> jax.Array:
    return ranks.send(jax.lax.slice_in_dim(x, chunk.begin, chunk.end, axis=axis), chunk.workers)
