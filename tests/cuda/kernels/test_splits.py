"""The split kernel where the common suite's small calls do not take it."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

from jax_sdpa import Config
from jax_sdpa.cuda.kernels.decode import tilings
from jax_sdpa.cuda.runtime import device
from tests import emulator
from tests.cuda.jobs import job_of, plans_of
from tests.harness import (
    Backend,
    assert_accurate,
    assert_identical,
    check,
    coin,
    compile_call,
    inputs,
    normal,
)
from tests.steps import cache, paginate, run_paged

memcheck = pytest.mark.memcheck


@pytest.fixture(
    params=[
        pytest.param("sm80", marks=pytest.mark.gpu),
        pytest.param("emulated-sm80", marks=pytest.mark.emulator),
    ]
)
def card(request):
    """The GPU, or an emulated one with 99 KB and enough multiprocessors for many splits."""
    if request.param == "sm80":
        yield Backend(request.param)
        return
    small = dataclasses.replace(emulator.TARGETS["sm80"], multiprocessors=10, shared_bytes=101376)
    with emulator.activate(small):
        yield Backend(request.param)


def check_split(card, *, balanced, **call):
    options = card.options(call.get("config"))
    tiling = plans_of(job_of(device.current_target(), **call | options))[0].forward
    assert (tiling.kernel, tiling.stream_k) == ("decode", balanced)
    return check(card, **call, gradients=False)


@memcheck
def test_ragged_batches_of_every_sort(card):
    """One program serves all the lengths, and each run finds the last one's scratch."""
    call = cache(1, 900, [900] * 5, N=6)
    check_split(card, **call, balanced=True)
    run = compile_call(card.attention, call)
    for lengths in ([900, 1, 0, 17, 450], [0, 0, 900, 0, 0], [0] * 5, [1] * 5, [3, 2, 1, 0, 899]):
        call = cache(1, 900, lengths, N=6)
        assert_accurate(run(call), **call)


@pytest.mark.parametrize("B", [45, 300])
def test_more_sequences_than_lanes_and_than_a_pool(card, B, monkeypatch):
    monkeypatch.setattr(tilings, "_SHORT_TASK_BYTES", 0)  # or the cache would have to be large
    lengths = np.random.default_rng(B).integers(0, 40, B)
    lengths[[7, 40, -1]] = 530, 401, 499
    check_split(card, **cache(1, 530, lengths, N=2, K=1, H=64), balanced=True)


@pytest.mark.parametrize(("T", "num_splits"), [(1, 10**6), (16, 11), (33, 5)])
def test_trees_of_several_levels(card, T, num_splits):
    call = cache(T, 700, [700, 190], N=4, K=1) | {"sinks": normal((4,), np.float32)}
    check_split(card, **call, config=Config(num_splits=num_splits), balanced=False)


def test_packing_splits_and_layouts_together(card):
    call = cache(3, 400, [400, 131], N=6) | {"residual_layout": "BTN"}
    layouts = ["".join(x) for x in itertools.permutations("BTN")]
    if card.kind == "emulated":
        layouts = ["TNB", "NBT"]  # the two that are not their own inverse
    for pack_gqa, num_splits, layout in itertools.product((True, False), (1, 3, None), layouts):
        config = Config(pack_gqa=pack_gqa, num_splits=num_splits)
        check(card, **call | {"residual_layout": layout}, config=config, gradients=False)


@memcheck
@pytest.mark.parametrize(
    ("dtype", "H", "V"), [(np.float32, 256, 256), (np.float16, 72, 40), (np.float32, 24, 136)]
)
def test_dtypes_and_head_dims(card, dtype, H, V):
    call = cache(2, 500, [500, 77], N=3, K=1, H=H, V=V, dtype=dtype)
    check_split(card, **call, balanced=True)


def test_a_group_that_no_tile_holds(card):
    call = cache(2, 300, [300, 99], N=35, K=1)
    check_split(card, **call, config=Config(block_q=16, num_splits=2), balanced=False)


@memcheck
def test_every_feature_on_tiles_of_unequal_length(card):
    check_split(
        card,
        **inputs(100, 1100, B=2, N=2, K=1),
        is_causal=True,
        query_offset=np.int32([1000, -30]),
        query_seq_lengths=np.int32([71, 100]),
        mask=coin((2, 2, 100, 1100)) & (np.arange(1100) // 128 != 3),
        bias=normal((2, 100, 1100), np.float32),
        segment_ids=(np.int32([np.arange(100) % 2] * 2), np.int32([np.arange(1100) // 50 % 3] * 2)),
        scale=np.float32(-0.1),
        sinks=normal((2,), np.float32),
        dropout_rate=0.25,
        dropout_key=jax.random.key(1),
        config=Config(block_q=32),
        balanced=True,
    )


def test_parts_whose_logits_lie_far_apart(card):
    levels = np.float32([-3e38, -1e9, 3000, -np.inf, -200, 3001]).repeat(100)
    bias = np.stack([levels, np.minimum(levels, -1e9), np.full(600, -3e38, np.float32)])[:, None]
    call = inputs(1, 600, B=1, N=3, K=1) | {"bias": bias}
    check_split(card, **call, config=Config(num_splits=6), balanced=False)


@memcheck
@pytest.mark.parametrize(("page_size", "H"), [(16, 64), (80, 128)])
def test_pages_of_a_ragged_batch_give_the_contiguous_bits(card, page_size, H):
    call = cache(2, 1200, [1200, 33, 0, 801], H=H) | {"local_window_size": 700}
    contiguous = check_split(card, **call, balanced=True)
    assert_identical(run_paged(card, paginate(call, page_size), local_window_size=700), contiguous)


def test_every_run_gives_the_same_bits(card, monkeypatch):
    call = cache(1, 2000, [2000, 310, 1100], N=4, K=1)
    results = []
    for seed in range(3):
        monkeypatch.setenv("JAX_SDPA_EMULATOR_SEED", str(seed))
        jax.clear_caches()
        run = compile_call(card.attention, call)
        results += [run(call) for _ in range(50 if card.kind == "gpu" else 1)]
    for other in results[1:]:
        assert_identical(other, results[0])


def test_with_num_splits_a_sequence_ignores_the_others_lengths(card):
    calls = [cache(1, 900, [777, x]) | {"config": Config(num_splits=3)} for x in (900, 5)]
    first, second = map(compile_call(card.attention, calls[0]), calls)
    assert_identical([x[0] for x in first.values()], [x[0] for x in second.values()])
