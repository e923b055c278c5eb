"""A real GQA model gives the logits of plain attention, with a cache and with packed prompts."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import transformer

pretrained = pytest.importorskip("examples.pretrained")

# Logits reach about 30, and pass through 30 layers of float32 on the way.
CLOSE = {"rtol": 0, "atol": 1e-3}


@pytest.fixture(scope="module")
def model():
    try:
        folder = pretrained.find(pretrained.DEFAULT_MODEL)
    except OSError as error:
        pytest.skip(str(error))
    with jax.default_matmul_precision("highest"):
        yield pretrained.load(folder, "float32")


def attend_plainly(query, key, value, batch, cache):
    key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    scores = jnp.einsum("btnh,bsnh->bnts", query, key) / query.shape[-1] ** 0.5
    weights = jax.nn.softmax(scores, where=jnp.tri(query.shape[1], dtype=bool))
    return jnp.einsum("bnts,bsnh->btnh", weights, value), None


def plain_logits(model, tokens):
    batch = transformer.Batch(np.array([tokens]), np.arange(len(tokens))[None])
    return np.asarray(transformer.forward(model.shape, attend_plainly, model.weights, batch)[0])[0]


def test_generating_with_a_cache_equals_plain_attention(model):
    prompt = pretrained.encode(model, "What is the capital of France?")
    tokens, logits = zip(*pretrained.generate(model, prompt, 12), strict=True)
    assert "Paris" in model.tokenizer.decode(tokens)
    expected = plain_logits(model, [*prompt, *tokens[:-1]])[len(prompt) - 1 :]
    np.testing.assert_allclose(logits, expected, **CLOSE)
    assert list(tokens) == expected.argmax(-1).tolist()


def test_packed_prompts_equal_each_alone(model):
    prompts = [pretrained.encode(model, text) for text in ("Name a big red fruit.", "Count.")]
    for prompt, logits in zip(prompts, pretrained.packed_logits(model, prompts), strict=True):
        np.testing.assert_allclose(logits, plain_logits(model, prompt), **CLOSE)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "bert"}, "needs model_type 'llama', got 'bert'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "needs rope_type 'default', got 'yarn'"),
    ],
)
def test_a_model_of_another_kind_is_refused(config, message, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SystemExit):
        pretrained.main(["--model", str(tmp_path)])
    assert message in capsys.readouterr().err
