"""Inside `override`, an unedited model gets jax.nn's values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_sdpa
from tests.harness import coin, inputs, jit, normal
from tests.sharding.support import make_mesh

POINT = inputs(6, 5, H=16, dtype=np.float32)
MASK = coin((2, 4, 6, 5)) & (np.arange(6) != 2)[:, None]
LEFT_PADDING = np.arange(5) < np.array([2, 0])[:, None, None, None]
LOWEST = np.float32(LEFT_PADDING * np.finfo(np.float32).min)
CASES = {
    "mask": {"mask": MASK},
    "residual": {"is_causal": True},
    "lengths": {"key_value_seq_lengths": np.int32([0, 3]), "query_seq_lengths": np.int32([4, 5])},
    "window": {"local_window_size": (0, 1)},
    "bias": {"mask": MASK, "bias": normal((6, 5), np.float32)},
    "lowest bias": {"bias": LOWEST, "is_causal": True},
    "-inf bias": {
        "bias": np.where(LEFT_PADDING, -np.inf, np.float32(0)),
        "mask": MASK,
        "local_window_size": 2,
        "key_value_seq_lengths": np.int32([4, 5]),
        "query_seq_lengths": np.int32([5, 6]),
    },
    "a scale for each head": {"scale": np.float32([0.1, 0.4])[:, None, None]},
}


def both_passes(point, **options):
    def loss(point):
        out, residual = jax.nn.dot_product_attention(**point, **options, return_residual=True)
        return jnp.sum(out * normal(out.shape, np.float32)) + jnp.sum(jnp.tanh(residual)), (
            out,
            residual,
        )

    return jax.grad(loss, has_aux=True)(point)


def assert_close(found, expected, tolerance=1e-5):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.backends("xla", "sm80")
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(backend, name):
    def run(point):
        return both_passes(point, **CASES[name])

    with jax.default_matmul_precision("highest"):
        expected = jit(run)(POINT)
    with jax_sdpa.override(backend.options()["config"]):
        found = jit(run)(POINT)
    assert_close(found, expected, 1e-2 if backend.family else 1e-5)  # the kernels multiply in TF32


@pytest.mark.usefixtures("on_cpu")
def test_lists_of_traced_arrays_and_scalar_inputs():
    def run(lists):
        scalar = jax.nn.dot_product_attention(1.0, 2.0, 3.0)
        return both_passes(POINT, **lists, is_causal=True), scalar

    lists = {"bias": list(LOWEST), "mask": list(MASK), "scale": list(POINT["key"][0, :, 0, 0])}
    expected = jit(run)(lists)
    with jax_sdpa.override():
        assert_close(jit(run)(lists), expected)


@pytest.mark.usefixtures("on_cpu")
def test_with_no_batch_axis_under_vmap():
    def run(point):
        return jax.vmap(lambda x, bias: both_passes(x, bias=bias, is_causal=True))(point, LOWEST)

    expected = jit(run)(POINT)
    with jax_sdpa.override():
        assert_close(jit(run)(POINT), expected)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("manual", [False, True])
def test_sharded(manual):
    def attend(point, mask, bias):
        return jax.nn.dot_product_attention(**point, mask=mask, bias=bias, is_causal=True)

    arrays, specs = (POINT, MASK, LOWEST), (P("data", None, "model"), P("data", "model"), P("data"))
    expected = jit(attend)(*arrays)
    with jax.set_mesh(make_mesh("EE", data=2, model=2)), jax_sdpa.override():
        run = jax.shard_map(attend, in_specs=specs, out_specs=specs[0]) if manual else attend
        assert_close(jit(run)(*jax.device_put(arrays, specs)), expected)
