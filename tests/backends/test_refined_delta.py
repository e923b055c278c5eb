"""Long float32 rows whose dP is nearly the same for all keys, where delta is summed again."""

from unittest import mock

import jax
import numpy as np
import pytest
from jax import P

from jax_sdpa.cuda.kernels.sm80 import refine_delta
from tests import oracle
from tests.backends.test_float32 import FEATURES, errors_over_xlas, floats
from tests.harness import arrays_of, assert_identical, coin, compile_call, cotangents, jit
from tests.sharding import support


def at_any_length(run):
    """What `run()` gives where even short rows count as long."""
    jax.clear_caches()
    with mock.patch.object(refine_delta, "_SHORT_ROW", 0):
        found = run()
    jax.clear_caches()
    return found


def with_large_means(call):
    """The call and its cotangents."""
    given = cotangents(call)
    given = {"d_out": given["d_out"] + np.float32(3), "d_residual": 4 * given["d_residual"]}
    return call | {"value": call["value"] + np.float32(60)}, given


def stripes(b, h, i, j):
    return (i + j) // 100 % 3 != 1


def without_mods(call):
    """The same call as the oracle takes it."""
    call = dict(call)
    if call.pop("score_mod", None):
        call["scale"] /= 2
    if call.pop("mask_mod", None):
        call["mask"] = stripes(0, 0, *np.ogrid[:200, :300])
    return call


CALLS = {name: FEATURES[name] for name in ("causal-128", "padded", "traced-scale")} | {
    "bias-cap-sinks": lambda: FEATURES["bias-cap-sinks"]() | {"sinks": np.full(6, -2, np.float32)},
    "wide": lambda: floats(70, 200, H=256),
    "mask-segments": lambda: (
        floats(300) | {"mask": coin((300, 300)), "segment_ids": np.arange(300)[None] // 170}
    ),
    "mask-mod": lambda: floats(200, 300) | {"mask_mod": stripes},
    "score-mod": lambda: floats(200, 300) | {"scale": 0.125, "score_mod": lambda s, *_: s / 2},
    # At a higher rate, rows this short would not have nearly the same dP for all keys.
    "dropout": lambda: (
        floats(70, 600) | {"dropout_rate": 1 / 256, "dropout_key": jax.random.key(0)}
    ),
}


@pytest.mark.backends("gpu", "emulated")
@pytest.mark.memcheck
@pytest.mark.parametrize("name", CALLS)
def test_dq_does_not_depend_on_the_last_bits_of_the_output(backend, name):
    if name in ("traced-scale", "score-mod") and backend.family == "sm90":
        pytest.skip("by default such a call takes the sm80 kernels")
    call, given = with_large_means(CALLS[name]())
    exact = oracle.attention(**without_mods(call), **given)["d_query"]

    def d_query(arrays, change, d_out, d_residual):
        def attend(query):
            return backend.attention(**call | arrays | {"query": query}, return_residual=True)

        (out, _), pull_back = jax.vjp(attend, arrays["query"])

        def spoil(x):
            is_like = (x.shape, x.dtype) == (out.shape, out.dtype)
            return x * (1 + change * (x == out).all()) if is_like else x

        return jax.tree.map(spoil, pull_back)((d_out, d_residual))[0]

    def errors(*changes):
        run = jit(d_query)
        return [np.linalg.norm(run(arrays_of(call), x, **given) - exact) for x in changes]

    plain, spoiled = errors(0.0, 2.0**-11)
    (refined,) = at_any_length(lambda: errors(2.0**-11))
    assert refined < 1.1 * plain < spoiled / 2


@pytest.mark.backends("emulated-sm80")
@pytest.mark.parametrize("strategy", ["ring", "keys stay"])
def test_a_device_with_some_of_the_keys_keeps_the_delta_of_all(backend, strategy):
    call, given = with_large_means(floats(128, N=1, K=1))
    attention, placed = support.on_one_device(2, strategy="ring", **backend.options()), call
    if strategy == "keys stay":
        by_token = jax.NamedSharding(support.make_mesh("A", seq=2), P(None, "seq"))
        vectors = jax.device_put({name: call[name] for name in ("key", "value")}, by_token)
        attention, placed = backend.attention, call | vectors

    def run():
        return compile_call(attention, call)(placed, **given)

    assert_identical(at_any_length(run), run())


@pytest.mark.backends("gpu")
@pytest.mark.parametrize(("keys", "H"), [(16_000, 64), (16_000, 256), (128_000, 128)])
def test_large_means_cost_dq_no_more_than_they_cost_xla(backend, keys, H):
    assert errors_over_xlas(backend, floats(128, keys, N=1, K=1, H=H), 3)["d_query"] <= 1.05
