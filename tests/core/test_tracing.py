"""What the traced program holds, what is compiled when, and which derivatives are refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import jax_sdpa
from tests.harness import inputs, normal

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("on_cpu")]
QUERY, KEY, VALUE = inputs(5, 16, H=8, dtype=np.float32).values()
BIAS = normal((5, 16), np.float32)


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def passes(name, function, *args):
    found = equations(jax.make_jaxpr(function)(*args).jaxpr)
    return [x for x in found if x.primitive.name == f"jax_sdpa_{name}"]


def loss(query, bias=None, **options):
    return jnp.sin(jax_sdpa.attention(query, KEY, VALUE, bias, **options)).sum()


@pytest.mark.parametrize("forward_mode", [False, True])
@pytest.mark.parametrize("bias", [None, BIAS], ids=["plain", "bias"])
@pytest.mark.parametrize(("names", "forwards"), [(jax_sdpa.CHECKPOINT_NAMES, 1), ((), 2)])
def test_saving_our_names_spares_the_second_forward_pass(names, forwards, bias, forward_mode):
    policy = jax.checkpoint_policies.save_only_these_names(*names)
    config = jax_sdpa.Config(forward_mode=forward_mode, precise_gradients=forward_mode)
    attend = functools.partial(loss, config=config)
    gradient = jax.value_and_grad(jax.checkpoint(attend, policy=policy))
    assert len(passes("forward", gradient, QUERY, bias)) == forwards


@pytest.mark.parametrize(("argnums", "wanted"), [(0, False), ((0, 1), True)])
def test_bias_gradient_only_when_asked_for(argnums, wanted):
    (backward,) = passes("backward", jax.grad(loss, argnums), QUERY, BIAS)
    assert backward.params["problem"].bias_gradient == wanted


@pytest.mark.parametrize("used", [False, True])
def test_residual_cotangent_only_when_used(used):
    def total(query):
        out, residual = jax_sdpa.attention(query, KEY, VALUE, return_residual=True)
        return out.sum() + (residual.sum() if used else 0)

    (backward,) = passes("backward", jax.grad(total), QUERY)
    cotangents = backward.params["tree"].unflatten(backward.invars).cotangents
    assert (cotangents.residual is not None) == used


def test_the_gradient_beside_a_stopped_tangent_is_one_backward_pass():
    """As in MeanFlow. Nothing of second order may be left to compute."""

    def total(query):
        attend = functools.partial(loss, config=jax_sdpa.Config(forward_mode=True))
        value, tangent = jax.jvp(attend, (query,), (QUERY,))
        return value * jax.lax.stop_gradient(tangent)

    names = ("forward", "tangent", "backward", "hessian", "curvature")
    assert [len(passes(name, jax.grad(total), QUERY)) for name in names] == [1, 1, 1, 0, 0]


def test_vmap_does_not_expand_what_it_does_not_map():
    (forward,) = passes("forward", jax.vmap(lambda x: loss(x, BIAS)), np.stack([QUERY] * 3))
    assert [x.aval.shape[0] for x in forward.invars] == [3, 1, 1, 1]


def test_eager_calls_compile_once():
    events = []

    def listener(event, duration, **_):
        events.append(event)

    def step(seed):
        options = {"key_value_seq_lengths": [seed, 9], "scale": jnp.float32(seed)}
        options |= {"dropout_rate": 0.125, "dropout_key": jax.random.key(seed)}
        return loss(QUERY, **options), jax.grad(loss)(QUERY * seed, **options)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        step(1)
        assert any("backend_compile" in event for event in events)
        events.clear()
        step(2)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert not [event for event in events if "compile" in event]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("derivative", "message"),
    [
        (lambda x: jax.jvp(loss, (x,), (x,)), r"Config\(forward_mode=True\)"),
        (lambda x: jax.jacfwd(loss, 1)(x, BIAS), r"Config\(forward_mode=True\)"),
        (lambda x: jax.linearize(loss, x)[1](x), r"Config\(forward_mode=True\)"),
    ],
    ids=["jvp", "jacfwd", "linearize"],
)
def test_refused_derivatives(wrap, derivative, message):
    with pytest.raises(NotImplementedError, match=message):
        wrap(derivative)(QUERY)


def test_paged_attention_is_forward_only():
    def total(query):
        return jax_sdpa.paged_attention(query, KEY, VALUE, [[0], [1]], [16, 9]).sum()

    with pytest.raises(NotImplementedError, match="paged_attention is forward only"):
        jax.grad(total)(QUERY)
