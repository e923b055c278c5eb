"""The example and the benchmark."""

import jax
import numpy as np
import pytest

from benchmarks import context_parallel
from benchmarks.context_parallel import Case
from examples import many_devices
from tests import harness

pytestmark = pytest.mark.usefixtures("on_cpu")


def test_example_learns_as_one_device_does():
    on_mesh, alone = many_devices.compare(jax.devices("cpu"))
    np.testing.assert_allclose(on_mesh, alone, rtol=1e-5)
    assert on_mesh[-1] < 0.95 * on_mesh[0]


@pytest.mark.parametrize("strategy", ["ring", "all_gather"])
def test_a_timed_rank_does_a_real_ranks_work(strategy):
    """A lone rank meets its own keys every time, as a real one does if all shards are alike."""
    shard = harness.inputs(8, B=1, H=16)
    case = Case("fwd", "causal", strategy, 4)
    out, _ = context_parallel.one_rank(case, "xla", np.int32(1), None, *shard.values(), None)
    whole = {name: np.concatenate([x[:, :4]] * 4 + [x[:, 4:]] * 4, 1) for name, x in shard.items()}
    for half, offset in ((slice(0, 4), 4), (slice(4, 8), 24)):
        call = whole | {"query": shard["query"][:, half], "is_causal": True, "query_offset": offset}
        harness.assert_accurate({"out": out[:, half]}, **call)


def test_benchmark_has_a_row_for_each_pass_and_strategy():
    shape = context_parallel.Shape(tokens=16, heads=2, kv_heads=1, head_dim=8)
    calls = context_parallel.prepare(shape, context_parallel.cases(["default", "ring"], 2), "xla")
    rows = context_parallel.summarize(context_parallel.measure(calls, 1))
    of_a_pass = [("causal", "default", 2), ("causal", "ring", 2), ("documents", "default", 2)]
    assert [(x["mask"], x["strategy"], len(x["rank_ms"])) for x in rows] == 2 * of_a_pass


def test_ratio_and_model():
    sharded = Case("fwd", "causal", "default", 8)
    times = {(Case("fwd", "causal"), 0): 64.0, (sharded, 0): 8.0, (sharded, 7): 8.8}
    run = {"device": "H100", "shape": vars(context_parallel.Shape())}
    run["rows"] = context_parallel.summarize(times)
    assert (
        "| fwd | causal | default | 8 | 64.0 | 8.0 | 8.8 | 1.10 |"
        in context_parallel.measured_table(run)
    )
    # Seven eighths of a shard of 131,072 tokens of 80 heads of 256 bytes, at 450 GB/s.
    first = "| fwd | all_to_all among 8 devices | 8 | 2,349 | 563 | 5 | 7 |"
    assert context_parallel.modelled_table(run).splitlines()[4] == first


@pytest.mark.parametrize(
    "arguments", [["--strategies", "star"], ["--tokens", "100"], ["--rounds", "0"]]
)
def test_bad_benchmark_options(arguments, capsys):
    with pytest.raises(SystemExit):
        context_parallel.main(arguments)
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]
