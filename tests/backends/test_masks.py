"""Windows, offsets, lengths, segments and masks on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.harness import assert_identical, check, coin, compile_call, cotangents, inputs, poison

quick, memcheck = pytest.mark.quick, pytest.mark.memcheck
not_emulated = pytest.mark.backends("xla", "gpu")
INT32 = np.iinfo(np.int32)


@pytest.mark.parametrize("offset", [130, 7, -60, -150, 10_000])
def test_causal_offset(backend, offset):
    check(backend, **inputs(150, 280, B=1), is_causal=True, query_offset=offset)


@memcheck
def test_offset_for_each_example(backend):
    offsets = np.int32([130, 0, -60, INT32.max, INT32.min])
    check(backend, **inputs(150, 280, B=5, N=2, K=1), is_causal=True, query_offset=offsets)


@pytest.mark.parametrize(
    "window",
    [pytest.param(40, marks=memcheck), (150, 0), (0, 0), (-10, 140), (200, -30), (-5, -5)],
    ids=str,
)
def test_window_alone(backend, window):
    check(backend, **inputs(290, 333, B=1, N=2, K=1), local_window_size=window)


@not_emulated
@pytest.mark.parametrize("window", [(0, 31), (0, 0)], ids=str)
def test_narrow_window_with_more_keys_than_queries(backend, window):
    check(backend, **inputs(2048, 2080, B=1, N=1, K=1), local_window_size=window)


def test_causal_window_with_offset(backend):
    call = inputs(150, 420, B=1)
    check(backend, **call, is_causal=True, local_window_size=(100, 50), query_offset=270)


@not_emulated
def test_window_with_extreme_offsets(backend):
    offsets = np.int32([INT32.max, INT32.min, 2**30, -(2**30), 100])
    call = inputs(70, 150, B=5, N=2, K=1)
    check(backend, **call, local_window_size=(2**30 - 20, 2**30 - 20), query_offset=offsets)


def fill_freed_memory_with_nan():
    jax.block_until_ready([jnp.full(2**power, jnp.nan) for power in (10, 14, 18, 22)])


@pytest.mark.parametrize(
    ("queries", "keys", "is_causal"),
    [
        pytest.param(None, [200, 1, 128, 0], False, id="keys"),
        pytest.param([150, 1, 128, 0], None, False, id="queries", marks=not_emulated),
        pytest.param([150, 3, 0, 70], [77, 0, 9, 200], True, id="both", marks=[quick, memcheck]),
        pytest.param([151, -1, INT32.max, 64], [INT32.max, 50, 201, INT32.min], True, id="wild"),
    ],
)
def test_padding_affects_nothing(backend, queries, keys, is_causal):
    call = inputs(150, 200, B=4, N=2, K=1)
    call |= cotangents(call)
    if queries:
        call |= {name: poison(call[name], queries) for name in ("query", "d_out", "d_residual")}
        call["query_seq_lengths"] = np.int32(queries)
    if keys:
        call |= {name: poison(call[name], keys) for name in ("key", "value")}
        call["key_value_seq_lengths"] = np.int32(keys)
    fill_freed_memory_with_nan()
    check(backend, **call, is_causal=is_causal)


def test_cotangents_of_empty_rows_affect_nothing(backend):
    call = inputs(150, 280, B=1)
    given = cotangents(call)
    # Unlike a padded query's, such a row's output cotangent has to be finite.
    given["d_out"][:, :60], given["d_residual"][:, :60] = 1e20, np.nan
    check(backend, **call, **given, is_causal=True, query_offset=-60)


def documents(*lengths):
    return np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)


SEGMENTS = {
    "packed": np.stack([documents(100, 3, 197), documents(128, 128, 44)]),
    "one_and_all": np.stack([documents(300), np.arange(300, dtype=np.int32)]),
    "unsorted": np.random.default_rng(0).choice(np.int32([INT32.min, -1, 0, INT32.max]), (2, 300)),
    # Blocks whose ranges of ids overlap, or whose ends agree, and that still differ.
    "recurring": np.stack([documents(10, 100, 60, 130) % 2, documents(*[1] * 300) % 2 * 9]),
}


@pytest.mark.parametrize("name", SEGMENTS)
def test_causal_segments(backend, name):
    check(backend, **inputs(300, N=2, K=1), segment_ids=SEGMENTS[name], is_causal=True)


@memcheck
def test_segment_pair(backend):
    query_ids = np.stack([documents(40, 30, 7), documents(0, 77)])
    key_ids = np.stack([documents(130, 0, 131), documents(5, 200, 56)])
    check(backend, **inputs(77, 261), segment_ids=(query_ids, key_ids))


def test_changing_one_document_leaves_the_other_bit_identical(backend):
    call = inputs(300, B=1) | {"segment_ids": documents(110, 190)[None], "is_causal": True}
    changed = {name: x.copy() for name, x in inputs(300, B=1).items()}
    for name, x in inputs(110, B=1, seed=1).items():
        changed[name][:, :110] = 4 * x
    run, given = compile_call(backend.attention, call), cotangents(call)
    before, after = run(call, **given), run(call | changed, **given)
    assert not np.array_equal(before["out"], after["out"])
    # The queries' gradient is summed in no fixed order, unless the Config asks for one.
    for name in ("out", "residual", "d_key", "d_value"):
        assert_identical(after[name][:, 110:], before[name][:, 110:])


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((2, 4, 141, 203), marks=[quick, memcheck]),
        pytest.param((2, 1, 1, 203), marks=memcheck),
        (141, 203),
        (4, 141, 1),
    ],
    ids=str,
)
def test_random_mask(backend, shape):
    check(backend, **inputs(141, 203), mask=coin(shape))


def test_mask_true_only_in_the_top_left_quarter(backend):
    mask = np.zeros((1, 1, 400, 400), bool)
    mask[..., :200, :200] = True
    check(backend, **inputs(400, B=1, N=2, K=1), mask=mask)


def test_mask_of_empty_full_and_nearly_full_blocks(backend):
    mask = np.kron(coin((1, 2, 3, 3)), np.ones((128, 128), bool))
    mask[..., 127, 255] ^= True
    mask[..., 256, 0] ^= True
    check(backend, **inputs(384, B=1, N=2, K=1), mask=mask)


@pytest.mark.backends("gpu")
def test_uneven_work_on_more_tiles_than_multiprocessors(backend):
    ends = np.random.default_rng(0).integers(0, 270, (2, 30), np.int32)
    call = inputs(260, B=30, N=4, K=2)
    check(backend, **call, is_causal=True, query_seq_lengths=ends[0], key_value_seq_lengths=ends[1])
