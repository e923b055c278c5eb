"""The logsumexp's layouts and `residual_out`, with packing and splits, on every back end."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_sdpa import Config
from tests.harness import (
    assert_accurate,
    assert_identical,
    check,
    cotangents,
    inputs,
    jit,
    layout_axes,
    normal,
)

LAYOUTS = ["".join(letters) for letters in itertools.permutations("BTN")]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(backend, layout):
    check(backend, **inputs(37, 50, B=3), is_causal=True, residual_layout=layout)


@pytest.mark.parametrize(("batch", "layout"), [((), "NBT"), ((2, 3), "TNB")], ids=str)
def test_layout_with_other_batch_axes(backend, batch, layout):
    check(backend, **inputs(37, 50, B=batch), is_causal=True, residual_layout=layout)


@pytest.mark.backends("gpu", "emulated")
@pytest.mark.parametrize("pack_gqa", [False, True], ids=["unpacked", "packed"])
@pytest.mark.parametrize("num_splits", [1, 2, None], ids="{}-splits".format)
def test_packing_and_splits_and_layout(backend, pack_gqa, num_splits):
    call = inputs(3, 300, N=14, K=2) | {"key_value_seq_lengths": np.int32([300, 17])}
    config = Config(pack_gqa=pack_gqa, num_splits=num_splits)
    for layout in LAYOUTS:
        check(backend, **call, config=config, residual_layout=layout, gradients=False)


@pytest.mark.parametrize(
    ("layout", "start", "num_splits"),
    [
        pytest.param("BTN", None, None, marks=pytest.mark.quick),
        pytest.param("TNB", (5, 0, 1), None, marks=pytest.mark.memcheck),
        pytest.param("NBT", (1, 2, 7), 2, marks=pytest.mark.memcheck),
    ],
    ids=str,
)
def test_residual_out(backend, layout, start, num_splits):
    call = inputs(37, 300) | {"is_causal": True, "query_offset": 263}
    d_out, axes = cotangents(call)["d_out"], layout_axes(layout)
    shape = tuple(np.take((4, 44, 5), axes))
    buffer, d_buffer = normal(shape, np.float32), normal(shape, np.float32, seed=1)
    corner = zip(start or (0, 0, 0), np.take((2, 37, 4), axes), strict=True)
    window = tuple(slice(first, first + size) for first, size in corner)

    def attend(arrays):
        options = {"residual_layout": layout, "residual_start": start, "return_residual": True}
        return backend.attention(**call | arrays, **options, config=Config(num_splits=num_splits))

    @jit
    def run(arrays):
        results, pull_back = jax.vjp(attend, arrays)
        return *results, *pull_back((d_out, d_buffer))

    arrays = {name: call[name] for name in ("query", "key", "value")}
    out, written, gradients = jax.device_get(run(arrays | {"residual_out": buffer}))

    expected, expected_gradient = buffer.copy(), d_buffer.copy()
    expected[window], expected_gradient[window] = written[window], 0
    assert_identical((written, gradients.pop("residual_out")), (expected, expected_gradient))
    results = {"out": out, "residual": written[window].transpose(np.argsort(axes))}
    results |= {f"d_{name}": x for name, x in gradients.items()}
    d_residual = d_buffer[window].transpose(np.argsort(axes))
    assert_accurate(results, **call, d_out=d_out, d_residual=d_residual)


def test_two_calls_fill_one_buffer(backend):
    def in_two_halves(query, return_residual, **rest):
        outs, buffer = [], jnp.full((4, 2, 40), jnp.nan)
        for first in (0, 20):
            out, buffer = backend.attention(
                query[:, first : first + 20],
                **rest,
                query_offset=first,
                return_residual=return_residual,
                residual_out=buffer,
                residual_start=(0, 0, first),
            )
            outs.append(out)
        return jnp.concatenate(outs, 1), buffer

    check(backend, attention=in_two_halves, **inputs(40), is_causal=True, residual_layout="NBT")


def test_eager_call_leaves_the_callers_buffer_alone(backend):
    call, buffer = inputs(37, B=()), jnp.ones((5, 40))
    options = {"residual_layout": "NBT", "residual_start": (1, 2), "return_residual": True}
    out, written = backend.attention(**call, residual_out=buffer, **options)
    np.testing.assert_array_equal(buffer, 1)
    assert_accurate({"out": out, "residual": np.asarray(written)[1:, 2:39].T}, **call)
