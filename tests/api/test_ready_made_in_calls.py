"""Ready-made mods fit their tables to the call, or say why they do not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_sdpa
from jax_sdpa import mods
from tests.harness import jit
from tests.sharding.support import make_mesh

MOST = 2**31 - 1
X = np.zeros((2, 8, 4, 16), np.float16)
IDS = np.ones((2, 8), int)
TREE = [-1, 0, 0], 5
KEY_POSITIONS = np.array([[6, 7, 8, -1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5, 6, 7]])
POSITIONS = np.array([[3, 8, 6], [1, 0, 5]])
BY_POSITION = (KEY_POSITIONS[:, None] >= 0) & (KEY_POSITIONS[:, None] <= POSITIONS[..., None])
on_cpu = pytest.mark.usefixtures("on_cpu")


def arrays(queries):
    """With equal scores and one-hot values, the output is the weights."""
    value = np.broadcast_to(np.eye(8, 16, dtype=X.dtype)[:, None], X.shape)
    return X[:, :queries], X, value


def seen(out):
    return np.asarray(out)[..., 0, :8] > 0


MISFITS = {
    "8 query heads, but the call has 4": lambda: {"score_mod": mods.alibi(np.ones(8))},
    "2 query heads, but the call has 4": lambda: {"score_mod": mods.relative_bias(np.ones((2, 3)))},
    r"\[N, buckets\], has entries for 32": lambda: {"score_mod": mods.t5_bias(np.ones((32, 4)))},
    "3 batch rows, but the call has 2": lambda: {"mask_mod": mods.prefix_lm([1, 2, 3])},
    "span_ids covers 6 key positions, but the call has 8": lambda: {
        "mask_mod": mods.any_of(mods.causal(), mods.bidirectional_spans(IDS[:, :6]))
    },
    "0 to 7, but the call's are 1 to 8": lambda: {
        "mask_mod": mods.bidirectional_spans(IDS),
        "query_offset": 1,
    },
    "key_positions covers 7": lambda: {
        "mask_mod": lambda *at: ~mods.causal_by_position(IDS[:, :7])(*at)
    },
    r"T is 8, but has \[2, 16\]": lambda: {
        "mask_mod": mods.causal_by_position(IDS, np.tile(IDS, 2)),
        "query_offset": 2,
    },
    "pass q_idx on unchanged": lambda: {
        "mask_mod": jax.jit(mods.causal_by_position(IDS, IDS)),
        "query_offset": 2,
    },
    "blocks covers 6 key": lambda: {"mask_mod": mods.block_sparse(np.ones((4, 3)), 2)},
    "blocks has entries for 3 query heads": lambda: {
        "mask_mod": mods.block_sparse(np.ones((3, 4, 4)), 2)
    },
    "4 query positions, but with a traced offset": lambda: {
        "mask_mod": mods.block_sparse(np.ones((2, 4)), 2),
        "query_offset": jnp.int32(0),
    },
    r"\(2, 3\) covers 6": lambda: {"mask_mod": mods.neighborhood((2, 3), 1)},
    r"ends at position \[6\]": lambda: {"mask_mod": mods.draft_tree([-1, 0, 0], 4)},
    "start has entries for 3": lambda: {"mask_mod": mods.draft_tree([-1], [7, 7, 7])},
    "local_window_size counts slots.*by_depth": lambda: {
        "mask_mod": mods.draft_tree(*TREE),
        "local_window_size": (2, 0),
    },
    "sliding_window counts slots": lambda: {
        "mask_mod": mods.all_of(mods.sliding_window(2), mods.draft_tree(*TREE))
    },
    "alibi counts slots": lambda: {
        "mask_mod": mods.draft_tree(*TREE),
        "score_mod": mods.alibi([1.0]),
    },
    "alibi needs a query_offset": lambda: {"score_mod": mods.alibi([1.0]), "query_offset": -MOST},
    "in all 8 rows": lambda: {"mask_mod": mods.causal(), "query_offset": MOST - 2},
    "size must be at least 1": lambda: mods.chunks(0),
    "heads must be at least 1": lambda: mods.alibi_slopes(0),
    "block_size must be at least 1": lambda: mods.block_sparse([[1]], (2, 0)),
    "window must be at least 1": lambda: mods.causal_by_position(IDS, window=0),
    "radius must be at least 0": lambda: mods.neighborhood((2, 4), -1),
    "fit int32, but holds 1099511627776": lambda: mods.causal_by_position(IDS << 40),
    "3 parents must be a token's number": lambda: mods.draft_tree([-1, 0, 3], 5),
}


@on_cpu
@pytest.mark.parametrize("message", MISFITS)
def test_a_misfit_is_refused(message):
    with pytest.raises(ValueError, match=message):
        jax_sdpa.explain(X, X, X, **MISFITS[message]())


@on_cpu
def test_a_table_must_be_mapped_with_the_queries():
    def attend(x, **options):
        return jax_sdpa.attention(x, x, x, **options)

    with pytest.raises(ValueError, match="2 batch rows, but the call has 1"):
        jax.vmap(functools.partial(attend, mask_mod=mods.prefix_lm([2, 5])))(X)
    alibi, spec = mods.alibi(mods.alibi_slopes(4)), P(None, None, "model")

    def by_global_head(score, b, h, i, j):
        return alibi(score, b, h + 2 * jax.lax.axis_index("model"), i, j)

    def on_shards(mod):
        run = functools.partial(jax_sdpa.attention, score_mod=mod)
        with jax.set_mesh(make_mesh("A", model=2)):
            return jax.device_get(
                jit(jax.shard_map(run, in_specs=spec, out_specs=spec))(*arrays(8))
            )

    with pytest.raises(ValueError, match="4 query heads, but the call has 2"):
        on_shards(alibi)
    expected = jax_sdpa.attention(*arrays(8), score_mod=alibi)
    np.testing.assert_allclose(on_shards(by_global_head), expected, atol=1e-3)


@on_cpu
def test_tables_span_the_whole_sequence_under_context_parallelism():
    positions, spec = np.tile(POSITIONS, 3)[:, :8], P(None, "context")

    def on_shards(*tables):
        run = functools.partial(
            jax_sdpa.context_parallel_attention,
            axis_name="context",
            token_order="zigzag",
            mask_mod=mods.causal_by_position(*tables),
        )
        shards = [jax_sdpa.zigzag(x, 2) for x in arrays(8)]
        with jax.set_mesh(make_mesh("A", context=2)):
            out = jit(jax.shard_map(run, in_specs=spec, out_specs=spec))(*shards)
        return jax_sdpa.unzigzag(np.asarray(out), 2)

    with pytest.raises(ValueError, match="4 key positions, but the call has 8"):
        on_shards(KEY_POSITIONS[:, :4])
    with pytest.raises(ValueError, match=r"T is 8, but has \[2, 4\]"):
        on_shards(KEY_POSITIONS, positions[:, :4])
    expected = np.tile(BY_POSITION, (3, 1))[:, :8]
    np.testing.assert_array_equal(seen(on_shards(KEY_POSITIONS, positions)), expected)


@pytest.mark.backends("xla", "gpu")
@pytest.mark.parametrize("offset", [5, np.int32([5, -2]), np.array(4)], ids=["int", "[B]", "[]"])
def test_query_positions_go_by_row(backend, offset):
    mask = mods.causal_by_position(KEY_POSITIONS, POSITIONS)
    out = backend.attention(*arrays(3), mask_mod=mask, query_offset=offset)
    np.testing.assert_array_equal(seen(out), BY_POSITION)


@on_cpu
def test_query_positions_go_by_row_under_a_sharded_or_planned_offset():
    mask = mods.causal_by_position(KEY_POSITIONS, POSITIONS)
    jax_sdpa.explain(*arrays(3), mask_mod=mask, query_offset=jax.ShapeDtypeStruct((2,), np.int32))
    with jax.set_mesh(make_mesh("E", data=2)):
        mask = mods.causal_by_position(KEY_POSITIONS, POSITIONS)
        *shards, offset = jax.device_put((*arrays(3), np.int32([5, 1])), P("data"))
        out = jax_sdpa.attention(*shards, mask_mod=mask, query_offset=offset)
    np.testing.assert_array_equal(seen(out), BY_POSITION)


@pytest.mark.backends("xla", "gpu", "emulated-sm90")
@pytest.mark.parametrize("is_ragged", [False, True])
def test_query_positions_go_by_row_in_pages(backend, is_ragged):
    query, *cache = arrays(3)
    paged = *(x.reshape(4, 4, 4, 16) for x in cache), [[0, 1], [2, 3]], np.int32([8, 6])
    expected = BY_POSITION & (np.arange(8) <= np.array([[5, 6, 7], [3, 4, 5]])[..., None])
    options = {"mask_mod": mods.causal_by_position(KEY_POSITIONS, POSITIONS), "is_causal": True}
    if is_ragged:
        query, expected = query.reshape(6, 4, 16), expected.reshape(6, 8)
        with pytest.raises(ValueError, match=r"\[total\] = \[6\]"):
            backend.paged_attention(query, *paged, **options, query_starts=[0, 3, 6])
        options |= {
            "mask_mod": mods.causal_by_position(KEY_POSITIONS, POSITIONS.ravel()),
            "query_starts": [0, 3, 6],
        }
    np.testing.assert_array_equal(seen(backend.paged_attention(query, *paged, **options)), expected)


@pytest.mark.backends("xla", "gpu")
@pytest.mark.parametrize(
    "make",
    [
        lambda: mods.bidirectional_spans(IDS),
        lambda: mods.block_sparse(np.ones((4, 4)), 2),
        lambda: mods.draft_tree(*TREE),
    ],
    ids=["spans", "blocks", "tree"],
)
def test_a_query_that_a_traced_offset_takes_past_the_table_sees_nothing(backend, make):
    out = backend.attention(*arrays(3), mask_mod=make(), query_offset=jnp.int32([6, -1]))
    assert seen(out).any(-1).tolist() == [[True, True, False], [False, True, True]]


@pytest.mark.backends("xla", "gpu", "emulated-sm90")
def test_a_window_and_a_bias_by_depth(backend):
    out = backend.attention(
        *arrays(3),
        query_offset=5,
        mask_mod=mods.all_of(mods.draft_tree(*TREE), mods.by_depth(mods.sliding_window(2), *TREE)),
        score_mod=mods.by_depth(mods.alibi([np.log(2)]), *TREE),
    )
    expected = [[0, 0, 0, 1, 2, 4, 0, 0], [0, 0, 0, 0, 1, 2, 4, 0], [0, 0, 0, 0, 1, 2, 0, 4]]
    np.testing.assert_allclose(7 * np.asarray(out)[0, :, 0, :8], expected, rtol=4e-3)


@pytest.mark.backends("xla", "gpu")
def test_the_widest_window_hides_nothing(backend):
    out = backend.attention(*arrays(3), mask_mod=mods.sliding_window(MOST, MOST), query_offset=-3)
    assert seen(out).all()


@on_cpu
def test_windows_never_wrap_round():
    i, j = np.array([-MOST, -3, 0, 5, MOST - 1])[:, None], np.array([0, 4, 2**30 - 2])
    for left, right in (MOST, MOST), (-2, 9), (2**40, -(2**30) - 5), (np.uint8(3), np.int8(-1)):
        expected = (i - int(left) <= j) & (j <= i + int(right))
        found = mods.sliding_window(left, right)(0, 0, jnp.int32(i), jnp.int32(j))
        np.testing.assert_array_equal(found, expected)
    assert mods.sliding_window(jnp.int32(MOST), np.inf)(0, 0, jnp.int32(-3), jnp.int32(0))
    assert mods.prefix_lm(np.array([2**32]))(0, 0, 0, 5) and mods.chunks(2**40)(
        0, 0, jnp.int32(0), 5
    )


@on_cpu
def test_numpy_integers():
    np.testing.assert_array_equal(mods.alibi_slopes(np.int64(6)), mods.alibi_slopes(6))
    table = np.arange(8.0)[None]
    assert mods.t5_bias(table, max_distance=np.uint8(8))(0.0, 0, 0, 5, 0) == 3
    assert mods.block_sparse([[0, 1]], np.array([4, 2]))(0, 0, 0, 2)
    assert mods.neighborhood(np.uint8([2, 16, 16]), np.uint8(1))(0, 0, jnp.int32(0), jnp.int32(256))


@on_cpu
def test_masks_that_look_ahead_are_named():
    from jax_sdpa.api.mod_calls import look_ahead_mask

    prefix, near = mods.prefix_lm([4]), mods.neighborhood((2, 4), 1)
    for mask, name in [
        (prefix, "prefix_lm"),
        (lambda *at: near(*at), "neighborhood"),
        (mods.any_of(mods.causal(), mods.bidirectional_spans(IDS)), "bidirectional_spans"),
        (mods.all_of(mods.chunks(4), mods.sliding_window(2, 1)), "sliding_window"),
        (mods.causal_by_position(IDS, IDS), "causal_by_position"),
        (mods.any_of(prefix, mods.all_of(near, mods.causal())), "prefix_lm"),
        (mods.all_of(near, mods.any_of(mods.causal(), mods.sliding_window(1))), None),
        (mods.draft_tree(*TREE), None),
        (None, None),
    ]:
        assert look_ahead_mask(mask) == name


LOOK_AHEAD = {
    "prefix_lm": mods.prefix_lm([7, 5]),
    "sliding_window": mods.sliding_window(2, 1),
    "bidirectional_spans": mods.bidirectional_spans(np.int32([[0, 0, 0, 0, 1, 1, 1, 1]] * 2)),
}


@pytest.mark.parametrize("name", LOOK_AHEAD)
def test_pages_are_not_silently_causal_under_a_mask_that_looks_ahead(backend, name):
    query, *cache = arrays(3)
    lengths, mask = np.int32([8, 6]), LOOK_AHEAD[name]
    paged = query, *(x.reshape(4, 4, 4, 16) for x in cache), [[0, 1], [2, 3]], lengths
    with pytest.raises(ValueError, match=f"mods.{name} may show a query keys after its own"):
        backend.paged_attention(*paged, mask_mod=mask)
    b, keys = np.arange(2)[:, None, None], np.arange(8)
    rows = lengths[b] - 3 + np.arange(3)[:, None]
    shown = np.asarray(mask(b, 0, rows, keys)) & (keys < lengths[b])
    assert (shown & (keys > rows)).any()
    for is_causal, expected in ((False, shown), (True, shown & (keys <= rows))):
        out = backend.paged_attention(*paged, mask_mod=mask, is_causal=is_causal)
        np.testing.assert_array_equal(seen(out), expected)
