"""dQ is fused with the other gradients or split from them, whichever the plan prefers.

The common suite gets each form only on the shapes that choose it. Here every call runs both.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_sdpa import Config
from jax_sdpa.cuda.kernels.sm90 import key_tilings
from jax_sdpa.cuda.runtime import device
from tests.cuda.calls import Call, dense, ints, programs
from tests.cuda.jobs import job_of, plans_of
from tests.dispatch.entries import replace_planner
from tests.harness import check, coin, inputs, normal, poison


def padded(**shape):
    call, queries, keys = inputs(300, 290, **shape), [300, 77], [131, 290]
    call["query"] = poison(call["query"], queries)
    call |= {name: poison(call[name], keys) for name in ("key", "value")}
    return call | {"query_seq_lengths": np.int32(queries), "key_value_seq_lengths": np.int32(keys)}


CALLS = {
    "causal-group-of-7": lambda: inputs(330, B=1, N=7, K=1, H=128) | {"is_causal": True},
    "empty-rows-and-window": lambda: (
        inputs(400, 300) | {"local_window_size": (90, 3), "query_offset": -140}
    ),
    "padding-sinks-scale": lambda: (
        padded(H=72, V=40) | {"sinks": normal((4,), np.float32), "scale": np.float32(-0.2)}
    ),
    "staged-bias-f16": lambda: (
        inputs(200, 264, dtype=jnp.float16) | {"bias": normal((1, 4, 200, 264), jnp.float16)}
    ),
    "everything": lambda: (
        padded()
        | {
            "bias": normal((2, 1, 300, 290), np.float32),
            "mask": coin((1, 4, 300, 290), 0.8),
            "segment_ids": tuple(np.tile(np.arange(n) // 140, (2, 1)) for n in (300, 290)),
            "logits_soft_cap": 3.0,
            "dropout_rate": 0.2,
            "dropout_key": jax.random.key(0),
        }
    ),
}


@pytest.mark.memcheck
@pytest.mark.backends("sm90", "emulated-sm90")
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "split"])
@pytest.mark.parametrize("name", CALLS)
def test_each_form_is_right(backend, name, fused, monkeypatch):
    offered = []

    def tilings(job):
        offered[:] = [x for x in key_tilings.tilings(job) if x.fused_dq == fused]
        return offered

    replace_planner(monkeypatch, "sm90/backward", tilings=tilings)
    # Beside three multiprocessors these calls are large, and get the tiles of large calls.
    small = dataclasses.replace(device.current_target(), multiprocessors=3)
    monkeypatch.setattr(device, "current_target", lambda: small)
    check(backend, **CALLS[name]())
    assert offered


@pytest.mark.parametrize(
    ("arguments", "kernels"),
    [
        (dense(128, is_causal=True), ["prepare", "backward", "finish"]),
        (dense(80, B=1, T=256), ["prepare", "backward", "finish"]),
        (dense(80, B=64, T=256), ["prepare", "backward_dq", "backward_dk_dv"]),
        (dense(64, B=64, T=512), ["prepare", "backward"]),
        (dense(64, B=64, T=512, key_value_seq_lengths=ints(64)), ["prepare", "backward", "finish"]),
        (dense(local_window_size=64), ["prepare", "backward"]),
        (dense(128, config=Config(deterministic=True)), ["prepare", "backward"]),
        (
            dense(64, mask_mod=lambda b, h, i, j: i >= j, config=Config(deterministic=True)),
            ["prepare", "backward_dq", "backward_dk_dv"],
        ),
        (dense(192, 128), ["prepare", "backward_dq", "backward_dk_dv"]),
        (dense(256), ["prepare", "backward_dq", "paired_backward"]),
    ],
    ids=[
        *("long", "small", "short", "short-in-order", "padded", "window", "deterministic"),
        *("deterministic-with-a-mask", "wide", "widest"),
    ],
)
def test_default_form(arguments, kernels):
    call = Call(arguments)
    _, backward = programs(call.train, call.arrays, device.H100)
    names = [launch.kernel.name.partition("_bf16")[0] for launch in backward.launches]
    assert [name.removeprefix("jax_sdpa_").removeprefix("sm90_") for name in names] == kernels


@pytest.mark.memcheck
@pytest.mark.backends("sm90", "emulated-sm90")
def test_few_keys_split_the_backward_pass_over_queries(backend):
    call = inputs(3100, 40, B=1, N=1, K=1, H=16) | {"query_seq_lengths": np.int32([2999])}
    assert plans_of(job_of(device.current_target(), **call))[0].backward.splits == 3
    check(backend, **call)
