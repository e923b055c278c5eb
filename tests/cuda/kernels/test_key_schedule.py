"""The fused backward kernel's tiles clear dQ's sum or take turns at it, and split the last wave."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_sdpa import Config
from jax_sdpa.cuda.kernels.sm90 import key_tilings
from jax_sdpa.cuda.kernels.sm90.key_schedule import KeySchedule
from jax_sdpa.cuda.runtime import device
from tests.cuda.jobs import job_of, plans_of, shapes, stand_in
from tests.harness import check, inputs, jit
from tests.selections import selected

ORDERED = {"config": Config(deterministic=True)}


def schedule_of(call, target=device.H100):
    job = job_of(target, **call)
    return KeySchedule(job, plans_of(job)[0].backward)


# A call, the card's multiprocessors, and the lead and the tail that they must give.
CALLS = {
    "two-batch-axes": (lambda: inputs(520, B=(2, 1), N=4, K=4, H=64, V=40), 3, 1, (1, 3)),
    "tail-across-heads": (lambda: inputs(900, 650, B=1, N=3, K=3, H=128), 11, 2, (7, 3)),
    "group-f16": (lambda: inputs(200, 650, B=2, N=6, K=2, dtype=jnp.float16), 7, 3, (3, 2)),
    "causal-with-empty-tiles": (
        lambda: inputs(600, 1100, B=1, N=3, K=3, H=24) | {"is_causal": True},
        3,
        1,
        (0, 1),
    ),
    "split-by-heads": (lambda: inputs(100, 520, B=1, N=4, K=1), 4, 1, (0, 1)),
    "tail-alone": (lambda: inputs(1000, 100, B=1, N=3, K=3, H=72), 8, None, (3, 2)),
    # Every list repeats its picks, also where a part of a tile's entries begins.
    "lists": (lambda: selected(1700, 256, 1, 5, 128, 128, B=1, N=1, K=1, H=72), 4, None, (2, 2)),
    "short-rows-in-order": (lambda: inputs(330, 400, B=2, N=2, K=1, H=96), 3, None, (0, 1)),
    "in-order": (lambda: inputs(900, 650, B=1, N=3, K=3, H=128) | ORDERED, 5, None, (0, 1)),
    "segments-in-order": (
        # Some tiles between two that a block sees are hidden, and the last queries see nothing.
        lambda: (
            inputs(600, 700, B=1, N=2, K=1)
            | {
                "segment_ids": (
                    np.int32([np.arange(600) // 130]),
                    np.int32([np.arange(700) // 140 % 3]),
                )
            }
        ),
        3,
        None,
        (0, 1),
    ),
    "in-order-and-split": (lambda: inputs(100, 300, B=1, N=4, K=1) | ORDERED, 12, None, (0, 1)),
    "in-order-with-blocks-that-see-nothing": (
        lambda: (
            inputs(600, 1000, B=2, N=2, K=1, H=16)
            | {"local_window_size": (250, 220), "key_value_seq_lengths": np.int32([777, 100])}
            | ORDERED
        ),
        3,
        None,
        (0, 1),
    ),
}


@pytest.mark.memcheck
@pytest.mark.backends("sm90", "emulated-sm90")
@pytest.mark.parametrize("name", CALLS)
def test_gradients_are_right(backend, name, monkeypatch):
    """A GPU runs far more CTAs than were planned for, so there they all wait for each other."""
    make, multiprocessors, lead, tail = CALLS[name]
    small = dataclasses.replace(device.current_target(), multiprocessors=multiprocessors)
    monkeypatch.setattr(device, "current_target", lambda: small)
    call = make()
    schedule = schedule_of(call, small)
    assert schedule.tiling.fused_dq and (schedule.lead, schedule.tail) == (lead, tail)
    assert schedule.orders_dq == ("in-order" in name)
    assert (schedule.tiling.splits > 1) == ("split" in name)
    check(backend, **call)


@pytest.mark.backends("sm90")
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("H", [64, 128])
def test_turns_on_the_whole_card(backend, H, is_causal):
    """A part that came before its turn would be lost, and one out of order would change bits."""
    arrays = jax.device_put(inputs(2048, B=2, N=18, K=18, H=H))

    def query_gradient(**options):
        def of(x):
            out, pull = jax.vjp(lambda x: backend.attention(**x, is_causal=is_causal, **options), x)
            return jnp.float32(pull(out)[0]["query"])

        return jit(of)

    assert schedule_of(arrays | ORDERED, device.current_target()).orders_dq
    ordered = query_gradient(**ORDERED)
    expected = ordered(arrays)
    assert all(jnp.array_equal(ordered(arrays), expected) for _ in range(20))
    assert jnp.allclose(query_gradient()(arrays), expected, 2**-7, 1e-5)


@pytest.mark.backends("sm90")
def test_gradients_are_right_on_the_whole_card(backend):
    call = inputs(1024, B=1, N=18, K=18, H=128)
    assert schedule_of(call, device.current_target()).lead
    check(backend, **call)


@pytest.mark.parametrize(
    ("call", "clears", "splits"),
    [
        (shapes(4608, 4608, B=1, N=24, K=24, H=128), True, True),
        (shapes(4096, 4096, B=1, N=33, K=33), True, False),
        (shapes(4096, 4096, N=16, K=16) | {"is_causal": True}, True, False),
        (shapes(4096, 4096, N=16, K=16) | {"segment_ids": stand_in(2, 4096)}, False, False),
        (shapes(4096, 4096, N=16, K=16) | {"query_seq_lengths": np.int32([9, 9])}, False, False),
        (shapes(4096, 4096, N=16, K=16) | {"config": Config(deterministic=True)}, False, False),
    ],
    ids=["uneven", "whole-rounds", "causal", "segments", "lengths", "deterministic"],
)
def test_which_calls_clear_ahead_and_split_their_tail(call, clears, splits):
    schedule = schedule_of(call)
    assert (bool(schedule.lead), bool(schedule.tail[0])) == (clears, splits)


@pytest.mark.parametrize(
    ("call", "splits", "tail"),
    [
        (shapes(4096, 4096, B=1, N=10, K=10), [1, 2], (56, 2)),
        (shapes(2048, 2048, B=1, N=40, K=10, H=128), [1, 4], (28, 4)),
        (shapes(128, 2048, B=1, N=40, K=10, H=128), [4], (0, 1)),
        (shapes(4096, 4096, B=1, N=3, K=3), [4], (0, 1)),
        (shapes(4096, 4096, B=1, N=10, K=10) | {"query_seq_lengths": np.int32([9])}, [2], (0, 1)),
    ],
    ids=["by-queries", "by-heads", "few-queries", "no-whole-wave", "lengths"],
)
def test_whole_waves_are_not_split_where_the_tail_can_be(call, splits, tail):
    """The plan that splits every tile stays on offer, since autotune may have stored it."""
    offered = key_tilings.tilings(schedule_of(call).job)
    assert [x.splits for x in offered if x.fused_dq and x.block_q == offered[0].block_q] == splits
    assert schedule_of(call).tail == tail
