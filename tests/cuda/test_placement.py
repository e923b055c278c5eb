"""A call gives the same values wherever XLA puts its buffers."""

import functools

import jax
import pytest

import jax_sdpa
from tests.cuda.placement import PROGRAMS
from tests.harness import assert_identical, normal

UNFUSED = {"xla_disable_hlo_passes": "dynamic-slice-fusion-rewriter-v2"}


@pytest.mark.backends("gpu")
@pytest.mark.parametrize("graph_size", [1, 1000], ids=["in-a-graph", "launched"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_slices_change_nothing(backend, name, graph_size):
    function, *shapes = PROGRAMS[name]
    attention = functools.partial(backend.attention, config=jax_sdpa.Config(deterministic=True))
    function = functools.partial(function, attention)
    fused = jax.jit(function, compiler_options={"xla_gpu_graph_min_graph_size": graph_size})
    plain = jax.jit(function, compiler_options=UNFUSED).lower(*shapes).compile()
    assert "%dynamic-slice-fusion" not in plain.as_text()
    for seed in range(3):
        arrays = [normal(x.shape, x.dtype, seed) for x in shapes]
        assert_identical(*jax.device_get([fused(*arrays), plain(*arrays)]))
