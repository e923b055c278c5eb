"""Each rule of the emulator passes a kernel that keeps it and stops one that breaks it."""

import dataclasses
import re
import struct

import numpy as np
import pytest

from jax_sdpa.cuda.runtime import compiler
from tests import emulator
from tests.emulator import build, programs

pytestmark = pytest.mark.emulator

SOURCE = (programs.KERNELS / "rules.cu").read_text()
CASES = re.findall(r"^CASE\((\w+)\)", SOURCE, re.MULTILINE)
INPUTS = {"in": np.arange(1, 257, dtype=np.float32)}
SEEDS = range(4)

# What a broken case is told. None means that it runs to its end and gives NaN.
MESSAGES = {
    "read_past_end": "out of bounds: reads 4 bytes at offset 1024 of 'in', which has 1024",
    "write_before_start": "out of bounds: writes 4 bytes at offset -4 of 'out'",
    "write_to_input": "writes to 'in', which is only an input",
    "misaligned_vector": "misaligned: reads 16 bytes at offset 8 of 'in'",
    "past_shared_memory": "out of bounds: 4 bytes at offset .* of shared memory",
    "past_register_array": "undefined behaviour",
    "index_overflow": "undefined behaviour",
    "division_by_zero": "undefined behaviour",
    "unwritten_output": None,
    "unwritten_shared": None,
    "unwritten_register": None,
    "read_without_barrier": "race .* no barrier",
    "overwrite_without_barrier": "race .* no barrier",
    "arrive_orders_nothing_for_itself": "race .* no barrier",
    "named_barrier_counts_differ": "on named barrier 1, where others count",
    "named_barrier_short": "threads 0-127 wait on named barrier 3, where 128 of 256 threads",
    "divergent_shuffle": "threads 0-4 wait in a shuffle for lanes 0x00000020",
    "copy_not_awaited": "a read, with no wait after a cp.async's write",
    "mbarrier_not_initialised": "is not initialised|race .* no barrier after a write",
    "load_wrong_parity": "a read, with no wait after a TMA write",
    "load_expects_too_much": "threads 0-255 wait .* 1 of 1 arrivals and 1024 of 1040 bytes",
    "load_expects_too_little": "expects 1008 bytes, but copies bring 1024",
    "load_outlives_block": "nobody has waited for the TMA load",
    "stage_released_early": "race .* TMA write",
    "store_without_fence": "a bulk store's read, with no fence_async_shared after a write",
    "store_source_overwritten": "a write, with no wait after a bulk store's read",
    "store_outlives_block": "exits without having waited for this bulk store",
    "accumulator_read_early": "reads an accumulator of a wgmma that is in flight",
    "accumulator_written_after_fence": "accumulators were written after the last wgmma_fence",
    "operand_registers_overwritten": "overwrites the A registers of a wgmma that is in flight",
    "operand_tile_overwritten": "a write, with no wait after a wgmma's read",
    "operand_tile_without_fence": "a wgmma's read, with no fence_async_shared after a write",
    "narrow_operand_near_the_end": "out of bounds: 2048 bytes at offset 8320 of shared memory",
    "descriptors_differ": "disagree on a wgmma's form or descriptors",
    "too_many_registers": "wait to grow from 128 registers to 240",
    "flag_never_raised": "block 0, threads 0-0 wait for a word of global memory to change",
    "waits_for_a_later_block": "deadlock",
}
BLOCKS = {"flag_never_raised": 3, "waits_for_a_later_block": 150}
RULES = [case for case in CASES if case != "running_order"]


def program_of(case, broken):
    return programs.program(
        "rules",
        INPUTS,
        {"out": ((256,), np.float32), "scratch": ((256,), np.uint32)},
        threads=256,
        scalars=struct.pack("<2i", CASES.index(case), broken),
        shared_bytes=10240,
        blocks=BLOCKS.get(case, 1),
    )


def run(case, broken, seed=0):
    return emulator.run(program_of(case, broken), INPUTS, seed=seed)["out"]


@pytest.mark.parametrize("rule", RULES)
def test_a_kept_rule_passes_on_every_schedule(rule):
    for seed in SEEDS:
        np.testing.assert_array_equal(run(rule, False, seed), INPUTS["in"])


@pytest.mark.parametrize("rule", RULES)
def test_a_broken_rule_shows_on_every_schedule(rule):
    for seed in SEEDS:
        if MESSAGES[rule] is None:
            assert np.isnan(run(rule, True, seed)).all()
        else:
            with pytest.raises(emulator.KernelError, match=MESSAGES[rule]):
                run(rule, True, seed)


def test_a_race_names_both_source_lines():
    with pytest.raises(emulator.KernelError) as raised:
        run("read_without_barrier", True)
    numbers = re.findall(r"at tests/emulator/kernels/rules\.cu:(\d+)", str(raised.value))
    first, second = (SOURCE.splitlines()[int(number) - 1] for number in sorted(numbers, key=int))
    assert "= shared.values[opposite]" in first
    assert "c.shared.values[c.t] =" in second


@pytest.mark.parametrize(
    ("rule", "code"),
    [
        ("past_register_array", "two[1 + c.broken]"),
        ("index_overflow", "0x7fffffff"),
        ("division_by_zero", "/ (1 - c.broken)"),
    ],
)
def test_undefined_behaviour_names_its_source_line(rule, code):
    with pytest.raises(emulator.KernelError) as raised:
        run(rule, True)
    number = re.search(r"at tests/emulator/kernels/rules\.cu:(\d+)", str(raised.value))[1]
    assert code in SOURCE.splitlines()[int(number) - 1]


def test_the_seed_decides_the_schedule():
    first, again, other = (run("running_order", False, seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(np.sort(first), np.arange(256))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scalars": bytes(72)}, "its Params has 296 bytes, but the launch gives 384"),
        ({"shared_bytes": 9216}, "lays out 10240 bytes of shared memory"),
        ({"shared_bytes": 232449}, "the card has 232448"),
        ({"threads": 48}, "whole warps"),
    ],
)
def test_a_launch_must_fit_its_kernel(change, message):
    program = program_of("read_past_end", False)
    launch = dataclasses.replace(program.launches[0], **change)
    with pytest.raises(emulator.KernelError, match=message):
        emulator.run(dataclasses.replace(program, launches=(launch,)), INPUTS)


def test_every_ptx_wrapper_has_a_twin():
    def wrappers(folder):
        texts = (path.read_text() for path in (folder / "ptx").glob("*.h"))
        return set(re.findall(r"DEVICE \S+ (\w+)\(", "".join(texts)))

    private = {"try_wait"}
    assert wrappers(compiler.SOURCE_ROOT) - private == wrappers(build.INCLUDE)
