"""Plain and causal attention on every back end: lengths, heads, dtypes and scales.

Dtype, head dims and the set of features make a kernel variant, and lengths do not. So the common
suite keeps to bf16 and a head dim of 64 wherever they are not the subject.
"""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_sdpa import Config
from tests.harness import assert_identical, check, compile_call, cotangents, inputs

quick, memcheck = pytest.mark.quick, pytest.mark.memcheck
not_emulated = pytest.mark.backends("xla", "gpu")
causal_or_not = pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])


@causal_or_not
@pytest.mark.parametrize(
    ("T", "S"),
    [
        pytest.param(1, 1, marks=memcheck),
        pytest.param(77, 77, marks=[quick, memcheck]),
        (192, 192),
        pytest.param(197, 257, marks=memcheck),
        (257, 1),
    ],
)
def test_lengths(backend, T, S, is_causal):
    check(backend, **inputs(T, S), is_causal=is_causal)


@pytest.mark.parametrize(
    ("T", "S", "is_causal"),
    [(4092, 20, False), (20, 4092, False), pytest.param(4092, 4092, True, marks=not_emulated)],
)
def test_long_odd_length(backend, T, S, is_causal):
    check(backend, **inputs(T, S, B=1, N=1, K=1), is_causal=is_causal)


@pytest.mark.parametrize("length", [1, 77, 197, pytest.param(4092, marks=not_emulated)])
def test_forward_is_the_same_on_every_run(backend, length):
    call = inputs(length, B=1, N=2, K=1) | {"is_causal": True}
    run = compile_call(backend.attention, call)
    first = run(call)
    for _ in range(20 if backend.kind == "gpu" else 1):
        assert_identical(run(call), first)


@causal_or_not
@pytest.mark.parametrize("dtype", [jnp.bfloat16, pytest.param(jnp.float16, marks=not_emulated)])
def test_head_dim_128(backend, dtype, is_causal):
    check(backend, **inputs(300, 333, B=1, H=128, dtype=dtype), is_causal=is_causal)


def test_float16(backend):
    check(backend, **inputs(130, 150, B=1, dtype=jnp.float16), is_causal=True)


@pytest.mark.backends("xla", "sm90", "sm80", "emulated-sm80")
def test_float32(backend):
    check(backend, **inputs(130, 150, B=1, dtype=np.float32), is_causal=True)


@pytest.mark.parametrize(
    ("N", "K", "pack_gqa"),
    [
        (3, 3, None),
        (4, 1, True),
        pytest.param(14, 2, True, marks=memcheck),
        pytest.param(14, 2, False, marks=pytest.mark.backends("gpu", "emulated")),
        pytest.param(32, 1, None, marks=not_emulated),
        pytest.param(71, 1, None, marks=not_emulated),
    ],
)
def test_groups(backend, N, K, pack_gqa):
    check(backend, **inputs(45, 150, B=1, N=N, K=K), config=Config(pack_gqa=pack_gqa))


@pytest.mark.parametrize(
    ("H", "V"),
    [
        pytest.param(1, 1, marks=not_emulated),
        pytest.param(20, 7, marks=memcheck),
        pytest.param(32, 32, marks=not_emulated),
        pytest.param(40, 56, marks=memcheck),
        pytest.param(64, 128, marks=not_emulated),
        pytest.param(80, 80, marks=not_emulated),
        pytest.param(96, 96, marks=not_emulated),
        (192, 128),
        pytest.param(255, 249, marks=not_emulated),
        (256, 256),
    ],
)
def test_head_dims(backend, H, V):
    check(backend, **inputs(150, 170, B=1, N=2, K=1, H=H, V=V), is_causal=True)


@pytest.mark.backends("gpu")
@pytest.mark.parametrize(
    ("H", "V"), [(136, 128), (144, 72), (152, 96), (160, 128), (168, 120), (176, 128)]
)
def test_head_dims_between_the_tuned_ones(backend, H, V):
    check(backend, **inputs(150, 170, B=1, N=2, K=1, H=H, V=V), is_causal=True)


@pytest.mark.parametrize("scale", [0.5, 0.0, -0.125, np.float32(0.2), np.float32(-0.2)], ids=repr)
def test_scale(backend, scale):
    """A NumPy scale is traced, and gets a gradient."""
    check(backend, **inputs(70, 150, B=1), scale=scale, is_causal=True, query_offset=80)


def test_no_residual_cotangent(backend):
    call = inputs(77)
    check(backend, **call, is_causal=True, d_out=cotangents(call)["d_out"])


@pytest.mark.parametrize("batch", [(), (2, 3), (2, 1, 2)], ids=str)
def test_batch_axes(backend, batch):
    check(backend, **inputs(33, 40, B=batch))


def shift_logits(call, rows, shift):
    """Adds `shift` to every logit of `rows`, through the last channel."""
    query, key = call["query"].copy(), call["key"].copy()
    key[..., -1], query[..., -1] = 16, 0
    query[:, rows, :, -1] = shift * query.shape[-1] ** 0.5 / 16
    return call | {"query": query, "key": key}


def test_row_with_a_very_low_logsumexp(backend):
    """exp(0 - LSE) overflows below -89, so a tile's padding must not score 0."""
    results = check(backend, **shift_logits(inputs(704, B=1, N=1, K=1), slice(5, 700, 99), -112))
    assert results["residual"].min() < -89


def test_shifting_a_rows_logits_changes_nothing(backend):
    call = shift_logits(inputs(88, 448, B=1, N=14, K=2), slice(None), -1024)
    results = check(backend, **call, is_causal=True)
    assert results["residual"].max() < -1000


@pytest.mark.parametrize("slope", [0.02, 0.3, -0.3])
def test_logits_that_drift_along_the_keys(backend, slope):
    """The running maximum grows slowly, quickly or never, and each needs its own rescaling."""
    call = inputs(40, 700, B=1, N=2, K=1)
    call["query"][..., -1] = 8
    call["key"][..., -1] = slope * (np.arange(700)[:, None] - (699 if slope > 0 else 0))
    check(backend, **call)


def test_a_late_key_that_leads_leaves_the_earlier_ones_their_weight(backend):
    """In bfloat16 the sm90 kernel rescales only past 2^56, where a wrong factor cannot show."""
    call = inputs(40, 700, B=1, N=2, K=1, dtype=jnp.float16)
    call["query"][..., -1], call["key"][..., -1] = 8, 0
    call["key"][:, -1, :, -1] = 12
    check(backend, **call, config=Config(num_splits=1), gradients=False)


@causal_or_not
@pytest.mark.backends("gpu")
def test_more_tiles_than_multiprocessors(backend, is_causal):
    check(backend, **inputs(140, B=40, N=8, K=4), is_causal=is_causal)


@pytest.mark.parametrize("group", [1, 4])
def test_deterministic_gradients(backend, group):
    on_gpu = backend.kind == "gpu"
    call = inputs(1100 if on_gpu else 300, B=1, N=4, K=4 // group)
    call |= {"is_causal": True, "config": Config(deterministic=True)}
    run, given = compile_call(backend.attention, call), cotangents(call)
    first = check(backend, **call, **given)
    for _ in range(100 if on_gpu else 1):
        assert_identical(run(call, **given), first)
