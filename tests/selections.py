"""Lists as users' models make them, and as careless ones do."""

import jax.numpy as jnp
import numpy as np

from jax_sdpa import Selection
from tests import oracle
from tests.harness import inputs


def lists(B, T, S, G, picks, block=1, rows=1, seed=0):
    """Unsorted, with repeats, padding and wild entries. List 1 is empty, and none names block 2."""
    rng = np.random.default_rng([seed, T, S, G, picks])
    shape = (*np.atleast_1d(B), -(-T // rows), G, picks)
    indices = rng.integers(0, -(-S // block), shape)
    wild = rng.choice([-1, -(2**31), 2**31 - 1, -(-S // block)], shape)
    indices = np.where((rng.random(shape) < 0.1) | (indices == 2), wild, indices)
    indices[..., 1:2, :, :] = -1
    return Selection(indices.astype(np.int32), block, rows)


def selected(T, S, G, picks, block=1, rows=1, *, B=2, value_dim=None, **shape):
    """A call with such lists."""
    call = inputs(T, S, B=B, **shape) | {"selection": lists(B, T, S, G, picks, block, rows)}
    if value_dim:
        call |= {"value": None, "value_dim": value_dim}
    return call


def with_unnamed_keys(call, filler):
    """The call with `filler` in each key and value that no list of its heads names."""
    *batch, queries, heads, _ = call["query"].shape
    keys, key_heads = call["key"].shape[-3:-1]
    named = oracle.selected(call["selection"], heads, queries, keys)
    named = named.reshape(*batch, key_heads, -1, keys).any(-2).swapaxes(-1, -2)[..., None]
    assert not named.all()
    arrays = {name: call[name] for name in ("key", "value") if call[name] is not None}
    return call | {name: np.where(named, x, filler).astype(x.dtype) for name, x in arrays.items()}


def assert_weights(found, form, is_kept=False, **call):
    """The products are exact, so only the sums and the exponential may round. 0 must be 0."""
    exact = oracle.weights(form, **call)
    assert found.dtype == np.float32 and exact.any()
    # In bfloat16, the soft cap's tanh is good to 11 bits.
    tolerance = 5e-3 if "logits_soft_cap" in call else 2e-4
    # A forward kernel that keeps its weights has rounded each to bfloat16.
    np.testing.assert_allclose(found, exact, rtol=tolerance + 2.0**-8 * is_kept)


def indexer(T, S, k, *, B=2, N=4, G=1, H=64, dtype=jnp.bfloat16):
    """The arguments of `top_keys`, in small integers."""
    rng = np.random.default_rng([T, S, k])
    shapes = {"query": (B, T, N, H), "key": (B, S, G, H)}
    call = {name: rng.integers(-1, 2, shape).astype(dtype) for name, shape in shapes.items()}
    call["head_weights"] = np.float32(rng.integers(-1, 3, (B, T, N)))
    return call | {"k": k, "activation": "relu", "scale": 0.5}
