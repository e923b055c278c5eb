"""A selection and latent values on meshes of CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_sdpa
from jax_sdpa import Selection, attention
from jax_sdpa.context_parallel import plans
from tests import harness
from tests.harness import normal
from tests.selections import lists, selected
from tests.sharding import support
from tests.sharding.support import both_ways, by_sequence, check_sharded, make_mesh

pytestmark = pytest.mark.usefixtures("on_cpu")
CAUSAL = {"is_causal": True}

# The mesh's kind, the devices, the call and the plan that it must get. Shards cut most blocks.
PLANS = {
    "heads": ("A", 4, selected(32, 32, 2, 4, 3, 4, N=8, K=4, H=8), "all_to_all"),
    "latent": ("E", 2, selected(32, 32, 1, 9, N=4, K=1, H=16, value_dim=8), "all_gather"),
    "dealt": ("A", 2, selected(36, 36, 3, 3, 5, 6, N=3, K=1, H=8) | CAUSAL, "in 2 chunks"),
    "halo": (
        "E",
        4,
        selected(48, 48, 1, 6, 5, N=1, K=1, H=8) | {"local_window_size": (7, 2)},
        "halo",
    ),
    "ring": ("A", 4, selected(48, 48, 1, 5, 4, 3, N=1, K=1, H=16, value_dim=8) | CAUSAL, "ring"),
    "stay": ("E", 4, selected(2, 200, 2, 7, 8, N=4, K=2, H=8), "the keys stay"),
}


@pytest.mark.parametrize("name", PLANS)
def test_under_each_plan(name, monkeypatch):
    kind, devices, call, plan = PLANS[name]
    if name == "ring":
        monkeypatch.setattr(plans, "MOST_GATHERED", 0)
    mesh = make_mesh(kind, seq=devices)
    specs = {"key": P(None, "seq")} if name == "stay" else by_sequence()
    assert plan in support.strategy_of(mesh, specs, call)
    check_sharded(attention, mesh, specs, **call)


@pytest.mark.parametrize(("kind", "G"), [("A", 2), ("E", 3), ("E", 12)])
def test_lists_go_with_their_heads(kind, G):
    specs = {"query": P("data", None, "model"), "key": P("data", None, "model")}
    call = selected(9, 40, G, 4, 3, 2, N=12, K=4, H=8)
    compiled = check_sharded(attention, make_mesh(kind * 2, data=2, model=4), specs, **call)
    assert not support.collectives(compiled)


@pytest.mark.parametrize(("strategy", "order"), [("ring", "zigzag"), ("all_gather", "contiguous")])
def test_indices_are_global_where_the_axis_is_bound(strategy, order):
    call = selected(32, 32, 2, 4, 3, N=2, K=2, H=16, value_dim=8) | CAUSAL
    indices = call["selection"].indices
    own = jax_sdpa.zigzag(indices, 2) if order == "zigzag" else indices

    def attend(query, key, selection, value, **options):
        def on_rank(query, key, indices):
            return jax_sdpa.context_parallel_attention(
                *(query, key, None),
                **options,
                selection=Selection(indices, 3),
                strategy=strategy,
                axis_name="ranks",
            )

        shards = [jnp.reshape(x, (2, 2, 16, *x.shape[2:])) for x in (query, key, own)]
        results = jax.vmap(on_rank, 1, 1, axis_name="ranks")(*shards)
        return tuple(jax.lax.collapse(x, 1, 3) for x in results)

    given = harness.cotangents(call)
    run = harness.compile_call(support.in_token_order(attend, 2, order), call)
    harness.assert_accurate(run(call, **given), **call, **given)


def test_sharded_pages_and_sharded_lists():
    arrays = {"query": normal((2, 2, 4, 16), np.float32), "key": normal((8, 16, 2, 16), np.float32)}
    arrays["indices"] = lists(2, 2, 64, 2, 9, 3).indices

    def run(x):
        table, selection = np.int32([[7, 0, 3, 4], [1, 6, 2, 5]]), Selection(x["indices"], 3)
        return jax_sdpa.paged_attention(
            x["query"], x["key"], None, table, [60, 33], value_dim=8, selection=selection
        )

    specs = {"key": P("seq"), "indices": P("seq")}
    out, _ = both_ways(run, make_mesh("A", seq=2), arrays, specs)
    assert out[:, 0].all()


@pytest.mark.backends("emulated-sm90")
def test_on_the_kernels(backend):
    call = selected(64, 64, 2, 3, 8, B=1, N=2, K=2) | CAUSAL
    check_sharded(backend.attention, make_mesh("A", seq=4), by_sequence(), **call)
