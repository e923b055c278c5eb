"""`attention` itself on a sharded sequence, on eight CPU devices."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P

import jax_sdpa
from jax_sdpa import attention, mods
from jax_sdpa.context_parallel import Ranks, gathering, plans
from tests.harness import inputs, normal
from tests.sharding import support
from tests.sharding.support import (
    both_ways,
    by_sequence,
    check_sharded,
    collectives,
    documents,
    every_argument,
    make_mesh,
    shapes_of,
    strategy_of,
    without_tables,
)

pytestmark = pytest.mark.usefixtures("on_cpu")
kinds = pytest.mark.parametrize("kind", "AE")


def transfers(compiled):
    """The kind and the number of elements of each collective."""
    pattern = rf"= (.*?) ({'|'.join(support.COLLECTIVES)})\("
    return [
        (kind, sum(math.prod(map(int, x.split(","))) for x in re.findall(r"\[([\d,]+)\]", types)))
        for types, kind in re.findall(pattern, compiled.as_text())
    ]


# The devices, the call and the plan that it must get.
PLANS = {
    "heads": (4, without_tables(32, 8, 4), "all_to_all among 4 devices"),
    "few-key-heads": (
        4,
        without_tables(32, 4, 2) | {"segment_ids": documents(2, 32)},
        "all_to_all among 4",
    ),
    "hybrid": (
        8,
        every_argument(64, 12, 4) | {"bias": normal((12, 1, 64), np.float32)},
        "among 4 devices, then all_gather, with rows dealt",
    ),
    "odd-heads": (2, every_argument(30, 3, 1) | {"query_offset": np.int32([3, -2])}, "in 4 chunks"),
    "halo": (
        4,
        every_argument(32, 2, 2) | {"local_window_size": (9, 2), "is_causal": False},
        "halo",
    ),
    "more-keys": (3, without_tables(24, 2, 1, 45) | {"query_offset": 21}, "in 2 chunks"),
}


@kinds
@pytest.mark.parametrize("name", PLANS)
def test_every_argument_under_each_plan(kind, name):
    devices, call, plan = PLANS[name]
    mesh, specs = make_mesh(kind, seq=devices), by_sequence()
    specs |= {"bias": P(None, "seq")} if name in ("odd-heads", "halo") else {}
    assert plan in strategy_of(mesh, specs, call)
    check_sharded(attention, mesh, specs, **call)


@kinds
@pytest.mark.parametrize(
    "call",
    [
        pytest.param(inputs(48, N=2, K=1, H=8) | {"is_causal": True}, id="causal"),
        pytest.param(without_tables(48, 2, 2) | {"segment_ids": documents(2, 48)}, id="everything"),
    ],
)
def test_keys_too_many_to_gather_go_round_a_ring(kind, call, monkeypatch):
    monkeypatch.setattr(plans, "MOST_GATHERED", 0)
    mesh = make_mesh(kind, seq=6)
    assert "ring" in strategy_of(mesh, by_sequence(), call)
    check_sharded(attention, mesh, by_sequence(), **call)
    jax.clear_caches()


@pytest.mark.parametrize("axes", ["AAA", "EEE", "EAE", "AEA"])
def test_two_mesh_axes_split_the_sequence_beside_the_batch(axes):
    mesh = make_mesh(axes, inner=2, data=2, outer=2)
    specs = by_sequence(("outer", "inner"), batch="data")
    check_sharded(attention, mesh, specs, **without_tables(32, 2, 1))


@pytest.mark.parametrize("axes", ["AA", "EE", "EA", "AE"])
def test_beside_heads_that_are_split(axes):
    specs = {"query": P(None, "seq", "model"), "key": P(None, "seq"), "sinks": P("model")}
    compiled = check_sharded(
        attention, make_mesh(axes, seq=4, model=2), specs, **without_tables(32, 12, 3)
    )
    assert max(size for _, size in transfers(compiled)) < 2 * 32 * 12 * 8


@kinds
def test_keys_that_every_device_has_do_not_travel(kind):
    call = inputs(32, 13, N=4, K=2, H=8) | {"bias": normal((4, 1, 13), np.float32)}
    compiled = check_sharded(attention, make_mesh(kind, seq=4), {"query": P(None, "seq")}, **call)
    assert set(collectives(compiled)) == {"all-reduce"}


@pytest.mark.parametrize("name", ["heads", "odd-heads", "halo", "keys"])
def test_lengths_that_the_devices_do_not_divide(name):
    mesh = make_mesh("A", seq=4)
    call = every_argument(29, 3, 1) if name in ("odd-heads", "keys") else without_tables(29, 4, 4)
    call |= {"local_window_size": (3, 0)} if name == "halo" else {}

    def unevenly(query, key, value, **options):
        split = functools.partial(
            jax.lax.with_sharding_constraint, shardings=NamedSharding(mesh, P(None, "seq"))
        )
        query = (
            jax.lax.with_sharding_constraint(query, NamedSharding(mesh, P()))
            if name == "keys"
            else split(query)
        )
        return attention(query, split(key), split(value), **options)

    check_sharded(unevenly, mesh, {}, **call)


@kinds
@pytest.mark.parametrize("heads", [4, 3])
def test_mods_a_traced_window_max_logits_and_a_buffer(kind, heads):
    arrays = inputs(32, N=heads, K=1, H=8, dtype=np.float32) | {"window": np.int32(13)}
    arrays |= {
        "table": normal((heads, 9), np.float32),
        "buffer": normal((heads, 40, 2), np.float32),
    }

    def loss(floats, window):
        out, buffer, largest = attention(
            *(floats[x] for x in ("query", "key", "value")),
            local_window_size=(window, 20),
            score_mod=mods.relative_bias(floats["table"]),
            mask_mod=lambda b, h, i, j: (i + 2 * j + b) % 5 != 0,
            return_residual=True,
            residual_layout="NTB",
            residual_out=floats["buffer"],
            residual_start=(0, 3, 0),
            return_max_logits=True,
        )
        return (out**2).sum() + (buffer**2).sum(), (out, buffer, largest)

    def run(arrays):
        floats = {name: x for name, x in arrays.items() if name != "window"}
        return jax.grad(loss, has_aux=True)(floats, arrays["window"])

    both_ways(run, make_mesh(kind, seq=4), arrays, by_sequence())


@kinds
@pytest.mark.parametrize("options", [{"N": 4}, {"N": 3}, {"N": 3, "local_window_size": 3}], ids=str)
def test_forward_mode_and_second_derivatives(kind, options):
    config, options = jax_sdpa.Config(forward_mode=True), dict(options)

    def attend(arrays):
        return attention(**arrays, **options, is_causal=True, config=config)

    def derivatives(arrays):
        gradient = jax.grad(lambda x: (attend(x) ** 2).sum())
        tangent = jax.jvp(attend, (arrays,), (arrays,))[1]
        return tangent, jax.vjp(gradient, arrays)[1](arrays)

    arrays = inputs(16, B=1, N=options.pop("N"), K=1, H=8, dtype=np.float32)
    both_ways(derivatives, make_mesh(kind, seq=2), arrays, by_sequence())


@kinds
def test_eight_bits_under_vmap(kind):
    def run(arrays):
        def attend(query):
            keys, values = (jax_sdpa.quantize(arrays[x], jnp.int8) for x in ("key", "value"))
            return attention(query, keys, values, is_causal=True)

        return jax.vmap(attend)(jnp.stack([arrays["query"], -arrays["query"]]))

    both_ways(
        run, make_mesh(kind, seq=4), inputs(32, N=6, K=2, H=16, dtype=np.float32), by_sequence()
    )


@kinds
@pytest.mark.parametrize("heads", [16, 6, 3])
def test_no_device_holds_all_queries_of_all_heads(kind, heads):
    arrays, _ = support.split_call(
        inputs(4096, B=1, N=heads, K=heads // 3 * (heads < 16) or 2, H=24, dtype=np.float32)
    )
    compiled = support.compile_sharded(
        functools.partial(attention, is_causal=True), make_mesh(kind, seq=8), by_sequence(), arrays
    )
    with_head_dim = re.findall(r"f32\[([\d,]*,24)\]", compiled.as_text())
    largest = max(math.prod(map(int, x.split(","))) for x in with_head_dim)
    assert largest <= arrays["query"].size // 3


@kinds
def test_a_window_sends_only_its_halo(kind):
    mesh, call = make_mesh(kind, seq=8), inputs(65536, B=1, N=4, K=2, H=8)
    windowed = {"is_causal": True, "local_window_size": (128, 0)}
    arrays, _ = support.split_call(call)
    compiled = support.compile_sharded(
        functools.partial(attention, **windowed), mesh, by_sequence(), arrays
    )
    # Keys and values in each pass, and their gradients.
    assert set(collectives(compiled)) == {"collective-permute"}
    assert sum(size for _, size in transfers(compiled)) <= 6 * 128 * 2 * 8
    facts = jax_sdpa.explain(**shapes_of(mesh, by_sequence(), call), **windowed).details
    assert (facts["strategy"], facts["bytes_sent"]) == ("a halo of keys", 2 * 128 * 2 * 8 * 2)


@kinds
@pytest.mark.parametrize("query", [P(), P(None, None, "seq")], ids=str)
def test_a_cache_stays_in_place(kind, query):
    call = every_argument(2, 4, 2, 256) | {"query_offset": np.int32([249, 100])}
    call["query_seq_lengths"] = np.int32([2, 1])
    del call["bias"]
    mesh, specs = make_mesh(kind, seq=4), {"query": query, "key": P(None, "seq")}
    assert "the keys stay" in strategy_of(mesh, specs, call)
    compiled = check_sharded(attention, mesh, specs, **call)
    assert max(size for _, size in transfers(compiled)) < call["key"].size // 8


@kinds
@pytest.mark.parametrize("is_ragged", [False, True])
def test_pages_stay_on_the_devices_that_own_them(kind, is_ragged):
    pools = normal((2, 16, 16, 2, 16), np.float32)
    table = np.int32([[15, 0, 7, 9, 3], [4, 12, -1, -1, -1], [1, 99, 2, 5, 6]])
    pools[:, 8] = np.nan
    arrays = {"query": normal((3, 2, 4, 16), np.float32), "key": pools[0], "value": pools[1]}
    arrays |= {"table": table, "lengths": np.int32([77, 20, 70])}

    def run(x):
        ragged = {"query_starts": jnp.int32([0, 3, 4, 5])} if is_ragged else {}
        query = x["query"].reshape(6, 4, 16) if is_ragged else x["query"]
        options = {"sinks": jnp.arange(4.0), "score_mod": mods.alibi([0.1] * 4), **ragged}
        return jax_sdpa.paged_attention(
            query, x["key"], x["value"], x["table"], x["lengths"], **options
        )

    out, compiled = both_ways(run, make_mesh(kind, seq=4), arrays, {"key": P("seq")})
    missing = np.isnan(out.reshape(6, -1)).any(1)
    assert missing.tolist() == [False] * 4 + [True, not is_ragged]
    assert set(collectives(compiled)) == {"all-reduce"}
    assert max(size for _, size in transfers(compiled)) < pools[0].size // 8


@kinds
@pytest.mark.parametrize("is_causal", [False, True])
def test_scratch_falls_with_the_devices(kind, is_causal):
    def shape(heads):
        return jax.ShapeDtypeStruct((2, 65536, heads, 64), np.float32)

    def scratch(devices):
        sharding = NamedSharding(make_mesh(kind, seq=devices), P(None, "seq"))
        gradient = jax.grad(lambda *x: attention(*x, is_causal=is_causal).sum(), (0, 1, 2))
        lowered = jax.jit(gradient, in_shardings=sharding, out_shardings=sharding).lower(
            shape(16), shape(2), shape(2)
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes

    one, four, eight = map(scratch, (1, 4, 8))
    assert eight < four < 0.6 * one, (four / one, eight / one)


@pytest.mark.parametrize("ranks", [2, 8, 64])
@pytest.mark.parametrize("chunks", [2, 4])
def test_dealt_chunks_have_equal_causal_work(ranks, chunks):
    work = np.zeros(ranks)
    for chunk in gathering._chunks(Ranks(None, np.arange(ranks)[None]), chunks, 64):
        work[chunk.workers] += (chunk.starts + (chunk.end - chunk.begin) / 2) * (
            chunk.end - chunk.begin
        )
    assert np.ptp(work) == 0 < work[0]
