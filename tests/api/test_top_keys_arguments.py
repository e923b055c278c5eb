"""The forms that `top_keys` and `return_weights` take and refuse, and their memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa import Config, top_keys
from jax_sdpa.cuda.runtime import device
from tests import oracle
from tests.cuda.calls import Call, array, dense, ints, programs, top
from tests.selections import indexer

QUERY, KEY = array(2, 10, 6, 16), array(2, 30, 2, 16)
PAGES = {"page_table": ints(2, 3), "key_value_seq_lengths": ints(2)}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"k": 0}, ValueError, "k must be at least 1"),
        ({"k": 2.0}, TypeError, "k must be a static int"),
        ({"block_size": 0}, ValueError, "block_size must be at least 1"),
        ({"activation": jax.nn.relu}, ValueError, 'None or "relu"'),
        ({"head_weights": array(2, 10, 2)}, ValueError, r"\[B, T, N\] = \[2, 10, 6\]"),
        ({"head_weights": ints(2, 10, 6)}, TypeError, "head_weights"),
        ({"key": array(2, 30, 4, 16)}, ValueError, r"heads \(6\) must be a multiple"),
        ({"scale": np.ones((6, 1, 1))}, ValueError, "a single number as scale"),
        ({"query_starts": ints(3)}, ValueError, "needs a page_table"),
        (PAGES | {"query_offset": 3}, ValueError, "leave out query_offset"),
        ({"page_table": ints(2, 3)}, TypeError, "key_value_seq_lengths"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        top_keys(**{"query": QUERY, "key": KEY, "k": 3} | arguments)


def test_defaults_and_a_call_with_no_batch():
    call = indexer(5, 20, 3, B=1, H=16)
    found = top_keys(call["query"][0], call["key"][0], 3)
    defaults = {"head_weights": np.ones((1, 5, 4)), "activation": None, "scale": 0.25}
    for x, exact in zip(found, oracle.top_keys(**call | defaults), strict=True):
        np.testing.assert_array_equal(x, exact[0], strict=False)


def test_no_keys():
    scores, indices = top_keys(np.ones((1, 2, 1, 8)), np.ones((1, 0, 1, 8)), 3)
    assert scores.shape == (1, 2, 1, 3) and (scores == -np.inf).all() and (indices == -1).all()


def test_derivatives_that_it_lacks():
    def total(query, **options):
        return top_keys(query, jnp.ones(KEY.shape, KEY.dtype), 3, **options)[0].sum()

    pages = {"page_table": [[0], [1]], "key_value_seq_lengths": [20, 30]}
    with pytest.raises(NotImplementedError, match="top_keys with pages"):
        jax.eval_shape(jax.grad(lambda x: total(x, **pages)), QUERY)
    with pytest.raises(NotImplementedError, match="no forward-mode or second"):
        jax.eval_shape(jax.grad(lambda x: jax.grad(total)(x).astype(float).sum()), QUERY)


def test_scratch_at_128k_tokens_is_under_a_gigabyte():
    call = Call(top(dense(128, B=1, T=1 << 17, N=64, K=1, is_causal=True)))
    (program,) = programs(call.forward, call.arrays, device.H100)
    scratch = [x for x in program.buffers.values() if x.is_output and not x.is_input]
    assert 0 < sum(np.prod(x.shape) * x.dtype.itemsize for x in scratch) < 1e9
    on_xla = jax.jit(lambda x: top_keys(**call.arguments | x, implementation="xla"))
    # A CPU widens the queries before it multiplies them.
    narrow = {"query": array(1, 1 << 17, 4, 128, dtype=jnp.float32)}
    narrow["key"] = array(1, 1 << 17, 1, 128, dtype=jnp.float32)
    assert on_xla.lower(narrow).compile().memory_analysis().temp_size_in_bytes < 1e9


def test_forms_of_weights():
    call = {"query": QUERY, "key": KEY, "value": KEY, "config": Config(target="H100")}
    with pytest.raises(ValueError, match="return_weights must be one of"):
        jax_sdpa.explain(**call, return_weights=True)
    with pytest.raises(ValueError, match="needs a selection"):
        jax_sdpa.explain(**call, return_weights="selection")
    assert jax_sdpa.explain(**call, return_weights="keys").details["weights"] == "weights/dense"
    assert "weights" not in jax_sdpa.explain(**call).details
