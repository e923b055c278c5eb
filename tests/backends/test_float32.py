"""float32 on the kernels: TF32's accuracy over the whole range, and full precision."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa import Config
from jax_sdpa.cuda.kernels import passes
from jax_sdpa.cuda.runtime import device
from tests import oracle
from tests.backends.test_score_mods import check_mod
from tests.cuda.calls import array, dense
from tests.harness import (
    arrays_of,
    assert_accurate,
    check,
    check_tangents,
    coin,
    compile_call,
    cotangents,
    inputs,
    jit,
    normal,
    poison,
    random_tangents,
    with_gradients,
)

on_kernels = pytest.mark.backends("gpu", "emulated")
on_hopper = pytest.mark.backends("sm90", "emulated-sm90")
on_a_card = pytest.mark.backends("gpu")
RESULTS = ("out", "d_query", "d_key", "d_value")
T = 160
DOCUMENTS = np.arange(T, dtype=np.int32)[None] // 40


@pytest.fixture(params=[None, "highest"], ids=["tf32", "highest"])
def precision(request):
    with jax.default_matmul_precision(request.param):
        yield request.param


@pytest.fixture
def left_out():
    """The key heads that the last forward and backward pass on scaled copies left to be redone."""
    verdicts, launch = {}, passes._launch

    def note(pass_name, ranges):
        verdicts[pass_name] = np.flatnonzero(np.asarray(ranges)[..., -1]).tolist()

    def watched(builder, arrays):
        outputs = launch(builder, arrays)
        if "head_ranges" in outputs:
            pass_name = "backward" if "d_out" in arrays else "forward"
            jax.debug.callback(functools.partial(note, pass_name), outputs["head_ranges"])
        return outputs

    def read():
        jax.effects_barrier()
        return verdicts["forward"], verdicts["backward"]

    jax.clear_caches()
    with mock.patch.object(passes, "_launch", watched):
        yield read
    jax.clear_caches()


def floats(*lengths, **sizes):
    return inputs(*lengths, **{"B": 1, "N": 4, "K": 2} | sizes, dtype=np.float32)


def xla_attention(query, key, value, return_residual):
    """Plain attention, which takes the ambient precision."""
    return jax.nn.dot_product_attention(query, key, value), jnp.zeros(query.shape[:-1])


def apart(x):
    """Each document as an example of its own, so that no reference meets hidden huge scores."""
    return np.asarray(x).reshape(4, T // 4, *x.shape[2:])


@pytest.fixture
def check_documents(backend, precision):
    """Holds each head of each of four documents to its own plain error, however small it is."""
    ids = {"segment_ids": DOCUMENTS}
    ours, xla = (
        compile_call(backend.attention, floats(T) | ids),
        compile_call(xla_attention, floats(T)),
    )

    def check(d_out, **call):
        found = jax.tree.map(apart, ours(call | ids, d_out=d_out))
        call, d_out = jax.tree.map(apart, (call, d_out))
        exact = oracle.attention(**call, d_out=d_out)
        if precision:
            plain = xla(call, d_out=d_out)
        else:
            plain = oracle.attention(**call, d_out=d_out, rounding=oracle.Rounding("tf32"))
        for name in RESULTS:
            error, bound = (
                np.linalg.norm(x[name] - exact[name], axis=(1, 3)) for x in (found, plain)
            )
            assert (error <= (4 if precision else 1) * bound).all(), f"{name}: {error / bound}"

    return check


def sized(query=1, key=1, value=1, d_out=1):
    """Random vectors and a cotangent, times these."""
    call = floats(T) | {"d_out": cotangents(floats(T))["d_out"]}
    sizes = {"query": query, "key": key, "value": value, "d_out": d_out}
    return {name: x * np.float32(sizes[name]) for name, x in call.items()}


def by_document(*sizes):
    return np.float32(sizes)[DOCUMENTS][..., None, None]


@on_hopper
def test_copies_take_vectors_of_any_one_size(left_out, check_documents):
    for sizes in [(), (1e-12, 1e12, 1e12, 1e-12), (1e12, 1e-12, 1e12), (1, 1, 1e-12, 1e-12)]:
        check_documents(**sized(*sizes))
        assert left_out() == ([], []), sizes


@on_kernels
def test_rows_of_very_different_sizes(check_documents):
    for spread in 1e2, 1e3, 1e5, 1e12:
        sizes = by_document(1, spread, 1 / spread, 1)
        check_documents(**sized(query=sizes, key=1 / sizes))
        check_documents(**sized(value=sizes))
        check_documents(**sized(d_out=sizes))
    check_documents(**sized(1e-12, 1e-12, 1e-12))


@on_hopper
def test_small_gradients_keep_their_bits_on_both_sides_of_the_verdict(left_out, check_documents):
    """The values and the cotangent each fit, but dS is as small as their product."""
    verdicts = []
    for bits in 16, 19, 22, 25:
        sizes = by_document(1, 2 ** -(bits / 2), 1, 2 ** -(bits / 2))
        check_documents(**sized(value=sizes, d_out=sizes))
        verdicts.append(left_out())
    assert (verdicts[0], verdicts[-1]) == (([], []), ([], [0, 1]))


@on_hopper
def test_only_the_head_that_does_not_fit_is_redone(left_out, check_documents):
    row, columns, unsampled, cotangent = (sized() for _ in range(4))
    row["value"][0, 1, 1] *= 1e9
    columns["query"][..., 2:, :32] *= 1e-9
    columns["key"][..., 1, :32] *= 1e9
    unsampled["key"][..., 1, 5], unsampled["query"][0, 1, 3, 5] = 0, 1e6
    cotangent["d_out"][0, 40:80, 2] *= 1e-9
    for call in row, columns, unsampled, cotangent:
        check_documents(**call)
        assert left_out() == ([] if call is cotangent else [1], [1])


@on_hopper
def test_a_cotangent_of_one_token_is_found(backend, left_out):
    call = sized(d_out=1e-12 * (np.arange(T) == 1)[:, None, None])
    check(backend, **call, segment_ids=DOCUMENTS)
    assert left_out() == ([], [])


@on_hopper
@pytest.mark.parametrize(("lead", "size", "redone"), [(14, 2**-12, []), (30, 0, [0, 1])])
def test_small_weights_keep_their_bits_beside_a_sink(backend, left_out, lead, size, redone):
    """The first key has nearly all the weight, and its value is small or zero."""
    call = floats(T) | {"segment_ids": 0 * DOCUMENTS}
    call["query"][..., 0], call["key"][..., 0] = 4, 0
    call["key"][:, 0] = 2 * lead * np.eye(64)[0]
    call["value"][:, 0] *= size
    d_out = cotangents(call)["d_out"]
    found = compile_call(backend.attention, call)(call, d_out=d_out)
    exact = oracle.attention(**call, d_out=d_out)
    for name in RESULTS:
        ours, true = (x[name][:, 1:] for x in (found, exact))
        assert np.linalg.norm(ours - true) < 1e-3 * np.linalg.norm(true), name
    assert left_out() == (redone, redone)


def _padded():
    lengths = {"query_seq_lengths": np.int32([150, 33]), "key_value_seq_lengths": np.int32([90, 0])}
    call = floats(150, 200, B=2, H=72, V=40)
    of = {
        name: lengths["query_seq_lengths" if name == "query" else "key_value_seq_lengths"]
        for name in call
    }
    return {name: poison(x, of[name]) for name, x in call.items()} | lengths


FEATURES = {
    "causal-128": lambda: floats(200, 270, H=128) | {"is_causal": True, "query_offset": 70},
    "padded": _padded,
    "bias-cap-sinks": lambda: (
        floats(130, B=2, N=6)
        | {"bias": normal((6, 130, 130), np.float32), "logits_soft_cap": 5.0}
        | {"sinks": normal((6,), np.float32)}
    ),
    "mask-dropout": lambda: (
        floats(140, H=32)
        | {"mask": coin((140, 140)), "dropout_rate": 0.25, "dropout_key": jax.random.key(0)}
    ),
    "traced-scale": lambda: floats(140) | {"scale": np.float32(-0.2)},
    "split": lambda: floats(70, 600) | {"config": Config(num_splits=2, deterministic=True)},
    "latent": lambda: floats(140, H=96) | {"value": None, "value_dim": 64},
}


@on_kernels
@pytest.mark.memcheck
@pytest.mark.parametrize("is_redone", [False, True])
@pytest.mark.parametrize("name", FEATURES)
def test_features(backend, precision, name, is_redone):
    call = FEATURES[name]()
    if is_redone:
        call["key"][0, 7, 1] *= 1e-9
    given = cotangents(call)
    found = compile_call(backend.attention, call)(call, **given)
    if precision:
        assert_full_precision(found, call, **given)
    else:
        assert_accurate(found, storage="tf32", **call, **given)


def assert_full_precision(found, call, **given):
    """For what `jax.nn` lacks, the oracle in float32 stands for XLA."""
    call = {name: x for name, x in call.items() if name != "config"} | given
    exact, plain = (
        oracle.attention(**call, rounding=x) for x in (None, oracle.Rounding(np.float32))
    )
    for name, result in found.items():
        is_finite = np.isfinite(exact[name])
        np.testing.assert_array_equal(np.isfinite(result), is_finite, name)
        ours, theirs = (
            np.abs(x[is_finite] - exact[name][is_finite]).max() for x in (result, plain[name])
        )
        # A sum's one error may be near zero by luck.
        least = 2.0**-20 * np.abs(exact[name]).max() if result.size < 16 else 0
        assert ours <= 4 * max(theirs, least), f"{name}: {ours:.3g} against {theirs:.3g}"


def errors_over_xlas(backend, call, mean):
    """With a mean in the keys, the values and the cotangent."""
    call["value"] += np.float32(mean)
    call["key"] += np.float32(mean / 3)
    d_out = cotangents(call)["d_out"] + np.float32(mean)
    found = compile_call(backend.attention, call)(call, d_out=d_out)
    exact = oracle.attention(**call, d_out=d_out)
    plain = compile_call(xla_attention, call)(call, d_out=d_out)
    return {
        name: np.linalg.norm(found[name] - exact[name]) / np.linalg.norm(plain[name] - exact[name])
        for name in RESULTS
    }


@on_a_card
@pytest.mark.parametrize("H", [32, 64, 96, 128, 256])
@pytest.mark.parametrize("mean", [0, 3])
def test_long_sums_are_not_biased(backend, precision, H, mean):
    """Tensor cores truncate as they add, which the emulator does not."""
    if precision and H > 128 and backend.family == "sm90":
        pytest.skip("full precision keeps the sm80 kernels above head dim 128")
    errors = errors_over_xlas(backend, floats(2100, N=1, K=1, H=H), mean)
    assert all(x <= (4 if precision else 1.1) for x in errors.values()), errors


@on_hopper
@pytest.mark.parametrize("name", ["causal-128", "padded", "bias-cap-sinks", "traced-scale"])
def test_tangents(backend, name):
    call = FEATURES[name]()
    assert_tangent_runs_on_wgmma(backend, call)
    check_tangents(backend, **call)


def assert_tangent_runs_on_wgmma(backend, call):
    told = jax_sdpa.explain(**call, **backend.options(Config(forward_mode=True)))
    assert told.details["tangent"] == "sm90"


@on_hopper
@pytest.mark.parametrize("H", [64, 128])
def test_tangents_of_any_size(backend, precision, H):
    call = floats(T, H=H) | {"segment_ids": DOCUMENTS}
    sizes = by_document(1e-12, 1, 1e12, 1)
    tangents = {name: x * sizes for name, x in random_tangents(call).items()}

    def attend(primals):
        return backend.attention(**call | primals, config=Config(forward_mode=True))

    assert_tangent_runs_on_wgmma(backend, call)
    _, found = jax.jvp(attend, ({name: call[name] for name in tangents},), (tangents,))
    rounding = oracle.Rounding(np.float32 if precision else "tf32")
    exact, plain = (
        oracle.attention(**call, tangents=tangents, rounding=x)["out_tangent"]
        for x in (None, rounding)
    )
    ours, theirs = (
        np.linalg.norm((x - exact).reshape(4, -1), axis=1) for x in (np.asarray(found), plain)
    )
    assert (ours <= (4 if precision else 1) * theirs).all(), ours / theirs


@on_hopper
@pytest.mark.parametrize("scale", [0.2, np.float32(0.2)], ids=["static", "traced"])
def test_examples_share_their_vectors_but_not_their_lengths(backend, scale):
    call = floats(70) | {"scale": scale}
    given, run = cotangents(call), with_gradients(backend.attention, call)
    lengths = dict.fromkeys(
        ("query_seq_lengths", "key_value_seq_lengths"), np.int32([[9], [70], [30]])
    )
    found = jit(jax.vmap(lambda own: run(arrays_of(call) | own, **given)))(lengths)
    for i in range(3):
        results, own = jax.tree.map(lambda x, i=i: x[i], (found, lengths))
        assert_accurate(results, storage="tf32", **call, **own, **given)


@on_hopper
@pytest.mark.parametrize("name", ["relative", "per-token"])
def test_score_mods_and_their_captures(backend, name):
    call = floats(230, 300, H=32)
    call["value"][0, 7, 1] *= 1e-9
    check_mod(backend.attention, name, call, is_causal=True)


@on_hopper
@pytest.mark.memcheck
def test_heads_left_out_among_those_that_clear_ahead(backend, left_out, monkeypatch):
    """The last wave's tiles are split too."""
    small = dataclasses.replace(device.current_target(), multiprocessors=3)
    monkeypatch.setattr(device, "current_target", lambda: small)
    call = floats(520, N=8, K=8)
    call["value"][0, 7, [1, 7]] *= 1e-9
    check(backend, **call)
    assert left_out() == ([1, 7], [1, 7])


@on_kernels
def test_both_passes_agree_at_huge_logits(backend, precision):
    """A last bit of a score would move its weight by a factor of e^64 or more."""
    run = compile_call(backend.attention, floats(T) | {"segment_ids": DOCUMENTS})
    for size in 3e4, 1e12:
        call = sized(size, size, size) | {"segment_ids": DOCUMENTS}
        found = run(call, d_out=np.ones_like(call.pop("d_out")))
        np.testing.assert_allclose(found["d_value"].sum(1), 2 * T, rtol=1e-5)
        assert (np.abs(found["out"]) < 6 * size).all()


@pytest.mark.backends("sm80", "emulated-sm80")
@pytest.mark.parametrize("name", ["decode", "tokens", "blocks"])
def test_full_precision_in_the_other_kernels(backend, name):
    call = floats(2 if name == "decode" else 70, 400, N=16)
    if name != "decode":
        block = 64 if name == "blocks" else 1
        picks = np.random.default_rng(0).integers(0, 400 // block, (1, 70, 2, 3 + 30 // block))
        call["selection"] = jax_sdpa.Selection(picks.astype(np.int32), block)
    given = cotangents(call)
    with jax.default_matmul_precision("highest"):
        found = compile_call(backend.attention, call)(call, **given)
        _, weights = backend.attention(**call, return_weights="keys")
    assert_full_precision(found, call, **given)
    np.testing.assert_allclose(weights, oracle.weights("keys", **call), rtol=1e-5, atol=1e-8)


@pytest.mark.backends("sm80", "emulated-sm80")
def test_top_keys_at_full_precision(backend):
    call = floats(5, 100, N=12, H=24) | {"head_weights": normal((1, 5, 12), np.float32)}
    call = {name: x for name, x in call.items() if name != "value"} | {"k": 7, "scale": 0.2}
    d_scores = normal((1, 5, 2, 7), np.float32)

    def scores(query):
        return jax_sdpa.top_keys(**call | {"query": query}, **backend.options())[0]

    with jax.default_matmul_precision("highest"):
        found, pull_back = jax.vjp(scores, call["query"])
        (d_query,) = pull_back(d_scores)
    np.testing.assert_allclose(found, oracle.top_keys(**call)[0], atol=5e-6)
    np.testing.assert_allclose(d_query, oracle.top_gradients(d_scores, **call)["query"], atol=5e-6)


@pytest.mark.parametrize(
    ("changes", "entry"),
    [
        ({}, "sm90/float32_forward"),
        ({"local_window_size": 16}, "sm80/forward"),
        ({"scale": array(dtype=np.float32)}, "sm80/forward"),
        ({"query": array(2, 1, 16, 64, dtype=np.float32)}, "decode/forward"),
    ],
    ids=["long", "short-window", "traced-scale", "one-query"],
)
def test_copies_are_made_only_where_they_pay(precision, changes, entry):
    call = dense(dtype=np.float32, config=Config(target="H100")) | changes
    assert jax_sdpa.explain(**call).details["entry"] == entry
