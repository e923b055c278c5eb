"""Forward mode and second derivatives on sharded arrays, against the same on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import NamedSharding

import jax_sdpa
from tests import emulator
from tests.backends import test_precise_gradients as precise
from tests.harness import inputs, jit, normal, random_tangents
from tests.sharding import support
from tests.sharding.support import make_mesh

pytestmark = pytest.mark.usefixtures("on_cpu")
FORWARD_MODE = jax_sdpa.Config(forward_mode=True)
CALL = inputs(16, N=8, K=2, H=16, dtype=np.float32) | {"sinks": normal((8,), np.float32)}
SPECS = {"query": P("data", None, "model"), "key": P("data"), "sinks": P("model")}


def gradient_of(attention):
    return jax.grad(lambda x: jnp.sum(attention(**x).astype(np.float32) ** 2))


def tangent(attention, point, direction):
    return jax.jvp(lambda x: attention(**x, config=FORWARD_MODE), (point,), (direction,))[1]


def jvp_of_grad(attention, point, direction):
    return jax.jvp(gradient_of(attention), (point,), (direction,))[1]


def grad_of_grad(attention, point, direction):
    return jax.vjp(gradient_of(attention), point)[1](direction)[0]


DERIVATIVES = [tangent, jvp_of_grad, grad_of_grad]
CAUSAL = functools.partial(jax_sdpa.attention, is_causal=True)


def assert_as_on_one_device(found, derivative, call, tolerance=1e-4):
    expected = jit(functools.partial(derivative, CAUSAL))(call, random_tangents(call))
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        x, y = np.float32(x), np.float32(y)
        assert np.linalg.norm(x - y) <= tolerance * np.linalg.norm(y)


def on_mesh(kinds, derivative, call, **options):
    mesh = make_mesh(kinds, data=2, model=4)
    placed = {name: NamedSharding(mesh, support.spec_of(name, SPECS)) for name in call}
    arrays = [jax.device_put(x, placed) for x in (call, random_tangents(call))]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        compiled = (
            jit(functools.partial(derivative, functools.partial(CAUSAL, **options)))
            .lower(*arrays)
            .compile()
        )
    assert set(support.collectives(compiled)) <= {"all-reduce"}
    return compiled(*arrays)


@pytest.mark.parametrize("kinds", ["AA", "EE"])
@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_batch_and_heads_stay_split(kinds, derivative):
    call = CALL | {"bias": normal((16, 16), np.float32)}
    assert_as_on_one_device(on_mesh(kinds, derivative, call), derivative, call)


@pytest.mark.emulator
@pytest.mark.parametrize("derivative", [tangent, grad_of_grad])
@pytest.mark.usefixtures("derivatives_on_kernels")
def test_the_kernels_are_partitioned(derivative):
    call = inputs(16, N=8, K=2, H=16)
    with emulator.activate("sm90"):
        found = jax.device_get(on_mesh("AA", derivative, call, implementation="cuda"))
    assert_as_on_one_device(found, derivative, call, tolerance=0.015)


def context_parallel(strategy, derivative):
    attention = functools.partial(
        jax_sdpa.context_parallel_attention, axis_name="context", strategy=strategy, is_causal=True
    )
    with jax.set_mesh(make_mesh("A", context=4)):
        return jit(functools.partial(derivative, attention))(CALL, random_tangents(CALL))


@pytest.mark.parametrize("strategy", support.STRATEGIES)
@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_context_parallelism(strategy, derivative):
    assert_as_on_one_device(context_parallel(strategy, derivative), derivative, CALL)


@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_a_ring_under_vmap(derivative):
    def attention(**call):
        ring = support.on_one_device(2, strategy="ring", is_causal=True)
        return ring(**call, return_residual=True)[0]

    found = jit(functools.partial(derivative, attention))(CALL, random_tangents(CALL))
    assert_as_on_one_device(found, derivative, CALL)


@pytest.mark.parametrize("strategy", support.STRATEGIES)
def test_precise_gradients_under_context_parallelism(strategy):
    def attention(**call):
        split = support.on_one_device(2, strategy=strategy)
        return split(**call, return_residual=True)[0]

    call = precise.CALLS["ahead-by-12"]
    plain = precise.gradient_errors(precise.plain_attention, call)
    ours = precise.gradient_errors(attention, call)
    assert all(ours[x] <= 2 * plain[x] for x in plain), (ours, plain)
