"""What `score_mod` and `mask_mod` compile, fall back for, and combine with."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_sdpa
from jax_sdpa import mods
from jax_sdpa.cuda.runtime import device
from tests import emulator
from tests.backends.test_score_mods import assert_close, both_passes
from tests.cuda.calls import Call, dense, programs
from tests.harness import inputs, jit, normal
from tests.sharding import support
from tests.sharding.support import make_mesh

pytestmark = pytest.mark.usefixtures("on_cpu")
POINT = inputs(64, B=4, N=8, K=4, H=16) | {"table": normal((4, 8, 64), np.float32)}
STARTS = np.random.default_rng(0).integers(0, 30, (4, 64))


def attend(attention, point, **options):
    """Every index matters to both functions."""
    table, starts = jnp.asarray(point["table"]), jnp.asarray(STARTS)
    return attention(
        *(point[name] for name in ("query", "key", "value")),
        score_mod=lambda s, b, h, i, j: s + table[b, h, (3 * i + j) % 64],
        mask_mod=lambda b, h, i, j: (j >= starts[b, i] - h) | (i == j),
        **options,
    )


def passes(attention, **options):
    return jit(functools.partial(both_passes, functools.partial(attend, attention, **options)))


def on_one_device(**options):
    return jax.tree.map(np.float32, passes(jax_sdpa.attention, **options)(POINT))


@pytest.mark.parametrize("kinds", ["AA", "EE"])
def test_indices_stay_global_under_sharding(kinds):
    mesh = make_mesh(kinds, data=2, model=4)
    specs = {name: P() if name == "table" else P("data", None, "model") for name in POINT}
    point = jax.device_put(POINT, {name: jax.NamedSharding(mesh, x) for name, x in specs.items()})

    def loss(point):
        return jnp.sum(attend(jax_sdpa.attention, point).astype(np.float32) ** 2)

    expected = jax.tree.map(np.float32, jit(jax.grad(loss))(POINT))
    with jax.set_mesh(mesh):
        compiled = jit(jax.grad(loss)).lower(point).compile()
    assert set(support.collectives(compiled)) <= {"all-reduce"}
    assert_close(compiled(point), expected)


@pytest.mark.emulator
def test_an_exported_sharded_call_holds_its_functions():
    mesh = make_mesh("AA", data=2, model=2)
    specs = {name: P() if name == "table" else P("data", None, "model") for name in POINT}
    point = jax.device_put(POINT, {name: jax.NamedSharding(mesh, x) for name, x in specs.items()})
    function = functools.partial(attend, jax_sdpa.attention, implementation="cuda")
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jax_sdpa_partition_v1")]
    with emulator.activate("sm90"):
        stored = jax.export.export(jax.jit(function), disabled_checks=allowed)(point).serialize()
        out = jax.device_get(jit(jax.export.deserialize(stored).call)(point))
    assert_close(out, on_one_device()["out"])


@pytest.mark.parametrize("order", support.ORDERS)
@pytest.mark.parametrize("strategy", support.STRATEGIES)
@pytest.mark.parametrize("is_causal", [False, True])
def test_positions_are_global_under_context_parallelism(strategy, order, is_causal):
    def attention(*arrays, **options):
        options |= {"axis_name": "context", "strategy": strategy, "token_order": order}
        if order == "contiguous":
            return jax_sdpa.context_parallel_attention(*arrays, **options)
        moved = (jax_sdpa.zigzag(x, 4) for x in arrays)
        return jax_sdpa.unzigzag(jax_sdpa.context_parallel_attention(*moved, **options), 4)

    with jax.set_mesh(make_mesh("A", context=4)):
        found = passes(attention, is_causal=is_causal)(POINT)
    assert_close(found, on_one_device(is_causal=is_causal))


def test_checkpoint():
    function = jax.checkpoint(functools.partial(attend, jax_sdpa.attention))
    assert_close(jit(functools.partial(both_passes, function))(POINT), on_one_device())


def test_new_values_and_new_function_objects_compile_nothing():
    arrays = [POINT[name] for name in ("query", "key", "value")]
    first = jax_sdpa.attention(*arrays, score_mod=mods.alibi(jnp.ones(8)))
    slopes, events = jnp.arange(8.0), []

    def listener(event, duration, **_):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        second = jax_sdpa.attention(*arrays, score_mod=mods.alibi(slopes))
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert not [event for event in events if "backend_compile" in event]
    assert np.any(first != second)


def test_an_operation_that_the_kernels_lack_is_named():
    def sorted_pair(s, b, h, i, j):
        return jax.lax.fori_loop(0, j % 3, lambda _, x: x / 2, s)

    arrays = [POINT[name] for name in ("query", "key", "value")]
    with emulator.activate("sm90"):
        plan = jax_sdpa.explain(*arrays, score_mod=sorted_pair)
        with pytest.raises(ValueError, match=r"score_mod uses .*while"):
            jax_sdpa.attention(*arrays, score_mod=sorted_pair, implementation="cuda")
    assert plan.backend == "xla" and "while" in plan.details["why"]
    expected = jax_sdpa.attention(*arrays, score_mod=lambda s, b, h, i, j: s / 2.0 ** (j % 3))
    assert_close(jax_sdpa.attention(*arrays, score_mod=sorted_pair), np.float32(expected))


def test_a_capture_that_is_not_differentiated_costs_no_kernel():
    call = Call(dense(score_mod=mods.alibi(mods.alibi_slopes(16))))
    launches = [x for y in programs(call.train, call.arrays, device.H100) for x in y.launches]
    assert launches and not [x for x in launches if "capture" in x.kernel.name]


def test_an_offset_beyond_int32_is_refused():
    with pytest.raises(ValueError, match="query_offset must fit q_idx"):
        jax_sdpa.explain(**dense(mask_mod=mods.causal(), query_offset=2**31))
