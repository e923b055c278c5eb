"""Representative work for a call of which only shapes are known.

Zeros will not do: under a zero mask or zero lengths every plan skips every block.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_sdpa.api import checks
from jax_sdpa.api.arguments import Arguments, to_operands
from jax_sdpa.core.operands import SPECS, Operands, Shaped, map_present, present
from jax_sdpa.core.problem import Problem
from jax_sdpa.cuda.kernels.job import FEW_QUERIES

# For each sample, the shares of the buffer that are live. They repeat over the batch.
_FILLS = ((1,), (1 / 2,), (1 / 8,), (1, 1 / 16, 3 / 8, 5 / 8))
_POSITIONS = ("key_lengths", "query_lengths", "query_offset")


def make_samples(problem: Problem, arguments: Arguments) -> list[Operands]:
    """Operands to time. Arrays are kept, and the samples differ only in made-up lengths."""
    arguments = _with_data(problem, arguments.replace(residual_out=None))
    made_up = [name for name in _POSITIONS if _is_shape(getattr(arguments.arrays, name))]
    fills = _FILLS if {"key_lengths", "query_offset"} & set(made_up) else _FILLS[:1]
    positions: list[dict[str, Shaped]] = []
    for fill in fills:
        chosen = {
            name: x for name, x in _positions(arguments.arrays, fill).items() if name in made_up
        }
        if not any(all(np.array_equal(x[n], chosen[n]) for n in made_up) for x in positions):
            positions.append(chosen)
    first = to_operands(problem, arguments.replace(**positions[0]))

    def moved(chosen: dict[str, Shaped]) -> Operands:
        arrays = {n: jnp.int32(x).reshape(getattr(first, n).shape) for n, x in chosen.items()}
        return first._replace(**arrays)

    return [moved(chosen) for chosen in positions]


def normal(like: Shaped, seed: int) -> jax.Array:
    wide = jax.random.normal(jax.random.key(seed), like.shape, jnp.float32)
    return wide.astype(checks.dtype_of(like))


def _is_shape(x: Shaped) -> bool:
    return isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer)


def _with_data(problem: Problem, arguments: Arguments) -> Arguments:
    """Fills in all that is missing but the lengths and the offset."""
    a, seeds = arguments.arrays, itertools.count()
    for name, x in present(a):
        if isinstance(x, jax.Array) and not _is_shape(x) and len(x.devices()) > 1:
            raise ValueError(
                f"autotune times one device's share of a call, but {name} lies on "
                f"{len(x.devices())} devices: pass one shard, or its shape"
            )

    def fill(name: str, x: Shaped) -> Shaped:
        if not _is_shape(x) or name in _POSITIONS:
            return x
        if name == "scale":
            return jnp.float32(a.query.shape[-1] ** -0.5)
        if name == "selection":
            blocks = -(-a.key.shape[-3] // problem.selection_block)
            return jax.random.randint(jax.random.key(next(seeds)), x.shape, 0, blocks)
        # A mask of ones and equal ids hide nothing.
        return normal(x, next(seeds)) if SPECS[name].differentiable else np.ones(x.shape, x.dtype)

    window, wide = arguments.window, jnp.int32(a.query.shape[-3] + a.key.shape[-3])
    return Arguments(
        map_present(fill, a),
        window and (_or(window[0], wide), _or(window[1], wide)),
        _or(arguments.dropout_key, jax.random.key(0)),
        tuple(_or(x, jnp.ones(x.shape, x.dtype)) for x in arguments.captures),
    )


def _or(x: Shaped, default: jax.Array) -> Shaped:
    return default if _is_shape(x) else x


def _positions(a: Operands, fill: Sequence[float]) -> dict[str, Shaped]:
    """Lengths that fill the buffers so far, and the offset that makes the queries the last keys."""
    queries, keys = a.query.shape[-3], a.key.shape[-3]
    batch = np.broadcast_shapes(*(x.shape for n in _POSITIONS if (x := getattr(a, n)) is not None))
    shares = np.resize(np.asarray(fill), batch)

    def length(given: Shaped, absent: int, made_up: np.ndarray) -> np.ndarray:
        chosen = absent if given is None else made_up if _is_shape(given) else given
        return np.broadcast_to(np.asarray(chosen, np.int64), batch)

    live = length(a.query_lengths, queries, np.ceil(queries * shares ** (queries > FEW_QUERIES)))
    # A cache holds at least the queries' own positions, unless they are its whole sequence.
    least = 1 if queries == keys and a.query_offset is None else np.minimum(live, keys)
    filled = np.maximum(np.ceil(keys * shares), least)
    ends = filled if a.key_lengths is None else length(a.key_lengths, keys, filled)
    offset = np.clip(ends, 0, keys) - np.clip(live, 0, queries)
    if a.query_offset is not None and a.query_offset.shape != batch:
        offset = offset.max()
    return {"key_lengths": ends, "query_lengths": live, "query_offset": np.int32(offset)}
