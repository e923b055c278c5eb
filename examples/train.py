"""Trains a small language model on bytes of text, with jax_sdpa and with jax.nn side by side.

Both start from the same weights and see the same batches, so their losses should agree.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import pathlib
import statistics
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sdpa
from examples import transformer


@dataclasses.dataclass(frozen=True)
class Recipe:
    shape: transformer.Shape
    batch: int
    length: int
    steps: int
    learning_rate: float
    shards: int = 1  # over how many devices the sequence is split


GPU_RECIPE = Recipe(
    transformer.Shape(
        256, layers=4, width=512, hidden=1024, heads=8, kv_heads=2, head_dim=64, dtype="bfloat16"
    ),
    batch=4,
    length=2048,
    steps=200,
    learning_rate=1e-3,
)
CPU_RECIPE = Recipe(
    transformer.Shape(
        256, layers=2, width=128, hidden=256, heads=4, kv_heads=2, head_dim=32, dtype="float32"
    ),
    batch=4,
    length=256,
    steps=200,
    learning_rate=3e-3,
)


def read_text(path: pathlib.Path | None, length: int) -> np.ndarray:
    """The bytes of a file, or else of the top-level modules of Python's standard library."""
    library = pathlib.Path(sysconfig.get_path("stdlib"))
    files = [path] if path else sorted(library.glob("*.py"))
    text = b"".join(file.read_bytes() for file in files)
    if len(text) <= length:
        raise ValueError(f"{path or library} has {len(text)} bytes; training needs {length + 1}")
    return np.frombuffer(text, np.uint8)


def by_sequence(recipe: Recipe) -> jax.NamedSharding:
    mesh = jax.sharding.Mesh(jax.devices()[: recipe.shards], ("seq",))
    return jax.NamedSharding(mesh, jax.P(None, "seq"))


def _loss(recipe: Recipe, attention: Callable[..., Any], weights: Any, text: jax.Array):
    def attend(query, key, value, batch, cache):
        if recipe.shards > 1:
            query, key, value = jax.lax.with_sharding_constraint(
                (query, key, value), by_sequence(recipe)
            )
        return attention(query, key, value, is_causal=True), None

    batch = transformer.Batch(text[:, :-1], jnp.arange(recipe.length)[None])
    logits, _ = transformer.forward(recipe.shape, attend, weights, batch)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), text[:, 1:, None], axis=-1).mean()


def adam(recipe: Recipe, state: Any, gradients: Any, step: Any) -> Any:
    """One step from 1 on, with a learning rate that warms up and then falls."""
    weights, means, squares = state
    done = step / recipe.steps
    rate = recipe.learning_rate * jnp.minimum(10 * done, 1.1 - done)
    rate *= jnp.sqrt(1 - 0.95**step) / (1 - 0.9**step)
    means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
    squares = jax.tree.map(lambda s, g: 0.95 * s + 0.05 * g**2, squares, gradients)
    weights = jax.tree.map(
        lambda w, m, s: w - rate * m / (jnp.sqrt(s) + 1e-8), weights, means, squares
    )
    return weights, means, squares


def _step(recipe: Recipe, attention: Callable[..., Any], state: Any, text: jax.Array, step: Any):
    loss, gradients = jax.value_and_grad(_loss, argnums=2)(recipe, attention, state[0], text)
    return adam(recipe, state, gradients, step), loss


def train(
    recipe: Recipe, text: np.ndarray, attentions: dict[str, Callable[..., Any]]
) -> dict[str, list[float]]:
    """Trains one model for each attention function, printing as it goes. Gives their losses."""
    rng = np.random.default_rng(0)
    starts = rng.integers(len(text) - recipe.length, size=(recipe.steps, recipe.batch, 1))
    weights = transformer.random_weights(recipe.shape)
    zeros = jax.tree.map(np.zeros_like, weights)
    everywhere = by_sequence(recipe).update(spec=jax.P())
    states = dict.fromkeys(attentions, jax.device_put((weights, zeros, zeros), everywhere))

    def batch(index: int) -> jax.Array:
        tokens = text[starts[index] + np.arange(recipe.length + 1)].astype(np.int32)
        return jax.device_put(tokens, everywhere)

    def compile_step(name: str) -> Callable[..., Any]:
        step = jax.jit(functools.partial(_step, recipe, attentions[name]), out_shardings=everywhere)
        return step.lower(states[name], batch(0), np.float32(1)).compile()

    print("Compiling...", flush=True)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        steps = dict(zip(attentions, pool.map(compile_step, attentions), strict=True))

    def show(label: str, cells: Sequence[str]) -> None:
        print(f"{label:<16}" + "".join(f"{cell:>16}" for cell in cells), flush=True)

    show("Loss up to step", list(attentions))
    shown = 0
    losses: dict[str, list[float]] = {name: [] for name in attentions}
    seconds: dict[str, list[float]] = {name: [] for name in attentions}
    for index in range(recipe.steps):
        tokens, count = batch(index).block_until_ready(), index + 1
        for name, step in steps.items():
            start = time.perf_counter()
            states[name], loss = jax.block_until_ready(
                step(states[name], tokens, np.float32(count))
            )
            seconds[name].append(time.perf_counter() - start)
            losses[name].append(float(loss))
        if count in (1, recipe.steps) or count % max(1, recipe.steps // 10) == 0:
            # One batch's loss says more about the batch than about the model.
            means = [f"{statistics.fmean(x[shown:]):.4f}" for x in losses.values()]
            show(f"{count} of {recipe.steps}", means)
            shown = count
    show("Time of a step", [f"{statistics.median(x) * 1000:.1f} ms" for x in seconds.values()])
    return losses


def main(arguments: Sequence[str]) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser("python -m examples.train", description=__doc__)
    parser.add_argument("--text", type=pathlib.Path, help="default: Python's standard library")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--shards", type=int, default=1, help="devices to split the sequence over")
    options = parser.parse_args(arguments)
    recipe = CPU_RECIPE if jax.default_backend() == "cpu" else GPU_RECIPE
    if not 1 <= options.shards <= jax.device_count() or recipe.length % options.shards:
        parser.error(
            f"--shards must divide {recipe.length} tokens and be at most the {jax.device_count()} "
            f"devices that JAX has, got {options.shards}. On a CPU, set JAX_NUM_CPU_DEVICES."
        )
    recipe = dataclasses.replace(recipe, shards=options.shards)
    if options.steps is not None:
        if options.steps < 1:
            parser.error(f"--steps must be at least 1, got {options.steps}")
        recipe = dataclasses.replace(recipe, steps=options.steps)
    try:
        text = read_text(options.text, recipe.length)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    shape = recipe.shape
    query, key = (
        jax.ShapeDtypeStruct(
            (recipe.batch, recipe.length, heads, shape.head_dim),
            shape.dtype,
            sharding=by_sequence(recipe),
        )
        for heads in (shape.heads, shape.kv_heads)
    )
    plan = jax_sdpa.explain(query, key, key, is_causal=True)
    source = options.text or "Python's standard library"
    print(
        f"Training on {len(text):,} bytes of {source}, on {jax.devices()[0].device_kind}.\n"
        f"{shape.layers} layers, {shape.heads} query heads and {shape.kv_heads} key heads of "
        f"{shape.head_dim}, batches of {recipe.batch} x {recipe.length} bytes, {shape.dtype}.\n\n"
        f"{plan}\n"
    )
    attentions = {"jax_sdpa": jax_sdpa.attention, "jax.nn": jax.nn.dot_product_attention}
    if plan.backend == "cuda" and recipe.shards == 1:
        attentions["jax.nn (cuDNN)"] = functools.partial(
            jax.nn.dot_product_attention, implementation="cudnn"
        )
    return train(recipe, text, attentions)


if __name__ == "__main__":
    main(sys.argv[1:])
