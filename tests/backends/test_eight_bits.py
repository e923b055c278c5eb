"""Eight-bit caches, 16-bit ones beside float32 queries, and FP8 products, on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa import Quantized
from jax_sdpa.cuda.kernels.common import widening
from tests import oracle
from tests.harness import assert_accurate, assert_identical, inputs, jit, normal, poison
from tests.steps import cache, check_paged, paginate, run_paged, scatter, shuffled_table, step

memcheck = pytest.mark.memcheck
not_emulated = pytest.mark.backends("xla", "gpu")
with_fp8_products = pytest.mark.backends("xla", "gpu", "emulated-sm90")
E4M3, E5M2, INT8 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8
TOKEN, HEAD = (-1,), (0, 1, 3)
MX = {"block_size": 32, "scale_dtype": jnp.float8_e8m0fnu}
FA3_ERROR = 0.025  # of FlashAttention-3's FP8 on normal data


def quantize(x, dtype=E4M3, axis=TOKEN):
    """With NaN, in the values and any token's scale, wherever `x` has it. No axis is no scale.

    A dict in its place has `quantize`'s keywords for blocks.
    """
    if isinstance(axis, dict):
        with jax.default_device(jax.devices("cpu")[0]):
            found = jax.device_get(jax_sdpa.quantize(x, dtype, **axis))
        is_padding = np.isnan(x[..., :1]) & ("axis" not in axis)
        if is_padding.any():
            scale = np.where(is_padding, np.nan, np.float32(found.scale))
            return Quantized(found.values, scale.astype(found.scale.dtype))
        return found
    if axis == ():
        return x.astype(dtype)
    with jax.default_device(jax.devices("cpu")[0]):
        found = jax.device_get(jax_sdpa.quantize(x, dtype, axis))
    if axis == TOKEN:
        return Quantized(found.values, np.where(np.isnan(x[..., :1]), np.nan, found.scale))
    return found


def widen(x, dtype=np.float32):
    if not isinstance(x, Quantized):
        return x.astype(dtype)
    scale = np.atleast_1d(np.float32(x.scale))
    return (np.float32(x.values) * scale.repeat(x.values.shape[-1] // scale.shape[-1], -1)).astype(
        dtype
    )


def attend(backend, call):
    arrays = {name: x for name, x in call.items() if isinstance(x, np.ndarray | Quantized)}
    run = jit(lambda arrays: backend.attention(**call | arrays, return_residual=True))
    return dict(zip(("out", "residual"), jax.device_get(run(arrays)), strict=True))


def with_cache(call, dtype, axis):
    """The call with an eight-bit cache, and that of the exact values that it stands for."""
    spread = 2 ** normal((*call["key"].shape[:-1], 1), np.float32)

    def spread_out(x):
        by_column = 2.0 ** (np.arange(x.shape[-1]) // 32 % 3 - 2) if isinstance(axis, dict) else 0.5
        return np.float32(x * spread * by_column)

    stored = {name: quantize(spread_out(call[name]), dtype, axis) for name in ("key", "value")}
    return call | stored, call | {name: widen(x) for name, x in stored.items()}


@pytest.mark.parametrize("T", [1, 150])
@pytest.mark.parametrize(
    ("dtype", "axis", "shape"),
    [
        pytest.param(E4M3, TOKEN, {"H": 80}, marks=memcheck),
        pytest.param(E4M3, MX, {"H": 128, "V": 96}, marks=memcheck),
        *(
            pytest.param(*case, marks=not_emulated)
            for case in [
                (E4M3, (), {"H": 128}),
                (E5M2, HEAD, {"dtype": np.float16, "H": 256, "V": 40}),
                (INT8, None, {}),
                (INT8, TOKEN, {"H": 512, "K": 1}),
                (INT8, {"block_size": 48}, {"dtype": np.float16, "H": 96}),
                (E5M2, {"block_size": 64, "axis": HEAD}, {"H": 512, "K": 1}),
                (E4M3, MX | {"block_size": None}, {"H": 72}),
            ]
        ),
        pytest.param(
            INT8,
            TOKEN,
            {"dtype": np.float32},
            marks=pytest.mark.backends("xla", "sm80", "emulated-sm80"),
        ),
    ],
)
def test_caches(backend, T, dtype, axis, shape):
    stored, exact = with_cache(cache(T, 300, [300, 157], **shape), dtype, axis)
    assert_accurate(attend(backend, stored), storage=backend.storage(exact["query"].dtype), **exact)


@memcheck
@pytest.mark.backends("xla", "sm80", "emulated-sm80")
@pytest.mark.parametrize("T", [1, 150])
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("bfloat16", {"H": 72}), pytest.param("float16", {"H": 256, "V": 40}, marks=not_emulated)],
)
def test_a_float32_query_on_a_16_bit_cache(backend, T, dtype, shape):
    call = cache(T, 300, [300, 157], dtype=np.float32, **shape)
    stored = call | {name: call[name].astype(jnp.dtype(dtype)) for name in ("key", "value")}
    exact = stored | {name: widen(stored[name]) for name in ("key", "value")}
    assert_accurate(attend(backend, stored), storage=backend.storage(np.float32), **exact)
    paged = paginate(stored, 20)
    check_paged(backend, exact, paged)


@pytest.mark.backends("xla", "gpu", "emulated-sm80")
def test_every_exponent_is_read_exactly(backend):
    """But for the least, whose products a back end may flush."""
    scale = np.arange(256, dtype=np.uint8).clip(1).view(jnp.float8_e8m0fnu).reshape(64, 1, 1, 4)
    ones = np.ones((64, 1, 1, 128), E4M3)
    call = {"query": normal((64, 1, 1, 128)), "key": ones, "value": Quantized(ones, scale)}
    np.testing.assert_array_equal(np.float32(attend(backend, call)["out"]), widen(call["value"]))


@pytest.mark.parametrize("T", [1, pytest.param(150, marks=not_emulated)])
@pytest.mark.parametrize("dtype", [E4M3, E5M2, INT8])
@pytest.mark.backends("xla", "gpu", "emulated-sm80")
def test_every_value_is_widened_exactly(backend, dtype, T):
    """Each batch entry has one key, so its output is its value."""
    value = np.arange(256, dtype=np.uint8).view(dtype).reshape(4, 1, 1, 64)
    call = {"query": normal((4, T, 1, 64)), "key": np.zeros_like(value), "value": value}
    stored = {name: Quantized(call[name], np.float32(1)) for name in ("key", "value")}
    out = attend(backend, call | stored)["out"]
    np.testing.assert_array_equal(np.float32(out), np.broadcast_to(np.float32(value), out.shape))


@memcheck
@pytest.mark.parametrize(
    ("axis", "page_size", "shape", "value_dim"),
    [
        (TOKEN, 16, {}, None),
        pytest.param(HEAD, 1, {}, None, marks=not_emulated),
        pytest.param(TOKEN, 64, {"N": 16, "K": 1, "H": 576}, 512, marks=not_emulated),
        pytest.param(MX, 64, {"N": 16, "K": 1, "H": 576}, 512, marks=not_emulated),
        pytest.param(MX, 16, {"N": 32, "H": 128}, None, marks=not_emulated),
    ],
)
def test_paged_caches(backend, axis, page_size, shape, value_dim):
    exact, paged = in_pages([(40, 100), (1, 128), (1, 9)], 128, page_size, axis, **shape)
    if value_dim:
        paged["value_pages"], exact["value"] = None, exact["key"][..., :value_dim]
    check_paged(backend, exact, paged, value_dim=value_dim)


def in_pages(requests, capacity, page_size, axis, **shape):
    """The exact call of a ragged step, and its pages in e4m3."""
    stored, exact = with_cache(step(requests, capacity, **shape), E4M3, axis)
    table = shuffled_table(len(requests), capacity, page_size)

    def pool(x):
        return Quantized(
            scatter(x.values, table), x.scale if axis == HEAD else scatter(x.scale, table)
        )

    pools = {f"{x}_pages": pool(stored[x]) for x in ("key", "value")}
    return exact, paginate(exact, page_size) | pools


@memcheck
@pytest.mark.backends("sm90", "emulated-sm90")
def test_keys_widened_ahead_give_the_same_bits_however_many_fit(backend, monkeypatch):
    """With room for 640 keys, the first and the last of the long sequences have it."""
    exact, paged = in_pages([(130, 330), (1, 50), (140, 384), (20, 200), (129, 129)], 384, 16, MX)
    paged["page_table"][0, 0] = -1  # behind the window
    exact["local_window_size"] = 180
    check_paged(backend, exact, paged)
    results = []
    for rows in (1 << 20, 640, 0):
        monkeypatch.setattr(widening, "MOST_SCRATCH_BYTES", rows * 512)
        jax.clear_caches()
        results.append(run_paged(backend, paged, local_window_size=180))
    assert_identical(results[1:], [results[0]] * 2)


@pytest.mark.parametrize(
    "stored", ["mxfp8", pytest.param("half", marks=pytest.mark.backends("xla", "sm80"))]
)
@not_emulated
def test_selections_weights_and_top_keys_read_the_cache_as_attention_does(backend, stored):
    call = inputs(20, 256, H=64, dtype=np.float32 if stored == "half" else jnp.bfloat16)
    narrow = with_cache(call, E4M3, MX)[0]
    if stored == "half":
        narrow = call | {name: call[name].astype(jnp.bfloat16) for name in ("key", "value")}
    wide = call | {name: widen(narrow[name], call["query"].dtype) for name in ("key", "value")}

    @jit
    def run(x):
        scores, indices = jax_sdpa.top_keys(x["query"], x["key"], 256, **backend.options())
        selection = jax_sdpa.Selection(np.arange(160, dtype=np.int32).reshape(2, 20, 1, 4))
        by_key = jnp.take_along_axis(scores, indices.argsort(-1), -1)
        return by_key, *backend.attention(**x, selection=selection, return_weights="keys")

    for found, expected in zip(run(narrow), run(wide), strict=True):
        np.testing.assert_allclose(np.float32(found), np.float32(expected), atol=2**-6, rtol=2**-7)


def fp8_errors(backend, call, axis=HEAD, products="FP8"):
    """In the output's norm, and the residual's largest, from exact attention on the same inputs."""
    vectors = {name: quantize(call[name], E4M3, axis) for name in ("query", "key", "value")}
    if backend.family == "sm90":
        plan = jax_sdpa.explain(**call | vectors, **backend.options()).details
        assert plan["products"] == products
    found = attend(backend, call | vectors)
    exact = oracle.attention(**call | {name: widen(x) for name, x in vectors.items()})
    assert found["out"].dtype == jnp.bfloat16
    live = np.isfinite(exact["residual"])
    np.testing.assert_array_equal(found["residual"] > -np.inf, live)
    np.testing.assert_array_equal(np.float32(found["out"])[~live], 0)
    error = np.linalg.norm(np.float64(found["out"]) - exact["out"]) / np.linalg.norm(exact["out"])
    return error, np.abs(found["residual"][live] - exact["residual"][live]).max()


@pytest.mark.parametrize(
    ("H", "axis", "options"),
    [
        pytest.param(
            128, HEAD, {"is_causal": True, "query_offset": 77}, marks=[with_fp8_products, memcheck]
        ),
        pytest.param(64, (), {"local_window_size": (90, 7)}, marks=not_emulated),
        pytest.param(256, None, {"sinks": np.float32([0, 3, -2, 9])}, marks=not_emulated),
        pytest.param(128, HEAD, {"logits_soft_cap": 5.0}, marks=not_emulated),
        pytest.param(128, HEAD, {"scale": np.float32(-0.1).reshape(1)}, marks=not_emulated),
    ],
)
def test_fp8_products(backend, H, axis, options):
    error, of_residual = fp8_errors(backend, inputs(200, 333, B=1, H=H) | options, axis)
    assert error < FA3_ERROR
    assert of_residual < 0.02


@memcheck
@with_fp8_products
def test_fp8_products_with_lengths_and_segments(backend):
    lengths = np.int32([150, 31])
    call = {name: poison(x, lengths) for name, x in inputs(160, N=2, K=1).items()}
    call |= {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
    assert (
        fp8_errors(backend, call | {"segment_ids": np.int32([np.arange(160) // 140] * 2)})[0]
        < FA3_ERROR
    )


@not_emulated
def test_fp8_products_with_huge_logits(backend):
    call = inputs(128, 300, B=1)
    call["key"][:, 131] = call["query"][:, :, :, :] = 1
    call["key"][:, 131] *= 4
    assert fp8_errors(backend, call | {"scale": 1e6})[0] < 2**-8


@pytest.mark.parametrize("peaked", [False, True])
@pytest.mark.parametrize(
    "longest",
    [
        pytest.param(16384, marks=pytest.mark.backends("emulated-sm90")),
        pytest.param(131072, marks=pytest.mark.backends("sm90")),
    ],
)
def test_the_fp8_error_does_not_grow_with_the_length(backend, longest, peaked):
    def error(length):
        call = inputs(128, length, B=1, N=1, K=1, dtype=np.float32)
        if peaked:  # the values have a mean, and one key holds half of the weight
            call["value"] += 2
            call["query"][..., 0], call["key"][..., 0] = 8, 0
            call["key"][:, 5] = np.eye(64)[0] * (np.log(length) + 0.5)
        return fp8_errors(backend, call, axis=())[0]

    short = error(4096)
    assert short < FA3_ERROR
    assert error(longest) < min(1.1 * short, FA3_ERROR)


@not_emulated
def test_other_fp8_calls_are_widened_and_say_why(backend):
    call = inputs(100)
    assert fp8_errors(backend, call, TOKEN, "widened to bfloat16")[0] < 0.01
    if backend.family == "sm90":
        vectors = {name: quantize(x) for name, x in call.items()}
        assert "a scale for each key" in str(jax_sdpa.explain(**vectors, **backend.options()))


@not_emulated
def test_an_mxfp8_query_is_widened(backend):
    assert fp8_errors(backend, inputs(100), MX, "widened to bfloat16")[0] < 0.01
