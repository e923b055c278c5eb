"""Generates text with a pretrained Llama-style model, from Hugging Face or from a folder.

It needs: pip install huggingface_hub safetensors tokenizers
"""

import argparse
import dataclasses
import json
import pathlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers

import jax_sdpa
from examples import transformer
from examples.kv_cache import attend_cached
from examples.transformer import Batch

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LAYER_NAMES = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
# The values of config.json that transformer.py implements. An absent entry has this value.
_IMPLEMENTED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_scaling": None,
    "rope_type": "default",
}


@dataclasses.dataclass(frozen=True)
class Model:
    shape: transformer.Shape
    weights: transformer.Weights
    tokenizer: Any
    stop_tokens: tuple[int, ...]


def find(name: str) -> pathlib.Path:
    """The folder of that name, or else that of a model downloaded from Hugging Face."""
    if pathlib.Path(name).is_dir():
        return pathlib.Path(name)
    files = ["config.json", "tokenizer.json", "model*.safetensors"]
    try:
        return pathlib.Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    except Exception as error:  # the client's errors have no common base
        raise OSError(f"{name} is not a folder, and could not be downloaded: {error}") from error


def _read_shape(config: dict[str, Any], dtype: str) -> transformer.Shape:
    config = config | (config.get("rope_parameters") or {})
    for name, implemented in _IMPLEMENTED.items():
        if config.get(name, implemented) != implemented:
            raise ValueError(f"this example needs {name} {implemented!r}, got {config[name]!r}")
    heads = config["num_attention_heads"]
    return transformer.Shape(
        vocabulary=config["vocab_size"],
        layers=config["num_hidden_layers"],
        width=config["hidden_size"],
        hidden=config["intermediate_size"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("head_dim") or config["hidden_size"] // heads,
        dtype=dtype,
        rope_base=float(config.get("rope_theta", 10_000)),
        norm_epsilon=config["rms_norm_eps"],
    )


def load(folder: pathlib.Path, dtype: str) -> Model:
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    shape = _read_shape(config, dtype)
    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors.update(safetensors.numpy.load_file(file))

    def tensor(name: str) -> jax.Array:
        if f"{name}.weight" not in tensors:
            raise ValueError(f"no .safetensors file in {folder} has {name}.weight")
        return jax.device_put(tensors.pop(f"{name}.weight").astype(jnp.dtype(dtype)))

    weights = {
        "embedding": tensor("model.embed_tokens"),
        "layers": [
            {ours: tensor(f"model.layers.{i}.{theirs}") for ours, theirs in _LAYER_NAMES.items()}
            for i in range(shape.layers)
        ],
        "norm": tensor("model.norm"),
    }
    if not config.get("tie_word_embeddings"):
        weights["head"] = tensor("lm_head")
    tokenizer = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
    if hasattr(tokenizer, "compile"):  # needed from tokenizers 1.0 on
        tokenizer = tokenizer.compile()
    stop_tokens = tuple(np.ravel(config.get("eos_token_id")).tolist())
    return Model(shape, weights, tokenizer, stop_tokens)


def encode(model: Model, prompt: str) -> list[int]:
    """A prompt's tokens: as a turn of a chat for models with ChatML's markers, else as it is."""
    if model.tokenizer.token_to_id("<|im_start|>") is not None:
        prompt = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    return model.tokenizer.encode(prompt).ids


def _attend_packed(query, key, value, batch: Batch, cache: None):
    return jax_sdpa.attention(query, key, value, is_causal=True, segment_ids=batch.segments), None


def packed_logits(model: Model, prompts: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """Each prompt's logits [length, vocabulary], from one pass over all of them end to end."""
    lengths = [len(prompt) for prompt in prompts]
    batch = Batch(
        tokens=np.concatenate(prompts)[None],
        positions=np.concatenate([np.arange(length) for length in lengths])[None],
        segments=np.repeat(np.arange(len(prompts)), lengths)[None],
    )
    logits, _ = transformer.forward(model.shape, _attend_packed, model.weights, batch)
    return np.split(np.asarray(logits)[0], np.cumsum(lengths)[:-1])


def generate(model: Model, prompt: Sequence[int], most: int) -> Iterator[tuple[int, np.ndarray]]:
    """Gives the likeliest next token and its logits, up to a stop token or `most` times."""
    shape = model.shape
    size = (1, len(prompt) + most, shape.kv_heads, shape.head_dim)
    caches = [tuple(jnp.zeros(size, shape.dtype) for _ in "kv") for _ in range(shape.layers)]
    batch = Batch(np.array([prompt]), np.arange(len(prompt))[None])
    for _ in range(most):
        logits, caches = transformer.forward(shape, attend_cached, model.weights, batch, caches)
        last = np.asarray(logits[0, -1])
        token = int(last.argmax())
        if token in model.stop_tokens:
            return
        yield token, last
        batch = Batch(np.array([[token]]), batch.positions[:, -1:] + 1)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m examples.pretrained", description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name or folder: %(default)s")
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    options = parser.parse_args(arguments)
    if not options.prompt or options.tokens < 1:
        parser.error("the prompt must not be empty, and --tokens must be at least 1")
    dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    try:
        model = load(find(options.model), dtype)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    tokens, shown = [], ""
    for token, _ in generate(model, encode(model, options.prompt), options.tokens):
        tokens.append(token)
        # A character that spans several tokens is a replacement mark until its last one.
        text = model.tokenizer.decode(tokens).rstrip("\ufffd")
        print(text[len(shown) :], end="", flush=True)
        shown = text
    print()


if __name__ == "__main__":
    main(sys.argv[1:])
