"""Arrays too large for 32-bit offsets. The last slice must equal the oracle's on that slice."""

import jax
import jax.numpy as jnp
import pytest

from tests.harness import assert_accurate, cotangents, inputs

pytestmark = pytest.mark.backends("gpu")


def run_at_the_end(backend, tail, shape, **options):
    """Runs a call of that shape that ends with `tail`, and gives the same part of its results."""
    where = tuple(slice(-size, None) for size in tail["query"].shape[:2])

    @jax.jit
    def run(tail, given):
        def embed(x):
            return jnp.zeros((*shape, *x.shape[2:]), x.dtype).at[where].set(x)

        def attend(vectors):
            return backend.attention(**vectors, **options, return_residual=True)

        (out, residual), pull_back = jax.vjp(attend, jax.tree.map(embed, tail))
        (gradients,) = pull_back((embed(given["d_out"]), embed(given["d_residual"])))
        results = {"out": out, "residual": residual} | {f"d_{k}": x for k, x in gradients.items()}
        return {name: x[where] for name, x in results.items()}

    return jax.device_get(run(tail, cotangents(tail)))


def test_large_batch(backend):
    tail = inputs(1, B=3, N=16, K=16, H=128)
    assert_accurate(run_at_the_end(backend, tail, (8300, 1)), **tail, **cotangents(tail))


def test_more_than_two_to_the_31_elements(backend):
    """Only the rows whose whole window lies in the tail can be compared."""
    if jax.local_devices()[0].memory_stats()["bytes_limit"] < 40 * 2**30:
        pytest.skip("needs an NVIDIA GPU with 40 GB for JAX")
    options = {"is_causal": True, "local_window_size": (511, 0)}
    tail = inputs(600, B=1, N=16, K=1)
    results = run_at_the_end(backend, tail, (1, 2_097_153), **options)
    rows = {name: x[:, 511:] for name, x in cotangents(tail).items()}
    comparable = {name: results[name][:, 511:] for name in ("out", "residual", "d_query")}
    call = tail | {"query": tail["query"][:, 511:], "query_offset": 511}
    assert_accurate(comparable, **call, **options, **rows)
