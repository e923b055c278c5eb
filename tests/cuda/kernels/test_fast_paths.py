"""Paths of the Hopper kernels that plans turn on only where they fit."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_sdpa import Config
from jax_sdpa.cuda.kernels.config import flat_fields
from jax_sdpa.cuda.kernels.sm90 import key_tilings
from jax_sdpa.cuda.runtime import ffi
from tests.dispatch.entries import replace_planner
from tests.harness import check, inputs, normal, poison

# The same tiles on any number of multiprocessors.
CONFIG = Config(block_q=128, pack_gqa=True, num_splits=1, deterministic=True)


def with_dq_split_off(job):
    return [x for x in key_tilings.tilings(job) if not x.fused_dq and x.splits == 1]


def short_queries(**shape):
    call = inputs(150, 200, **shape)
    lengths = np.int32([150, 37])
    return call | {"query": poison(call["query"], lengths), "query_seq_lengths": lengths}


def with_a_far_row(**shape):
    call = inputs(200, 140, **shape)
    call["query"] = call["query"].copy()
    call["query"][1, 77, 2] *= 512
    return call


# The call, and what must be set together in the configuration of one of its kernels.
CALLS = {
    "staged-rows-end-inside-a-warp": (
        lambda: inputs(139, 203, N=2, K=2, H=72),
        [
            {"stages_result": True, "name": "sm90_forward", "pack": 1},
            {"stages_result": True, "name": "sm90_backward_dq"},
        ],
    ),
    "staged-token-of-16-heads": (
        lambda: inputs(70, 150, N=16, K=1, H=24, dtype=jnp.float16) | {"is_causal": True},
        [{"stages_result": True, "pack": 16}, {"stages_dk": True, "stages_dv": True}],
    ),
    "staged-padding-and-sinks": (
        lambda: short_queries() | {"sinks": normal((4,), np.float32)},
        [{"stages_result": True, "name": f"sm90_{x}"} for x in ("forward", "backward_dq")],
    ),
    "held-keys-and-values": (
        lambda: inputs(200, 140, H=88) | {"is_causal": True, "query_offset": -30},
        [{"held_columns": 80, "held_value_columns": 80, "holds_pickers": True}],
    ),
    "folded-stats-of-a-far-row": (with_a_far_row, [{"folds_stats": True}]),
    "folded-stats-small-scale": (
        lambda: (
            inputs(100, 140) | {"scale": 1e-18, "local_window_size": (3, 3), "query_offset": 90}
        ),
        [{"folds_stats": True}],
    ),
    "pickers-in-shared-memory": (
        lambda: short_queries(H=192, V=128),
        [{"folds_stats": True, "holds_pickers": False}],
    ),
    "paired-with-held-columns": (
        lambda: inputs(140, 130, N=2, K=1, H=256) | {"scale": np.float32(0.05)},
        [{"name": "sm90_paired_backward", "held_value_columns": 128}],
    ),
    "paired-with-lengths": (lambda: short_queries(H=256), [{"name": "sm90_paired_backward"}]),
    "paired-with-a-far-row": (lambda: with_a_far_row(H=256), [{"name": "sm90_paired_backward"}]),
    "paired-with-a-staged-bias": (
        lambda: inputs(100, 136, H=200, V=136) | {"bias": normal((4, 100, 136))},
        [{"name": "sm90_paired_backward", "stages_bias": True}],
    ),
}


@pytest.mark.memcheck
@pytest.mark.backends("sm90", "emulated-sm90")
@pytest.mark.parametrize("name", CALLS)
def test_each_path_is_taken_and_right(backend, name, monkeypatch):
    make_call, wanted = CALLS[name]
    run, launched = ffi.run, []

    def record(program, *arguments):
        for config in (launch.kernel.config for launch in program.launches):
            launched.append({*flat_fields(config), ("name", config.name)})
        return run(program, *arguments)

    monkeypatch.setattr(ffi, "run", record)
    replace_planner(monkeypatch, "sm90/backward", tilings=with_dq_split_off)
    check(backend, **make_call(), config=CONFIG)
    for constants in wanted:
        assert any(kernel >= constants.items() for kernel in launched), constants
