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
from jax_sdpa.core import primitives
from jax_sdpa.cuda.runtime import device
from jax_sdpa.cuda.tuning import autotune_cache
from jax_sdpa.sharding import placeholder
from tests import emulator, harness
from tests.cuda.jobs import job_of, plans_of, shapes
from tests.released import cases
from tests.sharding import support

pytestmark = pytest.mark.parametrize("release", cases.RELEASES, ids=lambda folder: folder.name)


def load(release, name):
    return jax.export.deserialize(bytearray(lzma.decompress((release / f"{name}.xz").read_bytes())))


@pytest.fixture
def hopper():
    if device.current_target().capability != (9, 0):
        pytest.skip("the stored kernels are for Hopper")


@pytest.mark.quick
def test_released_calls_keep_their_meaning(release):
    now = cases.public_interface()
    for name, then in json.loads((release / "signatures.json").read_text()).items():
        if isinstance(then, str):
            assert now[name] == then
            continue
        positional = [x for x in then if x[1] != "KEYWORD_ONLY"]
        assert now[name][: len(positional)] == positional, name
        assert all(x in now[name] for x in then), name
        required = [x for x in now[name] if "_empty" in x[2] and "VAR" not in x[1]]
        assert all(x in then for x in required), name


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("name", cases.LAUNCHES)
def test_stored_launch_runs(release, name):
    arrays, options = support.split_call(cases.LAUNCHES[name])
    if name == "decode":
        arrays = {key: x for key, x in arrays.items() if not key.startswith("d_")}
    results = load(release, f"launch-{name}").call(arrays)
    harness.assert_accurate(jax.device_get(results), **arrays, **options)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_stored_launch_whose_result_lands_on_its_keys(release):
    x = jnp.asarray(harness.normal((4, 8192, 8, 64)))
    alone = jax_sdpa.attention(x[1][..., ::-1] * 3, x[1], x[1])
    results = jax.jit(load(release, "launch-overlap").call)(x)
    np.testing.assert_allclose(np.float32(results[1]), np.float32(alone), atol=0.04)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_stored_launch_on_misaligned_arrays(release):
    flat = harness.normal((60000,))
    query, key = (flat[start : start + 200 * 4 * 64].reshape(1, 200, 4, 64) for start in (1, 3))
    out = jax.jit(load(release, "launch-misaligned").call)(flat)
    harness.assert_accurate({"out": out}, query=query, key=key, value=key)


@pytest.mark.emulator
@pytest.mark.parametrize("name", cases.PARTITIONS)
def test_stored_call_on_auto_axes_runs(release, name):
    arrays, options = support.split_call(cases.PARTITIONS[name])
    mesh = support.make_mesh("AA", data=2, model=2)
    shardings = {x: jax.NamedSharding(mesh, support.spec_of(x, cases.SPECS)) for x in arrays}
    with emulator.activate("sm90"):
        call = harness.jit(load(release, f"partition-{name}-cpu").call)
        results = call(jax.device_put(arrays, shardings))
    harness.assert_accurate(jax.device_get(results), **arrays, **options)


@pytest.mark.backends("sm90", "emulated-sm90")
@pytest.mark.parametrize("name", cases.PARTITIONS)
def test_stored_call_for_several_gpus_runs_on_one(release, name, backend):
    """Each stored pass, on whole arrays, as the partitioner would have a device run its shards."""
    arrays, options = support.split_call(cases.PARTITIONS[name])
    cotangents = arrays.pop("d_out"), arrays.pop("d_residual")
    module = load(release, f"partition-{name}-cuda").mlir_module()
    texts = re.findall(rf'@{placeholder.TARGET_NAME}\(.*backend_config = "(.*?)"', module)
    forward, backward = sorted((x.replace("\\22", '"') for x in texts), key=len)

    def run(text, *tables):
        call = placeholder.Placeholder.from_json(text, iter(jax.tree.leaves(tables)))
        return primitives.run(
            dataclasses.replace(call.problem, implementation="cuda"), call.arguments
        )

    @harness.jit
    def both_passes(arrays):
        operands = to_operands(*check_call(**arrays, **options))
        results = run(forward, operands)
        gradients = run(backward, operands, results, cotangents)._asdict()
        found = {f"d_{x}": gradients[x] for x in ("query", "key", "value")}
        return found | {"out": results.out, "residual": results.residual}

    given = dict(zip(("d_out", "d_residual"), cotangents, strict=True))
    harness.assert_accurate(jax.device_get(both_passes(arrays)), **arrays, **options, **given)


@pytest.mark.parametrize("name", cases.TUNED)
def test_stored_winners_are_still_chosen(release, name, tmp_path, monkeypatch):
    shutil.copy(release / "autotune.json", tmp_path)
    monkeypatch.setattr(autotune_cache, "path", lambda: tmp_path / "autotune.json")
    with emulator.activate(device.H100):
        details = jax_sdpa.explain(**cases.TUNED[name]).details
    tile, packing, backward_tile = cases.WINNERS[name]
    job = job_of(**cases.TUNED[name])
    before = autotune_cache.choose(job, plans_of(job))
    # Storing another winner writes the file again, in the present version.
    other = job_of(**shapes(1, 100))
    autotune_cache.store([other], {"forward": plans_of(other)[0].forward})
    assert json.loads(autotune_cache.path().read_text())["version"] == autotune_cache.VERSION
    assert autotune_cache.choose(job, plans_of(job)) == before
    assert name != "sm90" or not before.backward.fused_dq
    assert details["why"] == "autotune chose it"
    assert (details["tile"], details["packing"]) == (tile, packing)
    assert backward_tile in (None, details["backward_tile"])
