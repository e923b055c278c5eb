"""`jax.jvp` with `Config(forward_mode=True)`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from tests import oracle
from tests.harness import (
    assert_accurate,
    assert_identical,
    check,
    check_tangents,
    coin,
    inputs,
    jit,
    normal,
    poison,
    random_tangents,
)

FORWARD_MODE = jax_sdpa.Config(forward_mode=True)
pytestmark = pytest.mark.usefixtures("derivatives_on_kernels")

IDS = np.sort(np.random.default_rng(0).integers(0, 3, (2, 200)))
CALLS = {
    "dense": inputs(200, 300),
    "d128-causal-gqa": inputs(200, B=1, N=6, K=2, H=128) | {"is_causal": True},
    "odd-dims": inputs(70, H=20, V=36) | {"residual_layout": "NBT"},
    "d256": inputs(100, B=1, N=1, K=1, H=256),
    "one-query": inputs(1, 500),
    "float16-window": inputs(200, dtype=jnp.float16) | {"local_window_size": (40, 3)},
    "mask-segments": inputs(200) | {"mask": coin((2, 1, 200, 200)), "segment_ids": IDS},
    "bias-cap-scale": inputs(130)
    | {"bias": normal((1, 4, 130, 130)), "logits_soft_cap": 2.0, "scale": np.float32(-0.2)},
    "sinks-empty-rows": inputs(200, 40)
    | {"sinks": normal((4,), np.float32), "is_causal": True, "query_offset": -150},
    "dropout": inputs(130) | {"dropout_rate": 0.3, "dropout_key": jax.random.key(1)},
    "batch-axes": inputs(40, B=(2, 1, 2)) | {"bias": normal((2, 1, 1, 1, 1, 40), np.float32)},
}


@pytest.mark.memcheck
@pytest.mark.parametrize("name", CALLS)
def test_tangents(backend, name):
    check_tangents(backend, **CALLS[name])


@pytest.mark.memcheck
@pytest.mark.backends("xla", "sm80", "emulated-sm80")
def test_float32(backend):
    check_tangents(backend, **inputs(150, H=32, dtype=np.float32), is_causal=True)


@pytest.mark.backends("gpu")
def test_many_tiles_on_each_multiprocessor(backend):
    check_tangents(backend, **inputs(700, B=8, N=8, K=8), is_causal=True)


@pytest.mark.parametrize("name", ["query", "key", "value", "bias", "scale", "sinks"])
def test_each_input_alone(backend, name):
    call = inputs(40, B=1) | {"bias": normal((40,)), "scale": np.float32(0.1)}
    call |= {"sinks": normal((4,), np.float32)}
    results = check_tangents(backend, **call, tangents=random_tangents(call, [name]))
    assert np.any(results["out_tangent"] != 0)


@pytest.mark.memcheck
def test_padding_may_hold_nan(backend):
    lengths = {"query": [130, 17], "key": [77, 0], "value": [77, 0]}
    call = inputs(130) | {"sinks": normal((4,), np.float32)}
    call, tangents = (
        x | {name: poison(x[name], live) for name, live in lengths.items()}
        for x in (call, random_tangents(call))
    )
    call |= {"query_seq_lengths": np.int32([130, 17]), "key_value_seq_lengths": np.int32([77, 0])}
    check_tangents(backend, **call, tangents=tangents)


@pytest.mark.parametrize(("keys", "moves", "values"), [(8, 8e3, 2**-10), (1, 2**-10, 1)])
def test_float16_weights_may_leave_its_range(backend, keys, moves, values):
    """The products of probabilities and the logits' tangents overflow, or else underflow."""
    call = inputs(64, 600, B=1, dtype=jnp.float16)
    call |= {"query": call["query"] / keys, "key": call["key"] * keys}
    call |= {"value": call["value"] * np.float16(values)}
    tangents = {"query": random_tangents(call)["query"] * np.float16(moves)}
    call["mask"] = coin((64, 600), 0.005 if keys > 1 else 1)

    def attend(query):
        return backend.attention(**call | {"query": query}, config=FORWARD_MODE)

    found = jit(lambda *x: jax.jvp(attend, x[:1], x[1:])[1])(call["query"], tangents["query"])

    exact = oracle.attention(**call, tangents=tangents)["out_tangent"]
    assert np.abs(np.float64(found) - exact).max() < 2e-3 * np.abs(exact).max()


def test_reverse_mode_beside_it(backend):
    call = inputs(70) | {"bias": normal((4, 1, 70)), "sinks": normal((4,), np.float32)}
    check(backend, **call, scale=np.float32(0.1), is_causal=True, config=FORWARD_MODE)


def test_vmap_over_tangents_alone(backend):
    """That is what `jax.jacfwd` does."""
    call = inputs(40)
    moves = np.stack([normal(call["key"].shape, seed=seed) for seed in (7, 8)])

    def attend(key):
        return backend.attention(**call | {"key": key}, config=FORWARD_MODE)

    found = jit(jax.vmap(lambda move: jax.jvp(attend, (call["key"],), (move,))[1]))(moves)
    for out, move in zip(found, moves, strict=True):
        assert_accurate({"out_tangent": out}, **call, tangents={"key": move})


def test_vmap_over_primals_alone(backend):
    calls = [inputs(40, seed=seed) for seed in (0, 1)]
    tangents = random_tangents(calls[0])
    attend = functools.partial(backend.attention, config=FORWARD_MODE)
    push = jax.vmap(lambda call: jax.jvp(lambda x: attend(**x), (call,), (tangents,))[1])
    for out, call in zip(
        jit(push)(jax.tree.map(lambda *x: np.stack(x), *calls)), calls, strict=True
    ):
        assert_accurate({"out_tangent": out}, **call, tangents=tangents)


def test_the_tangent_of_a_residual_buffer(backend):
    call, buffer = inputs(40), normal((2, 4, 50), np.float32)
    tangents = random_tangents(call)

    def attend(arrays, buffer):
        window = {"residual_layout": "BNT", "residual_out": buffer, "residual_start": (0, 0, 7)}
        return backend.attention(**arrays, **window, return_residual=True, config=FORWARD_MODE)[1]

    found = np.array(
        jit(lambda *x: jax.jvp(attend, x[:2], x[2:])[1])(call, buffer, tangents, -buffer)
    )
    rows = found[..., 7:47].swapaxes(1, 2).copy()
    assert_accurate({"residual_tangent": rows}, **call, tangents=tangents)
    found[..., 7:47] = -buffer[..., 7:47]
    assert_identical(found, -buffer)
