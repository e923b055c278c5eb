"""The arguments of ragged and latent calls, and those that broadcast over the batch."""

import inspect
import re

import jax
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as tpu

import jax_sdpa
from jax_sdpa import Config, paged_attention, ragged_paged_attention
from tests.harness import assert_identical, compile_call, cotangents, inputs, normal

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("on_cpu")]


def floats(*shape):
    return normal(shape, np.float32)


def ints(*shape):
    return np.zeros(shape, np.int32)


RAGGED = {
    "query": floats(6, 4, 8),
    "key_pages": floats(9, 4, 2, 8),
    "value_pages": floats(9, 4, 2, 8),
    "page_table": np.int32([[4, 0, 7], [2, 8, 1]]),
    "key_value_seq_lengths": np.int32([11, 5]),
    "query_starts": np.int32([0, 4, 5]),
}
LATENT = {"value_pages": None}
BAD_RAGGED = [
    (
        {"query_starts": ints(2)},
        ValueError,
        "query_starts must have shape [B + 1] = [3], got int32[2]",
    ),
    ({"query_starts": ints(1, 3)}, ValueError, "query_starts must have shape [B + 1]"),
    ({"query_starts": 0}, ValueError, "query_starts must have shape [B + 1]"),
    ({"query_starts": floats(3)}, TypeError, "query_starts must have an integer dtype"),
    (
        {"query": floats(2, 3, 4, 8)},
        ValueError,
        "with query_starts, query must have shape [total, N",
    ),
    ({"query": floats(4, 8)}, ValueError, "with query_starts, query must have shape [total, N, H]"),
    (
        {"page_table": ints(3)},
        ValueError,
        "page_table [B, max_pages], got float32[6, 4, 8] and int32[3]",
    ),
    ({"query_starts": None}, ValueError, "needs query_starts"),
    (
        {"key_value_seq_lengths": ints(3)},
        ValueError,
        "key_value_seq_lengths must broadcast to [B] = [2]",
    ),
    (
        {"value_dim": 4},
        ValueError,
        "value_dim takes the values from the keys: pass value_pages=None",
    ),
    (LATENT, TypeError, "value_pages=None needs a static int value_dim, got None"),
    (LATENT | {"value_dim": 4.0}, TypeError, "static int value_dim, got 4.0"),
    (LATENT | {"value_dim": True}, TypeError, "static int value_dim, got True"),
    (
        LATENT | {"value_dim": 0},
        ValueError,
        "value_dim must be from 1 to key_pages's last axis, 8, got 0",
    ),
    (
        LATENT | {"value_dim": 9},
        ValueError,
        "value_dim must be from 1 to key_pages's last axis, 8, got 9",
    ),
    (
        {"config": Config(batch_invariant=True)},
        ValueError,
        "on the XLA path, since it does not take Config.batch_invariant",
    ),
]

TPU_FORM = {
    "q": RAGGED["query"],
    "kv_pages": floats(9, 4, 4, 8),
    "kv_lens": RAGGED["key_value_seq_lengths"],
    "page_indices": RAGGED["page_table"],
    "cu_q_lens": RAGGED["query_starts"],
    "num_seqs": np.int32([2]),
}
# The last of the changed arguments is at fault.
BAD_TPU_FORM = [
    ({"q": floats(2, 3, 4, 8)}, ValueError, "[total, N, H], got float32[2, 3, 4, 8]"),
    ({"q": ints(6, 4, 8)}, TypeError, "int32[6, 4, 8]"),
    ({"kv_pages": floats(9, 4, 3, 8)}, ValueError, "[P, page_size, 2 * K, H]"),
    ({"kv_pages": floats(36, 4, 8)}, ValueError, "[P, page_size, 2 * K, H]"),
    ({"kv_pages": floats(9, 0, 4, 8)}, ValueError, "at least 1"),
    ({"kv_pages": floats(9, 4, 4, 16)}, ValueError, "float32[9, 4, 4, 16]"),
    ({"kv_pages": floats(9, 4, 6, 8)}, ValueError, "float32[9, 4, 6, 8]"),
    ({"kv_pages": np.zeros((9, 4, 4, 8), np.int16)}, TypeError, "int16[9, 4, 4, 8]"),
    ({"kv_lens": ints(3)}, ValueError, "[B] = [2], got int32[3]"),
    ({"kv_lens": floats(2)}, TypeError, "integer"),
    ({"page_indices": ints(6)}, ValueError, "[B, max_pages], got int32[6]"),
    ({"page_indices": floats(2, 3)}, TypeError, "integer"),
    ({"cu_q_lens": ints(2)}, ValueError, "[B + 1] = [3], got int32[2]"),
    ({"cu_q_lens": None}, TypeError, "None"),
    ({"num_seqs": ints(2)}, ValueError, "[1], got int32[2]"),
    ({"num_seqs": floats(1)}, TypeError, "integer"),
    ({"sm_scale": floats(4)}, ValueError, "single number"),
    ({"sliding_window": 0}, ValueError, "at least 1, got 0"),
    ({"sliding_window": (3, 0)}, ValueError, "single number"),
    ({"soft_cap": -1.0}, ValueError, "positive"),
    ({"k_scale": floats(2)}, ValueError, "single number"),
    ({"k_scale": float("inf")}, ValueError, "finite"),
    ({"v_scale": float("nan")}, ValueError, "nan"),
    ({"v_scale": float("inf")}, ValueError, "finite"),
]


def explain(query, key_pages, value_pages, **rest):
    return jax_sdpa.explain(query, key_pages, value_pages, **rest)


@pytest.mark.parametrize("function", [paged_attention, explain])
@pytest.mark.parametrize(("changes", "error", "message"), BAD_RAGGED)
def test_errors_name_the_cause(function, changes, error, message):
    with pytest.raises(error) as raised:
        function(**RAGGED | changes)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"page_table": [[4, 0, 7], [2, -1, 1]]}, "entry [1, 1] of the page table is -1"),
        ({"page_table": [[4, 0, 99], [2, 8, 1]]}, "is 99, but the pool has pages 0 to 8"),
        (
            {"key_value_seq_lengths": [13, 5]},
            "13 keys, but the page table has room for 3 pages",
        ),
    ],
)
def test_a_missing_key_that_is_known_is_refused(changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        paged_attention(**RAGGED | changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"page_table": [[4, 0, 7], [2, 8, -1]]},
        {"page_table": [[-1, 0, 7], [2, 8, 1]], "local_window_size": 3},
        {"page_table": [[-1, 0, 7], [2, 8, 1]], "mask_mod": jax_sdpa.mods.sliding_window(3)},
        {"page_table": [[4, 0, 7], [-1, -1, -1]], "query_starts": [0, 4, 4]},
    ],
    ids=["past the length", "behind the window", "behind a mask_mod", "no queries"],
)
def test_a_missing_page_that_no_query_sees_is_not(changes):
    assert np.isfinite(paged_attention(**RAGGED | changes)).all()


@pytest.mark.parametrize("columns", [0, 3])
def test_a_pool_of_no_pages(columns):
    pool = jax_sdpa.Quantized(np.zeros((0, 4, 2, 8), np.int8), floats(0, 4, 2, 1))
    call = floats(2, 1, 4, 8), pool, pool, ints(2, columns)
    out, residual = paged_attention(*call, ints(2), return_residual=True)
    assert out.shape == (2, 1, 4, 8) and not out.any() and (residual == -np.inf).all()
    out = jax.jit(paged_attention)(*call, np.int32([0, 1]))
    assert not out[0].any() and np.isnan(out[1]).all()
    with pytest.raises(ValueError, match="the pool has no pages" if columns else "room for 0"):
        paged_attention(*call, [0, 1])


def test_the_tpu_form_takes_a_pool_of_no_pages():
    sequences = ints(2), ints(2, 3), ints(3), ints(1)
    out = ragged_paged_attention(floats(6, 4, 8), floats(0, 4, 4, 8), *sequences)
    assert out.shape == (6, 4, 8) and not out.any()


def test_a_traced_value_dim_is_refused():
    with pytest.raises(TypeError, match="static int value_dim"):
        jax.jit(lambda x: paged_attention(**RAGGED | LATENT, value_dim=x))(4)


def test_starts_may_be_a_list_and_huge_ones_do_not_wrap():
    found = paged_attention(**RAGGED | {"query_starts": [0, 4, 2**32 + 5]})
    assert_identical(found, paged_attention(**RAGGED | {"query_starts": np.int32([0, 4, 6])}))
    assert found[5].all()


@pytest.mark.parametrize(
    "changes",
    [{}, LATENT | {"value_dim": np.int64(4)}, {"query": floats(2, 1, 4, 8), "query_starts": None}],
    ids=["ragged", "latent", "decode"],
)
def test_explain_describes_a_paged_call(changes):
    call = RAGGED | changes
    plan = explain(**call)
    assert plan.backend == "xla" and "NVIDIA GPU" in plan.details["why"]
    assert plan.details["tile"].endswith(" x 12")  # a sequence's three pages, not the pool's nine
    arrays = {name: x for name, x in call.items() if isinstance(x, np.ndarray)}
    shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}
    call |= shapes
    query, key, value = map(call.pop, ("query", "key_pages", "value_pages"))
    assert jax_sdpa.explain(query=query, key=key, value=value, **call) == plan


@pytest.mark.parametrize(("changes", "error", "detail"), BAD_TPU_FORM)
def test_the_tpu_forms_errors_use_its_own_names(changes, error, detail):
    with pytest.raises(error, match=rf"{list(changes)[-1]}\b") as raised:
        ragged_paged_attention(**TPU_FORM | changes)
    assert detail in str(raised.value)


def test_the_tpu_form_has_every_parameter_of_jaxs_in_order():
    ours, theirs = (
        list(inspect.signature(function).parameters.values())
        for function in (ragged_paged_attention, tpu.ragged_paged_attention)
    )
    for own, jaxs in zip(ours[: len(theirs)], theirs, strict=True):
        assert (own.name, own.kind) == (jaxs.name, jaxs.kind)
        assert own.default == jaxs.default or own.name == "mask_value"  # which has no effect
    assert all(x.default is None for x in ours[len(theirs) :])


def test_the_tpu_tuning_keywords_have_no_effect():
    tuning = {"num_kv_pages_per_block": 2, "num_queries_per_block": 8, "vmem_limit_bytes": 2**20}
    found = ragged_paged_attention(**TPU_FORM, **tuning, mask_value=-1.0)
    assert_identical(found, ragged_paged_attention(**TPU_FORM))


def test_paged_calls_have_no_gradient():
    with pytest.raises(NotImplementedError, match="paged_attention is forward only"):
        jax.grad(lambda q: ragged_paged_attention(**TPU_FORM | {"q": q}).sum())(TPU_FORM["q"])


IDS = np.int32([0, 0, 1, 1, 1, 2])


@pytest.mark.parametrize(
    ("batch", "ids", "query_lengths", "key_lengths"),
    [
        ((3,), IDS, np.int32(5), np.int32([4])),
        (
            (3,),
            (IDS[None], np.stack([IDS, IDS[::-1], 0 * IDS])),
            np.int32([5]),
            np.int32([6, 0, 3]),
        ),
        ((2, 3), np.stack([IDS, IDS[::-1]])[:, None], np.int32([6, 2, 5]), np.int32([[4], [6]])),
    ],
    ids=["shared", "some shared", "two batch axes"],
)
def test_segment_ids_and_lengths_broadcast_over_the_batch(batch, ids, query_lengths, key_lengths):
    call = inputs(6, B=batch, H=8, dtype=np.float32)
    lengths = {"query_seq_lengths": query_lengths, "key_value_seq_lengths": key_lengths}
    brief = call | lengths | {"segment_ids": ids}
    repeated = call | {name: np.broadcast_to(x, batch) for name, x in lengths.items()}
    repeated["segment_ids"] = jax.tree.map(lambda x: np.broadcast_to(x, (*batch, 6)), ids)
    found, expected = (
        compile_call(jax_sdpa.attention, x)(x, **cotangents(call)) for x in (brief, repeated)
    )
    assert {"out", "d_query", "d_key", "d_value"} <= found.keys()
    assert_identical(found, expected)


def test_a_paged_calls_lengths_broadcast_too():
    found = paged_attention(**RAGGED | {"key_value_seq_lengths": 9})
    assert_identical(found, paged_attention(**RAGGED | {"key_value_seq_lengths": [9, 9]}))
