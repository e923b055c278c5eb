"""A key whose page is not in the pool makes NaN of the rows that see it, and of no others."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from tests import oracle
from tests.harness import assert_accurate
from tests.steps import cache, paginate, run_paged, step, unpack

not_emulated = pytest.mark.backends("xla", "gpu")


def check_rows(found, call, missing):
    """`missing` is bool [B, S], over all keys of the oracle's call."""
    sees = (oracle.attention(**call)["visible"] & missing[:, None, None]).any(-1).swapaxes(1, 2)
    assert sees.any() and not sees.all()
    exact = oracle.attention(**call)
    for name, x in found.items():
        assert np.isnan(np.float32(x[sees])).all(), name
        # Of the other rows, the same is asked as of a call with no missing page.
        found[name] = np.where(sees.reshape(*sees.shape, *[1] * (x.ndim - 3)), exact[name], x)
        found[name] = found[name].astype(x.dtype)
    assert_accurate(found, **call)


def lose_pages(paged, lost):
    """Gives some entries of the table, by (sequence, page), other values."""
    page_size = paged["key_pages"].shape[1]
    missing = np.zeros(paged["page_table"].shape, bool)
    for place, entry in lost.items():
        paged["page_table"][place], missing[place] = entry, True
    return missing.repeat(page_size, 1)


@pytest.mark.parametrize(
    ("T", "page_size", "shape"),
    [
        pytest.param(3, 16, {}, marks=pytest.mark.quick),
        (150, 16, {}),
        pytest.param(150, 1, {}, marks=not_emulated),
        pytest.param(150, 192, {"H": 128}, marks=not_emulated),
        pytest.param(3, 6, {"H": 256}, marks=not_emulated),
        pytest.param(150, 16, {"H": 512}, marks=not_emulated),
    ],
    ids=str,
)
@pytest.mark.memcheck
def test_an_entry_outside_the_pool(backend, T, page_size, shape):
    call = cache(T, 384, [384, 193, 384, 200], **shape)
    paged = paginate(call, page_size)
    pool = len(paged["key_pages"])
    missing = lose_pages(paged, {(1, 192 // page_size): -1, (2, 0): pool})
    check_rows(run_paged(backend, paged), call, missing)


@pytest.mark.memcheck
def test_in_a_ragged_step(backend):
    call = step([(70, 333), (1, 384), (150, 150), (1, 77), (0, 100)], 384)
    paged = paginate(call, 16)
    missing = lose_pages(paged, {(0, 19): 2**31 - 1, (1, 3): -(2**31), (4, 0): -1})
    check_rows(unpack(run_paged(backend, paged), call), call, missing)


@not_emulated
@pytest.mark.parametrize("T", [3, 150])
@pytest.mark.parametrize("rule", ["window", "mask_mod"])
@pytest.mark.memcheck
def test_only_rows_whose_window_reaches_the_page(backend, T, rule):
    call = cache(T, 384, [384, 384]) | {"local_window_size": 40}
    paged = paginate(call, 8)
    paged["key_pages"], paged["value_pages"] = (
        np.nan_to_num(paged[f"{x}_pages"].astype(np.float32)).astype(jnp.bfloat16)
        for x in ("key", "value")
    )
    missing = lose_pages(paged, {(0, (384 - T - 40) // 8): -1, (0, 0): -1, (1, 0): -1})
    rules = {
        "window": {"local_window_size": 40},
        "mask_mod": {"mask_mod": jax_sdpa.mods.sliding_window(40)},
    }
    check_rows(run_paged(backend, paged, **rules[rule]), call, missing)


@not_emulated
@pytest.mark.parametrize("T", [2, 150])
@pytest.mark.parametrize("kind", ["int8", "latent"])
@pytest.mark.memcheck
def test_other_caches(backend, T, kind):
    shape = {"H": 576, "N": 16, "K": 1} if kind == "latent" else {}
    paged = paginate(cache(T, 192, [192, 161], **shape), 16)
    options = {}
    if kind == "latent":
        paged["value_pages"], options["value_dim"] = None, 512
    else:
        for name in ("key_pages", "value_pages"):
            paged[name] = jax_sdpa.quantize(paged[name], jnp.int8)
    whole = run_paged(backend, paged, **options)["out"]
    paged["page_table"][1, 10] = -1
    out = run_paged(backend, paged, **options)["out"]
    assert np.isfinite(np.float32(whole)).all() and np.isnan(np.float32(out[1, -1])).all()
    np.testing.assert_array_equal(np.float32(out[0]), np.float32(whole[0]))
    np.testing.assert_allclose(np.float32(out[1, :-1]), np.float32(whole[1, :-1]), atol=0.02)


@pytest.mark.parametrize(
    ("T", "window"),
    [(3, None), (150, None), *(pytest.param(T, 5, marks=not_emulated) for T in (3, 150))],
)
@pytest.mark.memcheck
def test_a_length_past_the_table(backend, T, window):
    """The queries keep their positions, so the first ones are still right."""
    call = cache(T, 768, [386, 300, 768])
    call |= {"local_window_size": window} if window else {}
    paged = paginate(call, 16)
    paged["page_table"] = paged["page_table"][:, :24]
    missing = np.broadcast_to(np.arange(768) >= 384, (3, 768))
    check_rows(run_paged(backend, paged, local_window_size=window), call, missing)


@pytest.mark.memcheck
def test_the_longest_and_shortest_lengths(backend):
    paged = paginate(cache(3, 384, [384, 384]), 16)
    paged["key_value_seq_lengths"] = np.int32([2**31 - 1, -(2**31)])
    out = np.float32(run_paged(backend, paged)["out"])
    assert np.isnan(out[0]).all() and not out[1].any()
