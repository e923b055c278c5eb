"""Paths of the Hopper kernels that plans turn on only where they fit."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_sdpa import Config
from jax_sdpa.cuda.runtime import ffi
from tests.harness import check, inputs, normal, poison

# The same tiles on any number of multiprocessors, and dQ split off.
CONFIG = Config(block_q=128, pack_gqa=True, num_splits=1, deterministic=True)


def short_queries(**shape):
    call = inputs(150, 200, **shape)
    lengths = np.int32([150, 37])
    return call | {"query": poison(call["query"], lengths), "query_seq_lengths": lengths}


def with_a_far_row(**shape):
    call = inputs(200, 140, **shape)
    call["query"] = call["query"].copy()
    call["query"][1, 77, 2] *= 512
    return call


# The call, and constants that must be set in one of its kernels together.
CALLS = {
    "staged-rows-end-inside-a-warp": (
        lambda: inputs(139, 203, N=2, K=2, H=72),
        [
            {"kStagesResult": True, "kBackward": False, "kPack": 1},
            {"kStagesResult": True, "kBackward": True},
        ],
    ),
    "staged-token-of-16-heads": (
        lambda: inputs(70, 150, N=16, K=1, H=24, dtype=jnp.float16) | {"is_causal": True},
        [{"kStagesResult": True, "kPack": 16}, {"kStagesDk": True, "kStagesDv": True}],
    ),
    "staged-padding-and-sinks": (
        lambda: short_queries() | {"sinks": normal((4,), np.float32)},
        [{"kStagesResult": True, "kBackward": x} for x in (False, True)],
    ),
    "held-keys-and-values": (
        lambda: inputs(200, 140, H=88) | {"is_causal": True, "query_offset": -30},
        [{"kHeldColumns": 80, "kHeldValueColumns": 80, "kHoldsPickers": True}],
    ),
    "folded-stats-of-a-far-row": (with_a_far_row, [{"kFoldsStats": True}]),
    "folded-stats-small-scale": (
        lambda: (
            inputs(100, 140) | {"scale": 1e-18, "local_window_size": (3, 3), "query_offset": 90}
        ),
        [{"kFoldsStats": True}],
    ),
    "pickers-in-shared-memory": (
        lambda: short_queries(H=192, V=128),
        [{"kFoldsStats": True, "kHoldsPickers": False}],
    ),
    "dv-in-wider-blocks": (
        lambda: inputs(140, 130, N=2, K=1, H=256) | {"scale": np.float32(0.05)},
        [{"kWithDk": False, "kBlockQ": 64}, {"kWithDv": False, "kBlockQ": 48}],
    ),
    "dv-with-lengths": (lambda: short_queries(H=256), [{"kWithDk": False, "kBlockQ": 48}]),
}


@pytest.mark.memcheck
@pytest.mark.backends("sm90", "emulated-sm90")
@pytest.mark.parametrize("name", CALLS)
def test_each_path_is_taken_and_right(backend, name, monkeypatch):
    make_call, wanted = CALLS[name]
    run, launched = ffi.run, []

    def record(program, *arguments):
        launched.extend(set(launch.kernel.constants) for launch in program.launches)
        return run(program, *arguments)

    monkeypatch.setattr(ffi, "run", record)
    check(backend, **make_call(), config=CONFIG)
    for constants in wanted:
        assert any(kernel >= constants.items() for kernel in launched), constants
