"""`mask_mod`, against the oracle with the same mask built by NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from tests import oracle
from tests.harness import assert_accurate, check, check_tangents, coin, inputs, jit, normal, poison

RNG = np.random.default_rng(0)
ORDER = RNG.permutation(1200).astype(np.int32)
IMAGES = np.where((np.arange(1200) + 70) % 150 < 60, (np.arange(1200) + 70) // 150 + 1, 0)
LEVELS = np.sort(RNG.standard_normal(1200)).astype(np.float32)
BLOCKS = coin((4, 19, 19))


def masks(xp):
    order, images, levels, blocks = map(xp.asarray, (ORDER, IMAGES, LEVELS, BLOCKS))
    prefix = xp.asarray([130, 7])
    return {
        "causal": lambda b, h, i, j: j <= i,
        "prefix": lambda b, h, i, j: (j <= i) | (j < prefix[b]),
        "images": lambda b, h, i, j: (
            ((j <= i) & (i - j < 20)) | ((images[i] > 0) & (images[i] == images[j]))
        ),
        "grid": lambda b, h, i, j: (abs(i // 16 - j // 16) <= 2) & (abs(i % 16 - j % 16) <= 2),
        "shuffled": lambda b, h, i, j: order[j] <= order[i],
        "negative-division": lambda b, h, i, j: (j - i) // 50 % 3 == h % 3,
        "wrap-around": lambda b, h, i, j: (i - j) * 20_000_000 > 0,
        "one-pair": lambda b, h, i, j: (b == 1) & (h == 2) & (i == 201) & (j == 77),
        "floats": lambda b, h, i, j: levels[j] > levels[i] + 0.1,
        "block-table": lambda b, h, i, j: blocks[h, i // 64, j // 64],
    }


def dense_mask(name, call, offset=0):
    *batch, queries, heads, _ = call["query"].shape
    b = np.arange(np.prod(batch), dtype=np.int32).reshape(*batch, 1, 1, 1)
    h, i, j = (np.arange(n, dtype=np.int32) for n in (heads, queries, call["key"].shape[-3]))
    i = i[:, None] + np.asarray(offset, np.int32)[..., None, None, None]
    return masks(np)[name](b, h[:, None, None], i, j)


def with_mod(backend, name, **options):
    def attention(mask, **call):
        return backend.attention(**call | options, mask_mod=masks(jnp)[name])

    return attention


def check_mask(backend, name, **call):
    mask = dense_mask(name, call, call.get("query_offset", 0))
    return check(backend, attention=with_mod(backend, name), mask=mask, **call)


@pytest.mark.memcheck
@pytest.mark.parametrize("name", masks(np))
def test_masks(backend, name):
    check_mask(backend, name, **inputs(270, 300, H=32))


@pytest.mark.memcheck
@pytest.mark.parametrize("queries", [2, 150])
def test_with_offsets_lengths_and_other_masks(backend, queries):
    call = inputs(queries, 1100, H=32) | {"query_offset": np.int32([900, 333]), "is_causal": True}
    call |= {name: poison(call[name], [1100, 401]) for name in ("key", "value")}
    call |= {"key_value_seq_lengths": np.int32([1100, 401]), "sinks": normal((4,), np.float32)}
    check_mask(backend, "images", **call, query_seq_lengths=np.int32([queries, 1]))


def test_a_static_offset_with_no_band_and_two_batch_axes(backend):
    check_mask(backend, "negative-division", **inputs(40, 200, B=(2, 2), H=32), query_offset=-17)
    check_mask(backend, "prefix", **inputs(40, 200, B=(1, 2), H=32), query_offset=100)


def test_deterministic(backend):
    call = inputs(300, H=32)
    attention = with_mod(backend, "grid", config=jax_sdpa.Config(deterministic=True))
    check(backend, attention=attention, mask=dense_mask("grid", call), **call)


@pytest.mark.backends("gpu", "emulated")
@pytest.mark.parametrize("by", ["mask_mod", "segment_ids"])
@pytest.mark.parametrize(("queries", "keys"), [(3, 20000), (64, 20000), (9000, 8200)])
def test_long_hidden_stretches_are_never_loaded(backend, by, queries, keys):
    """NaN in a value that was loaded would survive its weight of 0."""
    call = inputs(queries, keys, B=1, N=2, K=1, H=8)
    rows, columns = np.arange(queries), np.arange(keys)
    asks = (rows < 40) | (rows >= 8990)
    is_seen = (columns < 50) | (abs(columns - 8150) < 9)
    call["value"][:, (columns >= 384) & (abs(columns - 8150) > 384)] = np.nan
    rule = {"segment_ids": (np.int32(~asks)[None] * 2, np.int32(~is_seen)[None])}
    if by == "mask_mod":
        rule = {by: lambda b, h, i, j: ((i < 40) | (i >= 8990)) & ((j < 50) | (abs(j - 8150) < 9))}
    d_out = normal(call["query"].shape)

    def both_passes(call):
        out, pull_back = jax.vjp(lambda x: backend.attention(**x, **rule), call)
        return {"out": out} | {f"d_{name}": x for name, x in pull_back(d_out)[0].items()}

    found = jax.device_get(jit(both_passes)(call))
    kept = {x: asks if x in ("out", "d_query", "query") else is_seen for x in (*found, *call)}
    assert not any(x[:, ~kept[name]].any() for name, x in found.items())
    found, call = ({name: x[:, kept[name]] for name, x in y.items()} for y in (found, call))
    assert_accurate(found, **call, d_out=d_out[:, asks])


def rounded(xp, tie=lambda j: True):
    """Masks that one wrong last bit changes, a head each."""

    def mask(b, h, i, j):
        x, y = i.astype("float32"), j.astype("float32")
        steps = xp.asarray(np.float32([49, 41]))
        cases = [
            xp.ceil(x / 7) == xp.ceil(y / 7),
            xp.floor(x / steps[b]) == xp.floor(y / steps[b]),
            (x * 3).astype(jnp.bfloat16).astype("float32") > y * 3,
            (x * 23).astype("float16").astype("float32") > y * 23,
            x * 0.1 + 0.3 <= (y + 3) * 0.1,
            xp.floor(xp.sqrt(x)) == xp.floor(xp.sqrt(y)),
        ]
        return tie(j) & xp.select([h == n for n in range(6)], cases, False)

    return mask


def check_with_numpy(backend, mask_mod, in_numpy, **call):
    (batch, queries, heads, _), keys = call["query"].shape, call["key"].shape[1]
    mask = in_numpy(*np.indices((batch, heads, queries, keys), np.int32, sparse=True))

    def attention(mask, **call):
        return backend.attention(**call, mask_mod=mask_mod)

    check(backend, attention=attention, mask=mask, gradients=False, **call)


def test_floats_round_as_written(backend):
    check_with_numpy(backend, rounded(jnp), rounded(np), **inputs(200, N=6, H=32))


@pytest.mark.backends("xla")
def test_floats_round_as_written_where_only_jax_runs_the_mask(backend):
    mask_mod = rounded(jnp, lambda j: jax.lax.lgamma(j + 1.0) > -1)
    check_with_numpy(backend, mask_mod, rounded(np), **inputs(200, N=6, H=32))


@pytest.mark.parametrize("step", [np.int64(2**29), np.float64(0.5)], ids=["int64", "float64"])
def test_64_bit_times(backend, step):
    times = (1_700_000_000 + ORDER[:70]) * step

    def check_times(times):
        known = jnp.asarray(times)
        masks = (lambda b, h, i, j, x=x: x[j] <= x[i] for x in (known, times))
        check_with_numpy(backend, *masks, **inputs(70, H=32))

    with jax.enable_x64():
        if backend.family:
            with pytest.raises(ValueError, match=f"mask_mod uses .*{step.dtype}"):
                check_times(times)
            times = ORDER[:70].astype(step.dtype)
        check_times(times)


def test_pages(backend):
    call = inputs(3, 256, H=32)
    lengths, table = np.int32([256, 100]), np.arange(32, dtype=np.int32).reshape(2, 16)
    pools = [call[name].reshape(32, 16, 2, 32) for name in ("key", "value")]

    def attend(query):
        return backend.paged_attention(query, *pools, table, lengths, mask_mod=masks(jnp)["images"])

    rules = {"is_causal": True, "query_offset": lengths - 3, "key_value_seq_lengths": lengths}
    mask = dense_mask("images", call, lengths - 3)
    assert_accurate({"out": jit(attend)(call["query"])}, **call, **rules, mask=mask)


@pytest.mark.backends("xla", "sm90", "emulated-sm90")
def test_forward_mode(backend):
    call = inputs(200, H=32)

    class WithMod:
        attention, storage = staticmethod(with_mod(backend, "grid")), backend.storage

    check_tangents(WithMod, **call, mask=dense_mask("grid", call))


def test_vmap_over_a_capture(backend):
    call, starts = inputs(70, H=32), np.int32([5, 60, 70])

    def attend(start):
        return backend.attention(**call, mask_mod=lambda b, h, i, j: j >= start + b)

    for out, start in zip(jit(jax.vmap(attend))(starts), starts, strict=True):
        mask = np.arange(70) >= start + np.arange(2)[:, None, None, None]
        np.testing.assert_allclose(
            np.float32(out), oracle.attention(**call, mask=mask)["out"], atol=0.02
        )


@pytest.mark.backends("sm90")
def test_the_xla_path_on_a_gpu_builds_a_grid_rightly(backend):
    call = inputs(4096, B=1, N=1, K=1, H=8)

    def near(b, h, i, j):
        return (abs(i // 128 - j // 128) <= 8) & (abs(i % 128 - j % 128) <= 8)

    out = jit(lambda x: jax_sdpa.attention(**x, mask_mod=near, implementation="xla"))(call)
    assert_accurate({"out": out}, **call, mask=near(0, 0, *np.ogrid[:4096, :4096]))
