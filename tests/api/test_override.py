"""`override` routes jax.nn.dot_product_attention here, and only while it is open."""

import concurrent.futures
import dataclasses
import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa import Config
from tests import harness

pytestmark = pytest.mark.quick

ORIGINAL = jax.nn.dot_product_attention
X = np.ones((1, 2, 1, 8), jnp.bfloat16)


def model(x, attend=None):
    """1 here and NaN in jax.nn, which lets a NaN in the padding spread."""
    padded = jnp.asarray(x).at[:, 1].set(np.nan)
    attend = attend or jax.nn.dot_product_attention
    return attend(x, x, padded, key_value_seq_lengths=np.int32([1]))[0, 0, 0, 0]


def is_routed(function=model):
    return {"1.0": True, "nan": False}[str(float(function(X)))]


def test_it_listens_to_jax_only_while_it_is_open():
    from jax._src import monitoring

    def ours():
        every = monitoring.get_scalar_listeners() + monitoring.get_event_duration_listeners()
        return [x for x in every if x.__module__.startswith("jax_sdpa")]

    assert not ours()
    with jax_sdpa.override(), jax_sdpa.override():
        assert len(ours()) == 1
    assert not ours()


def test_it_nests_and_restores():
    with jax_sdpa.override():
        with jax_sdpa.override():
            assert is_routed()
        assert is_routed()
    assert jax.nn.dot_product_attention is ORIGINAL
    assert not is_routed()


def test_it_restores_after_an_exception():
    with pytest.raises(KeyError), jax_sdpa.override():
        raise KeyError
    assert jax.nn.dot_product_attention is ORIGINAL


def test_it_decorates_inside_or_outside_jit():
    for function in jax_sdpa.override()(jax.jit(model)), jax.jit(jax_sdpa.override()(model)):
        assert is_routed(function) and is_routed(function)


@pytest.mark.parametrize(
    "function",
    [
        jax.jit(model),
        jax.checkpoint(model),
        lambda x: jax.lax.cond(True, model, model, x),
        lambda x: jax.value_and_grad(jax.jit(model))(x)[0],
    ],
    ids=["jit", "checkpoint", "cond", "grad"],
)
def test_no_earlier_trace_is_reused_on_the_other_side(function):
    assert not is_routed(function)
    with jax_sdpa.override():
        assert is_routed(function)
    assert not is_routed(function)


def test_the_residual_has_the_dtype_of_jax_nn():
    expected = ORIGINAL(X, X, X, is_causal=True, return_residual=True)
    with jax_sdpa.override():
        results = jax.nn.dot_product_attention(X, X, X, is_causal=True, return_residual=True)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def test_a_name_imported_inside_follows_later_overrides():
    with jax_sdpa.override():
        from jax.nn import dot_product_attention

    def imported(x):
        return model(x, dot_product_attention)

    assert not is_routed(imported)
    with jax_sdpa.override():
        assert is_routed(imported)


def test_threads_are_independent_whichever_leaves_first():
    entered, left = threading.Event(), threading.Event()

    def other_thread():
        before = is_routed()
        with jax_sdpa.override():
            entered.set()
            assert left.wait(60)
            return before, is_routed()

    with concurrent.futures.ThreadPoolExecutor() as pool:
        with jax_sdpa.override():
            answers = pool.submit(other_thread)
            assert entered.wait(60)
        left.set()
        assert answers.result() == (False, True)
    assert jax.nn.dot_product_attention is ORIGINAL


def lowered_for_a_gpu(implementation):
    def attend(x):
        return jax.nn.dot_product_attention(x, x, x, implementation=implementation)

    traced = jax.jit(attend).trace(jax.ShapeDtypeStruct((1, 64, 1, 32), np.float32))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("implementation", [None, "xla", "cudnn"])
def test_every_implementation_gets_the_kernels(implementation):
    with jax_sdpa.override():
        assert "@jax_sdpa_launch_v1" in lowered_for_a_gpu(implementation)


def test_a_direct_call_can_still_ask_for_the_xla_path():
    with jax_sdpa.override():
        jaxpr = jax.make_jaxpr(lambda x: jax_sdpa.attention(x, x, x, implementation="xla"))(X)
    assert "implementation='xla'" in str(jaxpr)


def causal(x):
    return jax.nn.dot_product_attention(x, jnp.sin(x), jnp.cos(x), is_causal=True)


def loss(x):
    return jnp.sum(causal(x) ** 2)


DERIVATIVES = {
    "grad": jax.grad(loss),
    "jvp": lambda x: jax.jvp(causal, (x,), (x + 1,))[1],
    "jacfwd": jax.jacfwd(loss),
    "linearize": lambda x: jax.linearize(causal, x)[1](x + 1),
    "hessian": jax.hessian(loss),
    "grad of jvp": jax.grad(lambda x: jax.jvp(loss, (x,), (x + 1,))[1]),
    "jvp of jvp": jax.jacfwd(jax.jacfwd(loss)),
}


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives_need_no_switch(name):
    derivative, x = harness.jit(DERIVATIVES[name]), harness.normal((1, 3, 1, 4), np.float32)
    expected = derivative(x)
    with jax_sdpa.override(Config(deterministic=True)):
        np.testing.assert_allclose(derivative(x), expected, atol=1e-4)


def test_the_config_arrives_and_the_innermost_one_wins():
    jitted = jax.jit(model)
    outer, inner = Config(deterministic=True), Config(precise_gradients=False)

    def runs_with(config, function=jitted):
        return repr(dataclasses.replace(config, forward_mode=True)) in str(
            jax.make_jaxpr(function)(X)
        )

    with jax_sdpa.override(outer):
        assert runs_with(outer)
        with jax_sdpa.override(config=inner):
            assert runs_with(inner)
        with jax_sdpa.override():
            assert runs_with(outer)
        assert runs_with(inner, lambda x: jax.nn.dot_product_attention(x, x, x, config=inner))
    with jax_sdpa.override():
        assert runs_with(Config())


@pytest.mark.parametrize("config", [{"deterministic": True}, model])
def test_what_is_no_config_is_refused_at_once(config):
    with pytest.raises(TypeError, match=r"config must be a jax_sdpa.Config or None, got .*@"):
        jax_sdpa.override(config)


@pytest.fixture
def reports(caplog):
    """Gives the warnings that the package has logged."""
    return lambda: [x.getMessage() for x in caplog.records if x.name.startswith("jax_sdpa")]


@pytest.fixture
def missed():
    """A new function each time, since JAX traces a function only once."""

    def holds_the_original(x):
        return ORIGINAL(x, x, x)

    return holds_the_original


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (lambda f: jax_sdpa.override()(jax.jit(f)), "holds_the_original"),
        (lambda f: jax.jit(jax_sdpa.override()(f)), "the function around it"),
    ],
    ids=["outside jit", "inside jit"],
)
def test_it_says_once_that_it_intercepted_nothing(wrap, name, missed, reports):
    function = wrap(missed)
    function(X)
    function(np.float32(X))
    (report,) = reports()
    assert "intercepted no call" in report and name in report


def test_it_says_so_for_a_model_that_runs_without_jit(reports):
    x = np.ones((3, 5), np.float32)
    with jax_sdpa.override():
        jnp.einsum("ts,sh->th", jax.nn.softmax(jnp.einsum("th,sh->ts", x, x)), x)
    (report,) = reports()
    assert "intercepted no call" in report


def test_it_is_silent_when_it_traces_nothing_or_intercepts(missed, reports):
    jitted = jax.jit(lambda x: model(x))
    with jax_sdpa.override():
        pass
    with jax_sdpa.override():
        jax.jit(missed)(X)
        with jax_sdpa.override():
            jitted(X)
    # The trace is reused, and JAX traces only its own small operations.
    with jax_sdpa.override():
        jnp.mean(jax.grad(jitted)(X) + 1)
    assert reports() == []


def test_it_is_silent_when_layers_share_one_trace(reports):
    layer = jax.jit(lambda x: model(x))

    def two_layers(x):
        for _ in range(2):
            with jax_sdpa.override():
                x = x + layer(x)
        return x

    jax.eval_shape(two_layers, X)
    assert reports() == []


def test_it_is_silent_about_a_failure_and_about_other_threads(missed, reports):
    with pytest.raises(ValueError, match="query"), jax_sdpa.override():
        jax.jit(functools.partial(ORIGINAL, X[..., :1], X))(X)
    with jax_sdpa.override(), concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(jax.eval_shape, missed, X).result()
    assert reports() == []
