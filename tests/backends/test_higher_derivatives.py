"""Third and fourth derivatives, against JAX's own of the whole matrix."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

import jax_sdpa
from tests.harness import inputs, jit, normal
from tests.sharding.support import make_mesh

CALL = inputs(9, 70, N=2, K=1, H=8, dtype=np.float32) | {
    "bias": normal((2, 1, 70), np.float32),
    "sinks": normal((2,), np.float32),
}


def whole_matrix(query, key, value, bias, sinks, **_):
    scores = jnp.einsum("btnh,bsh->bnts", query, key[:, :, 0], precision="highest") / 8**0.5 + bias
    scores = jnp.where(np.tri(9, 70, 58, bool), scores, -jnp.inf)
    sinks = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
    residual = jax.nn.logsumexp(jnp.concatenate([scores, sinks], -1), -1)
    weights = jnp.exp(scores - residual[..., None])
    out = jnp.einsum("bnts,bsh->btnh", weights, value[:, :, 0], precision="highest")
    return out, residual.swapaxes(1, 2)


def derivative(attention, modes, point):
    """Differentiates a loss once for each letter, innermost first: "f" forwards and "r" in reverse.

    Each direction depends on the point, so that every term of every rule counts.
    """
    config = jax_sdpa.Config(forward_mode=modes[0] == "f")

    def loss(x):
        options = {"is_causal": True, "query_offset": 58, "return_residual": True, "config": config}
        out, residual = attention(**x, **options)
        return jnp.sum(jnp.sin(out)) + jnp.sum(residual**2) / 64

    def along_cosines(function, mode, x):
        direction = jax.tree.map(jnp.cos, x)
        if mode == "f":
            return jax.jvp(function, (x,), (direction,))[1]
        return sum(jax.tree.leaves(jax.tree.map(jnp.vdot, jax.grad(function)(x), direction)))

    for mode in modes[:-1]:
        loss = functools.partial(along_cosines, loss, mode)
    return jax.grad(loss)(point) if modes[-1] == "r" else along_cosines(loss, "f", point)


def assert_as_plain(found, modes, tolerance):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jit(functools.partial(derivative, whole_matrix, modes))(CALL)
    for (path, x), y in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        x, y = np.float32(x), np.float32(y)
        assert np.linalg.norm(x - y) < tolerance * np.linalg.norm(y), path


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("modes", ["rfr", "rrr", "rrf", "rff", "ffr", "frr", "frf", "fff", "rfrr"])
def test_on_the_xla_path(modes):
    found = jit(functools.partial(derivative, jax_sdpa.attention, modes))(CALL)
    assert_as_plain(found, modes, 1e-4)


@pytest.mark.backends("sm80", "emulated-sm80")
@pytest.mark.usefixtures("derivatives_on_kernels")
def test_beside_the_kernels_of_lower_orders(backend):
    assert_as_plain(jit(functools.partial(derivative, backend.attention, "rrr"))(CALL), "rrr", 5e-3)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("kind", ["A", "E"])
def test_sharded(kind):
    """A pass with three directions keeps them on its way through the partitioner."""
    mesh = make_mesh(kind, data=2)
    specs = {name: jax.P("data") if x.ndim == 4 else jax.P() for name, x in CALL.items()}
    point = jax.device_put(CALL, {name: NamedSharding(mesh, x) for name, x in specs.items()})

    def third(attention, point):
        config = jax_sdpa.Config(forward_mode=True)

        def function(x):
            return attention(
                **x, is_causal=True, query_offset=58, return_residual=True, config=config
            )

        def along_point(function):
            return lambda x: jax.jvp(function, (x,), (point,))[1]

        return along_point(along_point(along_point(function)))(point)

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        found = jit(functools.partial(third, jax_sdpa.attention))(point)
    for x, y in zip(found, jit(functools.partial(third, whole_matrix))(CALL), strict=True):
        assert np.linalg.norm(np.float32(x) - y) < 1e-4 * np.linalg.norm(y)
