"""Makes a small language model sparse, by the recipe of DeepSeek V3.2.

The model trains with dense attention. Then an indexer in each layer learns from the attention
weights which keys matter, while the rest stays fixed. The model goes on training with attention
over the indexer's picks alone, and at last decodes from pages.
"""

import argparse
import dataclasses
import functools
import pathlib
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from examples import sparse_attention as attentions
from examples import train, transformer
from examples.transformer import Attend, Weights

INDEXER_HEADS = 4
_TEMPERATURE = 0.7
_BAR = 40  # characters


@dataclasses.dataclass(frozen=True)
class Recipe:
    stage: train.Recipe  # each of the three has so many steps
    picks: int
    timed_lengths: tuple[int, ...]
    new_tokens: int = 64


# Heads that share a key head also share the keys that are gathered for it.
GPU_RECIPE = Recipe(
    dataclasses.replace(
        train.GPU_RECIPE, shape=dataclasses.replace(train.GPU_RECIPE.shape, heads=16, kv_heads=1)
    ),
    picks=128,
    timed_lengths=(2048, 8192, 32768, 131072),
)
CPU_RECIPE = Recipe(
    dataclasses.replace(train.CPU_RECIPE, batch=8, length=128, steps=150),
    picks=16,
    timed_lengths=(256, 1024, 4096),
)


class Outcome(NamedTuple):
    weights: Weights  # of the sparse model
    dense_loss: float
    sparse_loss: float
    caught: float
    caught_at_random: float
    tokens: np.ndarray  # a prompt, and then `new_tokens` more
    logits: np.ndarray  # that those were drawn from


def with_indexers(shape: transformer.Shape, weights: Weights) -> Weights:
    rng = np.random.default_rng(1)
    outputs = {
        "query": INDEXER_HEADS * shape.head_dim,
        "key": shape.head_dim,
        "head_weights": INDEXER_HEADS,
    }

    def indexer() -> Weights:
        return {
            x: 0.02 * rng.standard_normal((n, shape.width), np.float32) for x, n in outputs.items()
        }

    return weights | {"layers": [layer | {"indexer": indexer()} for layer in weights["layers"]]}


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(shape: transformer.Shape, attend: Attend, weights: Weights, tokens: Any) -> Any:
    """The logits, and the layers' mean of what `attend` gives beside its output."""
    batch = transformer.Batch(tokens, jnp.arange(tokens.shape[1])[None])
    logits, beside = transformer.forward(shape, attend, weights, batch)
    return logits, sum(beside) / shape.layers


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(recipe: train.Recipe, attend: Attend, state: Any, text: Any, step: Any) -> Any:
    def losses(weights: Weights) -> Any:
        logits, of_indexer = run(recipe.shape, attend, weights, text[:, :-1])
        of_model = -jnp.take_along_axis(jax.nn.log_softmax(logits), text[:, 1:, None], -1).mean()
        total = of_indexer if attend is attentions.warm_up else of_model + of_indexer
        return total, (of_model, of_indexer)

    gradients, found = jax.grad(losses, has_aux=True)(state[0])
    return train.adam(recipe, state, gradients, step), found


def _start(weights: Weights) -> Any:
    zeros = jax.tree.map(np.zeros_like, weights)
    return jax.device_put((weights, zeros, zeros))


def _batches(recipe: train.Recipe, text: np.ndarray, seed: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(seed)
    for starts in rng.integers(len(text) - recipe.length, size=(recipe.steps, recipe.batch, 1)):
        yield text[starts + np.arange(recipe.length + 1)].astype(np.int32)


def _train(
    title: str, recipe: train.Recipe, attend: Attend, weights: Weights, batches: Iterator[Any]
) -> tuple[Weights, float]:
    """Prints its progress. Gives the weights, and the model's loss over the last fifth."""
    print(f"\n{title}", flush=True)
    state, recent = _start(weights), []
    for step, text in enumerate(batches, 1):
        state, losses = _step(recipe, attend, state, text, np.float32(step))
        recent.append(losses)
        if (recipe.steps - step) % max(recipe.steps // 5, 1) == 0:
            (of_model, of_indexer), recent = np.mean(jax.device_get(recent), 0), []
            beside = f", the indexer's {of_indexer:.3f}" * (attend is not attentions.dense)
            print(f"  up to step {step:>4}: loss {of_model:.3f}{beside}", flush=True)
    return state[0], float(of_model)


def decode(recipe: Recipe, weights: Weights, prompt: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The prompt with the bytes that are sampled after it, and their logits."""
    shape, tokens = recipe.stage.shape, list(prompt)
    pages = -(-(len(prompt) + recipe.new_tokens) // attentions.PAGE_SIZE)
    rng, sampled_from = np.random.default_rng(0), []
    table = rng.permutation(pages).astype(np.int32)[None]

    def pool(heads: int) -> jax.Array:
        return jnp.zeros((pages, attentions.PAGE_SIZE, heads, shape.head_dim), shape.dtype)

    pools = [(pool(shape.kv_heads), pool(shape.kv_heads), pool(1)) for _ in range(shape.layers)]
    attend, cached = attentions.Paged(recipe.picks), 0
    for _ in range(recipe.new_tokens):
        positions = np.arange(cached, len(tokens), dtype=np.int32)[None]
        batch = transformer.Batch(np.int32([tokens[cached:]]), positions, paging=table)
        logits, pools = transformer.forward(shape, attend, weights, batch, pools)
        cached = len(tokens)
        sampled_from.append(np.asarray(logits)[0, -1])
        tokens.append(
            np.argmax(sampled_from[-1] + _TEMPERATURE * rng.gumbel(size=shape.vocabulary))
        )
    return np.uint8(tokens), np.stack(sampled_from)


def plot_times(recipe: Recipe, models: dict[str, tuple[Attend, Weights]]) -> None:
    print("\nThe time of a train step for each token, by the sequence's length", flush=True)
    times = {}
    for length in recipe.timed_lengths:
        text = np.random.default_rng(0).integers(256, size=(1, length + 1), dtype=np.int32)
        for name, (attend, weights) in models.items():
            state, seconds = _start(weights), []
            for _ in range(3):  # the first compiles
                start = time.perf_counter()
                jax.block_until_ready(_step(recipe.stage, attend, state, text, np.float32(1)))
                seconds.append(time.perf_counter() - start)
            times[length, name] = statistics.fmean(seconds[1:])
    longest = max(x / length for (length, _), x in times.items())
    for (length, name), x in times.items():
        bar = "#" * max(round(_BAR * x / length / longest), 1)
        print(f"  {length:>7} {name:<7}{bar:<{_BAR}} {1000 * x:8.1f} ms a step")


def follow(recipe: Recipe, text: np.ndarray) -> Outcome:
    stage, shape, sparse = recipe.stage, recipe.stage.shape, attentions.Sparse(recipe.picks)

    def train_on(title: str, attend: Attend, weights: Weights, seed: int) -> tuple[Weights, float]:
        return _train(title, stage, attend, weights, _batches(stage, text, seed))

    first, _ = train_on(
        "1. Dense attention", attentions.dense, transformer.random_weights(shape), 0
    )
    warm, _ = train_on("2. The indexers alone", attentions.warm_up, with_indexers(shape, first), 1)
    sample = next(_batches(stage, text, 3))[:, :-1]
    caught = float(run(shape, attentions.Caught(recipe.picks), warm, sample)[1])
    at_random = float(np.minimum(recipe.picks / np.arange(1, stage.length + 1), 1).mean())
    print(
        f"  The picks catch {caught:.0%} of the attention weight, and random ones {at_random:.0%}."
    )
    weights, sparse_loss = train_on(f"3. Attention over {recipe.picks} picks", sparse, warm, 2)
    dense, dense_loss = train_on("Beside it, dense on the same batches", attentions.dense, first, 2)
    print(f"\nThe loss is {sparse_loss:.3f} sparse and {dense_loss:.3f} dense.")

    tokens, logits = decode(recipe, weights, sample[0, : stage.length // 2])
    ending = tokens[-recipe.new_tokens - 32 :].tobytes()
    print(f"\n4. Decoded from pages\n  {ending[:32]!r}\n  goes on {ending[32:]!r}")
    plot_times(recipe, {"dense": (attentions.dense, dense), "sparse": (sparse, weights)})
    return Outcome(weights, dense_loss, sparse_loss, caught, at_random, tokens, logits)


def main(arguments: Sequence[str]) -> Outcome:
    parser = argparse.ArgumentParser("python -m examples.sparse", description=__doc__)
    parser.add_argument("--text", type=pathlib.Path, help="default: Python's standard library")
    options = parser.parse_args(arguments)
    recipe = CPU_RECIPE if jax.default_backend() == "cpu" else GPU_RECIPE
    try:
        text = train.read_text(options.text, recipe.stage.length)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"Sequences of {recipe.stage.length} bytes, on {jax.devices()[0].device_kind}.")
    return follow(recipe, text)


if __name__ == "__main__":
    main(sys.argv[1:])
