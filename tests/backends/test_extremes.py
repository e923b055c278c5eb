"""Valid calls whose numbers lie near the ends of their types."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import i0e

import jax_sdpa
from tests import harness, oracle
from tests.harness import check, inputs, normal
from tests.sharding import support

INT32_MAX = 2**31 - 1


def run(attention, call, d_out):
    return harness.compile_call(attention, call)(call, d_out=d_out)


def huge(call, size):
    """Queries and keys so large that one key takes a row's whole weight."""
    dtype = call["query"].dtype
    return call | {x: (np.float32(call[x]) * size).astype(dtype) for x in ("query", "key")}


def scaled_down(score, b, h, i, j):
    return score * 0.3


def assert_weights_are_exact(results, call, d_out):
    """With weights of 0, 1/2 and 1, the value gradient is a sum of cotangents."""
    exact = oracle.attention(**call, d_out=d_out)
    for name in ("out", "d_value"):
        np.testing.assert_allclose(
            np.float64(results[name]), exact[name], 2**-7, 2**-7, err_msg=name
        )
    assert all(np.isfinite(np.float32(x)).all() for x in results.values())


@pytest.mark.parametrize("T", [4, 130])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("size", [1e3, 1e5, 1e12])
def test_one_key_at_a_huge_logit(backend, size, deterministic, T):
    call = huge(inputs(T, 1, N=1, K=1), size) | {"scale": 0.11}
    d_out = harness.cotangents(call)["d_out"]
    config = jax_sdpa.Config(deterministic=deterministic)
    results = run(backend.attention, call | {"config": config}, d_out)
    assert_weights_are_exact(results, call, d_out)


@pytest.mark.backends("xla", "sm90", "sm80", "emulated")
@pytest.mark.parametrize(
    "last_step",
    [
        {"score_mod": scaled_down},
        {"score_mod": lambda score, b, h, i, j: 700.7 * (j - i) + score * 0.3},
        {"score_mod": lambda score, b, h, i, j: 3e12 * jnp.tanh(score / 3e12)},
        {"logits_soft_cap": 3e12},
    ],
    ids=["mod", "two-products", "cap-as-mod", "cap"],
)
def test_a_huge_logit_that_ends_in_a_product(backend, last_step):
    """A compiler may fuse the product into the subtraction of the row max, in one pass only."""
    call = huge(inputs(130, 1, N=1, K=1), 1e5)
    d_out = harness.cotangents(call)["d_out"]
    assert_weights_are_exact(run(backend.attention, call | last_step, d_out), call, d_out)


def from_table(h, distance):
    return jnp.asarray(normal((2, 17), jnp.float32) * 3e9)[h, jnp.clip(distance, -8, 8) + 8]


HUGE_SUMS = {
    "table": lambda s, b, h, i, j: s + from_table(h, j - i),
    "scaled-table": lambda s, b, h, i, j: 0.7 * from_table(h, j - i) + s,
    "clipped": lambda s, b, h, i, j: s + 77777777.7 * jnp.clip(j - i, -8, 8),
    "gate": lambda s, b, h, i, j: s * jax.nn.sigmoid(0.01 * i - 0.013 * j),
    "wave": lambda s, b, h, i, j: s + 7e9 * jnp.sin(0.3 * i + 0.7 * j),
}


def assert_weights_add_up(backend, score_mod):
    """Each row's weights come to 1 only if both passes fuse the same products into the sums."""
    call = huge(inputs(512, 512, B=1, N=2, K=2, H=64), 1e5)
    d_out = harness.cotangents(call)["d_out"]
    results = run(backend.attention, call | {"scale": 0.11, "score_mod": score_mod}, d_out)
    found, expected = (np.float64(x).sum(1) for x in (results["d_value"], d_out))
    assert np.linalg.norm(found - expected) < 2**-7 * np.linalg.norm(expected)


@pytest.mark.backends("xla", "sm90", "sm80")
@pytest.mark.parametrize("name", HUGE_SUMS)
def test_huge_logits_that_a_mod_adds_up(backend, name):
    assert_weights_add_up(backend, HUGE_SUMS[name])


@pytest.mark.backends("xla")
def test_huge_logits_of_a_mod_that_no_kernel_runs(backend):
    def score_mod(s, b, h, i, j):
        return s + 7e9 * jnp.sin(0.3 * i + 0.7 * j) * i0e(0.01 * i)

    assert_weights_add_up(backend, score_mod)


@pytest.mark.backends("xla", "sm90", "sm80", "emulated")
@pytest.mark.usefixtures("derivatives_on_kernels")
@pytest.mark.parametrize(
    "last_step", [{"score_mod": scaled_down}, {"scale": -0.3}], ids=["mod", "negative-scale"]
)
def test_tangents_and_weights_of_a_huge_product(backend, last_step):
    """The only key has weight 1, so each row of the output moves as its value does."""
    query, key, value = huge(inputs(1100, 1, B=1, N=1, K=1), 1e5).values()

    def attend(value, **options):
        return backend.attention(query, key, value, **last_step, **options)

    movable = functools.partial(attend, config=jax_sdpa.Config(forward_mode=True))
    _, tangent = harness.jit(lambda x: jax.jvp(movable, (x,), (x,)))(value)
    np.testing.assert_allclose(np.float32(tangent), np.float32(value).repeat(1100, 1), 2**-7)
    _, weights = harness.jit(lambda x: attend(x, return_weights="keys"))(value)
    np.testing.assert_allclose(weights, 1100, 1e-4)


@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"scale": np.float32(-0.3)},
        {"bias": normal((300,))[np.arange(300) % 150]},
        {"logits_soft_cap": 1e30, "sinks": normal((4,), np.float32)},
        {"config": jax_sdpa.Config(num_splits=3)},
    ],
    ids=["plain", "traced-scale", "bias", "cap-and-sinks", "splits"],
)
def test_tied_keys_at_huge_logits_share_the_weight(backend, extra):
    call = huge(inputs(70, 150), 3e4)
    call |= {x: np.concatenate([call[x]] * 2, 1) for x in ("key", "value")} | {"scale": 0.11}
    d_out = harness.cotangents(call)["d_out"]
    results = run(backend.attention, call | extra, d_out)
    results.pop("d_scale", None)  # a product of three huge numbers
    call |= {name: x for name, x in extra.items() if name != "config"}
    assert_weights_are_exact(results, call, d_out)


@pytest.mark.parametrize("shift", [-3000, 3000])
def test_rows_with_large_logits_beside_ordinary_ones(backend, shift):
    call = inputs(150)
    call["key"][..., 0] = 8
    call["query"][:, ::7, :, 0] = shift
    check(backend, **call, is_causal=True)


@pytest.mark.backends("xla", "gpu", "emulated-sm90")
def test_the_ring_at_huge_logits(backend):
    call = huge(inputs(128, 64, B=1, N=2), 3e4) | {"scale": 0.11}
    call |= {x: np.concatenate([call[x]] * 2, 1) for x in ("key", "value")}
    d_out = harness.cotangents(call)["d_out"]
    results = run(support.on_one_device(2, **backend.options()), call, d_out)
    assert_weights_are_exact(results, call, d_out)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("qk", "v", "cotangent", "extra"),
    [
        (1 / 4, 8, 4096, {}),
        (1 / 256, 256, 4096, {"dropout_rate": 0.5, "dropout_key": jax.random.key(0)}),
        (1 / 256, 8, 4096, {"scale": np.float32(1), "key_value_seq_lengths": np.int32([160, 33])}),
    ],
    ids=["reported", "beyond-the-scale", "traced-scale"],
)
def test_float16_score_gradients_do_not_overflow(backend, qk, v, cotangent, extra, deterministic):
    call = inputs(96, 160, N=2, dtype=np.float16) | {"is_causal": True} | extra
    call |= {x: call[x] * np.float16(k) for x, k in (("query", qk), ("key", qk), ("value", v))}
    d_out = harness.cotangents(call)["d_out"] * np.float16(
        cotangent / (1 + ("dropout_key" in call))
    )
    exact = oracle.attention(**call, d_out=d_out)
    config = jax_sdpa.Config(deterministic=deterministic)
    results = run(backend.attention, call | {"config": config}, d_out)
    for name in results.keys() - {"residual"}:
        assert name == "d_scale" or np.abs(exact[name]).max() < 60000, name
        error = np.linalg.norm(np.float64(results[name]) - exact[name])
        assert error < (0.02 if name == "d_scale" else 0.002) * np.linalg.norm(exact[name]), name


def test_float16_score_gradients_do_not_underflow(backend):
    call = inputs(64, 2048, B=1, N=2, dtype=np.float16)
    sizes = {"query": 2**-12, "key": 2**12, "value": 2**-4}
    call = {name: x * np.float16(sizes[name]) for name, x in call.items()}
    d_out = harness.cotangents(call)["d_out"] * np.float16(2**-12)
    exact = oracle.attention(**call, d_out=d_out)["d_query"]
    error = np.float64(run(backend.attention, call, d_out)["d_query"]) - exact
    assert np.linalg.norm(error) < 0.002 * np.linalg.norm(exact)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"scale": np.float64(0.1)},
        {"sinks": normal((4,), np.float64) / 3},
        {"bias": np.where(np.arange(40)[:, None] == 3, -1e30, np.zeros(40))},
        {"logits_soft_cap": 0.7, "dropout_rate": 0.3, "dropout_key": jax.random.key(0)},
        {"residual_out": np.zeros((2, 40, 4), np.float32)},
        {"strategy": "ring", "sinks": normal((4,), np.float64) / 3},
    ],
    ids=lambda extra: "-".join(extra) or "plain",
)
def test_float64_is_float64_throughout(extra):
    call = {name: x / 3 for name, x in inputs(40, dtype=np.float64).items()} | extra
    attention = jax_sdpa.attention
    if call.pop("strategy", None):
        attention = support.on_one_device(2)
    with jax.enable_x64():
        cotangents = harness.cotangents(call)
        results = harness.compile_call(attention, call)(call, **cotangents)
        call.pop("residual_out", None)
        exact = oracle.attention(**call, **cotangents)
    assert results.pop("residual").dtype == np.float32
    for name, x in results.items():
        np.testing.assert_allclose(x, exact[name], 1e-13, 1e-14, err_msg=name)


@pytest.mark.parametrize("T", [1, 40])
@pytest.mark.parametrize("freed", [-1, 0], ids=["no-page", "nan-page"])
@pytest.mark.parametrize("traced", [False, True])
def test_pages_behind_the_window_are_never_used(backend, T, freed, traced):
    call = inputs(T, 304, B=1)
    pools = [
        np.concatenate([x.reshape(19, 16, 2, 64)] * 2)[:21] for x in (call["key"], call["value"])
    ]
    pools = [np.roll(x, 1, 0) for x in pools]
    for pool in pools:
        pool[0] = np.nan
    table = np.where(16 * np.arange(1, 20) <= 300 - T - 70, freed, np.arange(1, 20))[None]

    def attend(left):
        window = (left if traced else 70, 0)
        return backend.paged_attention(
            call["query"], *pools, table, [300], local_window_size=window
        )

    rules = {"is_causal": True, "query_offset": 300 - T, "local_window_size": (70, 0)}
    harness.assert_accurate({"out": harness.jit(attend)(70)}, **call, **rules)


def seen(backend, traced, **rules):
    """Which of 8 keys each of 4 queries sees. `traced` holds the window bounds that are."""

    def attend(bounds):
        window = [bounds.get(side, x) for side, x in enumerate(rules.pop("window"))]
        query, key = (jnp.zeros((1, n, 1, 8), jnp.bfloat16) for n in (4, 8))
        value = jnp.eye(8, dtype=jnp.bfloat16)[None, :, None]
        return backend.attention(query, key, value, local_window_size=tuple(window), **rules)

    with jax.numpy_rank_promotion("raise"):
        return np.asarray(harness.jit(attend)(traced) > 0)[0, :, 0]


@pytest.mark.parametrize(
    ("left", "right", "offset"),
    [
        (2, 1, 3),
        (2**30 + 1, 0, INT32_MAX),
        (2**30 + 1, 0, 2**30 + 3),
        (INT32_MAX, -INT32_MAX + 4, INT32_MAX),
        (INT32_MAX, INT32_MAX, INT32_MAX),
        (-INT32_MAX, INT32_MAX, -INT32_MAX),
        (5, 5, INT32_MAX),
    ],
)
@pytest.mark.parametrize("traced", [(), (0,), (0, 1)], ids=["static", "left", "both"])
@pytest.mark.parametrize("kind", [int, np.int32], ids=["int", "array"])
@pytest.mark.backends("xla", "gpu", "emulated-sm80")
def test_windows_and_offsets_are_added_exactly(backend, left, right, offset, traced, kind):
    bounds = {side: np.int32((left, right)[side]) for side in traced}
    given = offset if kind is int else np.int32([offset])
    ahead = np.arange(8) - np.arange(4)[:, None] - offset
    visible = seen(backend, bounds, window=(left, right), query_offset=given)
    np.testing.assert_array_equal(visible, (-left <= ahead) & (ahead <= right))


@pytest.mark.backends("xla")
@pytest.mark.parametrize(
    ("left", "offset", "first"),
    [
        (np.float32("inf"), INT32_MAX, -np.inf),
        (np.float32(2.5), 4, 2),
        (np.float32(-0.5), 4, 5),
        (np.float32("nan"), 0, np.inf),
        (np.uint32(2**32 - 1), 2**32 + 1, 2),
        (np.int8(-128), -126, 2),
        (np.float32(2**40), 2**40 + 3, 3),
    ],
)
def test_a_traced_bound_of_any_type(backend, left, offset, first):
    visible = seen(backend, {0: left}, window=(None, np.inf), query_offset=offset)
    np.testing.assert_array_equal(visible, np.arange(8) - np.arange(4)[:, None] >= first)


def test_traced_window_in_both_passes(backend):
    window = (np.int32(70), np.int32(9))
    check(backend, **inputs(200, 333), local_window_size=window, query_offset=np.int32([100, -20]))


@pytest.mark.parametrize("cap", [2e-38, 1e30, 3e38])
def test_soft_cap_at_the_ends_of_float32(backend, cap):
    call = inputs(40, dtype=np.float16)
    out = harness.jit(lambda: backend.attention(**call, logits_soft_cap=cap))()
    harness.assert_accurate({"out": out}, **call, **({"scale": 0.0} if cap < 1 else {}))
