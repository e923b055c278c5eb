"""A bad argument raises while tracing, and the message names it and what was given."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa import Config

pytestmark = pytest.mark.quick


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def ints(*shape):
    return np.zeros(shape, np.int32)


GOOD = {"query": zeros(2, 5, 4, 8), "key": zeros(2, 7, 2, 8), "value": zeros(2, 7, 2, 6)}
HUGE_BATCH = jax.ShapeDtypeStruct((2**16, 2**15, 1, 1, 8), np.float32)
RESIDUAL = {"return_residual": True, "residual_out": zeros(2, 6, 4)}

# The changed arguments, of which the last is at fault; the error; and a part of its message.
BAD = [
    ({"query": None}, TypeError, "array of numbers"),
    ({"query": [[1.0], [1.0, 2.0]]}, TypeError, "must be an array"),
    ({"query": ints(2, 5, 4, 8)}, TypeError, "int32[2, 5, 4, 8]"),
    ({"query": zeros(2, 5, 4, 8, dtype=jnp.float8_e4m3fn)}, TypeError, "float8_e4m3fn"),
    ({"query": zeros(2, 5, 3, 8)}, ValueError, "heads (3) must be a multiple of key's (2)"),
    ({"value": zeros(2, 7, 2, 6, dtype=np.float16)}, TypeError, "dtype float32, got float16"),
    ({"key": zeros(1, 7, 2, 8)}, ValueError, "batch axes"),
    ({"key": zeros(2, 7, 2, 9)}, ValueError, "head dim"),
    ({"key": zeros(2, 7, 0, 8)}, ValueError, "multiple of key's (0)"),
    ({"value": zeros(2, 8, 2, 6)}, ValueError, "float32[2, 8, 2, 6]"),
    ({"value": zeros(2, 7, 4, 6)}, ValueError, "float32[2, 7, 4, 6]"),
    ({"bias": zeros(2, 2, 5, 7)}, ValueError, "[2, 4, 5, 7], got float32[2, 2, 5, 7]"),
    ({"bias": zeros(1, 2, 4, 5, 7)}, ValueError, "broadcast"),
    ({"bias": zeros(7, dtype=np.complex64)}, TypeError, "complex64"),
    ({"mask": zeros(5, 7)}, TypeError, "bool, got float32"),
    ({"mask": zeros(2, 7, dtype=bool)}, ValueError, "broadcast"),
    ({"mask": "causal"}, TypeError, "'causal'"),
    ({"scale": zeros(4)}, ValueError, "One for each head is [N, 1, 1]"),
    ({"scale": np.full((4, 1, 1), 1e39)}, ValueError, "finite in float32"),
    ({"scale": jax.ShapeDtypeStruct((4,), np.float32)}, ValueError, "[2, 4, 5, 7]"),
    ({"scale": float("nan")}, ValueError, "nan"),
    ({"scale": float("inf")}, ValueError, "finite"),
    ({"scale": 1e39}, ValueError, "finite in float32, got 1e+39"),
    ({"scale": -(10**400)}, ValueError, "finite"),
    ({"logits_soft_cap": 1e39}, ValueError, "finite in float32"),
    ({"query": jax.ShapeDtypeStruct((2, 2**30, 4, 8), np.float32)}, ValueError, "at most"),
    (dict.fromkeys(("key", "value", "query"), HUGE_BATCH), ValueError, "2147483647 batch entries"),
    ({"bias": [zeros(4, 5, 7), zeros(5, 7)]}, TypeError, "shapes [4, 5, 7] and [5, 7]"),
    ({"scale": "0.5"}, TypeError, "'0.5'"),
    ({"is_causal": "false"}, TypeError, "bool"),
    ({"is_causal": zeros(5, 7, dtype=bool)}, TypeError, "bool[5, 7]"),
    ({"return_residual": [True]}, TypeError, "bool"),
    ({"query_seq_lengths": ints(3)}, ValueError, "[B] = [2], got int32[3]"),
    ({"query_seq_lengths": ints(2, 1)}, ValueError, "[B] = [2]"),
    ({"key_value_seq_lengths": zeros(2)}, TypeError, "integer"),
    ({"key_value_seq_lengths": zeros(2, 7, dtype=bool)}, TypeError, "integer"),
    ({"local_window_size": (1, 2, 3)}, TypeError, "pair"),
    ({"local_window_size": 2.5}, TypeError, "2.5"),
    ({"local_window_size": (None, 0)}, TypeError, "None"),
    ({"implementation": "triton"}, ValueError, "'triton'"),
    ({"implementation": ["xla"]}, ValueError, "['xla']"),
    ({"query_offset": 1.5}, TypeError, "integer"),
    ({"query_offset": None}, TypeError, "None"),
    ({"query_offset": ints(2, 5)}, ValueError, "int32[2, 5]"),
    ({"segment_ids": ints(2, 5)}, ValueError, "pair"),
    ({"segment_ids": (ints(2, 5), ints(2, 5))}, ValueError, "[B, S] = [2, 7]"),
    ({"segment_ids": (zeros(2, 5), ints(2, 7))}, TypeError, "integer"),
    ({"segment_ids": (ints(2, 5), None)}, TypeError, "None"),
    ({"logits_soft_cap": 0}, ValueError, "positive"),
    ({"logits_soft_cap": -30.0}, ValueError, "-30"),
    ({"sinks": zeros(2)}, ValueError, "[N] = [4]"),
    ({"sinks": ints(4)}, TypeError, "int32"),
    ({"dropout_rate": 0.1}, ValueError, "needs a dropout_key"),
    ({"dropout_rate": 1}, ValueError, "below 1"),
    ({"dropout_rate": -0.1}, ValueError, "-0.1"),
    ({"dropout_rate": 0.1, "dropout_key": 0}, TypeError, "jax.random"),
    ({"dropout_rate": 0.1, "dropout_key": zeros(3, 2, dtype=np.uint32)}, TypeError, "single key"),
    ({"residual_layout": "BTT"}, ValueError, "'BTT'"),
    ({"residual_layout": "btn"}, ValueError, "'BTN'"),
    ({"residual_out": zeros(2, 5, 4)}, ValueError, "return_residual=True"),
    ({"residual_start": (0, 0, 0)}, ValueError, "needs a residual_out"),
    (RESIDUAL | {"residual_out": zeros(2, 4, 5)}, ValueError, "[2, 5, 4] or larger"),
    (RESIDUAL | {"residual_out": zeros(10, 4)}, ValueError, "float32[10, 4]"),
    (RESIDUAL | {"residual_out": zeros(2, 5, 4, dtype=np.float16)}, TypeError, "float32"),
    (RESIDUAL | {"residual_start": (0, 2, 0)}, ValueError, "[2, 7, 4] or larger"),
    (RESIDUAL | {"residual_start": (0, -1, 0)}, ValueError, "at least 0"),
    (RESIDUAL | {"residual_start": (0, 1)}, ValueError, "3 ints"),
    (RESIDUAL | {"residual_start": (0, 0.5, 0)}, TypeError, "ints"),
    ({"config": {"block_q": 64}}, TypeError, "Config"),
]

PAGED = {
    "query": zeros(2, 1, 4, 8),
    "key_pages": zeros(9, 16, 2, 8),
    "value_pages": zeros(9, 16, 2, 8),
    "page_table": ints(2, 3),
    "key_value_seq_lengths": ints(2),
}
BAD_PAGED = [
    ({"query": zeros(4, 8)}, ValueError, "[B, T, N, H]"),
    ({"key_pages": zeros(144, 2, 8)}, ValueError, "[P, page_size, K, H]"),
    ({"key_pages": zeros(9, 0, 2, 8)}, ValueError, "at least 1"),
    ({"key_pages": zeros(9, 16, 2, 4)}, ValueError, "head dim"),
    ({"value_pages": zeros(8, 16, 2, 8)}, ValueError, "float32[8, 16, 2, 8]"),
    ({"value_pages": zeros(9, 16, 2, 8, dtype=np.float16)}, TypeError, "float16"),
    ({"page_table": ints(3, 3)}, ValueError, "[B, max_pages] = [2, 3]"),
    ({"page_table": zeros(2, 3)}, TypeError, "integer"),
    ({"key_value_seq_lengths": None}, TypeError, "None"),
    ({"key_value_seq_lengths": ints(3)}, ValueError, "int32[3]"),
    ({"sinks": zeros(2)}, ValueError, "[N] = [4]"),
]

PARTS = {"outputs": [zeros(2, 5, 4, 8)] * 2, "residuals": [zeros(2, 5, 4)] * 2}
BAD_PARTS = [
    ({"outputs": []}, ValueError, "at least one"),
    ({"outputs": 1.0}, TypeError, "list or tuple"),
    ({"outputs": [zeros(2, 5, 4, 8), zeros(2, 6, 4, 8)]}, ValueError, "one shape"),
    ({"outputs": [zeros(2, 5, 4, 8), ints(2, 5, 4, 8)]}, TypeError, "outputs[1]"),
    ({"residuals": [zeros(2, 5, 4)]}, ValueError, "equally many"),
    ({"residuals": [zeros(2, 4, 5)] * 2}, ValueError, '"BTN"'),
]

BAD_CONFIGS = [
    ({"kernel": "sm100"}, ValueError, "'sm100'"),
    ({"block_q": 0}, ValueError, "at least 1"),
    ({"block_kv": 64.0}, TypeError, "64.0"),
    ({"num_splits": True}, TypeError, "True"),
    ({"pack_gqa": 1}, TypeError, "bool"),
    ({"deterministic": None}, TypeError, "None"),
    ({"forward_mode": 1}, TypeError, "1"),
    ({"precise_gradients": "yes"}, TypeError, "yes"),
]


def cases(function, good, bad):
    return [
        pytest.param(function, good, *case, id=f"{function.__name__}-{list(case[0])[-1]}")
        for case in bad
    ]


@pytest.mark.parametrize(
    ("function", "good", "changes", "error", "detail"),
    cases(jax_sdpa.attention, GOOD, BAD)
    + cases(jax_sdpa.paged_attention, PAGED, BAD_PAGED)
    + cases(jax_sdpa.merge, PARTS, BAD_PARTS)
    + cases(Config, {}, BAD_CONFIGS),
)
def test_error_names_the_argument(function, good, changes, error, detail):
    with pytest.raises(error) as raised:
        function(**good | changes)
    assert list(changes)[-1] in str(raised.value)
    assert detail in str(raised.value)


@pytest.mark.parametrize(
    "name", ["is_causal", "return_residual", "logits_soft_cap", "dropout_rate"]
)
def test_static_argument_that_is_traced(name):
    with pytest.raises(TypeError, match=f"{name} must be known while tracing"):
        jax.jit(lambda x: jax_sdpa.attention(**GOOD, **{name: x}))(0.5)


def test_wide_host_ids_beside_device_ids():
    segment_ids = (np.full((2, 5), 2**40), jnp.zeros((2, 7), jnp.int32))
    with pytest.raises(ValueError, match="segment_ids has values beyond 32 bits"):
        jax_sdpa.attention(**GOOD, segment_ids=segment_ids)
