"""The example and the benchmark."""

import jax
import numpy as np
import pytest

from benchmarks import context_parallel
from examples import many_devices
from jax_sdpa.api.context_parallel import STRATEGIES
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
    out = context_parallel.one_rank(strategy, 4, np.int32(1), *shard.values(), implementation="xla")
    whole = {name: np.concatenate([x[:, :4]] * 4 + [x[:, 4:]] * 4, 1) for name, x in shard.items()}
    for half, offset in ((slice(0, 4), 4), (slice(4, 8), 24)):
        call = whole | {"query": shard["query"][:, half], "is_causal": True, "query_offset": offset}
        harness.assert_accurate({"out": out[:, half]}, **call)


def test_benchmark_has_a_row_for_each_pass_and_strategy():
    shape = context_parallel.Shape(tokens=16, heads=2, kv_heads=1, head_dim=8)
    calls = context_parallel.prepare(shape, [(name, 2) for name in STRATEGIES], True, "xla")
    rows = context_parallel.summarize(context_parallel.measure(calls, 1))
    expected = [(name, strategy, [0, 1]) for name in ("fwd", "train") for strategy in STRATEGIES]
    assert [(x["pass"], x["strategy"], list(x["rank_ms"])) for x in rows] == expected


def test_ratio_and_projection():
    # On the network a shard of 16,384 keys takes 1.678 ms, and one of 2,048 takes 0.2097.
    times = {("fwd", "unsharded", 1, 0): 64.0, ("train", "unsharded", 1, 0): 256.0}
    times |= {("fwd", "ring", 8, 0): 8.0, ("fwd", "ring", 8, 7): 8.8, ("train", "ring", 8, 7): 40.0}
    times |= {("fwd", "ring", 64, 0): 1.28, ("train", "ring", 64, 0): 7.68}
    run = {"device": "H100", "shape": vars(context_parallel.Shape())}
    run["rows"] = context_parallel.summarize(times)
    assert [row["ratio"] for row in run["rows"]] == pytest.approx([1.1, 1.25, 1.28, 1.92])
    assert "| fwd | ring | 8 | 64.0 | 8.0 | 8.8 | 1.10 |" in context_parallel.measured_table(run)
    assert context_parallel.projected_table(run).splitlines()[4:] == [
        "| fwd | 131,072 | 8 | 8.8 | 8.8 | 7.3 |",
        "| fwd | 1,048,576 | 64 | 70.4 | 106.8 | 38.4 |",  # 1.1 + 63 * 1.678
        "| train | 131,072 | 8 | 40.0 | 40.2 | 6.4 |",
        "| train | 1,048,576 | 64 | 320.0 | 429.5 | 38.1 |",  # 106.8 + 3.9 + (63 * 3 + 1) * 1.678
        "| fwd | 131,072 | 64 | 1.3 | 13.2 | 4.8 |",  # 0.02 + 63 * 0.2097
        "| train | 131,072 | 64 | 7.7 | 53.2 | 4.8 |",  # 13.2 + 0.1 + (63 * 3 + 1) * 0.2097
    ]


@pytest.mark.parametrize(
    "arguments", [["--meshes", "ring"], ["--tokens", "100"], ["--rounds", "0"]]
)
def test_bad_benchmark_options(arguments, capsys):
    with pytest.raises(SystemExit):
        context_parallel.main(arguments)
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]
