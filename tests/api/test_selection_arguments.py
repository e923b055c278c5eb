"""What a selection must look like, and what `explain` says of one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa import Config, Selection


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def ints(*shape):
    return array(*shape, dtype=jnp.int32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"selection": ints(2, 10, 1, 3)}, TypeError, "must be a jax_sdpa.Selection"),
        ({"selection": Selection(ints(2, 9, 1, 3))}, ValueError, r"\[2, 10, G, picks\].*9"),
        ({"selection": Selection(ints(3, 10, 1, 3))}, ValueError, r"\[2, 10, G, picks\].*3"),
        ({"selection": Selection(ints(2, 2, 1, 3), 1, 4)}, ValueError, r"\[2, 3, G, picks\]"),
        ({"selection": Selection(ints(2, 10, 4, 3))}, ValueError, "G = 4.*the 6 query heads"),
        ({"selection": Selection(array(2, 10, 1, 3))}, TypeError, "selection.indices"),
        ({"selection": Selection(ints(2, 10, 1, 3), 0)}, ValueError, "block_size must be at least"),
        ({"selection": Selection(ints(2, 10, 1, 3), 2.0)}, TypeError, "must be a static int"),
        ({"value_dim": 8}, ValueError, "pass value=None"),
        ({"value": None}, TypeError, "needs a static int value_dim"),
        ({"value": None, "value_dim": 17}, ValueError, "last axis, 16, got 17"),
    ],
)
def test_bad_arguments(arguments, error, message):
    keys = array(2, 30, 2, 16)
    with pytest.raises(error, match=message):
        jax_sdpa.explain(**{"query": array(2, 10, 6, 16), "key": keys, "value": keys} | arguments)


def test_no_picks_name_nothing():
    x = np.ones((1, 4, 1, 8), np.float32)
    out = jax_sdpa.attention(x, x, x, selection=Selection(np.zeros((1, 4, 1, 0), np.int32)))
    np.testing.assert_array_equal(out, 0 * x)


def model(name, T, S):
    N, K, H, G, block, rows, picks = {
        "tokens": (64, 1, 576, 1, 1, 1, 2048),
        "blocks": (64, 4, 128, 4, 64, 1, 16),
        "tiles": (12, 12, 128, 12, 128, 128, 16),
    }[name]
    key = array(1, S, K, H)
    values = {"value": None, "value_dim": 512} if H == 576 else {"value": key}
    selection = Selection(ints(1, T // rows, G, picks), block, rows)
    return {"query": array(1, T, N, H), "key": key, "selection": selection, **values}


@pytest.mark.parametrize("regime", ["tokens", "blocks", "tiles"])
def test_explain_names_the_regime_and_scratch_is_linear(regime):
    short, long = (
        jax_sdpa.explain(**model(regime, x, x), config=Config(target="H100")).details
        for x in (1 << 14, 1 << 17)
    )
    assert regime in short["regime"]
    assert 0 < long["scratch_bytes"] <= 9 * short["scratch_bytes"]


def test_the_xla_path_does_not_grow_with_the_keys():
    def scratch(S):
        def loss(query, call):
            return jax_sdpa.attention(query, **call, implementation="xla").sum()

        call = model("blocks", 2048, S)
        compiled = jax.jit(jax.grad(loss)).lower(call.pop("query"), call).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    more_keys = 2 * 4 * (1 << 16) * 4 * 128  # and values, in float32
    assert scratch(1 << 17) - scratch(1 << 16) <= 2 * more_keys
