"""A server's step, as one padded call for the oracle, and as `paged_attention` takes it."""

import jax
import numpy as np

from tests.harness import assert_accurate, coin, inputs, jit, poison


def cache(T, capacity, lengths, **shape):
    """A call whose queries are the last T positions of a cache with NaN past each length."""
    call, lengths = inputs(T, capacity, B=len(lengths), **shape), np.int32(lengths)
    call |= {name: poison(call[name], lengths) for name in ("key", "value")}
    return call | {"key_value_seq_lengths": lengths, "query_offset": lengths - T, "is_causal": True}


def step(requests, capacity, **shape):
    """The same for requests of (queries, length)."""
    counts, lengths = np.int32(requests).T
    call = cache(max(counts), capacity, lengths, **shape)
    return call | {"query_seq_lengths": counts, "query_offset": lengths - counts}


def scatter(x, table, filler=np.nan):
    """A pool with three spare pages, whose `table` holds the cache `x`."""
    pages = x.reshape(table.size, -1, *x.shape[2:])
    pool = np.full((table.size + 3, *pages.shape[1:]), filler).astype(x.dtype)
    pool[table.ravel()] = pages
    return pool


def shuffled_table(batch, capacity, page_size):
    count = batch * capacity // page_size
    return (
        np.random.default_rng(0).permutation(count + 3)[:count].astype(np.int32).reshape(batch, -1)
    )


def paginate(call, page_size):
    """`paged_attention`'s arguments for the same cache, shuffled among pages of NaN.

    Entries that must not be used are out of range, or name a page of NaN.
    """
    lengths = call["key_value_seq_lengths"]
    table = shuffled_table(*call["key"].shape[:2], page_size)
    paged = {f"{name}_pages": scatter(call[name], table) for name in ("key", "value")}
    first = np.arange(table.shape[1]) * page_size
    if "local_window_size" in call:
        freed = first + page_size <= call["query_offset"][:, None] - call["local_window_size"]
        for pool in paged.values():
            pool[table[freed]] = np.nan
    wild = np.where(coin(table.shape), -(2**31), 2**31 - 1).astype(np.int32)
    paged |= {"query": call["query"], "key_value_seq_lengths": lengths}
    paged["page_table"] = np.where(first >= lengths[:, None], wild, table)
    if "query_seq_lengths" in call:
        paged["query_starts"] = np.int32([0, *np.cumsum(call["query_seq_lengths"])])
        padding = np.full((3, *call["query"].shape[2:]), np.nan, call["query"].dtype)
        paged["query"] = np.concatenate([call["query"][_owned(call)], padding])
    if "selection" in call:
        paged["selection"] = jax.tree.map(lambda x: _as_rows(call, x), call["selection"])
    return paged


def _as_rows(call, x):
    if "query_seq_lengths" not in call:
        return x
    return np.concatenate([x[_owned(call)], np.zeros((3, *x.shape[2:]), x.dtype)])


def _owned(call):
    return np.arange(call["query"].shape[1]) < call["query_seq_lengths"][:, None]


def run_paged(backend, paged, **options):
    attend = jit(lambda arrays: backend.paged_attention(**arrays, **options, return_residual=True))
    return dict(zip(("out", "residual"), jax.device_get(attend(paged)), strict=True))


def unpack(results, call):
    """Ragged results in the padded call's shape. Their own padding must be that of empty rows."""
    if "query_seq_lengths" not in call:
        return results
    owned, padded = _owned(call), {}
    for name, x in results.items():
        filler = 0 if name == "out" else -np.inf
        np.testing.assert_array_equal(np.float32(x[owned.sum() :]), filler)
        padded[name] = np.full((*owned.shape, *x.shape[1:]), filler, x.dtype)
        padded[name][owned] = x[: owned.sum()]
    return padded


def check_paged(backend, call, paged, **options):
    """Runs `paged` with the call's options and these, and holds it to the oracle of `call`."""
    shared = ("scale", "local_window_size", "logits_soft_cap", "sinks")
    found = run_paged(backend, paged, **{x: call[x] for x in shared if x in call}, **options)
    found = unpack(found, call)
    assert_accurate(found, storage=backend.storage(call["query"].dtype), **call)
    return found
