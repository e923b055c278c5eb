"""What the other processes of test_processes.py run. Each checks its results against the oracle."""

import functools
import pathlib
import sys

import jax
from jax import NamedSharding, P

import jax_sdpa
from tests import emulator, harness
from tests.sharding import support

SPECS = {"query": P("data", None, "model"), "key": P("data")}
ARRAYS, _ = support.split_call(harness.inputs(80))


def place(mesh, specs):
    def put(name, x):
        sharding = NamedSharding(mesh, support.spec_of(name, specs))
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    return {name: put(name, x) for name, x in ARRAYS.items()}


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

    def check(compiled):
        assert set(support.collectives(compiled)) == {"all-reduce"}
        harness.assert_accurate(jax.device_get(compiled(arrays)), **ARRAYS, is_causal=True)

    with emulator.activate("sm90"):
        if path.exists():
            # Before anything is traced, which might prepare what an exported program needs.
            check(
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
        check(function.lower(arrays).compile())
    print(events.count("cache_hits"), events.count("cache_misses"))


def distributed(port, process):
    """Each mesh axis that communicates runs between the two processes."""
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
    ring = functools.partial(jax_sdpa.context_parallel_attention, axis_name="context")
    by_sequence = dict.fromkeys(("query", "key"), P(None, "context"))
    for attention, mesh, specs in (
        (jax_sdpa.attention, support.make_mesh("AA", model=2, data=2), SPECS),
        (ring, support.make_mesh("A", context=4), by_sequence),
    ):
        both = functools.partial(support.both_passes, functools.partial(attention, is_causal=True))
        results = jax.jit(both, out_shardings=NamedSharding(mesh, P()))(place(mesh, specs))
        harness.assert_accurate(jax.device_get(results), **ARRAYS, is_causal=True)
    print(jax.process_count(), jax.device_count())


if __name__ == "__main__":
    {"stored": stored, "distributed": distributed}[sys.argv[1]](*sys.argv[2:])
