"""`quantize`, the forms that eight-bit inputs may take, and what is refused."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa import Config, Quantized, quantize
from tests.harness import assert_identical, inputs, normal

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("on_cpu")]

E4M3, E5M2, INT8 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8
E8M0 = jnp.float8_e8m0fnu
MOST = {E4M3: 448, E5M2: 57344, INT8: 127}
each_dtype = pytest.mark.parametrize("dtype", MOST)
FLOAT32 = np.finfo(np.float32)
CALL = inputs(5, 7, H=8, dtype=np.float32)
ONE = np.float32(1)


def widen(x):
    return np.float64(x.values) * np.float64(x.scale)


def assert_rounded_to_nearest(found, x):
    grid = np.arange(256, dtype=np.uint8).view(found.values.dtype).astype(np.float32)
    scaled = np.float64(x) / np.float64(found.scale)
    least = abs(scaled[..., None] - grid[np.isfinite(grid)]).min(-1)
    assert (abs(np.float64(found.values) - scaled) <= least + 1e-6 * abs(scaled)).all()


@each_dtype
@pytest.mark.parametrize("source", [np.float32, jnp.bfloat16, np.float16])
def test_each_vector_fills_the_range_and_rounds_to_nearest(dtype, source):
    x = (normal((6, 8), np.float32) * np.logspace(-4, 4, 6)[:, None]).astype(source)
    found = quantize(x, dtype)
    assert (found.values.dtype, found.scale.dtype) == (dtype, np.float32)
    np.testing.assert_array_equal(abs(np.float32(found.values)).max(-1), MOST[dtype])
    assert_rounded_to_nearest(found, x)


def quantize_row(dtype, row, transform):
    """Beside rows of ones, which it must not disturb."""
    x = np.ones((6, 8), np.float32)
    x[0] = np.resize(np.float32(row), 8)
    found = jax.device_get(transform(quantize)(x, dtype))
    np.testing.assert_allclose(widen(found)[1:], 1, rtol=1e-6)
    if dtype != INT8 or np.isfinite(row).all():
        assert FLOAT32.tiny <= found.scale[0, 0] < np.inf
    return Quantized(found.values[0, : len(row)], found.scale[0])


@each_dtype
@pytest.mark.parametrize(
    "transform", [lambda f: f, lambda f: jax.jit(f, static_argnums=1)], ids=["eager", "jit"]
)
class TestExtremeRows:
    @pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
    def test_what_is_not_finite_becomes_nan(self, dtype, transform, bad):
        found = quantize_row(dtype, [bad, 3], transform)
        np.testing.assert_allclose(
            widen(found), [np.nan, np.nan if dtype == INT8 else 3], rtol=1e-6
        )
        np.testing.assert_array_equal(widen(quantize_row(dtype, [bad], transform)), [np.nan])

    def test_zeros(self, dtype, transform):
        assert widen(quantize_row(dtype, [0, -0.0], transform)).tolist() == [0, 0]

    @pytest.mark.parametrize("size", [FLOAT32.tiny, 1e-37, 1e-33, FLOAT32.max])
    def test_tiny_and_huge(self, dtype, transform, size):
        row = [size, -size, 0]
        found = quantize_row(dtype, row, transform)
        assert_rounded_to_nearest(found, np.float32(row))
        np.testing.assert_allclose(widen(found), row, rtol=2**-3)

    def test_subnormals_are_at_worst_flushed(self, dtype, transform):
        row = [1e-39, -1e-45, 0]
        assert (abs(widen(quantize_row(dtype, row, transform)) - row) <= FLOAT32.tiny).all()


@pytest.mark.parametrize(
    ("axis", "shape"),
    [
        (-1, (2, 3, 4, 1)),
        (3, (2, 3, 4, 1)),
        (np.int64(-1), (2, 3, 4, 1)),
        ((0, 1, 3), (1, 1, 4, 1)),
        ([-1, 1], (2, 1, 4, 1)),
        (range(1, 4), (2, 1, 1, 1)),
        (None, (1, 1, 1, 1)),
    ],
    ids=str,
)
def test_the_axes_share_a_scale(axis, shape):
    x = normal((2, 3, 4, 8), np.float32)
    found = jax.jit(lambda x: quantize(x, axis=axis))(x)
    assert isinstance(found, Quantized)
    assert (found.values.dtype, found.values.shape, found.scale.shape) == (E4M3, x.shape, shape)
    shared = tuple(index for index, size in enumerate(shape) if size == 1)
    np.testing.assert_allclose(found.scale, abs(x).max(shared, keepdims=True) / 448, rtol=1e-6)
    assert_rounded_to_nearest(found, x)


@each_dtype
@pytest.mark.parametrize(("axis", "shape"), [(-1, (2, 3, 4)), ((0, 2), (1, 3, 4))], ids=str)
def test_blocks_of_columns_have_scales_of_their_own(dtype, axis, shape):
    x = normal((2, 3, 128), np.float32) * np.float32([1e-9, 1, 448, 1e9]).repeat(32)
    exact, rounded = (
        jax.jit(functools.partial(quantize, dtype=dtype, axis=axis, block_size=32, scale_dtype=y))(
            x
        )
        for y in (np.float32, E8M0)
    )
    assert (rounded.scale.dtype, rounded.scale.shape, exact.scale.shape) == (E8M0, shape, shape)
    largest = abs(x).reshape(2, 3, 4, 32).max(-1).max(() if axis == -1 else 0, keepdims=True)
    np.testing.assert_allclose(exact.scale, largest / MOST[dtype], rtol=1e-6)
    np.testing.assert_array_equal(
        np.float64(rounded.scale), 2 ** np.ceil(np.log2(np.float64(exact.scale)))
    )
    for found in (exact, rounded):
        assert_rounded_to_nearest(
            Quantized(found.values, np.float32(found.scale).repeat(32, -1)), x
        )


def test_an_exponent_keeps_what_is_not_finite_to_its_block():
    x = np.float32([np.inf, 448, FLOAT32.max, 0]).repeat(32)
    found = quantize(x, INT8, block_size=32, scale_dtype=E8M0)
    np.testing.assert_array_equal(np.float64(found.scale), [np.nan, 4, 2.0**122, 1])


def test_an_empty_array_gets_a_scale_of_one():
    found = jax.jit(lambda x: quantize(x, "int8", None))(np.zeros((0, 8), np.float32))
    assert (found.values.shape, found.scale.tolist()) == ((0, 8), [[1]])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": np.zeros(3, np.int32)}, TypeError, r"x must have one of the dtypes .* int32\[3\]"),
        ({"x": ONE, "axis": None}, ValueError, r"the last axis.* x float32\[\]"),
        ({"dtype": jnp.uint8}, TypeError, "dtype must be one of .* got uint8"),
        ({"axis": 1}, ValueError, "axis must include the last axis"),
        ({"axis": ()}, ValueError, "axis must include the last axis"),
        ({"axis": 4}, ValueError, "axis 4 is out of bounds"),
        ({"axis": (3, -1)}, ValueError, "repeated axis"),
        ({"axis": 1.5}, TypeError, "axis must be .* got 1.5"),
        ({"block_size": 4}, ValueError, r"at least 32 and divide the last axis, got 4 for x"),
        ({"block_size": 32}, ValueError, r"divide the last axis, got 32 .*\[2, 7, 2, 8\]"),
        ({"block_size": 32.0}, TypeError, "block_size must be an int or None, got 32.0"),
        ({"scale_dtype": jnp.bfloat16}, TypeError, "scale_dtype must be one of .* got bfloat16"),
    ],
)
def test_quantize_refuses(arguments, error, message):
    with pytest.raises(error, match=message):
        quantize(**{"x": CALL["key"]} | arguments)


def stored(dtype=E4M3, scale=ONE, names=("key", "value")):
    return {name: Quantized(CALL[name].astype(dtype), scale) for name in names}


def bare(dtype, *names):
    return {name: CALL[name].astype(dtype) for name in names}


def qarray(x, zero_point=None):
    """Has the attributes of a `qwix.QArray`."""
    return types.SimpleNamespace(qvalue=x.values, scale=x.scale, zero_point=zero_point)


def test_a_qarray_with_no_zero_point_is_its_values_times_its_scale():
    cache = {name: quantize(CALL[name], INT8) for name in ("key", "value")}
    found = jax_sdpa.attention(CALL["query"], *map(qarray, cache.values()))
    assert_identical(found, jax_sdpa.attention(CALL["query"], **cache))
    widened = (np.float32(widen(x)) for x in cache.values())
    expected = jax.jit(jax.nn.dot_product_attention)(CALL["query"], *widened)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def scaled(*shape, name="key"):
    return stored() | stored(scale=np.ones(shape, np.float32), names=[name])


BAD = [
    (scaled(2, 7, 2, 8), ValueError, r"key.scale must have 1 on its last axis, or .* 32 or more"),
    (scaled(2, 7, 2), ValueError, r"key.scale must .* got float32\[2, 7, 2\]"),
    (scaled(2, name="value"), ValueError, r"value.scale must .* got float32\[2\]"),
    (scaled(2, 7, 2, 0), ValueError, r"key.scale must have 1 on its last axis"),
    (scaled(2, 7, 3, 1), ValueError, r"key.scale must .* 1 on the last axis = \[2, 7, 2, 1\]"),
    (bare(np.float16, "key"), TypeError, "value must have key's dtype float16, got float32"),
    (bare(np.float16, "query"), TypeError, "key must have query's dtype float16, got float32"),
    (scaled(1, 2, 7, 2, 1), ValueError, "key.scale must broadcast"),
    (scaled(7, 4, 1, name="query"), ValueError, r"query.scale must .* \[2, 5, 4, 1\]"),
    (stored(scale=None), TypeError, "key.scale must be an array of numbers, got None"),
    (stored(scale=1j), TypeError, "key.scale must be real"),
    ({"key": qarray(stored(INT8)["key"], np.int8(0))}, ValueError, "key has a zero point"),
    (bare(INT8, "key", "value"), TypeError, "key has dtype int8 and no scale: pass a .*Quantized"),
    (stored(np.float16), TypeError, "key.values must have one of the dtypes .* got float16"),
    (bare(jnp.float8_e4m3fnuz, "key", "value"), TypeError, "key must .* got float8_e4m3fnuz"),
    (stored() | bare(E5M2, "value"), TypeError, "value must have key.*dtype float8_e4m3fn, got"),
    (stored(names=["key"]), TypeError, "value must have key.*dtype float8_e4m3fn, got float32"),
    (stored(names=["value"]), TypeError, "value must have query's dtype float32, got float8"),
    (stored(names=["query"]), TypeError, "eight-bit query must be float8_e4m3fn, as must key"),
    (stored(INT8, names=CALL), TypeError, "eight-bit query must be float8_e4m3fn.* got query int8"),
    (bare(E5M2, *CALL), TypeError, "eight-bit query must be float8_e4m3fn"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD)
def test_errors_name_the_cause(changes, error, message):
    with pytest.raises(error, match=message):
        jax_sdpa.attention(**CALL | changes)


def test_a_scale_for_each_head_is_not_taken_for_blocks():
    key = Quantized(np.zeros((2, 7, 2, 64), E4M3), np.ones(2, np.float32))
    with pytest.raises(ValueError, match=r"key.scale .* One for each head is \[2, 1\]"):
        jax_sdpa.attention(normal((2, 5, 4, 64)), key, key)


@pytest.mark.parametrize("strategy", ["ring", "all_to_all"])
def test_mxfp8_travels_between_devices(strategy):
    query, *cache = inputs(16, B=1, H=96, dtype=np.float32).values()
    arrays = query, *(quantize(x, block_size=32, scale_dtype=E8M0) for x in cache)
    attend = functools.partial(
        jax_sdpa.context_parallel_attention, axis_name="s", strategy=strategy
    )
    with jax.set_mesh(jax.make_mesh((2,), ("s",), (jax.sharding.AxisType.Auto,))):
        found = jax.jit(attend)(*jax.device_get(arrays))
    np.testing.assert_allclose(found, jax_sdpa.attention(*arrays), atol=1e-5)


def test_errors_name_the_pools_of_a_paged_call():
    pools = scaled(3, 1, name="value").values()
    with pytest.raises(ValueError, match=r"value_pages\.scale must broadcast"):
        jax_sdpa.paged_attention(CALL["query"], *pools, [[0], [1]], [7, 7])


# Each makes a call's arrays from the number that is differentiated.
MOVING = {
    "the query alone": lambda x: stored(INT8) | {"query": x * CALL["query"]},
    "a scale": lambda x: stored(INT8, x),
    "what is quantised": lambda x: {name: quantize(x * CALL[name]) for name in CALL},
    "bare float8": lambda x: {name: (x * CALL[name]).astype(E5M2) for name in ("key", "value")},
}


@pytest.mark.parametrize("moving", MOVING)
@pytest.mark.parametrize("forward_mode", [False, True])
@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_derivatives_are_refused(derivative, forward_mode, moving):
    def loss(x):
        out = jax_sdpa.attention(
            **CALL | MOVING[moving](x), config=Config(forward_mode=forward_mode)
        )
        return out.astype(np.float32).sum()

    with pytest.raises(NotImplementedError, match="eight-bit inputs is forward only"):
        jax.jit(derivative(loss)).lower(ONE)


@pytest.mark.parametrize("forward_mode", [False, True])
@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_a_float32_query_on_a_16_bit_cache_has_no_derivatives(derivative, forward_mode):
    def loss(x):
        cache, config = bare(jnp.bfloat16, "key", "value"), Config(forward_mode=forward_mode)
        return jax_sdpa.attention(x * CALL["query"], **cache, config=config).sum()

    with pytest.raises(NotImplementedError, match="float32 query on bfloat16 keys is forward only"):
        jax.jit(derivative(loss)).lower(ONE)


def test_a_gradient_may_pass_beside_the_call_as_the_error_advises():
    def loss(x):
        return x * jax_sdpa.attention(jax.lax.stop_gradient(x * CALL["query"]), **stored()).sum()

    value, gradient = jax.jit(jax.value_and_grad(loss))(ONE)
    assert gradient == pytest.approx(value) and value != 0
