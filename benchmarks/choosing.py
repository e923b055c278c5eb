"""Times `top_keys`, what `return_weights` adds to a forward call, and a sparse layer's train step.

`top_keys` is causal, with ReLU, head weights and one list. Beside it is the same in plain JAX: an
einsum and `lax.top_k` on 256 queries at a time. The sparse layer has DeepSeek's shapes, and its
step includes the indexer, the indexer's loss and all gradients. The dense layer beside it has head
dims 192 and 128.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sdpa
from benchmarks import rows, run, selection, timing

HEADS, HEAD_DIM, PICKS = 64, 128, 2048
_CHUNK = 256


@dataclasses.dataclass(frozen=True)
class Workload:
    """`ours` and `other` are functions of what `arrays` gives."""

    name: str
    arrays: Callable[[], Any]
    ours: Callable[[Any], Any]
    other: Callable[[Any], Any]
    check: Callable[[Any, Any], None]  # of their results


def indexer_arrays(batch: int, queries: int, keys: int) -> tuple[jax.Array, ...]:
    return (
        rows.normal(0, (batch, queries, HEADS, HEAD_DIM)),
        rows.normal(1, (batch, keys, 1, HEAD_DIM)),
        rows.normal(2, (batch, queries, HEADS), jnp.float32),
    )


def top_keys(x: Any) -> tuple[jax.Array, jax.Array]:
    query, key, weights = x
    return jax_sdpa.top_keys(
        *(query, key, PICKS),
        head_weights=weights,
        activation="relu",
        is_causal=True,
        query_offset=key.shape[1] - query.shape[1],
        implementation="cuda",
    )


def plain_top_keys(x: Any) -> tuple[jax.Array, jax.Array]:
    query, key, weights = x
    size, keys = min(_CHUNK, query.shape[1]), key.shape[1]

    def of_chunk(first: jax.Array) -> Any:
        own, gains = (jax.lax.dynamic_slice_in_dim(y, first, size, 1) for y in (query, weights))
        products = jnp.einsum("btnh,bsh->btns", own, key[:, :, 0], preferred_element_type="float32")
        scores = (gains[..., None] * jax.nn.relu(products * HEAD_DIM**-0.5)).sum(2)
        positions = first + jnp.arange(size) + keys - query.shape[1]
        return jax.lax.top_k(
            jnp.where(jnp.arange(keys) <= positions[:, None], scores, -jnp.inf), PICKS
        )

    found = jax.lax.map(of_chunk, jnp.arange(0, query.shape[1], size))
    scores, indices = (jax.lax.collapse(y.swapaxes(0, 1), 1, 3)[:, :, None] for y in found)
    return scores, indices


def _same_scores(ours: Any, other: Any) -> None:
    found, expected = (np.sort(np.asarray(x[0][:, ::61])) for x in (ours, other))
    rows.error(found, expected, 1e-4, "jax_sdpa")


def _add_up(ours: Any, other: Any) -> None:
    """The weights of each row of each head come to 1."""
    out, weights = ours
    rows.error(np.asarray(weights.sum()), np.float32(out[..., 0].size), 1e-3, "jax_sdpa")


def _finite(ours: Any, other: Any) -> None:
    if not all(jnp.isfinite(x).all() and x.any() for x in jax.tree.leaves((ours, other))):
        raise RuntimeError("a gradient is not finite, or is zero")


def _with_weights(
    name: str, arrays: Callable[[], Any], attend: Callable[..., Any], form: str
) -> Workload:
    return Workload(name, arrays, functools.partial(attend, return_weights=form), attend, _add_up)


def _of_keys(name: str, query: tuple[int, ...], key: tuple[int, ...], causal: bool) -> Workload:
    def attend(x: Any, **options: Any) -> Any:
        options |= {"is_causal": causal, "query_offset": key[1] - query[1]}
        return jax_sdpa.attention(*x, **options, implementation="cuda")

    def arrays() -> Any:
        return rows.normal(0, query), rows.normal(1, key), rows.normal(2, key)

    return _with_weights(f"keys-{name}", arrays, attend, "keys")


def _of_selection(w: selection.Workload) -> Workload:
    arrays, attend = (functools.partial(x, w) for x in (selection.arrays_of, selection.attend))
    return _with_weights(f"selection-{w.name}", arrays, attend, "selection")


def layer_arrays(tokens: int) -> dict[str, Any]:
    def vectors(seed: int, heads: int, dim: int) -> jax.Array:
        return rows.normal(seed, (1, tokens, heads, dim))

    return {
        "indexer": indexer_arrays(1, tokens, tokens),
        "sparse": (vectors(3, HEADS, 576), vectors(4, 1, 576), vectors(5, HEADS, 512)),
        "dense": tuple(vectors(6 + i, HEADS, dim) for i, dim in enumerate((192, 192, 128, 128))),
    }


def sparse_step(x: dict[str, Any]) -> Any:
    query, latent, d_out = x["sparse"]

    def layer(query: jax.Array, latent: jax.Array, indexer: Any) -> tuple[jax.Array, jax.Array]:
        scores, indices = top_keys(indexer)
        out, weights = jax_sdpa.attention(
            *(query, latent, None),
            value_dim=512,
            is_causal=True,
            selection=jax_sdpa.Selection(indices),
            return_weights="selection",
            implementation="cuda",
        )
        log_likelihoods = jnp.where(indices < 0, 0, jax.nn.log_softmax(scores))
        return out, -(weights * log_likelihoods).sum() / HEADS

    return jax.vjp(layer, query, latent, x["indexer"])[1]((d_out, jnp.float32(1)))


def dense_step(x: dict[str, Any]) -> Any:
    attend = functools.partial(jax_sdpa.attention, is_causal=True, implementation="cuda")
    return jax.vjp(attend, *x["dense"][:3])[1](x["dense"][3])


WORKLOADS = [
    *(
        Workload(
            name, functools.partial(indexer_arrays, *x), top_keys, plain_top_keys, _same_scores
        )
        for name, x in {"index-32k": (1, 4096, 32768), "index-decode": (32, 1, 65536)}.items()
    ),
    _of_keys("causal-8k", (1, 8192, 32, 128), (1, 8192, 8, 128), True),
    _of_keys("d64-2k", (8, 2048, 16, 64), (8, 2048, 16, 64), False),
    _of_keys("d32-2k", (8, 2048, 16, 32), (8, 2048, 16, 32), False),
    _of_keys("decode", (32, 1, 32, 128), (32, 8192, 8, 128), True),
    *map(_of_selection, selection.WORKLOADS),
    Workload("layer-64k", functools.partial(layer_arrays, 65536), sparse_step, dense_step, _finite),
]


def prepare(w: Workload) -> dict[str, timing.Call]:
    x = w.arrays()
    return {"jax_sdpa": rows.compiled_call(w.ours, x), "Beside": rows.compiled_call(w.other, x)}


def main(arguments: Sequence[str]) -> None:
    parser = rows.parser("choosing", __doc__)
    options = parser.parse_args(arguments)
    chosen = rows.choose(parser, WORKLOADS, options.workloads)
    run.require_gpu()
    prepared, columns = rows.prepare_all(prepare, chosen), ("jax_sdpa", "Beside", "Ratio")
    rows.print_head("Microseconds", columns)
    for w, calls in zip(chosen, prepared, strict=True):
        w.check(*(call() for call in calls.values()))
        found = timing.time_calls({who: [x] for who, x in calls.items()})
        ours, other = (found[who].microseconds for who in calls)
        cells = (f"{ours:.0f}", f"{other:.0f}", f"{ours / other:.2f}")
        rows.print_row(w.name, columns, dict(zip(columns, cells, strict=True)))
        if options.kernels:
            rows.print_kernels(found["jax_sdpa"])


if __name__ == "__main__":
    main(sys.argv[1:])
