"""A mod that only XLA can run, on a mesh."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import NamedSharding

import jax_sdpa
from tests.harness import inputs, jit, normal
from tests.sharding.support import make_mesh

pytestmark = pytest.mark.usefixtures("on_cpu")

POINT = inputs(8, H=8, dtype=np.float32), normal((4, 8), np.float32)
SPECS = P("data", None, "model"), P()


def gradients(call, table, attention=jax_sdpa.attention):
    def loss(call, table):
        def score_mod(s, b, h, i, j):
            # A loop and a custom rule hold jaxprs of their own, whose types name the mesh too.
            x = lax.fori_loop(0, 20, lambda _, x: x * 0.9 + table[h, j] / 9, s)
            noise = jax.random.uniform(jax.random.fold_in(jax.random.key(0), j))
            return s + lax.lgamma(1 + jax.nn.softplus(x) + b + i % 3) / 4 + (noise < 0.5)

        def mask_mod(b, h, i, j):
            return lax.lgamma(2.0 + abs(i - j)) < 4

        return jnp.sin(attention(**call, score_mod=score_mod, mask_mod=mask_mod)).sum()

    return jax.grad(loss, (0, 1))(call, table)


@pytest.fixture(scope="module")
def expected():
    with jax.default_device(jax.devices("cpu")[0]):
        return jit(gradients)(*POINT)


@pytest.mark.parametrize(
    ("kinds", "is_current"),
    [pytest.param("EE", True, marks=pytest.mark.quick), ("EA", True), ("EE", False)],
)
def test_gradients_are_those_of_one_device(expected, kinds, is_current):
    mesh = make_mesh(kinds, data=2, model=2)
    point = jax.device_put(POINT, tuple(NamedSharding(mesh, spec) for spec in SPECS))
    with jax.set_mesh(mesh) if is_current else contextlib.nullcontext():
        found = jit(gradients)(*point)
    assert_close(found, expected)


def test_context_parallelism_on_auto_axes(expected):
    attention = functools.partial(jax_sdpa.context_parallel_attention, axis_name="tokens")
    run = functools.partial(gradients, attention=attention)
    with jax.set_mesh(make_mesh("A", tokens=2)):
        assert_close(jit(run)(*POINT), expected)
    mixed = make_mesh("EA", tokens=2, model=2)
    with jax.set_mesh(mixed), pytest.raises(ValueError, match="Explicit axes beside Auto axes"):
        jit(run)(*POINT)


def assert_close(found, expected):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-5)
