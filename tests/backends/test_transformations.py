"""JAX's transformations on every back end. Each must give what the oracle gives in a loop."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import jax_sdpa
from tests.harness import (
    arrays_of,
    assert_accurate,
    check,
    coin,
    cotangents,
    inputs,
    jit,
    normal,
    with_gradients,
)

# Every family reads its strides through the same code, so one is emulated.
pytestmark = pytest.mark.backends("xla", "gpu", "emulated-sm90")
quick = pytest.mark.quick
VECTORS = ("query", "key", "value")
T, S = 19, 33


def stack(trees, axis=0):
    return jax.tree.map(lambda *xs: jnp.stack(xs, axis), *trees)


def check_mapped(backend, call, variants, axis=0):
    """Maps the call and its VJP over the arguments in `variants`. Cotangents are not mapped."""
    given, run = cotangents(call), with_gradients(backend.attention, call)
    mapped = jax.vmap(lambda shared, own: run(shared | own, **given), in_axes=(None, axis))
    results = jax.device_get(jit(mapped)(arrays_of(call), stack(variants, axis)))
    for index, variant in enumerate(variants):
        own = {name: x[index] for name, x in results.items()}
        assert_accurate(own, **call | variant, **given)


@pytest.mark.parametrize(
    "names",
    [names for size in (1, 2, 3) for names in itertools.combinations(VECTORS, size)],
    ids="+".join,
)
def test_vmap_over_each_subset_of_vectors(backend, names):
    variants = [{name: inputs(T, S, seed=seed)[name] for name in names} for seed in (1, 2, 3)]
    check_mapped(backend, inputs(T, S), variants, axis=len(names) - 1)


def other_operands(seed):
    generator = np.random.default_rng(seed)
    return {
        "bias": normal((1, 6, T, S), np.float32, seed),
        "mask": coin((2, 1, T, S), 0.8, seed),
        "scale": np.float32(generator.uniform(0.1, 0.2)),
        "query_offset": generator.integers(5, 15, 2, np.int32),
        "query_seq_lengths": generator.integers(10, T, 2, np.int32),
        "key_value_seq_lengths": generator.integers(15, S, 2, np.int32),
        "segment_ids": tuple(generator.integers(0, 2, (2, size), np.int32) for size in (T, S)),
        "sinks": normal((6,), np.float32, seed),
        "dropout_key": jax.random.key(seed),
    }


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(("bias", "query_offset", "sinks"), marks=quick),
        ("mask", "scale", "key_value_seq_lengths"),
        ("query_seq_lengths", "segment_ids", "dropout_key"),
    ],
    ids="+".join,
)
def test_vmap_over_the_other_operands(backend, names):
    call = inputs(T, S, N=6) | other_operands(0) | {"residual_layout": "NBT", "is_causal": True}
    call |= {"local_window_size": (90, 3), "logits_soft_cap": 5.0, "dropout_rate": 0.2}
    variants = [{name: other_operands(seed)[name] for name in names} for seed in (1, 2, 3)]
    check_mapped(backend, call, variants)


def test_nested_vmap_over_different_operands(backend):
    call = inputs(T, S, B=())
    queries = [inputs(T, S, B=(), seed=seed)["query"] for seed in (1, 2)]
    keys = [inputs(T, S, B=(), seed=seed)["key"] for seed in (3, 4, 5)]
    given, run = cotangents(call), with_gradients(backend.attention, call)
    inner = jax.vmap(
        lambda query, key: run(call | {"query": query, "key": key}, **given), (None, 2)
    )
    results = jax.device_get(jit(jax.vmap(inner, (3, None)))(stack(queries, 3), stack(keys, 2)))
    for (i, query), (j, key) in itertools.product(enumerate(queries), enumerate(keys)):
        own = {name: x[i, j] for name, x in results.items()}
        assert_accurate(own, **call | {"query": query, "key": key}, **given)


@pytest.mark.parametrize("shared_bias", [False, True], ids=["own-bias", "shared-bias"])
def test_vjp_of_vmap(backend, shared_bias):
    def each_example(query, key, value, bias, **rest):
        attend = functools.partial(backend.attention, **rest)
        return jax.vmap(attend, (0, 0, 0, None if shared_bias else 0))(query, key, value, bias)

    bias = normal((4, T, S) if shared_bias else (3, 4, T, S), np.float32)
    check(backend, attention=each_example, **inputs(T, S, B=3), bias=bias, mask=coin((T, S)))


@pytest.mark.parametrize("mapped", ["query", "residual_out"])
def test_vmap_with_residual_out(backend, mapped):
    call = inputs(T, S) | {"residual_out": normal((5, 2, T), np.float32)}
    variants = [call[mapped], 2 * call[mapped]]

    def attend(x):
        options = {"residual_layout": "NBT", "residual_start": (1, 0, 0), "return_residual": True}
        return backend.attention(**call | {mapped: x}, **options)

    outs, buffers = jax.device_get(jit(jax.vmap(attend))(stack(variants)))
    for variant, out, buffer in zip(variants, outs, buffers, strict=True):
        own = call | {mapped: variant}
        np.testing.assert_array_equal(buffer[0], own.pop("residual_out")[0])
        assert_accurate({"out": out, "residual": buffer[1:].transpose(1, 2, 0)}, **own)


@quick
def test_jacrev(backend):
    """The cotangents are mapped, and nothing else is."""
    call = inputs(3, S, B=1, N=2, K=1)

    def attend(vectors):
        out, residual = backend.attention(**vectors, return_residual=True)
        return (out[..., 0] + residual).ravel()

    jacobian = jax.device_get(jit(jax.jacrev(attend))(call))
    for row, d_residual in enumerate(np.eye(6, dtype=np.float32).reshape(6, 1, 3, 2)):
        d_out = d_residual[..., None] * np.eye(64)[0]
        gradients = {f"d_{name}": x[row] for name, x in jacobian.items()}
        assert_accurate(gradients, **call, d_out=d_out, d_residual=d_residual)


def test_gradient_of_the_residual_alone(backend):
    call = inputs(T, S)

    def total(vectors):
        return backend.attention(**vectors, return_residual=True)[1].sum()

    gradients = {f"d_{name}": x for name, x in jit(jax.grad(total))(call).items()}
    d_out, d_residual = np.zeros((2, T, 4, 64)), np.ones((2, T, 4))
    assert_accurate(gradients, **call, d_out=d_out, d_residual=d_residual)


def test_eager(backend):
    call = inputs(T, S) | {"is_causal": True}
    given = cotangents(call)
    results = with_gradients(backend.attention, call)(arrays_of(call), **given)
    assert_accurate(results, **call, **given)


def mesh_devices(backend):
    return jax.local_devices(backend="cuda" if backend.kind == "gpu" else "cpu")[:2]


def scanned(attend, backend):
    return lambda *vectors: jax.lax.map(lambda example: attend(*example), vectors)


def rematerialised(attend, backend):
    return jax.checkpoint(attend)


def saving_names(attend, backend):
    policy = jax.checkpoint_policies.save_only_these_names(*jax_sdpa.CHECKPOINT_NAMES)
    return jax.checkpoint(attend, policy=policy)


def in_a_branch(attend, backend):
    def branch(query, key, value):
        def swapped(query, key, value):
            return attend(query, value, key)

        return jax.lax.cond(jnp.isfinite(query).all(), attend, swapped, query, key, value)

    return branch


def shard_mapped(attend, backend):
    mesh, spec = Mesh(mesh_devices(backend), ("batch",)), PartitionSpec("batch")
    return jax.shard_map(attend, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=True)


@quick
@pytest.mark.parametrize(
    "transform", [scanned, rematerialised, saving_names, in_a_branch, shard_mapped]
)
def test_transformation(backend, transform):
    def transformed(query, key, value, **rest):
        return transform(functools.partial(backend.attention, **rest), backend)(query, key, value)

    check(backend, attention=transformed, **inputs(T, S), is_causal=True)


@quick
def test_shard_map_sums_the_gradient_of_a_replicated_bias(backend):
    def sharded(query, key, value, bias, **rest):
        return jax.shard_map(
            functools.partial(backend.attention, **rest),
            mesh=Mesh(mesh_devices(backend), ("batch",)),
            in_specs=(*[PartitionSpec("batch")] * 3, PartitionSpec()),
            out_specs=PartitionSpec("batch"),
        )(query, key, value, bias)

    check(backend, attention=sharded, **inputs(T, S), bias=normal((4, T, S), np.float32))


def test_pmap(backend):
    devices = mesh_devices(backend)
    call = inputs(T, S, B=len(devices))
    given, run = cotangents(call), with_gradients(backend.attention, inputs(T, S, B=()))
    assert_accurate(jax.pmap(run, devices=devices)(call, *given.values()), **call, **given)


def test_merging_parts_gives_the_whole(backend):
    """The first rows see nothing of the second part, and the very first nothing of either."""

    def in_parts(query, key, value, query_offset, **rest):
        parts = [
            backend.attention(
                query, key[:, part], value[:, part], query_offset=query_offset - part.start, **rest
            )
            for part in (slice(0, 8), slice(8, S))
        ]
        return jax_sdpa.merge(*zip(*parts, strict=True))

    check(backend, attention=in_parts, **inputs(T, S), is_causal=True, query_offset=-2)
