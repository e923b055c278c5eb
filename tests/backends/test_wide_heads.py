"""Head dims above 256, and latent caches, on every back end."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa import Config
from tests.backends.test_score_mods import (
    as_function,
    assert_close,
    both_passes,
    whole_matrix,
    wide,
)
from tests.harness import check, coin, inputs, jit, normal, poison
from tests.steps import cache, check_paged, paginate, step

memcheck = pytest.mark.memcheck
not_emulated = pytest.mark.backends("xla", "gpu")


def check_passes(backend, **call):
    """The sm80 family has no backward pass for them."""
    return check(backend, **call, gradients=backend.family != "sm80")


@pytest.mark.parametrize(
    ("H", "V"),
    [
        pytest.param(576, 512, marks=memcheck),
        *(pytest.param(*x, marks=not_emulated) for x in [(512, 512), (264, 40), (64, 392)]),
    ],
)
def test_dims(backend, H, V):
    check_passes(
        backend, **inputs(77, 150, B=1, N=3, K=1, H=H, V=V), is_causal=True, query_offset=60
    )


@memcheck
@pytest.mark.backends("xla", "gpu", "emulated-sm90")
def test_lengths_bias_cap_sinks_and_a_traced_scale(backend):
    call, lengths = inputs(100, N=2, K=1, H=320, dtype=np.float16), np.int32([71, 3])
    check_passes(
        backend,
        **{name: poison(x, lengths) for name, x in call.items()},
        query_seq_lengths=lengths,
        key_value_seq_lengths=lengths,
        bias=normal((2, 100, 100), np.float16),
        logits_soft_cap=4.0,
        sinks=normal((2,), np.float32),
        scale=np.float32(0.07),
    )


@not_emulated
@pytest.mark.parametrize(
    "options",
    [
        {"mask": coin((2, 1, 400, 400)), "segment_ids": np.int32([np.arange(400) // 170] * 2)},
        {"local_window_size": (70, 5), "dropout_rate": 0.2, "dropout_key": np.uint32([1, 2])},
        {"config": Config(precise_gradients=False, deterministic=True, num_splits=2)},
        {"scale": 40.0, "is_causal": True},
    ],
    ids=lambda x: "-".join(x),
)
def test_features(backend, options):
    check_passes(backend, **inputs(400, H=512), **options)


@pytest.mark.backends("xla", "sm90")
def test_mods_and_their_captures(backend):
    point = inputs(150, B=1, H=512) | {"capture": normal((4, 41), np.float32)}
    masks = (
        {"mask_mod": lambda b, h, i, j: j % 70 <= i},
        {"mask": np.arange(150) % 70 <= np.arange(150)[:, None]},
    )
    ours, exact = (
        as_function(f, "relative", **x)
        for f, x in zip((backend.attention, whole_matrix), masks, strict=True)
    )
    assert_close(
        jit(lambda x: both_passes(ours, x))(point),
        jit(lambda x: both_passes(exact, x))(wide(point)),
    )


@pytest.mark.backends("xla", "sm80")
def test_float32(backend):
    check(backend, **inputs(70, B=1, H=512, dtype=np.float32), gradients=False)


@memcheck
@pytest.mark.backends("xla", "gpu", "emulated-sm80")
def test_decode(backend):
    check(backend, **cache(1, 300, [300, 70], N=4, K=1, H=512), gradients=False)


@pytest.mark.backends("sm80", "emulated-sm80")
def test_the_sm80_family_says_that_it_has_no_backward_pass(backend):
    with pytest.raises(ValueError, match="no backward tile of head dims 512 and 512"):
        check(backend, **inputs(8, H=512))


def latent(call, page_size, value_dim):
    call["value"] = call["key"][..., :value_dim]
    return call, paginate(call, page_size) | {"value_pages": None}


@memcheck
@pytest.mark.parametrize(
    ("T", "N"),
    [(1, 16), (1, 128), *(pytest.param(*x, marks=not_emulated) for x in [(1, 8), (3, 20)])],
)
def test_latent_decode(backend, T, N):
    call = cache(T, 640, [601, 64, 0], N=N, K=1, H=576)
    check_paged(backend, *latent(call, 64, 512), value_dim=512)


@pytest.mark.parametrize(
    ("H", "V", "page_size"),
    [
        pytest.param(576, 512, 1, marks=[memcheck, not_emulated]),
        pytest.param(576, 512, 16, marks=pytest.mark.backends("xla", "gpu", "emulated-sm90")),
        *(pytest.param(*x, 16, marks=not_emulated) for x in [(320, 300), (96, 64), (20, 9)]),
    ],
)
def test_latent_ragged_step(backend, H, V, page_size):
    call = step([(9, 100), (1, 128), (0, 7), (2, 2)], 128, N=16, K=1, H=H)
    check_paged(backend, *latent(call, page_size, V), value_dim=V)


@not_emulated
def test_absorbed_mla_agrees_with_the_unabsorbed_form(backend):
    heads, length, scale = 16, 96, 192**-0.5
    query, tokens = normal((1, 1, heads, 192), np.float32), normal((length, 576), np.float32)
    to_keys, to_values = normal((2, heads, 512, 128), np.float32) * 512**-0.5
    tokens = np.float32(tokens.astype(jnp.bfloat16))
    keys, values = (np.einsum("sc,nch->snh", tokens[:, :512], x) for x in (to_keys, to_values))
    keys = np.concatenate([keys, np.repeat(tokens[:, None, 512:], heads, 1)], -1)
    expected = jax_sdpa.attention(
        query, keys[None], values[None], scale=scale, implementation="xla"
    )

    absorbed = np.einsum("btnh,nch->btnc", query[..., :128], to_keys)
    absorbed = np.concatenate([absorbed, query[..., 128:]], -1).astype(jnp.bfloat16)
    pool = tokens.reshape(-1, 16, 1, 576).astype(jnp.bfloat16)
    out = backend.paged_attention(
        absorbed, pool, None, np.arange(6)[None], [length], value_dim=512, scale=scale
    )
    found = np.einsum("btnc,nch->btnh", np.float32(out), to_values)
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)
