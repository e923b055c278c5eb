"""Mods with long vectors, many captures or functions that JAX keeps whole, against NumPy."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import oracle
from tests.backends.test_score_mods import assert_close
from tests.harness import check, inputs, jit, normal

# The two families share this code, so the emulator runs one.
pytestmark = pytest.mark.backends("xla", "gpu", "emulated-sm90")

TOKENS = 150
CALL = inputs(TOKENS, B=1, N=2, K=1, H=32)
ROWS, KEYS = np.ogrid[:TOKENS, :TOKENS]


def check_gradients(backend, tables, make_mods, bias, pull_back_bias, mask=None):
    """The mods add `bias`. `pull_back_bias` takes its gradient to those of the tables."""
    d_out = normal(CALL["query"].shape)

    def both_passes(call, tables):
        def attend(call, tables):
            return backend.attention(**call, **make_mods(*tables))

        out, pull_back = jax.vjp(attend, call, tables)
        d_call, d_tables = pull_back(d_out)
        return {"out": out, "tables": d_tables} | {f"d_{name}": x for name, x in d_call.items()}

    found = jax.device_get(jit(both_passes)(CALL, tables))
    exact = oracle.attention(**CALL, bias=bias, mask=mask, d_out=d_out)
    exact["tables"] = pull_back_bias(exact["d_bias"])
    assert_close(found, {name: exact[name] for name in found})


def check_output(backend, call, score_mod, bias):
    def attention(bias, **call):
        return backend.attention(**call, score_mod=score_mod)

    check(backend, attention=attention, bias=np.float32(bias), gradients=False, **call)


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))


@pytest.mark.memcheck
def test_a_dot_product_of_64_any_of_78_relu_and_a_custom_vjp(backend):
    rotary, gates = normal((TOKENS, 64), np.float32) / 3, normal((TOKENS, 4), np.float32)
    lists = np.int32(normal((5, TOKENS), np.float32).argsort()[:, :78])

    def make_mods(rotary, gates):
        def score_mod(s, b, h, i, j):
            return s + rotary[i] @ rotary[j] + reversed_gradient(jax.nn.relu(gates[j]).sum())

        def mask_mod(b, h, i, j):
            return (jnp.asarray(lists)[i // 32] == j).any()

        return {"score_mod": score_mod, "mask_mod": mask_mod}

    def pull_back(d_bias):
        return [(d_bias + d_bias.T) @ rotary, -d_bias.sum(0)[:, None] * (gates > 0)]

    bias = rotary @ rotary.T + np.maximum(gates, 0).sum(1)
    mask = (lists[ROWS // 32] == KEYS[..., None]).any(-1)
    check_gradients(backend, [rotary, gates], make_mods, bias, pull_back, mask)


@pytest.mark.memcheck
@pytest.mark.parametrize("count", [9, 17])  # above 16, capture_sums.h has a rolled loop
def test_many_captures(backend, count):
    """Graphormer's bias: one for the distance, and one for each edge along a path."""
    paths = np.random.default_rng(0).integers(30, size=(TOKENS, TOKENS, count), dtype=np.int32)
    tables = list(normal((count, 30), np.float32) / 3)

    def make_mods(*tables):
        def score_mod(s, b, h, i, j):
            path = jnp.asarray(paths)[i, j]
            return sum((table[path[n]] for n, table in enumerate(tables)), s)

        return {"score_mod": score_mod}

    def pull_back(d_bias):
        return [np.bincount(paths[..., n].ravel(), d_bias.ravel()) for n in range(count)]

    bias = sum(table[paths[..., n]] for n, table in enumerate(tables))
    check_gradients(backend, tables, make_mods, bias, pull_back)


@pytest.mark.backends("xla")
def test_more_captures_than_the_kernels_take(backend):
    tables = normal((260, 8), np.float32) / 16
    captures = list(map(jnp.asarray, tables))

    def score_mod(s, b, h, i, j):
        return s + sum(x * j for x in captures)[i] / 8

    check_output(backend, inputs(8, H=8), score_mod, tables.sum(0)[:, None] * np.arange(8) / 8)


@pytest.mark.quick
def test_searchsorted_digitize_ldexp_and_frexp(backend):
    edges = np.int32([-40, -9, -1, 0, 3, 20, 70])

    def bias(xp, i, j):
        mantissa, exponent = xp.frexp((abs(i - j) + 1).astype("float32"))
        buckets = xp.searchsorted(xp.asarray(edges), j - i) - xp.digitize(j, xp.asarray(edges)) / 2
        return xp.ldexp(mantissa, j % 2) - exponent / 2 + buckets / 2

    check_output(backend, CALL, lambda s, b, h, i, j: s + bias(jnp, i, j), bias(np, ROWS, KEYS))


def test_the_sum_of_a_huge_array_is_soon_left_to_xla(backend):
    call, values = inputs(4, B=1, N=1, K=1, H=8), abs(normal((16,) * 4, np.float32)) / 16**4
    table = jnp.asarray(values)

    def score_mod(s, b, h, i, j):
        return s + (table * j).sum(0).sum(0).sum(0).sum(0)

    if not backend.family:
        return check_output(backend, call, score_mod, values.sum() * np.arange(4))
    start = time.thread_time()
    with pytest.raises(ValueError, match="score_mod uses loops of more than 32768 operations"):
        jit(lambda call: backend.attention(**call, score_mod=score_mod)).lower(call)
    assert time.thread_time() - start < 1
