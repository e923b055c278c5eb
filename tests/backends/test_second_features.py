"""Second derivatives with each feature, dtype and transformation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from tests import oracle
from tests.backends import test_score_mods as score_mods
from tests.backends.test_precise_gradients import with_sink
from tests.harness import (
    assert_identical,
    coin,
    cotangents,
    inputs,
    jit,
    normal,
    poison,
    random_tangents,
)
from tests.second_order import (
    TOLERANCES,
    attention_of,
    check_second,
    difference,
    exact_second_derivatives,
    half_square,
    random_direction,
    relative_errors,
    second_derivatives,
)

pytestmark = pytest.mark.usefixtures("derivatives_on_kernels")

IDS = np.sort(np.random.default_rng(0).integers(0, 3, (2, 200)))
SINKS = normal((4,), np.float32)
CALLS = {
    "dense": inputs(200, 300),
    "d128-causal-gqa": inputs(300, B=1, N=6, K=2, H=128) | {"is_causal": True},
    "d96-few-keys": inputs(700, 20, B=1, N=3, K=1, H=96),
    "d256-192": inputs(100, B=1, N=2, K=1, H=256, V=192),
    "odd-dims": inputs(70, H=20, V=36) | {"residual_layout": "NBT"},
    "one-query": inputs(1, 500),
    "float16-window": inputs(200, dtype=jnp.float16) | {"local_window_size": (40, 3)},
    "float32": inputs(150, H=32, dtype=np.float32) | {"is_causal": True, "sinks": SINKS},
    "float32-d128-bias": inputs(70, B=1, H=128, dtype=np.float32)
    | {"bias": normal((4, 70, 70), np.float32)},
    "mask-segments": inputs(200) | {"mask": coin((2, 1, 200, 200)), "segment_ids": IDS},
    "d128-bias-cap-scale": inputs(130, H=128)
    | {"bias": normal((2, 4, 130, 130)), "logits_soft_cap": 2.0, "scale": np.float32(-0.1)},
    "sinks-empty-rows": inputs(200, 40) | {"sinks": SINKS, "is_causal": True, "query_offset": -150},
    "unseen-keys": inputs(40, 400) | {"is_causal": True, "query_offset": np.int32([0, 100])},
    "dropout": inputs(130) | {"dropout_rate": 0.3, "dropout_key": jax.random.key(1)},
    "row-bias-window": inputs(150, 90)
    | {"bias": normal((150, 1), np.float32), "sinks": SINKS, "local_window_size": (20, 20)},
    "head-bias-lengths": inputs(100)
    | {
        "bias": normal((4, 1, 1), np.float32),
        "sinks": SINKS,
        "query_seq_lengths": np.int32([37, 100]),
    },
    "key-bias-gqa": inputs(150, 70)
    | {"bias": normal((2, 4, 1, 70), np.float32), "is_causal": True},
    "batch-axes": inputs(40, B=(2, 1, 2)) | {"bias": normal((2, 1, 1, 1, 1, 40), np.float32)},
    "latent": inputs(70, K=1) | {"value": None, "value_dim": 32},
}


@pytest.mark.memcheck
@pytest.mark.parametrize("name", CALLS)
def test_forward_over_reverse(backend, name):
    check_second(attention_of(backend, CALLS[name]), CALLS[name], "jvp-of-grad")


@pytest.mark.memcheck
@pytest.mark.backends("gpu")
@pytest.mark.parametrize("name", CALLS)
def test_reverse_over_reverse(backend, name):
    check_second(attention_of(backend, CALLS[name]), CALLS[name], "grad-of-grad")


@pytest.mark.backends("gpu")
@pytest.mark.parametrize("H", [64, 128])
def test_many_tiles_on_each_multiprocessor(backend, H):
    call = inputs(400, B=8, N=12, K=12, H=H) | {"is_causal": True}
    check_second(backend.attention, call, "grad-of-grad")


@pytest.mark.memcheck
def test_padding_may_hold_nan(backend):
    rows, keys = np.int32([130, 17, 0, 90]), np.int32([77, 0, 50, 130])
    call = inputs(130, B=4) | {"sinks": SINKS, "bias": normal((4, 1, 130, 130))}
    call |= {"query_seq_lengths": rows, "key_value_seq_lengths": keys}
    given, direction = random_direction(call)

    def poisoned(arrays):
        def of(name, x):
            if name == "bias":
                x = poison(x.transpose(0, 2, 3, 1), rows).transpose(0, 2, 1, 3)
                return poison(x, keys).transpose(0, 3, 2, 1)
            is_padded = name in ("query", "key", "value", "d_out", "d_residual")
            return poison(x, keys if name in ("key", "value") else rows) if is_padded else x

        return {name: of(name, x) for name, x in arrays.items()}

    found = second_derivatives(
        backend.attention, poisoned(call), "jvp-of-grad", poisoned(given), poisoned(direction)
    )
    exact = exact_second_derivatives(call, "jvp-of-grad", given, direction)
    assert all(x < TOLERANCES["bfloat16"] for x in relative_errors(found, exact).values())
    assert not any(np.float32(found[name])[x == 0].any() for name, x in exact.items())


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, np.float32])
@pytest.mark.parametrize("order", ["jvp-of-grad", "grad-of-grad"])
def test_under_an_attention_sink(backend, order, dtype):
    """With a key ahead by 12, each result is a small difference of large terms."""
    call = with_sink(12, dtype)
    given, direction = random_direction(call)
    # The residual's cotangent would give the queries and keys gradients that do not cancel.
    given["d_residual"] = direction["d_residual"] = 0 * given["d_residual"]
    tolerance = 2 * TOLERANCES[np.dtype(dtype).name]
    check_second(attention_of(backend, call), call, order, given, direction, tolerance)


@pytest.mark.backends("gpu", "emulated")
def test_the_imprecise_config_is_not(backend):
    call, config = with_sink(12), jax_sdpa.Config(precise_gradients=False)
    given, direction = random_direction(call)
    given["d_residual"] = direction["d_residual"] = 0 * given["d_residual"]
    attention = functools.partial(backend.attention, config=config)
    found = second_derivatives(attention, call, "jvp-of-grad", given, direction)
    exact = exact_second_derivatives(call, "jvp-of-grad", given, direction)
    assert 0.05 < relative_errors(found, exact)["query"] < 2
    check_second(attention, with_sink(0), "jvp-of-grad")


@pytest.mark.parametrize(
    ("keys", "d_out", "values"),
    [(2**-10, 2**12, 2**10), (2**12, 2**-9, 2**-9)],
    ids=["over", "under"],
)
def test_float16_weights_may_leave_its_range(backend, keys, d_out, values):
    """dS' overflows or underflows, while dQ' is well inside the range."""
    call = inputs(64, 200, B=1, dtype=jnp.float16)
    given, direction = random_direction(call)
    sizes = {"query": 1 / keys, "key": keys, "value": values, "d_out": d_out, "d_residual": 0}
    call, given, direction = (
        {name: x * x.dtype.type(sizes[name]) for name, x in arrays.items()}
        for arrays in (call, given, direction)
    )
    found = second_derivatives(backend.attention, call, "jvp-of-grad", given, direction)
    exact = exact_second_derivatives(call, "jvp-of-grad", given, direction)
    assert relative_errors(found, exact)["query"] < TOLERANCES["float16"]


def test_huge_logits(backend):
    call = inputs(70) | {"bias": np.where(coin((70, 70), 0.9), 0, -1e30).astype(np.float32)}
    call["bias"] += np.float32(4096)
    point = dict(call)
    attention = functools.partial(backend.attention, bias=point.pop("bias"))
    given, direction = random_direction(point)
    found = second_derivatives(attention, point, "jvp-of-grad", given, direction)
    exact = exact_second_derivatives(
        point | {"mask": call["bias"] > 0}, "jvp-of-grad", given, direction
    )
    assert max(relative_errors(found, exact).values()) < TOLERANCES["bfloat16"]


@pytest.mark.memcheck
def test_a_mask_mod(backend):
    ids = jnp.asarray(IDS[0])
    attention = functools.partial(
        backend.attention, mask_mod=lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i + 40 * h)
    )
    i, j, h = np.arange(200)[:, None], np.arange(200), np.arange(4)[:, None, None]
    call = inputs(200, H=32)
    given, direction = random_direction(call)
    found = second_derivatives(attention, call, "grad-of-grad", given, direction)
    call["mask"] = (IDS[0, i] == IDS[0, j]) & (j <= i + 40 * h)
    exact = exact_second_derivatives(call, "grad-of-grad", given, direction)
    assert max(relative_errors(found, exact).values()) < TOLERANCES["bfloat16"]


@pytest.mark.backends("gpu", "emulated")
def test_a_mask_mod_hides_whole_stretches(backend):
    """A tile of keys has more than 64 visits, so they are judged 32 at a time first."""

    def sees(i, j, h):
        return (abs(i - j - 100 * h) < 30) | (j < 2)

    call = inputs(1200, B=1, N=8, K=1, H=16)
    given, direction = random_direction(call)
    attention = functools.partial(backend.attention, mask_mod=lambda b, h, i, j: sees(i, j, h))
    found = second_derivatives(attention, call, "jvp-of-grad", given, direction)
    call["mask"] = sees(np.arange(1200)[:, None], np.arange(1200), np.arange(8)[:, None, None])
    exact = exact_second_derivatives(call, "jvp-of-grad", given, direction)
    assert max(relative_errors(found, exact).values()) < TOLERANCES["bfloat16"]


@pytest.mark.memcheck
@pytest.mark.parametrize("name", score_mods.MODS)
def test_a_score_mod_and_its_captures(backend, name):
    point = inputs(100, 150, H=32) | {"capture": score_mods.MODS[name][1]}
    options = {"is_causal": name != "relative"}
    if name == "temperature":
        point["bias"], options["logits_soft_cap"] = normal((4, 100, 150), np.float32), 3.0
    direction = {name: normal(x.shape, x.dtype, seed=7) for name, x in point.items()}

    def product(attention, point, direction):
        attend = score_mods.as_function(attention, name, **options)
        return jax.jvp(functools.partial(score_mods.both_passes, attend), (point,), (direction,))[1]

    found = jit(functools.partial(product, backend.attention))(point, direction)
    plain = functools.partial(product, score_mods.whole_matrix)
    score_mods.assert_close(found, score_mods.exactly(plain, point, direction))


@pytest.mark.memcheck
@pytest.mark.backends("gpu", "emulated")
def test_sums_along_a_row_keep_float32s_accuracy(backend):
    """An error in a row's delta would be shared by every term of these."""
    call = inputs(70, 150, H=32) | {"scale": np.float32(0.3), "sinks": SINKS, "is_causal": True}
    call["bias"] = normal((70, 1), np.float32)
    given, direction = random_direction(call)
    found = second_derivatives(backend.attention, call, "jvp-of-grad", given, direction)
    exact = exact_second_derivatives(call, "jvp-of-grad", given, direction)
    errors = relative_errors(found, exact)
    assert max(errors["scale"], errors["bias"]) < 1e-4, errors


@pytest.mark.backends("gpu", "emulated")
def test_deterministic(backend):
    attention = functools.partial(backend.attention, config=jax_sdpa.Config(deterministic=True))
    attend = score_mods.as_function(attention, "per-token")
    point = inputs(300, H=32) | {"capture": score_mods.MODS["per-token"][1]}
    point["bias"] = normal((2, 4, 300, 300))
    both_passes = functools.partial(score_mods.both_passes, attend)
    product = jit(lambda x: jax.jvp(both_passes, (x,), (x,))[1])
    assert_identical(product(point), product(point))


def two_layers(attention, wrap, point):
    """A loss through a scan, whose rules turn symbolic zeros into arrays."""

    def layer(query, _):
        return query + attention(query, point["key"], point["value"], is_causal=True), None

    return half_square(jax.lax.scan(wrap(layer), point["query"], length=2)[0])


@pytest.mark.parametrize("order", ["grad-of-grad", "jvp-of-grad"])
def test_through_a_scan_of_checkpoints(backend, order):
    call = inputs(200, 300)
    direction = random_tangents(call)
    policy = jax.checkpoint_policies.save_only_these_names(*jax_sdpa.CHECKPOINT_NAMES)

    def product(attention, wrap, point, direction):
        gradient = jax.grad(functools.partial(two_layers, attention, wrap))
        if order == "jvp-of-grad":
            return jax.jvp(gradient, (point,), (direction,))[1]
        return jax.vjp(gradient, point)[1](direction)[0]

    wrap = functools.partial(jax.checkpoint, policy=policy)
    found = jit(functools.partial(product, backend.attention, wrap))(call, direction)
    plain = functools.partial(product, jax.nn.dot_product_attention, lambda f: f)
    exact = score_mods.exactly(plain, call, direction)
    assert max(relative_errors(found, exact).values()) < 2 * TOLERANCES["bfloat16"]


@pytest.mark.parametrize("mapped", ["query", "key", "d_out"])
def test_vmap_over_one_input(backend, mapped):
    call = inputs(40)
    given, direction = random_direction(call)
    like = (call | given)[mapped]
    stack = np.stack([normal(like.shape, seed=seed) for seed in (7, 8)])

    def with_one(x):
        return tuple(y | {mapped: x} if mapped in y else y for y in (call, given))

    def product(x):
        own, cotangents = with_one(x)
        return second_derivatives(
            backend.attention, own, "grad-of-grad", cotangents, direction, lambda f: f
        )

    found = jit(jax.vmap(product))(stack)
    own, given = with_one(stack[1])
    exact = exact_second_derivatives(own, "grad-of-grad", given, direction)
    errors = relative_errors({name: x[1] for name, x in found.items()}, exact)
    assert max(errors.values()) < TOLERANCES["bfloat16"]


def test_a_whole_hessian(backend):
    """`jax.hessian` maps over the tangents alone."""
    call = inputs(3, 5, B=1, N=2, K=1, H=8)
    d_out = cotangents(call)["d_out"]

    def loss(key):
        return jnp.sum(backend.attention(**call | {"key": key}).astype(np.float32) * d_out)

    def gradient(point):
        return oracle.attention(**point, d_out=d_out)["d_key"]

    found = jit(jax.hessian(loss))(call["key"]).reshape(40, 40)
    exact = [difference(gradient, call, {"key": x.reshape(1, 5, 1, 8)}) for x in np.eye(40)]
    errors = relative_errors({"key": found}, {"key": np.reshape(exact, (40, 40))})
    assert errors["key"] < TOLERANCES["bfloat16"]
