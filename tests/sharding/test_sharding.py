"""`attention` and its gradient on sharded arrays, on eight CPU devices."""

import functools

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import NamedSharding

import jax_sdpa
from jax_sdpa import attention
from jax_sdpa.primitives import lowering
from tests import emulator, harness
from tests.harness import coin, inputs, normal
from tests.sharding import support
from tests.sharding.support import check_sharded, collectives, make_mesh

BOTH = P("data", None, "model")
BY_BATCH_AND_HEADS = {"query": BOTH, "key": BOTH}
KEYS_BY_BATCH = {"query": BOTH, "key": P("data")}
PER_EXAMPLE = ("query_seq_lengths", "key_value_seq_lengths", "query_offset", "segment_ids")
WITH_EVERY_FEATURE = {
    **BY_BATCH_AND_HEADS,
    **dict.fromkeys((*PER_EXAMPLE, "mask"), P("data")),
    "bias": P(None, "model"),
    "sinks": P("model"),
}


pytestmark = pytest.mark.usefixtures("on_cpu")


def every_feature(batch=4, length=80, heads=8, key_heads=4):
    return inputs(length, B=batch, N=heads, K=key_heads, H=16, V=8) | {
        "bias": normal((1, heads, length, length), np.float32),
        "mask": coin((batch, 1, 1, length), 0.9),
        "scale": np.float32(0.3),
        "is_causal": True,
        "query_offset": np.arange(batch, dtype=np.int32),
        "query_seq_lengths": length - np.arange(batch, dtype=np.int32),
        "key_value_seq_lengths": length - 3 * np.arange(batch, dtype=np.int32),
        "segment_ids": coin((batch, length)).astype(np.int32),
        "logits_soft_cap": 4.0,
        "sinks": normal((heads,), np.float32),
        "dropout_rate": 0.25,
        "dropout_key": np.asarray(jax.random.PRNGKey(1)),
    }


def only_sums(compiled):
    return set(collectives(compiled)) <= {"all-reduce"}


@pytest.mark.parametrize("kinds", [pytest.param("AA", marks=pytest.mark.quick), "EE", "EA", "AE"])
def test_every_feature_with_no_gather(kinds):
    mesh = make_mesh(kinds, data=2, model=4)
    assert only_sums(check_sharded(attention, mesh, WITH_EVERY_FEATURE, **every_feature()))


@pytest.mark.parametrize("kinds", ["AA", "EE"])
@pytest.mark.parametrize("specs", [{"query": P(("data", "model"))}, {"query": BOTH}])
def test_plain_calls_need_no_communication(kinds, specs):
    mesh = make_mesh(kinds, data=2, model=4)
    call = inputs(80, B=8, N=8, K=4, H=16)
    specs = {"query": specs["query"], "key": specs["query"]}
    assert not collectives(check_sharded(attention, mesh, specs, **call, is_causal=True))


@pytest.mark.parametrize("kinds", ["AA", "EE"])
@pytest.mark.parametrize(("heads", "key_heads"), [(8, 1), (8, 2), (12, 3)])
def test_fewer_key_heads_than_the_mesh_axis(kinds, heads, key_heads):
    call = inputs(16, N=heads, K=key_heads, H=16) | {"bias": normal((1, 1, 16, 16), np.float32)}
    mesh = make_mesh(kinds, data=2, model=4)
    assert only_sums(check_sharded(attention, mesh, KEYS_BY_BATCH, **call))


@pytest.mark.parametrize("kinds", ["AAA", "EEE"])
def test_keys_split_over_one_of_the_heads_two_axes(kinds):
    mesh = make_mesh(kinds, inner=2, data=2, outer=2)
    specs = {"query": P("data", None, ("outer", "inner")), "key": P("data", None, "outer")}
    assert only_sums(check_sharded(attention, mesh, specs, **inputs(16, N=12, K=6, H=16)))


@pytest.mark.parametrize("kinds", ["AA", "EE"])
@pytest.mark.parametrize(
    "specs",
    [
        pytest.param({"query": P("data", "model"), "key": P("data", "model")}, id="sequence"),
        pytest.param(
            {"query": P(None, None, "data", "model"), "key": P(None, "data", None, "model")},
            id="head-dim",
        ),
        pytest.param(
            {
                "query": BOTH,
                "key": P("model", None, "data"),
                "bias": P(None, None, "data", "model"),
                "sinks": P("data"),
            },
            id="at-odds",
        ),
        pytest.param({"key": BOTH, "mask": P("model")}, id="replicated-queries"),
    ],
)
def test_any_other_sharding_is_still_right(kinds, specs):
    check_sharded(attention, make_mesh(kinds, data=2, model=4), specs, **every_feature(length=16))


def test_xla_path_with_no_partitioner(monkeypatch):
    """As on a TPU, and in an exported program."""
    monkeypatch.setattr(lowering._router, "_registered", frozenset())
    mesh = make_mesh("AA", data=2, model=4)
    compiled = check_sharded(attention, mesh, WITH_EVERY_FEATURE, **every_feature(length=72))
    assert only_sums(compiled)


@pytest.mark.emulator
def test_kernels_with_no_partitioner_warn_and_run_unsplit(monkeypatch):
    monkeypatch.setattr(lowering._router, "_registered", frozenset())
    mesh = make_mesh("AA", data=2, model=2)
    with emulator.activate("sm90"), pytest.warns(RuntimeWarning, match="Use Explicit axes"):
        compiled = check_sharded(attention, mesh, BY_BATCH_AND_HEADS, **inputs(80), is_causal=True)
    assert "all-gather" in collectives(compiled)


def test_exported_xla_path_needs_nothing_from_this_package():
    call = inputs(16, H=16)
    sharded = jax.device_put(call, NamedSharding(make_mesh("A", data=2), P("data")))
    exported = jax.export.export(jax.jit(attention))(**sharded)
    harness.assert_accurate({"out": exported.call(**sharded)}, **call)


def test_without_shardy():
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        mesh = make_mesh("AA", data=2, model=4)
        assert only_sums(check_sharded(attention, mesh, KEYS_BY_BATCH, **inputs(24, H=16)))
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


def test_uneven_sharding():
    mesh = make_mesh("AA", data=2, model=4)

    def unevenly(query, key, value, **options):
        spread = jax.lax.with_sharding_constraint((query, key, value), NamedSharding(mesh, BOTH))
        return attention(*spread, **options)

    check_sharded(unevenly, mesh, {}, **every_feature(batch=3, length=16, heads=6, key_heads=3))


@pytest.mark.parametrize(
    ("kinds", "manual"),
    [
        ("AAA", ("data", "outer", "inner")),
        ("AAA", ("data",)),
        ("EAE", ("data",)),
        ("EEE", ("data",)),
        ("AAA", ("outer",)),
    ],
)
def test_inside_shard_map(kinds, manual):
    # The axes' order makes XLA number a group's devices differently from the mesh.
    mesh = make_mesh(kinds, inner=2, data=2, outer=2)
    specs = {"query": P("data", None, ("outer", "inner")), "key": P("data", None, "outer")}
    call = inputs(16, N=8, K=2, H=16)

    def manual_part(spec):
        groups = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
        return P(*(tuple(name for name in names if name in manual) or None for names in groups))

    def mapped(body, return_residual, **arrays):
        return jax.shard_map(
            lambda own: body(**own, return_residual=True),
            in_specs=({name: manual_part(support.spec_of(name, specs)) for name in arrays},),
            out_specs=manual_part(specs["query"]),
            axis_names=frozenset(manual),
        )(arrays)

    bias = normal((1, 1, 16, 16), np.float32)
    compiled = check_sharded(functools.partial(mapped, attention), mesh, specs, **call, bias=bias)
    if not only_sums(compiled):
        # In some versions of JAX, shard_map itself gathers the Explicit axes that it does not make
        # manual, whatever its body is. Only that is an excuse.
        elementwise = functools.partial(mapped, lambda query, **_: (2 * query, query[..., 0]))
        arrays, _ = support.split_call(call)
        arrays["d_residual"] = arrays["d_out"][..., 0]
        control = support.compile_sharded(elementwise, mesh, specs, arrays)
        assert "E" in kinds and "all-gather" in collectives(control)
        assert set(collectives(compiled)) <= {"all-gather", "all-reduce"}


def test_under_pmap():
    call = inputs(16, B=(4, 2), H=16)
    arrays, _ = support.split_call(call)
    both = functools.partial(support.both_passes, attention)
    harness.assert_accurate(jax.pmap(both, devices=jax.devices("cpu")[:4])(arrays), **arrays)


@pytest.mark.parametrize("kinds", ["AA", "EE"])
def test_vmap_over_a_sharded_axis_with_shared_keys(kinds):
    def mapped(query, key, value, **options):
        return jax.vmap(lambda own: attention(own, key[0], value[0], **options))(query)

    mesh = make_mesh(kinds, data=2, model=4)
    specs = {"query": BOTH, "key": P(None, None, "model")}
    arrays, _ = support.split_call(inputs(16, B=4, K=4, H=16))
    shared = {name: arrays[name][:1] for name in ("key", "value")}
    compiled = support.compile_sharded(mapped, mesh, specs, arrays | shared)
    expected = harness.jit(functools.partial(support.both_passes, mapped))(arrays | shared)
    assert only_sums(compiled)
    for name, x in compiled(arrays | shared).items():
        np.testing.assert_allclose(np.float32(x), np.float32(expected[name]), 2**-6, 2**-6)


@pytest.mark.parametrize("kind", "AE")
def test_gradient_of_a_plain_sum(kind):
    call = inputs(16, B=8, H=16)
    sharded = jax.device_put(call, NamedSharding(make_mesh(kind, data=8), P("data")))
    gradients = harness.jit(jax.grad(lambda x: attention(**x).sum()))(sharded)
    named = {f"d_{name}": x for name, x in jax.device_get(gradients).items()}
    harness.assert_accurate(named, **call, d_out=np.ones_like(call["query"]))


@pytest.mark.parametrize("kinds", ["AA", "EE"])
@pytest.mark.parametrize(("shape", "start"), [((4, 24, 2), (0, 5, 0)), ((8, 16, 4), (3, 0, 1))])
def test_residual_buffer(kinds, shape, start):
    mesh = make_mesh(kinds, data=2, model=4)
    call = inputs(16, K=4, H=16, dtype=np.float32) | {"residual_out": normal(shape, np.float32)}

    def loss(arrays):
        out, buffer = attention(
            **arrays, return_residual=True, residual_layout="NTB", residual_start=start
        )
        return (out**2).sum() + (buffer**2).sum(), buffer

    both = jax.grad(loss, has_aux=True)
    shardings = {name: NamedSharding(mesh, BOTH) for name in call}
    shardings["residual_out"] = NamedSharding(mesh, P("model", None, "data"))
    with jax.set_mesh(mesh):
        results = harness.jit(both)(jax.device_put(call, shardings))
    close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)
    jax.tree.map(close, results, harness.jit(both)(call))


@pytest.mark.parametrize("kinds", ["AA", "EE"])
def test_paged_cache_split_by_heads(kinds):
    mesh = make_mesh(kinds, data=2, model=4)
    query, pages = normal((2, 1, 8, 16)), normal((2, 6, 16, 4, 16))
    arrays = query, *pages, np.int32([[4, 0, 2], [1, 5, 3]]), np.int32([40, 17])
    specs = BOTH, P(None, None, "model"), P(None, None, "model"), P("data"), P("data")
    sharded = jax.device_put(arrays, tuple(NamedSharding(mesh, spec) for spec in specs))
    compiled = harness.jit(jax_sdpa.paged_attention).lower(*sharded).compile()
    assert only_sums(compiled)
    key, value = (x[arrays[3]].reshape(2, 48, 4, 16) for x in pages)
    harness.assert_accurate(
        {"out": compiled(*sharded)},
        query=query,
        key=key,
        value=value,
        key_value_seq_lengths=arrays[4],
    )
