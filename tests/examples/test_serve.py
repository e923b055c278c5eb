"""Continuous batching gives each request the tokens that it gets alone."""

import dataclasses

import jax
import numpy as np
import pytest

from examples import serve, transformer
from examples.serve import Limits, Request
from jax_sdpa import Config

SHAPE = transformer.Shape(
    vocabulary=50, layers=2, width=32, hidden=32, heads=4, kv_heads=2, head_dim=16, dtype="float32"
)
# Requests wait both for a place in the step and for pages. The last finds the server idle.
LIMITS = Limits(rows=8, sequences=3, pages=12, page_size=4)
REQUESTS = [
    Request(np.random.default_rng(length).integers(50, size=length).tolist(), most, arrival)
    for length, most, arrival in [
        (3, 6, 0),
        (19, 4, 1),
        (1, 3, 1),
        (2, 1, 2),
        (26, 5, 3),
        (8, 2, 40),
    ]
]


def make_weights(shape):
    """Large enough that what a token attends to decides the next."""
    return jax.tree.map(lambda x: x * (20 if x.ndim == 2 else 1), transformer.random_weights(shape))


@pytest.fixture
def batches(monkeypatch):
    """Each step's batch. It is an error if a step after the first traces, or keeps its pools."""
    seen, step = [], serve.step

    def record(shape, config, weights, batch, sampling, pools):
        with jax.no_tracing(bool(seen)):
            results = step(shape, config, weights, batch, sampling, pools)
        assert all(x.is_deleted() for x in jax.tree.leaves(pools))
        seen.append(batch)
        return results

    monkeypatch.setattr(serve, "step", record)
    return seen


def assert_continuous(batches, limits):
    """Pages were reused, and a later chunk of a prompt shared a step with a decode."""
    written, mixed = [], False
    for batch in batches:
        _, lengths, starts, row_pages = batch.paging
        written += zip(row_pages[: starts[-1]], batch.positions[0] % limits.page_size, strict=False)
        counts = np.diff(starts)
        earlier_counts = counts[lengths > counts]
        mixed |= earlier_counts[:1].tolist() == [1] and earlier_counts.max() > 1
    assert len(set(written)) < len(written)
    assert mixed


def attend_plainly(query, key, value, batch, cache):
    return jax.nn.dot_product_attention(query, key, value, is_causal=True), None


def assert_greedy(shape, weights, requests, answers):
    """Each token is the likeliest by plain attention with no cache, on its request alone."""
    texts = [[*x.prompt, *answers[index]] for index, x in enumerate(requests)]
    width = max(map(len, texts))
    tokens = np.int32([text + [0] * (width - len(text)) for text in texts])
    batch = transformer.Batch(tokens, np.arange(width)[None])
    likeliest = np.asarray(transformer.forward(shape, attend_plainly, weights, batch)[0]).argmax(-1)
    for index, (request, text) in enumerate(zip(requests, texts, strict=True)):
        assert answers[index] == likeliest[index, len(request.prompt) - 1 : len(text) - 1].tolist()


def test_tokens_equal_those_of_plain_attention_with_no_cache(on_cpu, batches):
    weights = make_weights(SHAPE)
    answers = dict(serve.serve(SHAPE, weights, REQUESTS, LIMITS))
    assert {i: len(x) for i, x in answers.items()} == {i: x.most for i, x in enumerate(REQUESTS)}
    assert list(answers) != sorted(answers)
    assert len({token for answer in answers.values() for token in answer}) > 10
    assert_greedy(SHAPE, weights, REQUESTS, answers)
    assert_continuous(batches, LIMITS)

    stop = answers[0][2]
    stopped = dict(serve.serve(SHAPE, weights, REQUESTS, LIMITS, (stop,)))
    assert stopped == {i: x[: [*x, stop].index(stop)] for i, x in answers.items()}


def test_a_rollout_shares_its_prompts_pages_and_gives_each_sample_its_own_tokens(on_cpu, batches):
    weights, prompt = make_weights(SHAPE), REQUESTS[1].prompt
    requests = [*serve.rollout(Request(prompt, 5, temperature=3), 4), Request([*prompt[:9], 7], 2)]
    together = dict(serve.serve(SHAPE, weights, requests, LIMITS))
    assert len({tuple(together[i]) for i in range(4)}) == 4
    # Without sharing, the pool would hold two of the samples.
    tables = [x.paging.table for x in batches if x.paging.lengths.min() > len(prompt)]
    assert tables and all((x[:, :4] == x[0, :4]).all() and len({*x[:, 4]}) == 3 for x in tables)
    for index, request in enumerate(requests):
        [(_, alone)] = serve.serve(SHAPE, weights, [request], LIMITS)
        assert together[index] == alone


@pytest.mark.backends("xla", "gpu", "emulated-sm80")
def test_each_request_gets_the_tokens_that_it_gets_alone(backend, batches):
    # The XLA path has no batch invariance, but float32's rounding is too fine to change a token.
    shape = dataclasses.replace(SHAPE, dtype="bfloat16") if backend.family else SHAPE
    config = Config(kernel=backend.family, batch_invariant=True) if backend.family else None
    weights = make_weights(shape)
    together = dict(serve.serve(shape, weights, REQUESTS, LIMITS, config=config))
    assert_continuous(batches, LIMITS)
    assert len({token for answer in together.values() for token in answer}) > 10
    for index, request in enumerate(REQUESTS):
        [(_, alone)] = serve.serve(shape, weights, [request], LIMITS, config=config)
        assert together[index] == alone


@pytest.mark.parametrize(
    ("impossible", "message"),
    [
        (Request([1] * 40, 9), "request 1 needs 13 pages, and there are 12"),
        (Request([], 1), "request 1 must have a prompt"),
        (Request([1], 0), "at least one token"),
    ],
)
def test_a_request_that_could_never_finish_is_refused(impossible, message):
    with pytest.raises(ValueError, match=message):
        next(serve.serve(SHAPE, {}, [REQUESTS[0], impossible], LIMITS))


def test_the_command_answers_as_the_pretrained_model_does_alone(batches, monkeypatch, capsys):
    pretrained = pytest.importorskip("examples.pretrained")
    try:
        model = pretrained.load(pretrained.find(pretrained.DEFAULT_MODEL), "float32")
    except OSError as error:
        pytest.skip(str(error))
    # In float32 on every machine, so that rounding does not choose a token.
    monkeypatch.setattr(pretrained, "load", lambda *_: model)
    answers, run = {}, serve.serve

    def record(*arguments):
        answers.update(run(*arguments))
        return answers.items()

    monkeypatch.setattr(serve, "serve", record)
    prompts = ["What is the capital of France?", serve.PROMPTS[2], "What do bees make?"]
    with jax.default_matmul_precision("highest"):
        serve.main([*prompts, "--tokens=6"])
        requests = [Request(pretrained.encode(model, prompt), 6) for prompt in prompts]
        assert [len(answer) for answer in answers.values()] == [6, 6, 6]
        assert_greedy(model.shape, model.weights, requests, answers)
    assert_continuous(batches, Limits())
    printed = dict(x.split("\n", 1) for x in capsys.readouterr().out.split("> ")[1:])
    assert printed.keys() == set(prompts) and "Paris" in printed[prompts[0]]
