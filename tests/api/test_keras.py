"""Keras 3 runs on the kernels inside `override`, in float32 too, and learns the same."""

import importlib.util
from unittest import mock

import jax
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa.cuda.kernels.common import gradients
from tests import harness

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("keras"), reason="needs Keras")

X, Y = harness.normal((2, 2, 24, 16), np.float32)


@pytest.fixture(scope="module")
def keras(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "jax")
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        return importlib.import_module("keras")


def make_model(keras, dropout=0.0):
    keras.utils.set_random_seed(0)
    tokens = keras.Input(X.shape[1:])
    x = keras.layers.MultiHeadAttention(2, 32, dropout=dropout)(
        tokens, tokens, use_causal_mask=True
    )
    mask = keras.ops.matmul(tokens, keras.ops.swapaxes(tokens, 1, 2)) > 0
    x = keras.layers.GroupQueryAttention(32, 4, 2, dropout=dropout)(x, x, attention_mask=mask)
    model = keras.Model(tokens, x)
    model.compile(keras.optimizers.SGD(1.0), "mse")
    return model


def test_each_layer_launches_a_kernel(keras, caplog):
    forward = jax.jit(make_model(keras).__call__)

    def launches():
        module = forward.trace(X).lower(lowering_platforms=("cuda",)).as_text()
        return module.count("call @_attention"), "@jax_sdpa_launch_v1" in module

    with jax_sdpa.override():
        assert launches() == (2, True)
    # Keras logs an error from jax.nn's function, and carries on without it.
    assert not caplog.records


@pytest.mark.backends("xla", "sm80", "emulated-sm80")
def test_a_step_of_training_gives_the_same_weights(keras, backend, caplog, monkeypatch):
    on_kernels = mock.Mock(wraps=gradients.add_prepare)
    monkeypatch.setattr(gradients, "add_prepare", on_kernels)

    def step():
        model = make_model(keras)
        before = model.get_weights()
        model.fit(X, Y, shuffle=False, verbose=0)
        return np.concatenate(
            [np.ravel(x - y) for x, y in zip(model.get_weights(), before, strict=True)]
        )

    expected = step()
    with jax_sdpa.override():
        change = step()
    assert on_kernels.called == (backend.kind != "xla")
    assert 0 < np.linalg.norm(change - expected) < 0.01 * np.linalg.norm(expected)
    assert not caplog.records


def test_layers_with_dropout_are_reported(keras, caplog):
    """They compute attention with einsums of their own."""
    model = make_model(keras, dropout=0.1)
    with jax_sdpa.override():
        model.predict(X, verbose=0)
    assert "intercepted no call" in caplog.text
