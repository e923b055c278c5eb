"""The zigzag order, and what context parallelism refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P

from jax_sdpa import Config, context_parallel_attention, unzigzag, zigzag
from tests.harness import inputs
from tests.sharding.support import make_mesh

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
def test_shard_r_holds_chunks_r_and_its_mirror(to_array):
    tokens = to_array(np.arange(12)[None])
    reordered = zigzag(tokens, 3)
    assert type(reordered) is type(tokens)
    assert reordered.reshape(3, 4).tolist() == [[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]]
    np.testing.assert_array_equal(unzigzag(reordered, 3), tokens)


@pytest.mark.parametrize("axis", [0, 2, -1, -2])
def test_any_axis_can_be_reordered(axis):
    x = np.arange(8**3).reshape(8, 8, 8)
    np.testing.assert_array_equal(zigzag(x, 4, axis), x.take([0, 7, 1, 6, 2, 5, 3, 4], axis))
    np.testing.assert_array_equal(unzigzag(zigzag(x, 2, axis), 2, axis), x)


@pytest.mark.parametrize("kind", "AE")
def test_a_sharded_axis_can_be_reordered(kind):
    mesh = make_mesh(kind, context=4)
    x = np.arange(32).reshape(2, 16)
    sharded = jax.device_put(x, NamedSharding(mesh, P(None, "context")))
    np.testing.assert_array_equal(zigzag(sharded, 4), zigzag(x, 4))
    with jax.set_mesh(mesh):
        np.testing.assert_array_equal(jax.jit(lambda x: unzigzag(x, 4))(sharded), unzigzag(x, 4))


@pytest.mark.parametrize("reorder", [zigzag, unzigzag])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((4,), ValueError, "8 chunks, but axis 1 of x has length 12: pad it to 16"),
        ((0,), ValueError, "num_shards must be at least 1"),
        ((2.0,), TypeError, "num_shards must be a static int"),
        ((2, 2), ValueError, "axis=2 is not an axis of x"),
        ((2, None), TypeError, "axis must be a static int"),
    ],
)
def test_bad_reordering(reorder, arguments, error, message):
    with pytest.raises(error, match=message):
        reorder(np.zeros((2, 12)), *arguments)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"axis_name": "seq"}, ValueError, r"'seq' is not bound.*axes \('context',\)"),
        ({"axis_name": ["context"]}, TypeError, "an axis's name, or a tuple"),
        ({"axis_name": ("context", "context")}, TypeError, "a tuple of different ones"),
        ({"strategy": "star"}, ValueError, "strategy must be one of.*'star'"),
        ({"token_order": "striped"}, ValueError, "token_order must be one of.*'striped'"),
        (inputs(18), ValueError, "query's.*the 4 devices of 'context', got 18: pad it to 20"),
        (inputs(16, 6), ValueError, "key's.*multiple of 4 .*got 6: pad it to 8"),
        (inputs(20) | {"token_order": "zigzag"}, ValueError, "multiple of 8 .*pad it to 24"),
        (
            {"strategy": "ring", "config": Config(batch_invariant=True)},
            ValueError,
            "leave the strat",
        ),
        (inputs(16, N=6) | {"strategy": "all_to_all"}, ValueError, "there are 6: use a multiple"),
        (dict.fromkeys(("query", "key", "value"), np.zeros((4, 8))), ValueError, "have the axes"),
        ({"sinks": np.zeros(3)}, ValueError, "sinks must have shape"),
    ],
)
def test_bad_call(changes, error, message):
    with jax.set_mesh(make_mesh("A", context=4)), pytest.raises(error, match=message):
        context_parallel_attention(**inputs(16) | {"axis_name": "context"} | changes)


def test_no_mesh():
    with pytest.raises(ValueError, match=r"there is no mesh. Call this inside a shard_map"):
        context_parallel_attention(**inputs(16), axis_name="context")


def on_shards(length, **options):
    def attend(shards):
        return context_parallel_attention(**shards, **options, axis_name="i")

    return jax.vmap(attend, axis_name="i")(inputs(length, B=(4, 1)))


def test_odd_zigzag_shard():
    with pytest.raises(ValueError, match=r"multiple of 2 in zigzag order on each of the 4 .*got 5"):
        on_shards(5, token_order="zigzag")


def test_a_bias_on_shards_has_all_keys():
    with pytest.raises(ValueError, match=r"bias .*\[1, 4, 4, 16\]"):
        on_shards(4, bias=np.zeros((4, 4)))


def test_axes_are_bound_together():
    with pytest.raises(ValueError, match=r"only \('i',\) are bound"):
        attend = lambda x: context_parallel_attention(**x, axis_name=("i", "j"))  # noqa: E731
        jax.vmap(attend, axis_name="i")(inputs(4))


def test_empty_sequence():
    assert on_shards(0, is_causal=True).shape == (4, 1, 0, 4, 64)
