"""A differential test: any call of `jax.nn.dot_product_attention` gives the same result here.

The documented differences are set aside: rows that see no key, and the residual's dtype.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import jax_sdpa
from tests import oracle
from tests.harness import arrays_of, coin, inputs, jit, normal

pytestmark = pytest.mark.usefixtures("on_cpu")
BOTH = jax_sdpa.attention, jax.nn.dot_product_attention


def assert_same(call):
    """Arrays are traced. Python values, lists included, reach both functions as they are."""
    query, key = (np.array(call[name], ndmin=4) for name in ("query", "key"))
    (B, T, N, _), S = query.shape, key.shape[1]
    masks = ("mask", "is_causal", "local_window_size", "query_seq_lengths", "key_value_seq_lengths")
    visible = oracle.visibility((B, N, T, S), **{x: call[x] for x in masks if x in call})
    shape = np.shape(call["query"])
    live = visible.any(-1).swapaxes(1, 2).reshape(shape[:-1])
    floats = {
        name: x
        for name, x in call.items()
        if hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
    }

    def results(attention, arrays):
        def attend(floats):
            result = attention(**call | arrays | floats)
            out, *residual = result if call.get("return_residual") else [result]
            return jnp.where(live[..., None], out, 0), [jnp.where(live, x, 0) for x in residual]

        out, pull_back, residual = jax.vjp(attend, {x: arrays[x] for x in floats}, has_aux=True)
        d_out = normal(shape, out.dtype, seed=7)
        return out, [x.astype(out.dtype) for x in residual], pull_back(d_out)

    both = jit(lambda x: [results(f, x) for f in BOTH])
    ours, theirs = jax.device_get(both(arrays_of(call)))
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    # Both sides round, and a gradient sums many roundings. The common suite has the tight bound.
    epsilon = max(float(jnp.finfo(theirs[0].dtype).eps), 2e-6)
    for (path, x), y in zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype), path
        size = max(np.abs(np.float64(y)).max(), np.sqrt(visible.size / y.size) / 4, 1)
        tolerance = 4 * max(epsilon, float(jnp.finfo(y.dtype).eps)) * size
        np.testing.assert_allclose(np.float64(x), np.float64(y), 0, tolerance, err_msg=str(path))


@st.composite
def calls(draw):
    def either(*values):
        return draw(st.sampled_from(values))

    def shortened(shape):
        """Leading axes of size 1 may be left out."""
        while shape and shape[0] == 1 and draw(st.booleans()):
            shape = shape[1:]
        return shape

    def scores_shape(heads):
        return shortened(tuple(either(size, 1) for size in (B, heads, T, S)))

    def whole_or_listed(x):
        """A list of arrays stands for their stack."""
        x = np.asarray(x)
        return list(x) if x.ndim and draw(st.booleans()) else x

    def scale():
        if draw(st.booleans()):
            return either(0.5, 1, -0.25, 0.0, None, np.float32(0.3), np.float32([0.3]))
        # jax.nn applies it within each group, so its heads are the key heads.
        return whole_or_listed(normal(scores_shape(K), np.float32) / 4)

    def lengths(size):
        values = draw(st.lists(st.integers(-1, size + 2), min_size=B, max_size=B))
        return either(np.int32, np.int64, list)([size + 1 - x for x in values])

    def window():
        left, right = (either(int, np.int32)(draw(st.integers(-3, 12))) for _ in range(2))
        return either((left, right), [left, right], int(left))

    B, K, T, S = either(2, 1), either(2, 1), either(7, 1, 12), either(7, 1, 12)
    N, dtype = K * either(1, 3), either(jnp.float32, jnp.bfloat16)
    call = inputs(T, S, B=B, N=N, K=K, H=either(8, 1, 5), dtype=dtype)
    call = {name: x.reshape(shortened(x.shape[:-1]) + x.shape[-1:]) for name, x in call.items()}
    options = {
        "bias": lambda: whole_or_listed(
            normal(scores_shape(N), either(np.float32, dtype, np.int32))
        ),
        "mask": lambda: whole_or_listed(coin(scores_shape(N), 0.8)),
        "scale": scale,
        "is_causal": lambda: either(True, False, 1, None),
        "query_seq_lengths": lambda: lengths(T),
        "key_value_seq_lengths": lambda: lengths(S),
        "local_window_size": window,
        "implementation": lambda: either("xla", None),
        "return_residual": lambda: either(True, False),
    }
    return call | {name: make() for name, make in options.items() if draw(st.booleans())}


def test_any_call(property_settings):
    @property_settings(30)
    @given(calls())
    def holds(call):
        try:
            assert_same(call)
        except jax.errors.JaxRuntimeError as error:
            # Only jax.nn asks for this algorithm, which XLA:CPU lacks for some degenerate shapes.
            assume("ALG_DOT_BF16_BF16_F32" not in str(error))
            raise

    holds()


CALL = inputs(6, 9, H=8, dtype=np.float32)
QUIRKS = {
    "causal is top-left": {"is_causal": True},
    "int window": {"local_window_size": 2},
    "negative window": {"local_window_size": (-1, 3)},
    "float window": {"local_window_size": (float("inf"), 1.5)},
    "traced window": {"local_window_size": (np.int32(2), np.int32(0))},
    "window array": {"local_window_size": np.int32([1, 2])},
    "over-long lengths": {"query_seq_lengths": [99, 3], "key_value_seq_lengths": [4, 99]},
    "traced scale": {"scale": np.float32(0.7)},
    "traced scale in a list": {"scale": [np.float32(0.7)]},
    "a scale for each key head": {"scale": normal((2, 1, 1), np.float32)},
    "a scale for each score": {"scale": normal((2, 2, 6, 9), np.float32), "bias": coin((9,))},
    "bool bias": {"bias": coin((6, 9))},
    "scalar bias and mask": {"bias": 2.0, "mask": True},
    "nested lists": {"query": CALL["query"].tolist()},
    "unbatched query": inputs(6, 9, B=1, H=8) | {"query": normal((6, 4, 8))},
    "one vector": inputs(1, 9, B=(), N=1, K=1, H=8) | {"query": normal((8,))},
}


@pytest.mark.quick
@pytest.mark.parametrize("name", QUIRKS)
def test_quirk(name):
    assert_same(CALL | QUIRKS[name] | {"return_residual": True})


@pytest.mark.parametrize("empty", "BTSNH")
def test_an_empty_axis(empty):
    call = inputs(**{"T": 3, "S": 5, "B": 2, "N": 4, "H": 8, empty: 0}, dtype=np.float32)
    call["scale"] = np.ones((len(call["query"]), 2, 1, call["key"].shape[1]), np.float32)
    ours, theirs = (jit(lambda f=f: f(**call))() for f in BOTH)
    np.testing.assert_array_equal(ours, theirs, strict=True)


def test_a_flag_may_be_an_array_of_one_element():
    np.testing.assert_allclose(*(f(**CALL, is_causal=np.array([True])) for f in BOTH), atol=1e-6)


def test_float64_numpy_inputs_run_in_float32():
    call = inputs(6, 9, H=8, dtype=np.float64)
    ours, theirs = jax_sdpa.attention(**call), jax.nn.dot_product_attention(**call)
    assert ours.dtype == theirs.dtype == np.float32
    np.testing.assert_allclose(ours, theirs, atol=1e-6)
