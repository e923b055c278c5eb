"""Times one decode step of many continuations of a few prompts, shuffled in the batch.

Every kernel is counted, the search for shared pages too. By hand is `attention` on a copy of each
prompt in one piece, `paged_attention` on the rest, and `merge`. Unshared is the same step where
each sequence has its own copy of its prompt's pages.
"""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_sdpa
from benchmarks import rows, run, timing

COLUMNS = ("jax_sdpa", "Ragged", "By hand", "Unshared")
TOLERANCE = 0.01


@dataclasses.dataclass(frozen=True)
class Rollouts:
    name: str
    groups: int
    samples: int  # of each group's prompt
    prefix: int  # in whole pages, as is the suffix
    suffix: int
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    page: int = 16


WORKLOADS = [
    Rollouts("one-prompt-16k", 1, 128, 16384, 256),
    Rollouts("rollouts-8x16", 8, 16, 4096, 512),
]


class Arrays(NamedTuple):
    query: Any
    key_pages: Any
    value_pages: Any
    page_table: Any
    key_value_seq_lengths: Any


def groups_of(w: Rollouts) -> np.ndarray:
    """Each sequence's."""
    return np.random.default_rng(0).permutation(w.groups * w.samples) // w.samples


def arrays_of(w: Rollouts) -> Arrays:
    count, shared = w.groups * w.samples, w.groups * w.prefix // w.page
    pages = np.random.default_rng(1).permutation(shared + count * w.suffix // w.page)
    prompts, own = pages[:shared].reshape(w.groups, -1), pages[shared:].reshape(count, -1)
    pool = (len(pages), w.page, w.kv_heads, w.head_dim)
    return Arrays(
        rows.normal(0, (count, 1, w.heads, w.head_dim)),
        rows.normal(1, pool),
        rows.normal(2, pool),
        jnp.asarray(np.concatenate([prompts[groups_of(w)], own], 1), jnp.int32),
        jnp.asarray(np.full(count, w.prefix + w.suffix, np.int32)),
    )


def as_batch(x: Arrays, **options: Any) -> Any:
    return jax_sdpa.paged_attention(**x._asdict(), **options)


def as_ragged(x: Arrays, starts: jax.Array, **options: Any) -> Any:
    return as_batch(x._replace(query=x.query[:, 0]), query_starts=starts, **options)


@jax.jit
def unshared(x: Arrays) -> Arrays:
    table = x.page_table
    copies = (pool[table.ravel()] for pool in (x.key_pages, x.value_pages))
    own = jnp.arange(table.size, dtype=jnp.int32).reshape(table.shape)
    return Arrays(x.query, *copies, own, x.key_value_seq_lengths)


def by_hand(w: Rollouts, x: Arrays, **options: Any) -> timing.Call:
    order, columns = np.argsort(groups_of(w), kind="stable"), w.prefix // w.page

    @jax.jit
    def split(x: Arrays) -> tuple[Arrays, jax.Array, jax.Array]:
        prompts = x.page_table[order[:: w.samples], :columns]
        key, value = (jax.lax.collapse(pool[prompts], 1, 3) for pool in x[1:3])
        lengths = x.key_value_seq_lengths - w.prefix
        rest = x._replace(page_table=x.page_table[:, columns:], key_value_seq_lengths=lengths)
        return rest, key, value

    def attend(rest: Arrays, key: jax.Array, value: jax.Array) -> Any:
        query = rest.query[order].reshape(w.groups, w.samples, w.heads, w.head_dim)
        shared = jax_sdpa.attention(query, key, value, return_residual=True, **options)
        shared = [jax.lax.collapse(y, 0, 2)[np.argsort(order), None] for y in shared]
        own = as_batch(rest, return_residual=True, **options)
        return jax_sdpa.merge(*zip(shared, own, strict=True))[0]

    return rows.compiled_call(attend, *split(x))


def check(x: Arrays, outs: dict[str, Any]) -> None:
    """Holds the last head of some sequences to exact attention."""
    query, table, lengths = (np.asarray(y) for y in (x.query, *x[3:]))
    pools = [np.asarray(pool[:, :, -1]) for pool in x[1:3]]
    for b in range(0, len(table), max(len(table) // 4, 1)):
        cache = (pool[table[b]].reshape(-1, pool.shape[-1]) for pool in pools)
        expected = rows.exact_rows(query[b, :, -1], *cache, lengths[b, None])
        for who, out in outs.items():
            rows.error(rows.on_host(out).reshape(query.shape)[b, :, -1], expected, TOLERANCE, who)


def prepare(w: Rollouts, implementation: str = "cuda") -> dict[str, timing.Call]:
    """Each contender's call, once its result is right."""
    x, options = arrays_of(w), {"implementation": implementation}
    starts = jnp.asarray(np.arange(len(x.query) + 1, dtype=np.int32))
    calls = {
        "jax_sdpa": rows.compiled_call(lambda x: as_batch(x, **options), x),
        "Ragged": rows.compiled_call(lambda *x: as_ragged(*x, **options), x, starts),
        "By hand": by_hand(w, x, **options),
        "Unshared": rows.compiled_call(lambda x: as_batch(x, **options), unshared(x)),
    }
    check(x, {who: call() for who, call in calls.items()})
    return calls


def main(arguments: Sequence[str]) -> None:
    parser = rows.parser("prefixes", __doc__)
    options = parser.parse_args(arguments)
    chosen = rows.choose(parser, WORKLOADS, options.workloads)
    run.require_gpu()
    prepared = rows.prepare_all(prepare, chosen)
    rows.print_head("Microseconds", COLUMNS)
    for w, calls in zip(chosen, prepared, strict=True):
        found = timing.time_calls({who: [call] for who, call in calls.items()})
        rows.print_row(w.name, COLUMNS, {who: f"{x.microseconds:.0f}" for who, x in found.items()})
        if options.kernels:
            rows.print_kernels(found["jax_sdpa"])


if __name__ == "__main__":
    main(sys.argv[1:])
