"""The error of attention's bfloat16 gradients on a pretrained model's real activations.

It takes each layer's queries, keys, values and output cotangent from the model's loss on English
text, and compares the gradients with those of the same arrays in float64.
"""

import argparse
import functools
import pathlib
import pydoc_data.topics
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sdpa

CONTENDERS: dict[str, Callable[..., jax.Array]] = {
    "`jax.nn`, XLA": jax.nn.dot_product_attention,
    "`jax_sdpa`": jax_sdpa.attention,
    "with `precise_gradients=False`": functools.partial(
        jax_sdpa.attention, config=jax_sdpa.Config(precise_gradients=False)
    ),
}
Layers = Sequence[Any]  # queries, keys, values and cotangents, as [layers, T, heads, H]


def capture(tokens: int) -> Layers:
    from examples import pretrained, transformer

    model = pretrained.load(pretrained.find(pretrained.DEFAULT_MODEL), "float32")
    shape = model.shape
    ids = np.array([model.tokenizer.encode(pydoc_data.topics.topics["objects"] * 9).ids[:tokens]])

    def attend(query: Any, key: Any, value: Any, _: Any, probe: Any) -> Any:
        out = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        return out + probe, (query, key, value)

    def loss(probes: Any) -> Any:
        batch = transformer.Batch(ids, np.arange(tokens)[None])
        logits, inputs = transformer.forward(shape, attend, model.weights, batch, probes)
        chances = jax.nn.log_softmax(logits[0, :-1])
        return -jnp.take_along_axis(chances, ids[0, 1:, None], 1).sum(), inputs

    probes = [jnp.zeros((1, tokens, shape.heads, shape.head_dim)) for _ in range(shape.layers)]
    d_out, inputs = jax.grad(loss, has_aux=True)(probes)
    return [np.concatenate(x).astype(jnp.bfloat16) for x in (*zip(*inputs, strict=True), d_out)]


def _gradients(attention: Callable[..., jax.Array], layers: Layers) -> list[np.ndarray]:
    def of_layer(arrays: Layers) -> Any:
        return jax.vjp(functools.partial(attention, is_causal=True), *arrays[:3])[1](arrays[3])

    return [np.float64(x) for x in jax.jit(functools.partial(jax.lax.map, of_layer))(layers)]


def errors(layers: Layers) -> dict[str, list[np.ndarray]]:
    """For each contender, the relative error of dQ, dK and dV in each head of each layer."""
    with jax.enable_x64():
        in_float64 = functools.partial(jax_sdpa.attention, implementation="xla")
        exact = _gradients(in_float64, [np.float64(x) for x in layers])
    size = functools.partial(np.linalg.norm, axis=(1, 3))
    return {
        name: [size(x - y) / size(y) for x, y in zip(_gradients(f, layers), exact, strict=True)]
        for name, f in CONTENDERS.items()
    }


def table(found: dict[str, list[np.ndarray]]) -> str:
    lines = ["| | dQ | dK | dV |", "|---|--:|--:|--:|"]
    for name, each in found.items():
        cells = (f"{np.median(x):.2%}, {x.max():.2%}" for x in each)
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gradient_errors", description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument(
        "--activations",
        type=pathlib.Path,
        help="an .npz file to read them from, or to save them in",
    )
    options = parser.parse_args(arguments)
    if options.activations and options.activations.exists():
        layers: Layers = [x.view(jnp.bfloat16) for x in np.load(options.activations).values()]
    else:
        layers = capture(options.tokens)
        if options.activations:
            np.savez_compressed(options.activations, *(x.view(np.uint16) for x in layers))
    print(f"The median and the worst head, on {jax.devices()[0].device_kind}:\n")
    print(table(errors(layers)))


if __name__ == "__main__":
    main(sys.argv[1:])
