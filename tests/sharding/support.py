"""Meshes of CPU devices, and sharded calls that are held to the oracle."""

import collections
import functools
import math
import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

import jax_sdpa
from tests import harness

ROOT = pathlib.Path(__file__).parents[2]
COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
STRATEGIES = ("ring", "all_gather", "all_to_all")
ORDERS = ("contiguous", "zigzag")
KINDS = {"A": AxisType.Auto, "E": AxisType.Explicit}
SEQUENCE_AXIS = {"query": 1, "key": 1, "value": 1, "segment_ids": 1, "d_out": 1, "d_residual": 1}


def make_mesh(kinds, devices=None, **sizes):
    """`kinds` has an A (Auto) or an E (Explicit) for each axis."""
    devices = np.array((devices or jax.devices("cpu"))[: math.prod(sizes.values())])
    types = tuple(KINDS[kind] for kind in kinds)
    return Mesh(devices.reshape(tuple(sizes.values())), tuple(sizes), axis_types=types)


def start_python(*arguments, path=(), **variables):
    """Starts another Python process, on the CPU unless the variables say otherwise."""
    folders = os.pathsep.join(map(str, [*path, ROOT, *sys.path]))
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": folders} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(*processes):
    """What each process printed. All must succeed, and none is left running."""
    try:
        outputs = [process.communicate(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "".join(map("".join, outputs))
    return [printed for printed, _ in outputs]


def collectives(compiled):
    """How often each collective occurs in a compiled program."""
    pattern = rf" ({'|'.join(COLLECTIVES)})(?:-start)?\("
    return collections.Counter(re.findall(pattern, compiled.as_text()))


def documents(batch, length):
    """Runs of unsorted ids, some of which come back later, with ends inside and on shards."""
    runs = np.random.default_rng(length).integers(0, 4, (batch, length // 4))
    return np.sort(runs.reshape(batch, 2, -1)).reshape(batch, -1).repeat(4, 1).astype(np.int32)


def without_tables(T, N, K, S=None):
    """Every argument but a bias and a mask."""
    return harness.inputs(T, S or T, N=N, K=K, H=8, V=16) | {
        "scale": np.float32(0.3),
        "is_causal": True,
        "query_seq_lengths": np.int32([T, T - 11]),
        "key_value_seq_lengths": np.int32([(S or T) - 5, S or T]),
        "logits_soft_cap": 4.0,
        "sinks": harness.normal((N,), np.float32),
        "dropout_rate": 0.25,
        "dropout_key": np.asarray(jax.random.PRNGKey(1)),
    }


def every_argument(T, N, K, S=None):
    tables = {
        "bias": harness.normal((N, T, S or T), np.float32),
        "mask": harness.coin((2, 1, 1, S or T), 0.9),
    }
    return without_tables(T, N, K, S) | tables


def split_call(call):
    """A call's arrays, with random cotangents, and its other arguments."""
    arrays = {name: x for name, x in call.items() if hasattr(x, "dtype")}
    return harness.cotangents(call) | arrays, {k: x for k, x in call.items() if k not in arrays}


def both_passes(attention, arrays):
    """`attention`'s results and gradients, named like the oracle's. `arrays` has the cotangents."""
    arrays = dict(arrays)
    cotangents = arrays.pop("d_out"), arrays.pop("d_residual")
    primals = {name: arrays.pop(name) for name in harness.DIFFERENTIABLE if name in arrays}
    results, pull_back = jax.vjp(lambda x: attention(**x, **arrays, return_residual=True), primals)
    gradients = {f"d_{name}": x for name, x in pull_back(cotangents)[0].items()}
    return {"out": results[0], "residual": results[1], **gradients}


def spec_of(name, specs):
    """Results and cotangents are sharded like the array they belong to; the rest is replicated."""
    name = name.removeprefix("d_")
    if name in ("out", "residual"):
        return jax.P(*spec_of("query", specs)[:3])
    return specs.get("key" if name == "value" else name, jax.P())


def compile_sharded(attention, mesh, specs, arrays):
    """Compiles both passes for arrays, or their shapes, with every input and output pinned."""

    def sharding(name):
        return NamedSharding(mesh, spec_of(name, specs))

    def run(arrays):
        results = both_passes(attention, arrays)
        return {name: pin(x, sharding(name)) for name, x in results.items()}

    def pin(x, wanted):
        return x if mesh.explicit_axes else jax.lax.with_sharding_constraint(x, wanted)

    types = {
        name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(name))
        for name, x in arrays.items()
    }
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        if mesh.devices.flat[0].platform == "cpu":
            return harness.jit(run).lower(types).compile()
        return jax.jit(run).trace(types).lower(lowering_platforms=("cuda",)).compile()


def check_sharded(attention, mesh, specs, **call):
    """Runs both passes on sharded arrays and checks them. Gives the compiled program."""
    arrays, options = split_call(call)
    compiled = compile_sharded(lambda **x: attention(**x, **options), mesh, specs, arrays)
    results = compiled(jax.device_put(arrays, compiled.input_shardings[0][0]))
    harness.assert_accurate(jax.device_get(results), **arrays, **options)
    return compiled


def by_sequence(axes="seq", batch=None, heads=None):
    vectors = dict.fromkeys(("query", "key"), P(batch, axes, heads))
    return vectors | {"segment_ids": P(batch, axes)}


def shapes_of(mesh, specs, call):
    def placed(name, x):
        sharding = NamedSharding(mesh, spec_of(name, specs))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return {name: placed(name, x) if hasattr(x, "dtype") else x for name, x in call.items()}


def strategy_of(mesh, specs, call):
    return jax_sdpa.explain(**shapes_of(mesh, specs, call)).details["strategy"]


def both_ways(function, mesh, arrays, specs):
    """The results on the mesh, which must be those of one device, and the compiled program."""
    placed = {name: NamedSharding(mesh, spec_of(name, specs)) for name in arrays}
    sharded = jax.device_put(arrays, placed)
    with jax.set_mesh(mesh):
        compiled = harness.jit(function).lower(sharded).compile()
    found = jax.device_get(compiled(sharded))
    close = functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-5)
    jax.tree.map(close, found, harness.jit(function)(arrays))
    return found, compiled


def in_token_order(attention, ranks, token_order):
    """Gives `attention`, which takes `token_order`, an interface in natural order."""
    if token_order == "contiguous":
        return attention

    def reordered(**call):
        moved = {k: x for k, x in call.items() if k in SEQUENCE_AXIS}
        moved = jax.tree.map(lambda x: jax_sdpa.zigzag(x, ranks), moved)
        results = attention(**call | moved, token_order=token_order)
        return tuple(jax_sdpa.unzigzag(x, ranks) for x in results)

    return reordered


def on_one_device(ranks, **options):
    """Context-parallel attention on global arrays, with `vmap` standing for the devices."""

    def attention(**call):
        shards = {
            name: jnp.reshape(x, (x.shape[0], ranks, -1, *x.shape[2:]))
            for name, x in call.items()
            if name in SEQUENCE_AXIS
        }

        def on_rank(own):
            return jax_sdpa.context_parallel_attention(**call | own, **options, axis_name="ranks")

        results = jax.vmap(on_rank, 1, 1, axis_name="ranks")(shards)
        return tuple(jax.lax.collapse(x, 1, 3) for x in results)

    return attention


def check_on_one_device(backend, ranks, strategy, order, **call):
    attention = on_one_device(ranks, strategy=strategy, **backend.options())
    cotangents = harness.cotangents(call)
    run = harness.compile_call(in_token_order(attention, ranks, order), call)
    harness.assert_accurate(run(call, **cotangents), **call, **cotangents)
