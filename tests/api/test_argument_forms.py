"""The many ways to write one call all reach the back ends as the same operands."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa.api.arguments import to_operands
from jax_sdpa.api.validation import check_call
from tests import oracle
from tests.harness import Backend, assert_accurate, assert_identical, check, inputs, normal

pytestmark = pytest.mark.usefixtures("on_cpu")
CALL = inputs(5, 5, H=8, dtype=np.float32)
IDS = np.int32([[0, 0, 1, 1, 1], [2, 0, 2, 1, 0]])


def canonical(**options):
    problem, arguments = check_call(**CALL, **options)
    return problem, jax.jit(to_operands, static_argnums=0)(problem, arguments)


def test_signature_extends_jax_nn_and_matches_the_checks():
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(x.name, x.kind, x.default) for x in found]

    theirs = parameters(jax.nn.dot_product_attention)
    assert parameters(jax_sdpa.attention)[: len(theirs)] == theirs
    assert parameters(jax_sdpa.attention) == parameters(check_call)[:-1]  # but `arrangement`


@pytest.mark.parametrize(
    ("name", "plain", "others"),
    [
        (
            "key_value_seq_lengths",
            np.int32([3, 5]),
            [[3, 5], (3, 5), np.uint8([3, 5]), np.int64([3, 5]), jnp.array([3, 5], jnp.int16)],
        ),
        (
            "query_seq_lengths",
            np.int32([2**31 - 1, 2]),
            [np.int64([2**32 + 1, 2]), np.uint64([2**63, 2]), jnp.array(np.uint32([2**32 - 1, 2]))],
        ),
        ("query_offset", 2, [np.int64(2), np.uint8(2)]),
        ("query_offset", np.int32([-(2**31), 1]), [np.int64([-(2**40), 1])]),
        ("segment_ids", IDS, [IDS.tolist(), (IDS, IDS), [IDS, IDS], IDS.astype(np.uint8)]),
        ("segment_ids", IDS, [IDS.astype(np.int64) << 40]),
        ("local_window_size", (2, 2), [2, np.int64(2), [2, 2], np.int32([2, 2]), (2.5, 2.0)]),
        ("local_window_size", None, [10**20, (float("inf"), 2**31)]),
        ("scale", 0.5, [np.float32(0.5), np.full((1, 1), 0.5)]),
        ("bias", np.ones((1, 1, 1, 1), np.float32), [1.0, 1, True, [1], np.ones((1, 1))]),
        ("mask", np.ones((1, 1, 1, 1), bool), [True, [True]]),
        ("implementation", "cuda", ["cudnn"]),
        ("config", None, [jax_sdpa.Config()]),
        ("dropout_key", None, [jax.random.key(0)]),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_equivalent_forms(name, plain, others):
    problem, operands = canonical(is_causal=True, **{name: plain})
    for other in others:
        other_problem, other_operands = canonical(is_causal=True, **{name: other})
        assert other_problem == problem
        assert_identical(other_operands, operands)


def test_raw_and_typed_dropout_keys_agree():
    raw, typed = (
        canonical(dropout_rate=0.5, dropout_key=make(7))[1]
        for make in (jax.random.PRNGKey, jax.random.key)
    )
    assert_identical(raw, typed)


def test_dropout_keeps_the_right_share_with_no_structure():
    keep = oracle.dropout_keep(jax.random.key(0), 0.25, (2, 2, 512, 512)) - 0.75
    assert abs(keep.mean()) < 4 * np.sqrt(0.1875 / keep.size)
    for axis in range(4):
        correlation = (keep * np.roll(keep, 1, axis)).mean() / 0.1875
        assert abs(correlation) < 6 / np.sqrt(keep.size)
    for axis in (2, 3):
        assert keep.mean(axis).std() == pytest.approx(np.sqrt(0.1875 / 512), rel=0.1)


def test_huge_static_offset_and_window_cancel():
    options = {"query_offset": 10**12, "local_window_size": (10**12 + 1, -(10**12))}
    assert_accurate({"out": jax_sdpa.attention(**CALL, **options)}, **CALL, **options)


def test_traced_window():
    options = {"local_window_size": (np.int32(2), 1), "query_offset": np.int32([1, -1])}
    check(Backend("xla"), **CALL, **options, mask=IDS[0] > 0, is_causal=True)


def test_64_bit_mode():
    call = inputs(70, 70, H=8, dtype=np.float64) | {"bias": normal((70, 70), np.float64)}
    ids = np.arange(140).reshape(2, 70) % 3 << 40
    call |= {"segment_ids": (ids + (ids == 0), ids), "is_causal": True}
    call["key_value_seq_lengths"] = np.int64([2**32 + 1, 50])
    with jax.enable_x64():
        arrays = {name: jnp.asarray(call[name]) for name in ("query", "key_value_seq_lengths")}
        out, pull_back = jax.vjp(
            lambda x: jax_sdpa.attention(**call | arrays | {"key": x}), call["key"]
        )
        (d_key,) = pull_back(out)
    exact = oracle.attention(**call, d_out=np.asarray(out))
    assert out.dtype == d_key.dtype == np.float64
    np.testing.assert_allclose(out, exact["out"], atol=1e-13)
    np.testing.assert_allclose(d_key, exact["d_key"], atol=1e-12)


@pytest.mark.parametrize(
    "empty", [{"B": 0}, {"T": 0}, {"S": 0}, {"N": 0}, {"N": 0, "K": 0}], ids=str
)
def test_empty_axes(backend, empty):
    sizes = {"B": 2, "T": 3, "S": 5, "N": 4} | empty
    call = inputs(**sizes) | {"bias": normal((sizes["T"], sizes["S"]), np.float32)}
    call["key_value_seq_lengths"] = np.full(sizes["B"], 2)

    def attend(vectors):
        return backend.attention(**call | vectors, is_causal=True, return_residual=True)

    vectors = {name: call[name] for name in ("query", "key", "value", "bias")}
    (out, residual), pull_back = jax.vjp(attend, vectors)
    assert_identical(out, np.zeros_like(call["query"]))
    assert_identical(residual, np.full(out.shape[:-1], -np.inf, np.float32))
    (gradients,) = pull_back((jnp.ones_like(out), jnp.ones_like(residual)))
    assert_identical(gradients, jax.tree.map(np.zeros_like, vectors))


def test_empty_head_dims():
    no_scores = inputs(3, 4, H=0, V=2, dtype=np.float32)
    assert_accurate({"out": jax_sdpa.attention(**no_scores)}, **no_scores, scale=1.0)
    no_values = inputs(3, 4, H=2, V=0, dtype=np.float32)
    out, residual = jax_sdpa.attention(**no_values, return_residual=True)
    assert_accurate({"out": out, "residual": residual}, **no_values)


def test_config_is_frozen_and_hashable():
    config = jax_sdpa.Config(block_q=64)
    assert len({config, jax_sdpa.Config(block_q=64), jax_sdpa.Config()}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.block_q = 128
