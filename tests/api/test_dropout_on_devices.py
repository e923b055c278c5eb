"""With one key, devices that hold different data drop different elements, and replicas agree."""

import jax
import numpy as np
import pytest
from jax import P

import jax_sdpa
from tests.harness import jit
from tests.sharding.support import make_mesh

pytestmark = pytest.mark.usefixtures("on_cpu")
KEY = np.uint32([0, 1])
ZEROS = np.zeros((2, 8, 2, 8), np.float32)


def weights(query, key=KEY):
    value = np.broadcast_to(np.eye(8, dtype=np.float32)[:, None], query.shape)
    return jax_sdpa.attention(query, 0 * value, value, dropout_rate=0.5, dropout_key=key)


def count_patterns(shards):
    return len({np.asarray(x).tobytes() for x in shards})


@pytest.mark.parametrize(
    ("spec", "check_vma", "patterns"),
    [(P("data", None, "model"), True, 4), (P("data"), True, 2), (P(), True, 1), (P(), False, 1)],
)
def test_shard_map(spec, check_vma, patterns):
    with jax.set_mesh(make_mesh("AA", data=2, model=2)):
        out = jit(jax.shard_map(weights, in_specs=spec, out_specs=spec, check_vma=check_vma))(ZEROS)
    assert count_patterns(x.data for x in out.addressable_shards) == patterns


def test_a_key_that_varies_is_used_as_it_is():
    keys = np.uint32([[0, 1], [0, 2]])
    with jax.set_mesh(make_mesh("A", data=2)):
        run = jax.shard_map(lambda x, k: weights(x, k[0]), in_specs=P("data"), out_specs=P("data"))
        out = jax.device_get(jit(run)(ZEROS, keys))
    np.testing.assert_array_equal(out[1:], weights(ZEROS[1:], keys[1]))


def test_one_axis_with_no_record_of_what_varies():
    assert count_patterns(np.asarray(jax.pmap(weights, devices=jax.devices("cpu")[:2])(ZEROS))) == 2
    with jax.set_mesh(make_mesh("AA", data=2, model=1)):
        run = jax.shard_map(weights, in_specs=P("data"), out_specs=P("data"), check_vma=False)
        assert count_patterns(np.asarray(jit(run)(ZEROS))) == 2
