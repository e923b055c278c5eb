"""What the other processes of test_processes.py run. Each checks its results against the oracle."""

import functools
import pathlib
import sys

import jax
import numpy as np
from jax import NamedSharding, P

import jax_sdpa
from tests import emulator, harness
from tests.sharding import support

SPECS = {"query": P("data", None, "model"), "key": P("data")}
BY_SEQUENCE = dict.fromkeys(("query", "key"), P(None, "seq"))
ARRAYS, _ = support.split_call(harness.inputs(80))


def place(mesh, specs, arrays=ARRAYS):
    def put(name, x):
        sharding = NamedSharding(mesh, support.spec_of(name, specs))
        return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)

    return {name: put(name, x) for name, x in arrays.items()}


def run_everywhere(function, mesh, specs, arrays):
    """Gives every process the whole results."""
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        compiled = jax.jit(function, out_shardings=NamedSharding(mesh, P()))
        return jax.device_get(compiled(place(mesh, specs, arrays)))


def check(attention, mesh, specs, call, **own_options):
    arrays, options = support.split_call(call)
    both = functools.partial(
        support.both_passes, functools.partial(attention, **options, **own_options)
    )
    harness.assert_accurate(run_everywhere(both, mesh, specs, arrays), **arrays, **options)


def check_pages(mesh, is_ragged, **options):
    """Two queries for each of three sequences, from a pool that is split by pages."""
    pools, query = harness.normal((2, 48, 16, 2, 64)), harness.normal((3, 2, 8, 64))
    table = np.random.default_rng(0).permutation(48).reshape(3, 16).astype(np.int32)
    lengths = np.int32([256, 17, 201])

    def attend(x):
        starts = np.int32([0, 2, 4, 6]) if is_ragged else None
        rows = x["query"].reshape(6, 8, 64) if is_ragged else x["query"]
        pages = x["key"], x["value"], table, lengths
        out = jax_sdpa.paged_attention(rows, *pages, query_starts=starts, **options)
        return out.reshape(query.shape)

    arrays = {"query": query, "key": pools[0], "value": pools[1]}
    out = run_everywhere(attend, mesh, {"key": P("seq")}, arrays)
    key, value = (x[table].reshape(3, 256, 2, 64) for x in pools)
    ends = {"key_value_seq_lengths": lengths, "query_offset": lengths - 2, "is_causal": True}
    harness.assert_accurate({"out": out}, query=query, key=key, value=value, **ends)


def stored(folder):
    """The first run compiles and exports. The second must compile nothing, and runs the export."""
    path = pathlib.Path(folder) / "exported"
    jax.config.update("jax_compilation_cache_dir", f"{folder}/cache")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
    attention = functools.partial(jax_sdpa.attention, is_causal=True, implementation="cuda")
    function = jax.jit(functools.partial(support.both_passes, attention))
    arrays = place(support.make_mesh("AA", data=2, model=2), SPECS)

    def check_compiled(compiled):
        assert set(support.collectives(compiled)) == {"all-reduce"}
        harness.assert_accurate(jax.device_get(compiled(arrays)), **ARRAYS, is_causal=True)

    with emulator.activate("sm90"):
        if path.exists():
            # Before anything is traced, which might prepare what an exported program needs.
            check_compiled(
                jax.jit(jax.export.deserialize(bytearray(path.read_bytes())).call)
                .lower(arrays)
                .compile()
            )
        else:
            allowed = [jax.export.DisabledSafetyCheck.custom_call("jax_sdpa_partition_v1")]
            path.write_bytes(
                jax.export.export(function, disabled_checks=allowed)(arrays).serialize()
            )
        events.clear()
        check_compiled(function.lower(arrays).compile())
    print(events.count("cache_hits"), events.count("cache_misses"))


def distributed(port, process):
    """Each mesh axis that communicates runs between the two processes."""
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
    call = harness.inputs(80) | {"is_causal": True}
    ring = functools.partial(jax_sdpa.context_parallel_attention, axis_name="seq", strategy="ring")
    check(jax_sdpa.attention, support.make_mesh("AA", model=2, data=2), SPECS, call)
    for attention in (ring, jax_sdpa.attention):
        check(attention, support.make_mesh("A", seq=4), BY_SEQUENCE, call)
    print(jax.process_count(), jax.device_count())


def with_nccl(port, process, kind):
    """One of four processes that share a card. It runs every strategy, and sharded decoding."""
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 4, int(process), local_device_ids=[0], coordinator_bind_address=address
    )
    every_strategy(support.make_mesh(kind, jax.devices("cuda"), seq=4), implementation="cuda")
    print(jax.process_count(), jax.device_count())


def every_strategy(mesh, **options):
    plain = harness.inputs(1024, B=1, N=4, K=4) | {"is_causal": True}
    attention = functools.partial(jax_sdpa.attention, **options)
    for strategy in support.STRATEGIES:
        by_hand = functools.partial(jax_sdpa.context_parallel_attention, **options)
        check(by_hand, mesh, BY_SEQUENCE, plain, axis_name="seq", strategy=strategy)
    check(attention, mesh, BY_SEQUENCE, plain)  # trades heads
    check(attention, mesh, BY_SEQUENCE, plain | {"local_window_size": (70, 0)})  # sends a halo
    # Trades heads in pairs, and deals out rows.
    check(attention, mesh, BY_SEQUENCE, support.without_tables(512, 2, 2))
    check(attention, mesh, {"key": P(None, "seq")}, harness.inputs(1, 1024))
    for is_ragged in (False, True):
        check_pages(mesh, is_ragged, **options)


if __name__ == "__main__":
    {"stored": stored, "distributed": distributed, "with_nccl": with_nccl}[sys.argv[1]](
        *sys.argv[2:]
    )
