"""A few queries against a cache, in one piece or in pages, on every back end."""

import jax
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa import Config
from tests.harness import assert_accurate, check, inputs, jit, normal
from tests.steps import cache, paginate, run_paged

# Both families decode with the same kernels, so one is emulated.
pytestmark = pytest.mark.backends("xla", "gpu", "emulated-sm80")
quick, memcheck = pytest.mark.quick, pytest.mark.memcheck
not_emulated = pytest.mark.backends("xla", "gpu")
on_kernels = pytest.mark.backends("gpu", "emulated")


@memcheck
def test_nan_past_each_length(backend):
    check(backend, **cache(1, 3, [1, 3]), gradients=False)


@pytest.mark.parametrize("group", [4, 7])
@pytest.mark.parametrize(
    ("pack_gqa", "num_splits"),
    [
        (None, None),
        pytest.param(True, 1, marks=on_kernels),
        pytest.param(True, 2, marks=[on_kernels, memcheck]),
        pytest.param(False, 1, marks=on_kernels),
        pytest.param(False, 2, marks=on_kernels),
        pytest.param(False, None, marks=on_kernels),
    ],
)
def test_one_query(backend, group, pack_gqa, num_splits):
    """The short sequences leave a split empty, and the last one leaves all of them empty."""
    call = cache(1, 300, [300, 129, 1, 0], N=2 * group, K=2)
    check(backend, **call, config=Config(pack_gqa=pack_gqa, num_splits=num_splits), gradients=False)


@pytest.mark.parametrize("T", [2, 5, 16])
def test_a_few_queries(backend, T):
    check(backend, **cache(T, 700, [700, 257, 3], N=8), gradients=False)


def test_mostly_empty_cache(backend):
    check(backend, **cache(1, 8192, [130], N=4, K=1), gradients=False)


@pytest.mark.parametrize("num_splits", [1, pytest.param(2, marks=on_kernels)])
def test_features_in_a_decode_step(backend, num_splits):
    call = cache(2, 600, [600, 333])
    key_ids = np.int32([np.arange(600) // 400] * 2)
    check(
        backend,
        **call,
        mask=np.arange(600) >= np.reshape([0, 140], (2, 1, 1, 1)),
        bias=normal((4, 1, 600), np.float32),
        segment_ids=(np.int32([[1, 1], [0, 0]]), key_ids),
        local_window_size=(250, 0),
        logits_soft_cap=5.0,
        sinks=normal((4,), np.float32),
        config=Config(num_splits=num_splits),
        gradients=False,
    )


@pytest.mark.parametrize("T", [1, 70])
def test_gradients_of_a_call_that_split(backend, T):
    check(backend, **inputs(T, 520, B=1), config=Config(num_splits=2))


@on_kernels
def test_one_split_runs_where_the_heuristic_would_take_more(backend):
    call = cache(1, 4096, [4000], N=4, K=1)

    def splits(config):
        return jax_sdpa.explain(**call, **backend.options(config)).details["splits"]

    assert splits(Config()) != 1
    assert splits(Config(num_splits=1)) == 1
    check(backend, **call, config=Config(num_splits=1), gradients=False)


@pytest.mark.parametrize(
    ("T", "page_size"),
    [
        pytest.param(1, 16, marks=[quick, memcheck]),
        (4, 48),
        pytest.param(1, 192, marks=not_emulated),
        pytest.param(150, 16, marks=memcheck),
        pytest.param(150, 128, marks=not_emulated),
        pytest.param(3, 1, marks=memcheck),
        pytest.param(3, 6, marks=not_emulated),
    ],
)
def test_paged(backend, T, page_size):
    call = cache(T, 384, [384, 197, 2, 0], N=8)
    assert_accurate(run_paged(backend, paginate(call, page_size)), **call)


@memcheck
@pytest.mark.backends("gpu")
@pytest.mark.parametrize(
    ("H", "dtype"),
    [
        (128, "bfloat16"),
        (256, "bfloat16"),
        pytest.param(256, "float32", marks=pytest.mark.backends("sm80")),
    ],
)
def test_paged_wide_heads(backend, H, dtype):
    """Each width gets other machine code for its copies."""
    call = cache(1, 384, [384, 197], N=8, K=1, H=H, dtype=jax.numpy.dtype(dtype))
    results = run_paged(backend, paginate(call, 16))
    assert_accurate(results, storage=backend.storage(call["query"].dtype), **call)


def test_paged_features(backend):
    call = cache(2, 384, [384, 197])
    options = {"scale": 0.3, "local_window_size": 70, "logits_soft_cap": 5.0}
    options["sinks"] = normal((4,), np.float32)
    assert_accurate(run_paged(backend, paginate(call, 32), **options), **call, **options)


def test_paged_under_vmap(backend):
    """Each mapped example is an unbatched call, and all share the pages."""
    call = cache(1, 64, [64, 20, 33])
    paged = paginate(call, 16)

    def one(query, table, length):
        pages = paged["key_pages"], paged["value_pages"]
        return backend.paged_attention(query, *pages, table, length)

    out = jit(jax.vmap(one))(paged["query"], paged["page_table"], paged["key_value_seq_lengths"])
    assert_accurate({"out": out}, **call)


def test_decode_loop_matches_prefill(backend):
    def token_by_token(query, key, value, is_causal, return_residual):
        def step(position, row):
            lengths = jax.numpy.full(2, position + 1)
            results = backend.attention(
                row[:, None], key, value, key_value_seq_lengths=lengths, return_residual=True
            )
            return position + 1, [x[:, 0] for x in results]

        return [x.swapaxes(0, 1) for x in jax.lax.scan(step, 0, query.swapaxes(0, 1))[1]]

    check(backend, attention=token_by_token, **inputs(6), is_causal=True, gradients=False)
