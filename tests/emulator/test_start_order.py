"""CUDA does not promise that blocks start in the order of their indices."""

import dataclasses

import pytest

from jax_sdpa import Config
from tests import emulator
from tests.harness import Backend, check, inputs
from tests.steps import check_paged, paginate, step

pytestmark = pytest.mark.emulator
LAST_FIRST = -1


@pytest.fixture
def one_multiprocessor(monkeypatch):
    """As when another kernel holds all multiprocessors but one."""
    run = emulator.call

    def call(program, inputs, target, seed):
        launches = [dataclasses.replace(x, ctas_per_multiprocessor=3) for x in program.launches]
        program = dataclasses.replace(program, launches=tuple(launches))
        return run(program, inputs, dataclasses.replace(target, multiprocessors=1), seed)

    monkeypatch.setattr(emulator, "call", call)
    with emulator.activate("sm90", LAST_FIRST):
        yield


@pytest.mark.parametrize(
    "call",
    [
        inputs(1, 600, N=8, K=8) | {"config": Config(num_splits=3)},
        inputs(1, 600, B=1) | {"gradients": False},
        inputs(600, B=4, H=128) | {"is_causal": True, "config": Config(deterministic=True)},
    ],
    ids=["splits-in-many-waves", "splits-in-one-wave", "ordered-adds"],
)
def test_no_block_waits_for_one_that_cannot_start(call):
    with emulator.activate("sm80", LAST_FIRST):
        check(Backend("emulated-sm80"), **call)


@pytest.mark.parametrize(
    "call",
    [
        inputs(300) | {"is_causal": True},
        inputs(100, 520, B=1, N=3, K=3),
        inputs(100, 520, B=1, N=3, K=3) | {"config": Config(deterministic=True)},
    ],
    ids=["opening-the-queue", "clearing-ahead", "taking-turns"],
)
def test_blocks_may_run_one_after_another(call, one_multiprocessor):
    check(Backend("emulated-sm90"), **call)


def test_the_last_block_to_start_merges_a_ragged_step_alone(one_multiprocessor):
    call = step([(40, 3000)], 3072, N=2, K=1)
    check_paged(Backend("emulated-sm90"), call, paginate(call, 64))
