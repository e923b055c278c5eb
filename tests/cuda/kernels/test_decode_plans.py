"""Which calls split, into what, and how evenly the device shares out their keys."""

import dataclasses
import pathlib
import re

import jax
import numpy as np
import pytest

from benchmarks import measure, plans, timing
from benchmarks.workloads import Workload
from jax_sdpa import Config
from jax_sdpa.core.cards import Target
from jax_sdpa.core.entry import BadConfig, Unsupported
from jax_sdpa.cuda.runtime import device
from jax_sdpa.cuda.runtime.program import Buffer, Program
from tests import emulator
from tests.cuda.jobs import forward_program, job_for, job_of, plans_of, shapes, stand_in

CARDS = [device.H100, Target("A100", (8, 0), 108, 166912), Target("L4", (8, 9), 58, 101376)]
LLAMA = {"N": 32, "K": 8, "H": 128}
on_each_card = pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)


def main_launch(job, tiling):
    return forward_program(job, tiling).launches[-1]


@on_each_card
@pytest.mark.parametrize(
    ("call", "splits"),
    [
        (shapes(1, 8192, B=1, **LLAMA), True),
        (shapes(16, 8192, B=64, **LLAMA), True),
        (shapes(128, 32768, B=1, N=4, K=4), True),
        (shapes(128, 32768, B=1, N=4, K=4) | {"local_window_size": 64}, False),
        (shapes(128, 32768, B=1, N=4, K=4) | {"config": Config(num_splits=1)}, False),
        (shapes(128, 128, B=1), False),
        (shapes(4096, 4096, **LLAMA), False),
        (shapes(4096, 4096, **LLAMA) | {"config": Config(num_splits=3)}, True),
    ],
)
def test_few_queries_and_few_tiles_split_their_keys(card, call, splits):
    """On Hopper, the decode kernel is for few rows only."""
    tiling = plans_of(job_of(card, **call))[0].forward
    assert (tiling.kernel == "decode" or tiling.splits > 1) == splits
    stays = card is device.H100 and call["query"].shape[1] > 16
    assert (tiling.kernel == "decode") == (splits and not stays)


@on_each_card
@pytest.mark.parametrize("B", [1, 3, 16, 17, 64, 1000])
@pytest.mark.parametrize("K", [1, 8])
def test_the_default_keeps_the_card_busy(card, B, K):
    job = job_of(card, **shapes(1, 65536, B=B, N=8 * K, K=K, H=128))
    assert main_launch(job, plans_of(job)[0].forward).max_ctas >= 0.75 * card.multiprocessors


@on_each_card
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("H", [8, 96, 256])
@pytest.mark.parametrize(("T", "N", "K"), [(1, 4, 4), (1, 71, 1), (5, 14, 2), (200, 4, 2)])
def test_every_candidate_fits_and_its_config_finds_it_again(card, dtype, H, T, N, K):
    call = shapes(T, 4096, B=3, N=N, K=K, H=H, dtype=dtype)
    job = job_of(card, **call, key_value_seq_lengths=stand_in(3))
    tilings = list(dict.fromkeys(x.forward for x in plans_of(job)))
    assert {x.pack > 1 for x in tilings} == {False, N > K}
    for tiling in tilings:
        assert main_launch(job, tiling).shared_bytes <= card.shared_bytes
        problem = dataclasses.replace(job.problem, config=tiling.as_config(job))
        assert tiling in [x.forward for x in plans_of(dataclasses.replace(job, problem=problem))]


@pytest.mark.parametrize("kernel", ["sm90", "sm80"])
@pytest.mark.parametrize("T", [1, 1000])
@pytest.mark.parametrize("num_splits", [1, 2, 7, 10**9])
def test_any_number_of_splits_is_honoured(kernel, T, num_splits):
    job = job_of(**shapes(T, 300), config=Config(kernel=kernel, num_splits=num_splits))
    assert {x.forward.splits for x in plans_of(job)} == {num_splits}
    assert all(x.forward.splits_alike(job) for x in plans_of(job))


def test_where_no_backward_tile_fits_the_forward_pass_still_has_a_plan():
    job = job_of(dataclasses.replace(device.H100, capability=(8, 0)), **shapes(1, 300, H=512))
    assert plans_of(job)[0].forward.kernel == "decode" and plans_of(job)[0].backward is None


def test_a_pool_whose_rows_overflow_is_refused():
    job = job_of(**shapes(1, 48))
    pages = stand_in(1, 2**27, 24, 2, 64, dtype=job.dtype)
    operands = job.operands._replace(key=pages, value=pages, page_table=stand_in(2, 2))
    with pytest.raises(Unsupported, match="pools of under 2\\^31 tokens"):
        job_for(job.problem, operands, job.target)


def test_more_parts_than_a_launch_takes_are_refused():
    job = job_of(**shapes(2**16, 2**16, B=64), config=Config(num_splits=4000))
    with pytest.raises(BadConfig, match=r"num_splits=4000 cannot be honoured: it makes \d+"):
        main_launch(job, plans_of(job)[0].forward)


def shares(lengths, capacity, **options):
    """The keys and the items of each CTA of an H100, by the kernel's own schedule."""
    call = shapes(1, capacity, B=len(lengths), **LLAMA)
    job = job_of(**call, key_value_seq_lengths=stand_in(len(lengths)), **options)
    launch = main_launch(job, plans_of(job)[0].forward)
    buffers = {
        "key_lengths": Buffer((len(lengths),), np.int32, "0", is_input=True),
        "partials": Buffer((launch.max_ctas, 2), np.int32, "rc", is_output=True),
    }
    source = str(pathlib.Path(__file__).with_name("shares.cu"))
    # An unsplit launch has no partial results, whose place the records take.
    names = re.findall(r"Tensor (\w+)", launch.kernel.generated.partition("struct Params")[2])
    tensors = list(launch.tensors)
    tensors[names.index("partials")] = "partials"
    launch = dataclasses.replace(
        launch,
        kernel=dataclasses.replace(launch.kernel, source=source),
        threads=32,
        shared_bytes=0,
        tensors=tuple(x if x in buffers else None for x in tensors),
    )
    recorded = emulator.run(Program(buffers, (launch,)), {"key_lengths": np.int32(lengths)})
    keys, items = recorded["partials"].T
    assert keys.sum() == LLAMA["K"] * sum(lengths)
    return keys, items


@pytest.mark.emulator
@pytest.mark.parametrize(
    "lengths",
    [[8192, 700, 3100, 120, 5200, 1900, 260, 4096] * 8, [131072] + [1] * 7, [0, 60000, 0]],
    ids=["mixed", "one-long", "two-empty"],
)
def test_a_ragged_batch_is_shared_evenly(lengths):
    keys, _ = shares(lengths, max(lengths))
    assert np.count_nonzero(keys) >= 120
    assert keys.max() <= 1.1 * keys.mean()
    # Whole sequences, which is what num_splits=1 asks for, are far from even.
    assert shares(lengths, max(lengths), config=Config(num_splits=1))[0].max() == max(lengths)


@pytest.mark.emulator
def test_a_mostly_empty_cache_is_cut_by_its_contents():
    keys, items = shares([1000] * 8, 32768)
    np.testing.assert_array_equal(keys, shares([1000] * 8, 2048)[0])
    assert len(keys) >= 128 and keys.max() < 600 and set(items) == {1}


@pytest.mark.emulator
def test_the_benchmark_of_plans_checks_and_ranks_them(monkeypatch):
    sizes = {"batch": 1, "q_len": 1, "kv_len": 300, "heads": 2, "kv_heads": 2, "head_dim": 32}
    workload = Workload.of(name="tiny", group="decode", **sizes)
    monkeypatch.setattr("benchmarks.workloads.ROTATION_BYTES", 0)
    monkeypatch.setattr(plans.run, "require_gpu", lambda: None)
    monkeypatch.setattr(plans.run, "chosen_workloads", lambda *_: [workload])

    def second_is_fastest(calls):
        return {key: timing.Timing(12 - 2 * (key[0] == "1"), {}, []) for key in calls}

    monkeypatch.setattr(timing, "time_calls", second_is_fastest)
    rows, measured = [], measure.measure
    monkeypatch.setattr(measure, "measure", lambda x: rows.extend(measured(x)) or rows)
    if jax.default_backend() != "cpu":
        pytest.skip("the benchmark's threads would compile for the GPU")
    with emulator.activate("sm80"):
        assert plans.main([]) == 0
    ratio, text = plans.report(rows[0])
    assert ratio == 1.2 and "10.0 us, decode 16x" in text
    rows[0]["results"]["1"] = {"failed": "WrongResult"}
    assert "1 of 4 plans failed: WrongResult" in plans.report(rows[0])[1]
