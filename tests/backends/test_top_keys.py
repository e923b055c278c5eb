"""`top_keys` on every back end.

Most inputs are small integers, whose scores every back end finds exactly. Ties are then many, and
the indices must be the oracle's own.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa.cuda.kernels.top import forward
from tests import oracle
from tests.harness import coin, jit, normal, poison
from tests.selections import indexer
from tests.steps import scatter, shuffled_table

memcheck = pytest.mark.memcheck
not_emulated = pytest.mark.backends("xla", "gpu")
CAUSAL = {"is_causal": True, "query_offset": 500}

CALLS = {
    "deepseek": indexer(9, 700, 100, N=64, H=128) | CAUSAL,
    "blocks": indexer(37, 600, 5, N=6, G=2, H=40) | CAUSAL | {"block_size": 7},
    "one-head": indexer(40, 150, 9, N=2, G=2, dtype=jnp.float16) | {"activation": None},
    "more-than-there-are": indexer(20, 30, 45) | {"is_causal": True, "query_offset": -3},
    "a-long-row": indexer(1, 5000, 300, B=1) | {"scale": -2.0},
    "float32": indexer(5, 100, 7, N=12, H=24, dtype=np.float32),
}


def run(backend, call, **static):
    arrays = {name: x for name, x in call.items() if jax.tree.leaves(x) and not np.isscalar(x)}
    choose = jit(lambda x: jax_sdpa.top_keys(**call | x | static, **backend.options()))
    return jax.device_get(choose(arrays))


def assert_exact(found, expected):
    assert [x.dtype for x in found] == [np.float32, np.int32]
    np.testing.assert_array_equal(found[1], expected[1])
    np.testing.assert_array_equal(found[0], expected[0])


def skip_float32_on_hopper(backend, call):
    if call["query"].dtype == np.float32 and backend.family == "sm90":
        pytest.skip("both families have the same kernel for float32")


@memcheck
@pytest.mark.parametrize("name", CALLS)
def test_exactly_the_best(backend, name):
    skip_float32_on_hopper(backend, CALLS[name])
    assert_exact(run(backend, CALLS[name]), oracle.top_keys(**CALLS[name]))


def test_scores_that_differ_in_their_last_bits(backend):
    call = indexer(9, 700, 100, N=64, H=128) | CAUSAL
    call |= {name: normal(call[name].shape, call[name].dtype) for name in ("query", "key")}
    scores, indices = run(backend, call)
    every = oracle.top_keys(**call | {"k": 700})[0]
    tolerance = 1e-5 * abs(every[np.isfinite(every)]).max()
    np.testing.assert_allclose(scores, np.take_along_axis(every, indices, -1), atol=tolerance)
    np.testing.assert_allclose(np.sort(scores), np.sort(every)[..., -100:], atol=tolerance)
    assert (np.diff(indices) > 0).all()


def test_infinities_and_nan(backend):
    call = CALLS["blocks"] | {"key": CALLS["blocks"]["key"].copy(), "activation": "relu"}
    call["query"] = np.where(call["query"] == 0, 1, call["query"]).astype(call["query"].dtype)
    call["head_weights"] = np.ones_like(call["head_weights"])
    call["head_weights"][:, ::2] = -1
    call["key"][0, 3, 0, 0], call["key"][:, 100:, 1, 1], call["key"][1, 510, 0] = (
        np.inf,
        np.inf,
        np.nan,
    )
    expected = oracle.top_keys(**call)
    assert np.isnan(expected[0]).any() and (expected[0] == np.inf).any()
    assert_exact(run(backend, call), expected)


@memcheck
def test_masks_hide_nan_and_minus_infinity_is_still_a_pick(backend):
    call, lengths = indexer(20, 1100, 400, N=3), np.int32([1100, 900])
    call["key"] = poison(call["key"], lengths)
    call["head_weights"][:, 3], call["activation"] = -np.inf, None
    call["query"][:, 3], call["key"][:, :900] = 1, 1 + abs(call["key"][:, :900])
    call["key"][0, 900:] = 1
    ids = np.int32(coin((2, 20))), np.int32(np.arange(1100) > 600)[None].repeat(2, 0)
    call |= {"key_value_seq_lengths": lengths, "segment_ids": ids, "scale": np.float32([0.5])}
    i, j = np.ogrid[:20, :1100]
    expected = oracle.top_keys(**call, mask=(i + j) % 3 != 0)
    assert (expected[1][expected[0] == -np.inf] >= 0).any() and (expected[1] < 0).any()
    assert_exact(run(backend, call, mask_mod=lambda b, h, i, j: (i + j) % 3 != 0), expected)


def test_a_mask_that_differs_among_the_heads_of_a_list():
    call, (h, _, j) = indexer(5, 40, 30, N=4, G=2), np.ogrid[:4, :5, :40]
    found = jax_sdpa.top_keys(**call, mask_mod=lambda b, h, i, j: j % 4 == h, implementation="xla")
    assert_exact(found, oracle.top_keys(**call, mask=j % 4 == h))


@pytest.mark.backends("gpu", "emulated")
def test_rounds(backend, monkeypatch):
    monkeypatch.setattr(forward, "SCRATCH_BYTES", 100_000)
    call = CALLS["blocks"] | {"k": 6}
    assert_exact(run(backend, call), oracle.top_keys(**call))


@memcheck
@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.int8])
def test_eight_bits(backend, dtype):
    call = indexer(5, 150, 20, N=8, H=48, dtype=jnp.bfloat16 if dtype != jnp.int8 else jnp.float16)
    stored = {}
    for name in ("key", "query")[: 1 + (dtype != jnp.int8)]:
        scale = np.where(coin((*call[name].shape[:-1], 1)), np.float32(-2), np.float32(0.5))
        stored[name] = jax_sdpa.Quantized(call[name].astype(dtype), scale)
        call[name] = call[name] * scale
    assert_exact(run(backend, call | stored), oracle.top_keys(**call))


@memcheck
@pytest.mark.parametrize("is_ragged", [True, False])
def test_pages(backend, is_ragged):
    """Sequence 1 misses a page, and the last is longer than its table."""
    counts, lengths = (
        np.int32([21, 1, 0, 3, 2] if is_ragged else [2] * 5),
        np.int32([333, 384, 100, 3, 385]),
    )
    call = indexer(counts.max(), 384, 20, B=5, N=8, G=2) | {"is_causal": True, "block_size": 3}
    call |= {"key": poison(call["key"], lengths), "key_value_seq_lengths": lengths}
    table = shuffled_table(5, 384, 16)
    paged = call | {"key": scatter(call["key"], table), "page_table": table}
    table[1, 2], call["key"][1, 32:48] = -1, np.nan
    expected = oracle.top_keys(**call, query_offset=lengths - counts)
    expected[0][4, 1] = np.nan
    if is_ragged:
        owned = np.arange(21) < counts[:, None]

        def as_rows(x, filler):
            return np.concatenate([np.full((2, *x.shape[2:]), filler, x.dtype), x[owned]])

        paged |= {name: as_rows(call[name], np.nan) for name in ("query", "head_weights")}
        paged["query_starts"] = 2 + np.int32([0, *np.cumsum(counts)])
        expected = as_rows(expected[0], -np.inf), as_rows(expected[1], -1)
    assert_exact(run(backend, paged), expected)


@memcheck
@pytest.mark.parametrize(
    "name", ["deepseek", "blocks", "one-head", "more-than-there-are", "float32"]
)
def test_gradients(backend, name):
    """Rows that choose nothing hold NaN, as do the cotangents of picks that do not exist."""
    call = dict(CALLS[name])
    skip_float32_on_hopper(backend, call)
    expected = oracle.top_keys(**call)
    is_empty = (expected[1] < 0).all((-2, -1))
    d_scores = normal(expected[0].shape, np.float32) * 1e-3
    exact = oracle.top_gradients(d_scores, **call)
    for x in ("query", "head_weights"):
        call[x] = call[x].copy()
        call[x][is_empty] = np.nan

    def gradients(primals):
        _, pull_back, _ = jax.vjp(
            lambda x: jax_sdpa.top_keys(**call | x, **backend.options()), primals, has_aux=True
        )
        return pull_back(jnp.where(expected[1] < 0, np.nan, d_scores))[0]

    found = jit(gradients)({x: call[x] for x in exact})
    for x, wanted in exact.items():
        assert found[x].dtype == call[x].dtype
        np.testing.assert_allclose(np.float64(found[x]), wanted, atol=0.01 * abs(wanted).max())


@not_emulated
def test_vmap_over_the_queries_alone(backend):
    call = indexer(9, 70, 6)
    stacked = np.stack([call["query"], -call["query"]])

    def total(query, key):
        return jax_sdpa.top_keys(**call | {"query": query, "key": key}, **backend.options())[
            0
        ].sum()

    found = jit(jax.vmap(jax.value_and_grad(total, 1), (0, None)))(stacked, call["key"])
    second = call | {"query": stacked[1]}
    scores = oracle.top_keys(**second)[0]
    exact = oracle.top_gradients(np.ones_like(scores), **second)["key"]
    assert found[0][1] == scores.sum()
    np.testing.assert_allclose(np.float64(found[1][1]), exact, atol=0.01 * abs(exact).max())
