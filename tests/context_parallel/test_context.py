"""Context parallelism on CPU devices: every strategy and token order against the oracle."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_sdpa
from jax_sdpa import context_parallel_attention
from jax_sdpa.context_parallel import ring
from tests import harness, oracle
from tests.harness import inputs, normal
from tests.sharding import support
from tests.sharding.support import (
    ORDERS,
    STRATEGIES,
    collectives,
    documents,
    every_argument,
    make_mesh,
    without_tables,
)

pytestmark = pytest.mark.usefixtures("on_cpu")

BY_SEQUENCE = {name: P(None, "context") for name in ("query", "key", "segment_ids")}


def in_shard_map(ranks, **options):
    def attention(**call):
        arrays = {name: x for name, x in call.items() if hasattr(x, "dtype")}
        specs = {name: support.spec_of(name, BY_SEQUENCE) for name in arrays}
        return jax.shard_map(
            lambda own: context_parallel_attention(**call | own, **options, axis_name="context"),
            mesh=make_mesh("A", context=ranks),
            in_specs=(specs,),
            out_specs=P(None, "context"),
        )(arrays)

    return attention


def run(ranks, strategy, order, **call):
    """The results in natural order, the oracle's arguments and the compiled program."""
    arrays, options = support.split_call(call)
    moved = order == "zigzag"
    shards = {
        name: jax_sdpa.zigzag(x, ranks) if moved and name in support.SEQUENCE_AXIS else x
        for name, x in arrays.items()
    }
    attention = in_shard_map(ranks, strategy=strategy, token_order=order, **options)
    compiled = support.compile_sharded(
        attention, make_mesh("A", context=ranks), BY_SEQUENCE, shards
    )
    results = {
        name: jax_sdpa.unzigzag(x, ranks) if moved and x.ndim > 2 else x
        for name, x in jax.device_get(compiled(shards)).items()
    }
    return results, arrays | options, compiled


def check(ranks, strategy, order, **call):
    results, arguments, compiled = run(ranks, strategy, order, **call)
    harness.assert_accurate(results, **arguments)
    return compiled


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "positions",
    [
        pytest.param({"is_causal": True}, id="causal", marks=pytest.mark.quick),
        pytest.param({"local_window_size": (21, 5)}, id="window"),
    ],
)
def test_every_feature_at_once(strategy, order, positions):
    check(
        4,
        strategy,
        order,
        **inputs(64, N=8, K=2, H=16, V=8),
        **positions,
        segment_ids=documents(2, 64),
        logits_soft_cap=3.0,
        sinks=normal((8,), np.float32),
        scale=np.float32(0.4),
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_no_mask_and_other_key_length(strategy):
    check(4, strategy, "zigzag", **inputs(32, 48, N=12, K=6, H=16))


def test_error_does_not_grow_with_the_ring():
    call = inputs(256, B=1, H=16)
    errors = {}
    for ranks in (2, 4, 8):
        results, arguments, _ = run(ranks, "ring", "zigzag", **call)
        harness.assert_accurate(results, **arguments)
        exact = oracle.attention(**arguments)
        names = ("out", "d_query", "d_key", "d_value")
        errors[ranks] = np.array([np.std(np.float64(results[x]) - exact[x]) for x in names])
    # Sums kept in bfloat16 would be a third worse with 8 ranks than with 2.
    np.testing.assert_array_less(errors[4], 1.1 * errors[2])
    np.testing.assert_array_less(errors[8], 1.1 * errors[2])


def test_rows_that_see_nothing_for_several_steps_or_at_all():
    # Each row sees only keys three ranks back, and the first rows see none.
    check(8, "ring", "contiguous", **inputs(64, H=16), local_window_size=(26, -22))


def test_odd_ring_in_float32():
    check(3, "ring", "zigzag", **inputs(42, H=16, dtype=np.float32), is_causal=True)


def shifts(function, *arrays):
    """How many transfers each device makes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ring, "UNROLL", True)
        jax.clear_caches()
        return collectives(harness.jit(function).lower(*arrays).compile())["collective-permute"]


@pytest.mark.parametrize(
    ("order", "positions", "expected"),
    [
        ("contiguous", {}, 7),
        ("contiguous", {"is_causal": True}, 7),
        ("contiguous", {"local_window_size": (0, 0)}, 0),
        ("contiguous", {"local_window_size": (16, 0)}, 1),
        ("contiguous", {"local_window_size": (17, 0)}, 2),
        ("contiguous", {"local_window_size": (17, 1)}, 3),
        ("contiguous", {"local_window_size": (0, 33)}, 3),
        ("zigzag", {"is_causal": True}, 7),
        ("zigzag", {"local_window_size": (8, 0)}, 2),
        ("zigzag", {"local_window_size": (9, 0)}, 4),
    ],
)
def test_a_window_spares_transfers(order, positions, expected):
    attention = in_shard_map(8, strategy="ring", token_order=order, **positions)
    assert shifts(lambda x: attention(**x), inputs(128, H=16)) == expected


def test_ring_memory_stays_that_of_a_shard():
    def scratch(ranks):
        arrays, _ = support.split_call(inputs(64 * ranks, B=1, K=4, H=256))
        attention = in_shard_map(ranks, strategy="ring", token_order="zigzag", is_causal=True)
        mesh = make_mesh("A", context=ranks)
        compiled = support.compile_sharded(attention, mesh, BY_SEQUENCE, arrays)
        assert set(collectives(compiled)) == {"collective-permute"}
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(8) <= 1.05 * scratch(6)


@pytest.mark.parametrize(
    ("kinds", "strategy"), [("AAA", "ring"), ("EEE", "all_gather"), ("EAE", "all_to_all")]
)
def test_global_arrays_with_data_and_tensor_parallelism(kinds, strategy):
    attention = functools.partial(
        context_parallel_attention, axis_name="context", strategy=strategy
    )
    specs = dict.fromkeys(("query", "key"), P("data", "context", "model"))
    specs |= {"segment_ids": P("data", "context"), "sinks": P("model")}
    call = inputs(32, N=8, K=4, H=16) | {"is_causal": True, "segment_ids": documents(2, 32)}
    mesh = make_mesh(kinds, data=2, context=2, model=2)
    compiled = support.check_sharded(attention, mesh, specs, **call, sinks=normal((8,), np.float32))
    # No gather crosses the other axes.
    gathers = re.findall(r" all-gather\(.*?replica_groups=\{\{([\d,]+)\}", compiled.as_text())
    assert set(gathers) == {"0,2"} and len(gathers) == collectives(compiled)["all-gather"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_shard_map_that_leaves_an_explicit_axis(strategy):
    def attention(return_residual, **arrays):
        options = {"strategy": strategy, "is_causal": True, "return_residual": return_residual}
        return jax.shard_map(
            lambda own: context_parallel_attention(**own, **options, axis_name="context"),
            in_specs=P(None, "context"),
            out_specs=P(None, "context"),
            axis_names={"context"},
        )(arrays)

    specs = dict.fromkeys(("query", "key"), P(None, "context", "model"))
    call = inputs(24, B=1, N=12, K=2, H=16) | {"is_causal": True}
    mesh = make_mesh("EE", context=3, model=2)
    support.check_sharded(lambda is_causal, **x: attention(**x), mesh, specs, **call)


@pytest.mark.parametrize("kind", "AE")
def test_eager_call_on_unsharded_arrays(kind):
    call = inputs(16, B=(), H=16)
    with jax.set_mesh(make_mesh(kind, context=2)):
        out = context_parallel_attention(**call, axis_name="context", is_causal=True)
    assert out.sharding.shard_shape(out.shape) == (8, 4, 16)
    harness.assert_accurate({"out": out}, **call, is_causal=True)


def test_under_pmap():
    call = inputs(32, H=16)
    shards = {name: np.stack(np.split(x, 4, axis=1)) for name, x in call.items()}
    out = jax.pmap(
        lambda own: context_parallel_attention(**own, axis_name="i", is_causal=True),
        "i",
        devices=jax.devices("cpu")[:4],
    )(shards)
    harness.assert_accurate({"out": np.concatenate(np.asarray(out), 1)}, **call, is_causal=True)


def test_saving_our_names_spares_the_forward_ring():
    attention = in_shard_map(4, strategy="ring", is_causal=True)

    def forward_rings(policy):
        loss = jax.checkpoint(lambda x: jnp.sin(attention(**x)).sum(), policy=policy)
        return str(jax.make_jaxpr(jax.grad(loss))(inputs(32, H=16))).count("jax_sdpa_forward")

    saving = jax.checkpoint_policies.save_only_these_names(*jax_sdpa.CHECKPOINT_NAMES)
    assert (forward_rings(saving), forward_rings(None)) == (1, 2)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_gradient_of_a_vmap(strategy):
    call = inputs(32, H=16) | {"local_window_size": (13, 2), "sinks": normal((4,), np.float32)}
    support.check_on_one_device(harness.Backend("xla"), 4, strategy, "zigzag", **call)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("strategy", [None, *STRATEGIES])
def test_lengths_offsets_and_dropout_are_global(strategy, order):
    call = without_tables(32, 4, 2, 48) | {"query_offset": np.int32([16, 3])}
    call["key"] = harness.poison(call["key"], call["key_value_seq_lengths"])
    check(4, strategy, order, **call)


@pytest.mark.parametrize("strategy", [None, *STRATEGIES])
def test_a_bias_and_a_mask_on_two_axes_in_zigzag_order(strategy):
    def attention(query, key, value, bias, **options):
        vectors = (jax_sdpa.zigzag(x, 4) for x in (query, key, value))
        options |= {"axis_name": ("outer", "inner"), "token_order": "zigzag", "strategy": strategy}
        results = context_parallel_attention(*vectors, jax_sdpa.zigzag(bias, 4, -2), **options)
        return tuple(jax_sdpa.unzigzag(x, 4) for x in results)

    support.check_sharded(
        attention, make_mesh("AA", inner=2, outer=2), {}, **every_argument(32, 4, 1)
    )


def test_two_axes_that_vmap_binds():
    call = inputs(32, N=2, H=16) | {"is_causal": True}
    shards = {name: call[name].reshape(2, 2, 2, 8, -1, 16) for name in ("query", "key", "value")}

    def attend(own):
        return context_parallel_attention(**own, is_causal=True, axis_name=("outer", "inner"))

    out = harness.jit(jax.vmap(jax.vmap(attend, 1, 1, "inner"), 1, 1, "outer"))(shards)
    harness.assert_accurate({"out": out.reshape(2, 32, 2, 16)}, **call)


def test_wide_segment_ids_agree_across_shards():
    call, ids = inputs(32, H=16), documents(2, 32)
    with jax.enable_x64():
        attention = in_shard_map(4, strategy="all_gather")
        out = harness.jit(attention)(**call, segment_ids=ids.astype(np.int64) << 33)
    harness.assert_accurate({"out": out}, **call, segment_ids=ids)


def test_merging_over_an_axis_and_a_stack():
    call = inputs(3, 32, H=16, dtype=np.float32)
    keys = P(None, "context")

    def over_axis(query, key, value, return_residual):
        def own(*arrays):
            part = jax_sdpa.attention(*arrays, return_residual=True)
            return jax_sdpa.merge(*part, axis_name="context")

        return jax.shard_map(own, in_specs=(P(), keys, keys), out_specs=P())(query, key, value)

    def stacked(query, key, value, return_residual):
        parts = (x.reshape(2, 4, 8, -1, 16) for x in (key, value))
        attend = functools.partial(jax_sdpa.attention, query, return_residual=True)
        return jax_sdpa.merge(*jax.vmap(attend, 1)(*parts))

    for attention in (over_axis, stacked):
        support.check_sharded(attention, make_mesh("A", context=4), {}, **call)
    with pytest.raises(ValueError, match="'context' is not bound"):
        jax_sdpa.merge(call["query"], call["query"][..., 0], axis_name="context")


@pytest.mark.parametrize("strategy", ["all_gather", "all_to_all"])
def test_global_arrays_take_the_scratch_of_a_full_shard_map(strategy):
    mesh, spec = make_mesh("AA", data=2, context=4), P("data", "context")
    attention = functools.partial(
        context_parallel_attention, axis_name="context", strategy=strategy
    )
    x = jax.ShapeDtypeStruct((8, 32768, 4, 64), np.float32, sharding=jax.NamedSharding(mesh, spec))

    def scratch(function):
        gradient = jax.grad(lambda *x: function(*x).sum(), (0, 1, 2))
        with jax.set_mesh(mesh):
            compiled = jax.jit(gradient, out_shardings=spec).lower(x, x, x).compile()
        assert "collective-permute" not in collectives(compiled)
        return compiled.memory_analysis().temp_size_in_bytes

    ours, manual = map(
        scratch, (attention, jax.shard_map(attention, in_specs=spec, out_specs=spec))
    )
    # Earlier versions of XLA:CPU pass over barriers, and so move both passes' arrays at the start.
    assert ours <= (1.05 if jax.__version_info__ >= (0, 12) else 1.7) * manual


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_eight_bit_keys_and_max_logits_in_zigzag_order(strategy):
    query, *cache = inputs(32, H=18, dtype=np.float32).values()
    arrays = query, *(jax_sdpa.quantize(x, jnp.int8) for x in cache)
    options = {"is_causal": True, "local_window_size": 19, "return_max_logits": True}
    by_hand = {"axis_name": "context", "strategy": strategy, "token_order": "zigzag"}
    with jax.set_mesh(make_mesh("A", context=4)):
        shards = jax.tree.map(lambda x: jax_sdpa.zigzag(np.asarray(x), 4), arrays)
        found = harness.jit(lambda *x: context_parallel_attention(*x, **by_hand, **options))(
            *shards
        )
    for x, expected in zip(found, jax_sdpa.attention(*arrays, **options), strict=True):
        np.testing.assert_allclose(jax_sdpa.unzigzag(np.asarray(x), 4), expected, 1e-4, 1e-5)
