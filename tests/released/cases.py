"""The calls whose stored forms each release leaves in a folder here."""

import inspect
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

import jax_sdpa
from jax_sdpa import Config, mods
from tests import steps
from tests.harness import coin, inputs, normal

HERE = pathlib.Path(__file__).parent
RELEASES = sorted(x.parent for x in HERE.glob("*/signatures.json"))

# The defaults that have changed on purpose, by name and parameter. CHANGELOG.md has each one.
NEW_DEFAULTS = {
    ("Config", "precise_gradients"): "True",
    ("context_parallel_attention", "strategy"): "None",
}


def as_mods(query, key, value, bias, logits_soft_cap, is_causal, **masks):
    """A call with its features written as mods. Its bias's gradient is then a capture's."""
    assert is_causal
    bias, masks = jax.tree.map(jnp.asarray, (bias, masks))

    def score_mod(score, b, h, i, j):
        return logits_soft_cap * jnp.tanh(score / logits_soft_cap) + bias[0, h, 0, j]

    def mask_mod(b, h, i, j):
        sees = (j <= i) & (j < masks["key_value_seq_lengths"][b])
        if "segment_ids" in masks:
            sees &= masks["segment_ids"][b, i] == masks["segment_ids"][b, j]
        return sees & masks["mask"][b, 0, 0, j] if "mask" in masks else sees

    arrays = {"query": query, "key": key, "value": value}
    return arrays | {"score_mod": score_mod, "mask_mod": mask_mod}


def _for_mods(length):
    return inputs(length) | {
        "bias": normal((1, 4, 1, length), np.float32),
        "logits_soft_cap": 5.0,
        "is_causal": True,
        "key_value_seq_lengths": np.int32([length, length - 9]),
    }


# Exported for one device, so they carry their kernels. Both passes, but for decoding.
LAUNCHES = {
    "train": inputs(200) | {"is_causal": True},
    "decode": inputs(1, 600) | {"key_value_seq_lengths": np.int32([600, 77])},
    "mods": _for_mods(200),  # through `as_mods`
}

# Exported on Auto axes, so they are planned when they are compiled.
PARTITIONS = {
    "plain": inputs(80) | {"is_causal": True},
    "features": inputs(80)
    | {
        "bias": normal((1, 4, 80, 80)),
        "mask": coin((2, 1, 80, 80), 0.9),
        "scale": np.float32(0.2),
        "query_offset": np.int32([3, 0]),
        "query_seq_lengths": np.int32([80, 61]),
        "key_value_seq_lengths": np.int32([70, 80]),
        "segment_ids": np.int32(np.arange(160).reshape(2, 80) // 50),
        "sinks": normal((4,), np.float32),
        "local_window_size": (40, 2),
        "logits_soft_cap": 5.0,
    },
    # Through `as_mods`, with a capture of each type.
    "mods": _for_mods(80)
    | {
        "mask": coin((2, 1, 1, 80), 0.9),
        "segment_ids": np.int32(np.arange(160).reshape(2, 80) // 50),
    },
}
SPECS = {"query": P("data", None, "model"), "key": P("data")}

# A ragged step, and the arguments of `paged_attention` for it. It is exported in both ways.
RAGGED = steps.step([(70, 333), (1, 384), (0, 100), (150, 150), (8, 201)], 384)
PAGED = steps.paginate(RAGGED, 16)
PAGED_SPECS = {
    "query": P(None, "model"),
    "key_pages": P(None, None, "model"),
    "value_pages": P(None, None, "model"),
}


def _shapes(T, S, B, N, K, H):
    return {
        name: jax.ShapeDtypeStruct((B, length, heads, H), jnp.bfloat16)
        for name, length, heads in (("query", T, N), ("key", S, K), ("value", S, K))
    }


# Each has an entry in the autotune table, for an H100.
TUNED = {
    "sm90": _shapes(4096, 4096, 4, 16, 4, 128) | {"is_causal": True},
    "sm90-wide": _shapes(2048, 2048, 4, 8, 8, 256),
    "sm90-bias": _shapes(1024, 1024, 16, 12, 12, 64)
    | {"bias": jax.ShapeDtypeStruct((1, 12, 1024, 1024), jnp.bfloat16)},
    "sm80": _shapes(2048, 2048, 4, 16, 4, 64) | {"config": Config(kernel="sm80")},
    "decode": _shapes(1, 8192, 16, 32, 8, 128)
    | {"key_value_seq_lengths": jax.ShapeDtypeStruct((16,), np.int32)},
    "mods": _shapes(2048, 2048, 4, 16, 4, 64)
    | {
        "score_mod": lambda score, b, h, i, j: 30 * jnp.tanh(score / 30) - (h + 1) * (i - j) / 64,
        "mask_mod": lambda b, h, i, j: (j <= i) & (i // 512 == j // 512),
    },
    "ready-made-mods": _shapes(2048, 2048, 4, 16, 4, 64)
    | {
        "score_mod": mods.alibi(mods.alibi_slopes(16)),
        "mask_mod": mods.prefix_lm(np.int32([100, 200, 300, 400])),
    },
    "precise": _shapes(8192, 8192, 2, 16, 4, 64) | {"config": Config(precise_gradients=True)},
    "deterministic": _shapes(4096, 4096, 4, 16, 4, 64) | {"config": Config(deterministic=True)},
}
# The forward tile and packing, and the backward tile, that each release's entries hold.
WINNERS = {
    "490aa71": {
        "sm90": ((192, 80), 1, (64, 128)),
        "sm90-wide": ((128, 80), 1, (64, 64)),  # stored as the two launches of (48, 128)
        "sm90-bias": ((128, 128), 1, (64, 128)),
        "sm80": ((128, 64), 4, (32, 128)),
        "decode": ((16, 64), 4, None),
    },
    "326b7a3": {
        "sm90": ((128, 128), 1, (64, 128)),
        "sm90-wide": ((128, 80), 1, None),
        "sm90-bias": ((128, 128), 1, (128, 128)),
        "sm80": ((128, 64), 4, (128, 64)),
        "decode": ((16, 32), 4, None),
        "mods": ((128, 128), 4, (64, 128)),
        "ready-made-mods": ((128, 128), 4, (64, 128)),
        "precise": ((128, 128), 4, (64, 128)),
        "deterministic": ((128, 128), 4, (64, 128)),
    },
}


def public_interface():
    """Each public name's parameters as [name, kind, default], or its value."""
    found = {name: x for name, x in vars(jax_sdpa).items() if not inspect.ismodule(x)}
    found = {name: x for name, x in found.items() if not name.startswith("_")}
    found["flax.attention_fn"] = jax_sdpa.flax.attention_fn
    found["flax.make_attention_fn"] = jax_sdpa.flax.make_attention_fn
    found |= {
        f"mods.{name}": x
        for name, x in inspect.getmembers(mods, inspect.isfunction)
        if x.__module__.startswith("jax_sdpa") and not name.startswith("_")
    }
    return {
        name: [
            [p.name, p.kind.name, repr(p.default)] for p in inspect.signature(x).parameters.values()
        ]
        if callable(x)
        else repr(x)
        for name, x in found.items()
    }
