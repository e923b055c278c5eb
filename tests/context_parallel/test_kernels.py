"""The CUDA kernels, real and emulated, in each strategy and on shards."""

import jax
import numpy as np
import pytest
from jax import P

import jax_sdpa
from tests.harness import assert_identical, inputs, jit, normal
from tests.sharding import programs, support
from tests.sharding.support import ORDERS, STRATEGIES, check_on_one_device


@pytest.mark.backends("gpu")
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("features", ["causal", "window-and-more"])
def test_strategy_with_vmap_for_devices(backend, strategy, order, features):
    call = inputs(1200, B=1, H=128) | {"is_causal": True}
    if features != "causal":
        call["local_window_size"] = (333, 0)
        call["segment_ids"] = support.documents(1, 1200)
        call |= {"logits_soft_cap": 4.0, "sinks": normal((4,), np.float32)}
    check_on_one_device(backend, 4, strategy, order, **call)


@pytest.mark.backends("gpu")
@pytest.mark.parametrize("ranks", [2, 8])
def test_ring_sizes(backend, ranks):
    check_on_one_device(backend, ranks, "ring", "zigzag", **inputs(1024, H=64), is_causal=True)


@pytest.mark.backends("emulated-sm90")
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_strategy_in_the_emulator(backend, strategy):
    check_on_one_device(backend, 2, strategy, "zigzag", **inputs(160, B=1, N=2), is_causal=True)


@pytest.mark.backends("emulated-sm90")
@pytest.mark.parametrize("kinds", ["AA", "EE"])
def test_kernels_on_each_device_of_a_mesh(backend, kinds):
    mesh = support.make_mesh(kinds, data=2, model=2)
    specs = {"query": P("data", None, "model"), "key": P("data")}
    compiled = support.check_sharded(backend.attention, mesh, specs, **inputs(80), is_causal=True)
    assert set(support.collectives(compiled)) == {"all-reduce"}


@pytest.mark.backends("emulated-sm90")
@pytest.mark.parametrize("kind", "AE")
def test_a_sharded_sequence_on_the_kernels(backend, kind):
    specs = dict.fromkeys(("query", "key"), P(None, "seq"))
    call = inputs(160, B=1, N=2, K=2) | {"is_causal": True}
    support.check_sharded(backend.attention, support.make_mesh(kind, seq=4), specs, **call)


@pytest.mark.backends("emulated-sm90")
@pytest.mark.parametrize("is_ragged", [False, True])
def test_sharded_pages_on_the_kernels(backend, is_ragged):
    programs.check_pages(support.make_mesh("A", seq=4), is_ragged, **backend.options())


@pytest.mark.backends("emulated-sm90")
def test_a_sharded_sequence_keeps_its_bits_with_batch_invariance(backend):
    """One head, so that the rows are dealt round, and a window, which must not become a halo."""
    call, config = inputs(160, B=1, N=1, K=1), jax_sdpa.Config(batch_invariant=True)
    attend = jit(lambda x: backend.attention(**x, local_window_size=(9, 0), config=config))
    sharding = jax.NamedSharding(support.make_mesh("A", seq=2), P(None, "seq"))
    assert_identical(attend(jax.device_put(call, sharding)), attend(call))


@pytest.mark.backends("emulated-sm90")
def test_a_bias_whose_key_axis_is_whole_on_the_kernels(backend):
    call = inputs(160, B=1, N=2) | {"bias": normal((160,), np.float32)}
    check_on_one_device(backend, 2, "all_gather", "zigzag", **call)
