"""Derivatives of derivatives, against central differences of the float64 oracle."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jax_sdpa
from jax_sdpa.cuda.runtime import device
from tests import oracle
from tests.backends import test_score_mods as score_mods
from tests.backends.test_precise_gradients import with_sink
from tests.cuda.calls import array, dense, programs, selected
from tests.harness import (
    assert_identical,
    coin,
    cotangents,
    inputs,
    jit,
    layout_axes,
    normal,
    poison,
    random_tangents,
)

pytestmark = pytest.mark.usefixtures("derivatives_on_kernels")

FORWARD_MODE = jax_sdpa.Config(forward_mode=True)
CALL = inputs(70, 90, H=16) | {
    "bias": normal((4, 1, 90)),
    "scale": np.float32(0.3),
    "sinks": normal((4,), np.float32),
}
OPTIONS = {
    "logits_soft_cap": 5.0,
    "is_causal": True,
    "mask": coin((70, 90), 0.9),
    "query_seq_lengths": np.int32([70, 50]),
}


def wide(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float64), tree)


def difference(function, point, direction, step=1e-5):
    point, direction = wide(point), wide(direction)
    ahead, behind = (
        function(point | {name: point[name] + h * x for name, x in direction.items()})
        for h in (step, -step)
    )
    return jax.tree.map(lambda x, y: (x - y) / (2 * step), ahead, behind)


def exact_gradients(point, d_out, d_residual=None):
    found = oracle.attention(**point, **OPTIONS, d_out=d_out, d_residual=d_residual)
    return {name: found[f"d_{name}"] for name in point}


def exact_gradients_of_square(point):
    return exact_gradients(point, oracle.attention(**point, **OPTIONS)["out"])


def half_square(out):
    return jnp.sum(out.astype(jnp.float32) ** 2) / 2


def inner(x, y):
    return sum(jnp.sum(x[name].astype(jnp.float32) * np.float32(y[name])) for name in y)


def assert_close(found, exact):
    """Within a few roundings to bfloat16."""
    assert found.keys() == exact.keys()
    for name, x in exact.items():
        assert found[name].dtype == CALL.get(name, CALL["query"]).dtype, name
        error = np.linalg.norm(np.float64(found[name]) - x) / np.linalg.norm(x)
        assert error < 0.01, (name, error)


@pytest.mark.parametrize("order", ["jvp-of-grad", "grad-of-grad", "grad-of-jvp"])
def test_hessian_vector_product(backend, order):
    direction = random_tangents(CALL)
    config = FORWARD_MODE if order == "grad-of-jvp" else None

    def loss(point):
        return half_square(backend.attention(**point, **OPTIONS, config=config))

    product = {
        "jvp-of-grad": lambda x: jax.jvp(jax.grad(loss), (x,), (direction,))[1],
        "grad-of-grad": jax.grad(lambda x: inner(jax.grad(loss)(x), direction)),
        "grad-of-jvp": jax.grad(lambda x: jax.jvp(loss, (x,), (direction,))[1]),
    }[order]
    assert_close(jit(product)(CALL), difference(exact_gradients_of_square, CALL, direction))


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
    "batch-axes": inputs(40, B=(2, 1, 2)) | {"bias": normal((2, 1, 1, 1, 1, 40), np.float32)},
    "latent": inputs(70, K=1) | {"value": None, "value_dim": 32},
}
# Of a result's norm: a few roundings to the format. TF32 has float16's bits.
TOLERANCES = {"bfloat16": 0.008, "float16": 0.001, "float32": 0.001}


def attention_of(backend, call):
    """On Hopper, float32 takes whichever kernels are the default."""
    if backend.family == "sm90" and call["query"].dtype == np.float32:
        return functools.partial(jax_sdpa.attention, implementation="cuda")
    return backend.attention


def split(call):
    """The arguments that have gradients, and the others."""
    point = {name: call[name] for name in random_tangents(call)}
    return point, {name: x for name, x in call.items() if name not in point}


def second_derivatives(attention, call, order, given, direction, wrap=jit):
    """The tangents of the gradients, or their cotangents' gradients in the operands and in dO."""
    point, options = split(call)
    axes = np.argsort(layout_axes(call.get("residual_layout", "BTN"), call["query"].ndim - 3))

    def gradients(point):
        def attend(x):
            out, residual = attention(**x, **options, return_residual=True)
            return out, residual.transpose(axes.tolist())

        own = {name: x for name, x in point.items() if name not in given}
        return jax.vjp(attend, own)[1]((point["d_out"], point["d_residual"]))[0]

    def forward(point, direction):
        return jax.jvp(gradients, (point,), (direction,))[1]

    def reverse(point, direction):
        found, pull_back = jax.vjp(gradients, point)
        return pull_back({name: direction[name] for name in found})[0]

    return wrap(forward if order == "jvp-of-grad" else reverse)(point | given, direction)


def exact_second_derivatives(call, order, given, direction):
    point, options = split(call)
    options = {name: x for name, x in options.items() if name != "residual_layout"}

    def gradients(x):
        found = oracle.attention(**x, **options)
        return {name: found[f"d_{name}"] for name in point}

    if order == "jvp-of-grad":
        return difference(gradients, point | given, direction)
    direction = {name: direction[name] for name in point}
    moved = oracle.attention(**point, **options, tangents=direction)
    found = difference(gradients, point | given, direction)
    return found | {"d_out": moved["out_tangent"], "d_residual": moved["residual_tangent"]}


def relative_errors(found, exact):
    assert found.keys() == exact.keys()
    assert all(found[name].shape == x.shape for name, x in exact.items())
    return {
        name: np.linalg.norm(np.float64(found[name]) - x) / np.linalg.norm(x)
        for name, x in exact.items()
    }


def random_direction(call):
    given = cotangents(call)
    moved = {name: normal(x.shape, x.dtype, seed=300) for name, x in given.items()}
    return given, random_tangents(call) | moved


def check_second(attention, call, order, given=None, direction=None, tolerance=None):
    if given is None:
        given, direction = random_direction(call)
    found = second_derivatives(attention, call, order, given, direction)
    assert all(x.dtype == (call | given)[name].dtype for name, x in found.items())
    errors = relative_errors(found, exact_second_derivatives(call, order, given, direction))
    tolerance = tolerance or TOLERANCES[call["query"].dtype.name]
    assert all(x < tolerance for x in errors.values()), errors
    return found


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


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (dense(128, sinks=array(16), bias=array(4096)), "second/hessian"),
        (dense(64, dtype=np.float32), "second/hessian"),
        (
            dense(512),
            "the XLA path, since the kernels of this pass take head dims up to 256, not 512",
        ),
        (selected(dense(128), 16, 8, 128), "the XLA path, since it does not take a selection"),
        (
            dense(64, bias=array(4096), config=jax_sdpa.Config(deterministic=True)),
            "second/hessian, but in the bias the XLA path, since the kernel adds to a broadcast "
            "bias's gradient in no fixed order",
        ),
    ],
    ids=["bias", "float32", "wide", "selection", "deterministic"],
)
def test_explain_says_what_runs_them(call, words):
    config = dataclasses.replace(call.get("config", jax_sdpa.Config()), target="H100")
    assert jax_sdpa.explain(**call | {"config": config}).details["second_derivatives"] == words


def test_a_gradient_penalty_takes_one_pass_of_each_kind():
    def penalty(point):
        attend = functools.partial(jax_sdpa.attention, implementation="cuda")
        gradients = jax.vjp(attend, point["query"], point["key"], point["value"])[1](point["d_out"])
        return sum(map(half_square, gradients))

    point = dense(64) | {"d_out": dense(64)["query"]}
    found = programs(jax.grad(penalty), point, device.H100)
    kernels = [x.launches[-1].kernel.name for x in found]
    assert len(kernels) == 4, kernels
    assert "second_tangent" in kernels[2] and "second_dk_dv" in kernels[3]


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


@pytest.mark.backends("xla", "sm90")
def test_a_mixed_partial_needs_no_switch(backend):
    direction = random_tangents(CALL, ["key"])

    def gradient(moved):
        def loss(query):
            return half_square(backend.attention(**CALL | moved | {"query": query}, **OPTIONS))

        return {"query": jax.grad(loss)(CALL["query"])}

    found = jit(lambda x: jax.jvp(gradient, (x,), (direction,))[1])({"key": CALL["key"]})
    assert_close(found, {"query": difference(exact_gradients_of_square, CALL, direction)["query"]})


@pytest.mark.backends("xla", "sm90")
@pytest.mark.parametrize("order", ["jvp-of-grad", "grad-of-grad"])
def test_through_a_residual_in_a_buffer(backend, order):
    direction, given = random_tangents(CALL), cotangents(CALL)
    window = {"residual_out": np.zeros((4, 2, 80), np.float32), "residual_start": (0, 0, 3)}
    d_buffer = np.pad(given["d_residual"].transpose(2, 0, 1), [(0, 0), (0, 0), (3, 7)])

    def gradients(point):
        def attend(x):
            options = OPTIONS | window | {"residual_layout": "NBT", "return_residual": True}
            return backend.attention(**x, **options)

        return jax.vjp(attend, point)[1]((given["d_out"], d_buffer))[0]

    product = {
        "jvp-of-grad": lambda x: jax.jvp(gradients, (x,), (direction,))[1],
        "grad-of-grad": jax.grad(lambda x: inner(gradients(x), direction)),
    }[order]
    exact = difference(lambda x: exact_gradients(x, **given), CALL, direction)
    assert_close(jit(product)(CALL), exact)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("precise", [False, True])
def test_check_grads_in_every_order(precise):
    call = wide(inputs(9, 70, B=1, H=4) | {"bias": normal((9, 70)), "sinks": normal((4,))})
    options = {"dropout_rate": 0.2, "dropout_key": jax.random.key(0), "logits_soft_cap": 3.0}
    config = jax_sdpa.Config(forward_mode=True, precise_gradients=precise)

    @jax.jit
    def attend(point):
        return jax_sdpa.attention(**point, **options, local_window_size=(3, 60), config=config)

    with jax.enable_x64():
        check_grads(attend, (call | {"scale": np.float64(0.4)},), order=2)


@pytest.mark.usefixtures("on_cpu")
def test_merge_has_second_derivatives():
    outputs = [normal((1, 3, 2, 4), np.float32, seed) for seed in (0, 1)]
    residuals = [normal((1, 3, 2), np.float32, seed) for seed in (0, 1)]
    hidden = np.where(np.eye(3, 2, dtype=bool), -np.inf, 0).astype(np.float32)

    def merge(outputs, residuals):
        return jax_sdpa.merge(outputs, [residuals[0] + hidden, residuals[1]])

    check_grads(merge, (outputs, residuals), order=2, eps=1e-2)


def hessian_vector_product(query, **options):
    def loss(x):
        return half_square(jax_sdpa.attention(x, x, x, is_causal=True, **options))

    return jax.jvp(jax.grad(loss), (query,), (query,))[1]


@pytest.mark.usefixtures("on_cpu")
def test_memory_is_linear_in_length():
    def scratch(length):
        query = jax.ShapeDtypeStruct((1, length, 2, 64), jnp.bfloat16)
        compiled = jit(hessian_vector_product).lower(query).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(65536) < 4.5 * scratch(16384) < 2**30


@pytest.mark.backends("sm90")
def test_64k_tokens_fit(backend):
    """The first rows depend only on each other, where later rows have no cotangent."""
    query = normal((1, 65536, 2, 64))

    def product(query):
        def loss(x):
            return half_square(backend.attention(x, x / 4, x, is_causal=True)[:, :512])

        return jax.jvp(jax.grad(loss), (query,), (query,))[1]

    whole, start = (np.float32(jit(product)(x)) for x in (query, query[:, :512]))
    assert np.linalg.norm(whole[:, :512] - start) < 0.01 * np.linalg.norm(start)
    assert not whole[:, 512:].any()
