"""What a release offered keeps working, and what it stored still opens.

Each release has a folder here that its own code wrote, on the oldest JAX. Never write one again.
"""

import dataclasses
import json
import lzma
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa.api.arguments import to_operands
from jax_sdpa.api.validation import check_call
from jax_sdpa.cuda.runtime import device, ffi
from jax_sdpa.dispatch import autotune_cache
from jax_sdpa.primitives import definitions
from jax_sdpa.sharding import placeholder
from tests import emulator, harness, steps
from tests.cuda.calls import lower
from tests.cuda.jobs import chosen_plan, job_of, plans_of, shapes
from tests.released import cases
from tests.sharding import support


def stored(*patterns):
    """Parametrizes `path` by the exported programs of every release that have such a name."""
    paths = [x for pattern in patterns for x in sorted(cases.HERE.glob(f"*/{pattern}.xz"))]
    assert paths, patterns
    return pytest.mark.parametrize("path", paths, ids=lambda x: f"{x.parent.name}-{x.stem}")


def load(path):
    return jax.export.deserialize(bytearray(lzma.decompress(path.read_bytes())))


def case_of(path):
    return path.stem.split("-")[1]


def launch_arguments(name):
    """What a stored launch takes, and the oracle's other arguments."""
    if name == "ragged":
        return cases.PAGED, {}
    arrays, options = support.split_call(cases.LAUNCHES[name])
    if name == "decode":
        arrays = {key: x for key, x in arrays.items() if not key.startswith("d_")}
    return arrays, options


def partition_arguments(name):
    """The same for a stored call on Auto axes, and how each array is sharded."""
    if name == "ragged":
        return cases.PAGED, {}, {x: cases.PAGED_SPECS.get(x, jax.P()) for x in cases.PAGED}
    arrays, options = support.split_call(cases.PARTITIONS[name])
    return arrays, options, {x: support.spec_of(x, cases.SPECS) for x in arrays}


def assert_right(name, results, arrays, options):
    results = jax.device_get(results)
    if name == "ragged":
        harness.assert_accurate(steps.unpack(results, cases.RAGGED), **cases.RAGGED)
    else:
        harness.assert_accurate(results, **arrays, **options)


launches = stored(*(f"launch-{name}" for name in (*cases.LAUNCHES, "ragged")))


@pytest.fixture
def hopper():
    if device.current_target().capability != (9, 0):
        pytest.skip("the stored kernels are for Hopper")


@pytest.mark.quick
@pytest.mark.parametrize("release", cases.RELEASES, ids=lambda folder: folder.name)
def test_released_calls_keep_their_meaning(release):
    now = cases.public_interface()
    for name, then in json.loads((release / "signatures.json").read_text()).items():
        if isinstance(then, str):
            assert now[name] == then
            continue
        for parameter in then:
            changed = [*parameter[:2], cases.NEW_DEFAULTS.get((name, parameter[0]))]
            if changed in now[name]:
                parameter[:] = changed
        positional = [x for x in then if x[1] != "KEYWORD_ONLY"]
        assert now[name][: len(positional)] == positional, name
        assert all(x in now[name] for x in then), name
        required = [x for x in now[name] if "_empty" in x[2] and "VAR" not in x[1]]
        assert all(x in then for x in required), name


@pytest.mark.quick
@launches
def test_stored_launch_lowers(path):
    arrays, _ = launch_arguments(case_of(path))
    assert f"@{ffi.TARGET_NAME}(" in lower(load(path).call, arrays).as_text()


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@launches
def test_stored_launch_runs(path):
    arrays, options = launch_arguments(case_of(path))
    assert_right(case_of(path), load(path).call(arrays), arrays, options)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@stored("launch-overlap")
def test_stored_launch_whose_result_lands_on_its_keys(path):
    x = jnp.asarray(harness.normal((4, 8192, 8, 64)))
    alone = jax_sdpa.attention(x[1][..., ::-1] * 3, x[1], x[1])
    results = jax.jit(load(path).call)(x)
    np.testing.assert_allclose(np.float32(results[1]), np.float32(alone), atol=0.04)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@stored("launch-misaligned")
def test_stored_launch_on_misaligned_arrays(path):
    flat = harness.normal((60000,))
    query, key = (flat[start : start + 200 * 4 * 64].reshape(1, 200, 4, 64) for start in (1, 3))
    out = jax.jit(load(path).call)(flat)
    harness.assert_accurate({"out": out}, query=query, key=key, value=key)


@pytest.mark.emulator
@stored("partition-*")
def test_stored_call_on_auto_axes_runs(path):
    """CPU devices stand in for GPUs too: the kernels are chosen only when XLA compiles."""
    name, exported = case_of(path), dataclasses.replace(load(path), platforms=("cpu",))
    arrays, options, specs = partition_arguments(name)
    mesh = support.make_mesh("AA", data=2, model=2)
    sharded = {x: jax.device_put(arrays[x], jax.NamedSharding(mesh, specs[x])) for x in arrays}
    with emulator.activate("sm90"):
        compiled = harness.jit(exported.call).lower(sharded).compile()
    assert "jax_sdpa_emulator" in compiled.as_text()
    assert_right(name, compiled(sharded), arrays, options)


@pytest.mark.backends("sm90", "emulated-sm90")
@stored(*(f"partition-{name}-cuda" for name in cases.PARTITIONS))
def test_stored_call_for_several_gpus_runs_on_one(path, backend):
    """Each stored pass, on whole arrays, as the partitioner would have a device run its shards."""
    name = case_of(path)
    arrays, options = support.split_call(cases.PARTITIONS[name])
    cotangents = arrays.pop("d_out"), arrays.pop("d_residual")
    module = load(path).mlir_module()
    texts = re.findall(rf'@{placeholder.TARGET_NAME}\(.*backend_config = "(.*?)"', module)
    forward, backward = sorted((x.replace("\\22", '"') for x in texts), key=len)

    def run(text, *tables):
        call = placeholder.Placeholder.from_json(text, iter(jax.tree.leaves(tables)))
        return definitions.run(
            dataclasses.replace(call.problem, implementation="cuda"), call.arguments
        )

    @harness.jit
    def both_passes(arrays):
        call = cases.as_mods(**arrays, **options) if name == "mods" else arrays | options
        operands = to_operands(*check_call(**call))
        results = run(forward, operands)
        gradients = run(backward, operands, results, cotangents)._asdict()
        found = {f"d_{x}": gradients[x] for x in ("query", "key", "value")}
        return found | {"out": results.out, "residual": results.residual}

    given = dict(zip(("d_out", "d_residual"), cotangents, strict=True))
    harness.assert_accurate(jax.device_get(both_passes(arrays)), **arrays, **options, **given)


@pytest.mark.parametrize(
    ("release", "name"), [(x.name, name) for x in cases.RELEASES for name in cases.WINNERS[x.name]]
)
def test_stored_winners_are_still_chosen(release, name, tmp_path, monkeypatch):
    shutil.copy(cases.HERE / release / "autotune.json", tmp_path)
    monkeypatch.setattr(autotune_cache, "path", lambda: tmp_path / "autotune.json")
    with emulator.activate(device.H100):
        details = jax_sdpa.explain(**cases.TUNED[name]).details
    tile, packing, backward_tile = cases.WINNERS[release][name]
    job = job_of(**cases.TUNED[name])
    before = chosen_plan(job)
    # Storing another winner writes the file again, in the present version.
    other = job_of(**shapes(1, 100))
    autotune_cache.store([other], {"forward": plans_of(other)[0].forward})
    assert json.loads(autotune_cache.path().read_text())["version"] == autotune_cache.VERSION
    assert chosen_plan(job) == before
    if name == "sm90-wide" and backward_tile:
        assert autotune_cache.winner(job, "backward", [before.backward]) == 0
    assert name not in ("sm90", "mods") or not before.backward.fused_dq
    assert details["why"] == "autotune chose it"
    assert (details["tile"], details["packing"]) == (tile, packing)
    assert backward_tile in (None, details["backward_tile"])
