"""A scale of several numbers, beside the arguments that jax.nn lacks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from tests import oracle
from tests.backends.test_score_mods import assert_close
from tests.harness import inputs, jit, normal
from tests.sharding.support import make_mesh

# A power of two scales the queries exactly, which gives the oracle the same scores.
FOR_EACH_HEAD = np.float32([0.5, 0.125, -0.25, 0.0625])[:, None, None]


def with_scaled_queries(call, scale):
    return call | {"query": (call["query"] * scale.swapaxes(-2, -3)).astype(call["query"].dtype)}


@pytest.mark.backends("xla", "gpu", "emulated-sm90")
def test_one_for_each_head_and_its_gradient(backend):
    call, d_out = inputs(70, H=32), normal((2, 70, 4, 32))

    def both_passes(point):
        out, pull_back = jax.vjp(lambda x: backend.attention(**x, is_causal=True), point)
        return {"out": out} | {f"d_{name}": x for name, x in pull_back(d_out)[0].items()}

    found = jax.device_get(jit(both_passes)(call | {"scale": FOR_EACH_HEAD}))
    scaled = with_scaled_queries(call, FOR_EACH_HEAD)
    exact = oracle.attention(**scaled, scale=1.0, is_causal=True, d_out=d_out)
    exact["d_scale"] = (exact["d_query"] * np.float64(call["query"])).sum((0, 1, 3))[:, None, None]
    exact["d_query"] = exact["d_query"] * FOR_EACH_HEAD[:, 0]
    assert_close(found, {name: exact[name] for name in found})


@pytest.mark.usefixtures("on_cpu")
def test_it_comes_before_the_cap_the_bias_and_the_mod_and_goes_by_row():
    call = inputs(5, 9, B=(2, 3), H=8, dtype=np.float32) | {
        "bias": normal((3, 1, 5, 9), np.float32),
        "logits_soft_cap": 2.0,
        "score_mod": lambda s, b, h, i, j: jnp.sin(s + i),
        "query_offset": np.arange(6, dtype=np.int32).reshape(2, 3),
    }
    scale = normal((2, 1, 4, 5, 1), np.float32)
    found = jax_sdpa.attention(
        **call | {"query_offset": jnp.array(call["query_offset"])}, scale=scale
    )
    expected = jax_sdpa.attention(**with_scaled_queries(call, scale), scale=1.0)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.usefixtures("on_cpu")
def test_a_ragged_paged_call():
    query, pool = normal((6, 4, 8), np.float32), normal((4, 4, 2, 8), np.float32)
    scale = normal((4, 6, 1), np.float32)

    def attend(query, scale):
        cache = pool, pool, [[0, 1], [3, 2]], [7, 5]
        return jax_sdpa.paged_attention(query, *cache, query_starts=[0, 4, 6], scale=scale)

    expected = attend(query * scale.swapaxes(0, 1), 1.0)
    np.testing.assert_allclose(attend(query, scale), expected, atol=1e-5)


@pytest.mark.usefixtures("on_cpu")
def test_context_parallelism_takes_one_that_all_queries_share():
    call = inputs(8, H=8, dtype=np.float32)
    expected = jax_sdpa.attention(**with_scaled_queries(call, FOR_EACH_HEAD), scale=1.0)
    with jax.set_mesh(make_mesh("E", tokens=2)):
        call |= {"axis_name": "tokens"}
        found = jax_sdpa.context_parallel_attention(**call, scale=FOR_EACH_HEAD)
        with pytest.raises(ValueError, match="that all queries share"):
            jax_sdpa.context_parallel_attention(**call, scale=np.ones((8, 1)))
    np.testing.assert_allclose(found, expected, atol=1e-5)
