"""Selected keys, in each regime and beside each other feature, on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa import Config, Selection
from tests import oracle
from tests.harness import (
    assert_accurate,
    assert_identical,
    check,
    check_tangents,
    coin,
    compile_call,
    cotangents,
    inputs,
    jit,
    normal,
)
from tests.selections import lists, selected, with_unnamed_keys
from tests.steps import cache, check_paged, paginate, run_paged, step

quick, memcheck = pytest.mark.quick, pytest.mark.memcheck
not_emulated = pytest.mark.backends("xla", "gpu")
on_kernels = pytest.mark.backends("gpu", "emulated")

REGIMES = {
    "tokens": selected(5, 300, 1, 150, N=64, K=1, H=576, value_dim=512),
    "narrow-tokens": selected(21, 400, 2, 40, N=16, K=2),
    "blocks": selected(150, 430, 2, 3, 64, N=4, K=2),
    "tiles": selected(300, 700, 2, 3, 128, 128, N=2, K=2),
}
MODELS = {
    "deepseek-v3.2": selected(7, 500, 1, 200, B=1, N=128, K=1, H=576, value_dim=512),
    "deepseek-shard": selected(40, 500, 1, 200, N=8, K=1, H=576, value_dim=512),
    "deepseek-v4": selected(9, 500, 1, 70, N=64, K=1, H=512, value_dim=512)
    | {"sinks": normal((64,), np.float32)},
    "qwen4": selected(70, 501, 1, 30, 4, N=16, K=2, H=256),
    "nsa": selected(300, 700, 2, 4, 64, N=32, K=2, H=128),
    "moba": selected(700, 900, 3, 2, 256, N=3, K=3, H=128),
    "vsa": selected(450, 450, 3, 3, 64, 64, N=3, K=3, H=128),
    "lists-within-a-group": selected(90, 200, 4, 5, 16, N=8, K=1),
    "lists-across-groups": selected(90, 200, 3, 9, 7, 5, N=12, K=2, H=40, V=24),
    "wide-values": selected(11, 200, 1, 20, 3, N=32, K=1, H=320, V=384),
    "float16": selected(150, 430, 2, 3, 64, N=4, K=2, dtype=jnp.float16),
    "float32": selected(21, 400, 2, 40, N=16, K=2, dtype=jnp.float32),
}
each_regime = pytest.mark.parametrize("regime", REGIMES)


def causal(call):
    offset = call["key"].shape[-3] - call["query"].shape[-3]
    return call | {"is_causal": True, "query_offset": offset}


@memcheck
@pytest.mark.parametrize(
    "regime", [pytest.param(x, marks=[quick] * (x == "blocks")) for x in REGIMES]
)
def test_lists_as_they_come(backend, regime):
    """NaN in the keys that no list names must reach nothing."""
    call = causal(REGIMES[regime])
    given = cotangents(call)
    results = compile_call(backend.attention, call)(with_unnamed_keys(call, np.nan), **given)
    assert_accurate(results, **call, **given)


@memcheck
@pytest.mark.backends("sm90", "emulated-sm90")
def test_tiles_choose_among_hundreds_of_blocks(backend):
    """Their entries are sorted for 32 blocks at a time, or on the emulator's small card for 256."""
    call = selected(130, 33500, 2, 40, 128, 128, B=1, N=2, K=1, H=8)
    indices = call["selection"].indices.copy()
    indices[:, 1] = 250 + np.arange(40) % 13
    call |= {"selection": Selection(indices, 128, 128)}
    assert "whole tiles" in str(jax_sdpa.explain(**call, **backend.options()))
    check(backend, **call)


@not_emulated
@pytest.mark.parametrize("model", MODELS)
def test_models(backend, model):
    if model == "float32" and backend.family == "sm90":
        pytest.skip("the sm90 family does not take float32")
    check(backend, **causal(MODELS[model]))


@memcheck
@each_regime
def test_beside_every_other_feature(backend, regime):
    call = causal(REGIMES[regime])
    (B, T, N, _), S = call["query"].shape, call["key"].shape[1]
    call |= {
        "bias": normal((1, N, T, S)),
        "mask": coin((B, 1, T, S), 0.8),
        "scale": np.float32(0.1),
        "sinks": normal((N,), np.float32),
        "local_window_size": (S - 70, 0),
        "query_seq_lengths": np.int32([T, T - 2]),
        "key_value_seq_lengths": np.int32([S - 37, S]),
        "segment_ids": (np.int32(coin((B, T), 0.8)), np.int32(coin((B, S), 0.8))),
        "logits_soft_cap": 4.0,
        "dropout_rate": 0.2,
        "dropout_key": jax.random.key(1),
        "residual_layout": "NBT",
    }
    check(backend, **call)


@each_regime
def test_mods_get_the_keys_own_positions(backend, regime):
    call = causal(REGIMES[regime])
    (B, T, N, _), S = call["query"].shape, call["key"].shape[1]
    table = normal((N, 7), np.float32)
    b, h, i, j = np.ogrid[:B, :N, S - T : S, :S]
    given = cotangents(call)

    def run(table, query):
        def attend(table, query):
            return backend.attention(
                **call | {"query": query},
                score_mod=lambda s, b, h, i, j: s + table[h, (i + 2 * j) % 7],
                mask_mod=lambda b, h, i, j: (b + h + i + j) % 5 != 0,
            )

        out, pull_back = jax.vjp(attend, table, query)
        return out, *pull_back(given["d_out"])

    out, d_table, d_query = jit(run)(table, call["query"])
    bias = np.broadcast_to(table[h, (i + 2 * j) % 7], (1, N, T, S))
    dense = call | {"bias": bias, "mask": (b + h + i + j) % 5 != 0, "d_out": given["d_out"]}
    assert_accurate({"out": out, "d_query": d_query}, **dense)
    expected = np.zeros(table.shape)
    np.add.at(expected, (h, (i + 2 * j) % 7), oracle.attention(**dense)["d_bias"])
    np.testing.assert_allclose(d_table, expected, atol=0.02 * abs(expected).max())


@each_regime
def test_deterministic(backend, regime):
    call = causal(REGIMES[regime]) | {"config": Config(deterministic=True)}
    first = check(backend, **call)
    assert_identical(compile_call(backend.attention, call)(call, **cotangents(call)), first)


@not_emulated
@each_regime
def test_an_attention_sink_leaves_the_gradients_right(backend, regime):
    call = REGIMES[regime] | {"query": REGIMES[regime]["query"].copy()}
    call["key"], indices = call["key"].copy(), call["selection"].indices.copy()
    call["query"][..., -1], call["key"][..., -1], indices[..., 0] = 4, 0, 0
    call["key"][:, 0, :, -1] = 3.5 * call["key"].shape[-1] ** 0.5
    call["selection"] = jax.tree.map(lambda _: indices, call["selection"])
    given = {"d_out": cotangents(call)["d_out"]}
    found = compile_call(backend.attention, call)(call, **given)["d_query"][..., :-1]
    exact = oracle.attention(**call, **given)["d_query"][..., :-1]
    assert np.linalg.norm(found - exact) < 0.02 * np.linalg.norm(exact)


@memcheck
@pytest.mark.parametrize(
    ("shape", "picks", "block"),
    [({"N": 8, "K": 2}, 5, 24), ({"N": 64, "K": 1, "H": 576}, 130, 1)],
    ids=["blocks", "tokens"],
)
@pytest.mark.parametrize("is_ragged", [True, False])
def test_pages(backend, is_ragged, shape, picks, block):
    requests = [(3, 333), (1, 384), (0, 100), (4, 4), (2, 0)]
    call = step(requests, 384, **shape) if is_ragged else cache(2, 384, [384, 77, 1], **shape)
    call |= {"selection": lists(*call["query"].shape[:2], 384, shape["K"], picks, block)}
    paged, options = paginate(call, 16), {}
    if block == 1:
        call["value"], paged["value_pages"], options["value_dim"] = (
            call["key"][..., :512],
            None,
            512,
        )
    check_paged(backend, call, paged, **options)


def test_only_a_selected_key_can_be_missing(backend):
    call = cache(2, 128, [128, 128], N=8, K=2)
    indices = np.broadcast_to(np.int32([[[3, 70]], [[3, 20]]]), (2, 2, 1, 2))
    call["selection"] = Selection(indices)
    paged = paginate(call, 16)
    expected = run_paged(backend, paged)
    paged["page_table"][0, 1] = -1
    found = run_paged(backend, paged)
    for name, x in expected.items():
        x = x.copy()
        x[0, 1] = np.nan
        np.testing.assert_array_equal(np.float32(found[name]), np.float32(x))


@pytest.mark.parametrize("regime", ["narrow-tokens", "blocks"])
def test_an_eight_bit_cache(backend, regime):
    call = causal(REGIMES[regime])
    stored = {name: jax_sdpa.quantize(call[name]) for name in ("key", "value")}
    call |= {name: np.float32(x.values) * np.asarray(x.scale) for name, x in stored.items()}
    assert_accurate({"out": jit(lambda x: backend.attention(**call | x))(stored)}, **call)


@on_kernels
@pytest.mark.parametrize("regime", ["tokens", "blocks"])
def test_batch_invariance(backend, regime):
    call = causal(REGIMES[regime]) | {"config": Config(batch_invariant=True)}
    last = call | {"query": call["query"][1:, -1:], "query_offset": call["key"].shape[1] - 1}
    last |= jax.tree.map(lambda x: x[1:], {name: call[name] for name in ("key", "value")})
    last["selection"] = jax.tree.map(lambda x: x[1:, -1:, :, ::-1], call["selection"])
    whole, alone = (compile_call(backend.attention, x)(x) for x in (call, last))
    assert_identical(alone, jax.tree.map(lambda x: x[1:, -1:], whole))


@not_emulated
@pytest.mark.parametrize("regime", ["narrow-tokens", "blocks", "tiles"])
def test_vmap_over_the_lists_alone(backend, regime):
    call = REGIMES[regime]
    stacked = jax.tree.map(lambda x: np.stack([x, x[::-1]]), call["selection"])
    d_out = cotangents(call)["d_out"]

    def run(selection):
        out, pull_back = jax.vjp(
            lambda key: backend.attention(**call | {"key": key, "selection": selection}),
            call["key"],
        )
        return {"out": out, "d_key": pull_back(d_out)[0]}

    found = jit(jax.vmap(run))(stacked)
    second = jax.tree.map(lambda x: x[1], (found, stacked))
    assert_accurate(second[0], **call | {"selection": second[1]}, d_out=d_out)


@not_emulated
def test_tangents(backend):
    check_tangents(backend, **causal(selected(21, 100, 2, 9, 3, N=4, K=2, value_dim=32)))


@pytest.mark.parametrize(("H", "V"), [(64, 32), pytest.param(576, 512, marks=not_emulated)])
def test_latent_values_without_a_selection(backend, H, V):
    if V > 256 and backend.family == "sm80":
        pytest.skip("the sm80 family has no dense backward pass for wide heads")
    check(backend, **causal(inputs(70, 150, K=1, H=H) | {"value": None, "value_dim": V}))
