"""`top_keys` and `return_weights` on meshes of CPU devices, against one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_sdpa
from jax_sdpa import Selection
from tests import harness
from tests.harness import inputs, normal
from tests.selections import assert_weights, indexer, lists, selected
from tests.sharding.support import both_ways, by_sequence, collectives, make_mesh

pytestmark = pytest.mark.usefixtures("on_cpu")
CAUSAL, WINDOW = {"is_causal": True}, {"local_window_size": (7, 2)}
BY_HEADS = {"query": P(None, None, "seq"), "key": P(None, None, "seq")}
CACHE = {"key": P(None, "seq")}

# The mesh's kind, the shardings, and the sizes and options of the call.
SPLITS = {
    "trade": ("A", by_sequence(), (32, 32, 8, 2), CAUSAL),
    "dealt": ("E", by_sequence(), (48, 48, 3, 1), CAUSAL),
    "halo": ("A", by_sequence(), (48, 48, 1, 1), WINDOW),
    "stay": ("E", CACHE, (2, 200, 4, 2), {}),
    "rows": ("A", {"query": P(None, "seq")}, (32, 13, 3, 1), {}),
    "heads": ("E", BY_HEADS, (9, 40, 8, 4), {}),
}


@pytest.mark.parametrize("name", SPLITS)
def test_weights(name):
    kind, specs, (T, S, N, K), options = SPLITS[name]
    arrays = inputs(T, S, N=N, K=K, H=8, dtype=np.float32)
    arrays["indices"] = lists(2, T, S, 1 if name == "heads" else K, 4, 5, 3).indices

    def run(x):
        vectors = (x["query"], x["key"], x["value"])
        picks = {"selection": Selection(x["indices"], 5, 3)}
        forms = {"keys": {}, "all": {}, "selection": picks}
        return [
            jax_sdpa.attention(*vectors, **options, **own, return_weights=form)[1]
            for form, own in forms.items()
        ]

    found, _ = both_ways(run, make_mesh(kind, seq=4), arrays, specs)
    assert all(x.any() for x in found)


@pytest.mark.parametrize(("kind", "form"), [("A", "selection"), ("E", "keys"), ("A", "all")])
def test_weights_of_context_parallel_attention(kind, form):
    call = selected(24, 24, 2, 3, 5, 4, N=4, K=2, H=8) | CAUSAL
    with jax.set_mesh(make_mesh(kind, seq=4)):
        _, found = harness.jit(
            lambda x: jax_sdpa.context_parallel_attention(
                **call | x, axis_name="seq", strategy="ring", return_weights=form
            )
        )(harness.arrays_of(call))
    assert_weights(np.asarray(found), form, **call)


@pytest.mark.parametrize(
    ("kind", "name", "shape"),
    [
        ("A", "sequence", {"T": 32, "S": 32}),
        ("E", "sequence", {"T": 32, "S": 32}),
        ("A", "cache", {"T": 2, "S": 240}),
        ("E", "cache", {"T": 2, "S": 244}),
        ("E", "heads", {"T": 9, "S": 40, "N": 4, "G": 4}),
        ("A", "heads", {"T": 9, "S": 40, "N": 8, "G": 4}),
    ],
)
def test_top_keys_and_their_gradients(kind, name, shape):
    call = indexer(**shape, k=4, H=8, dtype=np.float32) | CAUSAL | {"block_size": 3}
    call["query_offset"] = shape["S"] - shape["T"]
    specs = {"sequence": by_sequence(), "cache": CACHE, "heads": BY_HEADS}[name]
    specs = specs | {"head_weights": specs.get("query", P())}
    arrays = {x: call[x] for x in ("query", "key", "head_weights")}

    def loss(x):
        scores, indices = jax_sdpa.top_keys(**call | x)
        return jnp.where(indices < 0, 0, scores).sum(), (scores, indices)

    _, compiled = both_ways(jax.grad(loss, has_aux=True), make_mesh(kind, seq=4), arrays, specs)
    if shape["S"] == 240:
        assert "f32[2,240,1,8]" not in compiled.as_text(), "the cache was gathered"
    if shape.get("N") == 4:
        assert not collectives(compiled)


@pytest.mark.parametrize("kind", "AE")
def test_sharded_pages(kind):
    """Blocks of 3 straddle pages of 16, and so devices."""
    arrays = indexer(2, 16, 5, B=32, H=16, dtype=np.float32)
    arrays = {
        "query": arrays["query"][:2],
        "key": arrays["key"],
        "value": normal((32, 16, 1, 16), np.float32),
    }
    pages = {"page_table": np.int32([[31, 0, 9, 17], [1, 20, 12, 5]])}
    pages["key_value_seq_lengths"] = np.int32([60, 33])

    def run(x):
        chosen = jax_sdpa.top_keys(x["query"], x["key"], 9, block_size=3, **pages, **CAUSAL)
        options = {"selection": Selection(chosen[1], 3), **pages}
        return chosen, [
            jax_sdpa.paged_attention(
                x["query"], x["key"], x["value"], **options, return_weights=form
            )
            for form in ("selection", "keys")
        ]

    _, compiled = both_ways(run, make_mesh(kind, seq=4), arrays, {"key": P("seq")})
    assert "f32[32,16,1,16]" not in compiled.as_text(), "the pool was gathered"
