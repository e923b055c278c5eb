"""`return_weights`, in each form and beside each other feature, on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa import Config
from jax_sdpa.cuda.kernels.weights import kept
from tests import oracle
from tests.harness import arrays_of, assert_identical, coin, inputs, jit, normal, poison
from tests.selections import assert_weights, lists, selected, with_unnamed_keys
from tests.steps import cache, paginate, step

memcheck = pytest.mark.memcheck
not_emulated = pytest.mark.backends("xla", "gpu")

DENSE = {
    "causal": inputs(300, 333, N=4, K=2) | {"is_causal": True, "query_offset": 33},
    "odd-group": inputs(21, 150, N=7, K=1, H=40),
    "few-keys": inputs(1100, 9, B=1, N=2, K=2, dtype=jnp.float16),
    "one-query": inputs(1, 300, N=6, K=2, H=128),
    "wide": inputs(9, 150, N=16, K=1, H=576) | {"value": None, "value_dim": 512},
}
LISTS = {
    "tokens": selected(5, 300, 1, 150, N=64, K=1, H=576, value_dim=512),
    "shared-lists": selected(45, 200, 1, 20, 3, 4, N=6, K=2),
    "blocks": selected(150, 430, 2, 3, 64, N=4, K=2),
    "tiles": selected(300, 700, 2, 4, 256, 128, N=4, K=1)
    | {"is_causal": True, "query_offset": 300},
    "long-blocks": selected(150, 430, 1, 3, 200, 7, N=4, K=2),
}


def weights_of(backend, call, form, given=None):
    attend = jit(lambda x: backend.attention(**call | x, return_weights=form)[-1])
    return np.asarray(attend(arrays_of(given or call)))


def with_every_feature(call):
    (B, T, N, _), S = call["query"].shape, call["key"].shape[1]
    lengths = np.int32([S - 37, S])
    return call | {
        "key": poison(call["key"], lengths),
        "bias": normal((1, N, T, S)),
        "mask": coin((B, 1, T, S), 0.8),
        "scale": np.float32(0.1),
        "sinks": normal((N,), np.float32),
        "local_window_size": (S - 70, 50),
        "query_seq_lengths": np.int32([T, T - 2]),
        "key_value_seq_lengths": lengths,
        "segment_ids": (np.int32(coin((B, T), 0.8)), np.int32(coin((B, S), 0.8))),
        "logits_soft_cap": 4.0,
        "dropout_rate": 0.2,
        "dropout_key": jax.random.key(1),
    }


@memcheck
@pytest.mark.parametrize("name", DENSE)
def test_keys(backend, name):
    assert_weights(weights_of(backend, DENSE[name], "keys"), "keys", **DENSE[name])


@memcheck
@pytest.mark.parametrize("name", LISTS)
def test_selection(backend, name):
    """The lists have repeats and wild entries, and the keys that none names are NaN."""
    call = LISTS[name]
    found = weights_of(backend, call, "selection", with_unnamed_keys(call, np.nan))
    assert_weights(found, "selection", backend.family == "sm90" and name == "tokens", **call)


@memcheck
@pytest.mark.backends("sm90", "emulated-sm90")
def test_weights_that_the_forward_kernel_keeps(backend, monkeypatch):
    """In several rounds, for tiles of several tokens, under a derivative."""
    monkeypatch.setattr(kept, "SCRATCH_BYTES", 100_000)
    call = with_every_feature(selected(13, 300, 2, 45, 3, 2, N=48, K=1, H=576, value_dim=512))
    del call["dropout_rate"], call["dropout_key"]
    assert (
        "kept"
        in jax_sdpa.explain(
            **call, return_weights="selection", config=Config(target="H100")
        ).details["weights"]
    )

    def attend(query):
        return backend.attention(**call | {"query": query}, return_weights="selection")

    found = jit(lambda x: jax.vjp(attend, x, has_aux=True)[2])(call["query"])
    assert_weights(np.asarray(found), "selection", is_kept=True, **call)


@memcheck
@pytest.mark.parametrize(
    ("name", "form"),
    [
        *(("causal", "all"), ("causal", "keys"), ("blocks", "selection"), ("blocks", "keys")),
        *(("shared-lists", "all"), ("shared-lists", "selection")),
    ],
)
def test_beside_every_other_feature(backend, name, form):
    call = with_every_feature((DENSE | LISTS)[name])
    assert_weights(weights_of(backend, call, form), form, **call)


@pytest.mark.backends("sm90", "emulated-sm90")
@pytest.mark.parametrize("size", [1, 64], ids=["usual", "far-rows"])
def test_keys_of_many_rows_on_hopper(backend, size):
    """Whole blocks have a path of their own, on which a NaN must not be lost either."""
    call = inputs(256, 600, B=2, N=36, K=18)
    call["query"] = (size * np.sign(call["query"])).astype(jnp.bfloat16)
    call["key"] = np.sign(call["key"])
    explained = jax_sdpa.explain(**call, return_weights="keys", config=Config(target="H100"))
    assert "sm90" in str(explained.details["weights"])
    if backend.kind == "emulated":
        call = {name: x[:1, :, :2] for name, x in call.items()}
    found, exact = weights_of(backend, call, "keys"), oracle.weights("keys", **call)
    np.testing.assert_allclose(found, exact, rtol=2e-4, atol=1e-30)
    call["query"][0, 16, 0, 0] = np.nan  # its exponential is the polynomial's for some keys
    assert np.isnan(weights_of(backend, call, "keys")[0, :, 0]).all()


def test_mods(backend):
    call, (i, j) = inputs(200, N=2, K=2), np.ogrid[:200, :200]
    mods = {"score_mod": lambda s, b, h, i, j: s + (i - j) / 64}
    mods["mask_mod"] = lambda b, h, i, j: i // 70 == j // 70
    dense = {"bias": np.float32((i - j) / 64), "mask": i // 70 == j // 70}
    assert_weights(weights_of(backend, call | mods, "keys"), "keys", **call | dense)


@not_emulated
def test_huge_logits_still_add_up_to_one(backend):
    call = inputs(70, 90) | {"bias": np.full((70, 1), -1e30, np.float32)}
    np.testing.assert_allclose(weights_of(backend, call, "all"), 1 / 90, rtol=1e-4)


@not_emulated
@pytest.mark.parametrize("forward_mode", [False, True])
def test_the_other_results_and_the_gradient_stay(backend, forward_mode):
    call, buffer = inputs(70, 90), normal((4, 3, 80), np.float32)
    options = {"residual_layout": "NBT", "residual_start": (0, 1, 5), "return_max_logits": True}
    options["config"] = Config(deterministic=True, forward_mode=forward_mode)

    def loss(query, form):
        out, *others = backend.attention(
            **call | {"query": query},
            **options,
            return_residual=True,
            residual_out=buffer,
            return_weights=form,
        )
        return jnp.float32(out).sum() + sum(x.var() for x in others[2:]), (out, *others)

    run = jit(lambda x: [jax.grad(loss, has_aux=True)(x, form) for form in (None, "keys")])
    plain, (gradient, (*others, weights)) = run(call["query"])
    assert_identical((gradient, tuple(others)), plain)
    assert_weights(weights, "keys", **call)


@not_emulated
def test_vmap_over_eight_bit_caches(backend):
    call = inputs(3, 200, B=(2, 2), N=8, K=2)
    stored = {name: jax_sdpa.quantize(call[name]) for name in ("key", "value")}
    call |= {name: np.float32(x.values) * np.asarray(x.scale) for name, x in stored.items()}
    attend = jax.vmap(lambda q, x: backend.attention(q, **x, return_weights="keys")[1])
    assert_weights(jit(attend)(call["query"], stored), "keys", **call)


@memcheck
@pytest.mark.parametrize(
    ("is_ragged", "form", "H"),
    [
        *((True, "selection", 576), (True, "selection", 64)),
        *((True, "keys", 64), (True, "all", 64), (False, "keys", 64)),
    ],
)
def test_pages(backend, is_ragged, form, H):
    requests, shape = (
        [(40, 333), (1, 384), (0, 100), (4, 4), (2, 0)],
        {"N": 8, "K": 2, "H": H, "V": 64},
    )
    call = step(requests, 384, **shape) if is_ragged else cache(2, 384, [384, 77, 1], **shape)
    if form == "selection":
        call["selection"] = lists(*call["query"].shape[:2], 384, 2, 5, 24)
    attend = jit(lambda x: backend.paged_attention(**x, return_weights=form)[1])
    found = np.asarray(attend(paginate(call, 16)))
    if is_ragged and form != "keys":
        found = found.swapaxes(0, 1) if form == "all" else found
        owned = np.arange(40) < call["query_seq_lengths"][:, None]
        assert not found[owned.sum() :].any()
        padded = np.zeros((*owned.shape, *found.shape[1:]), np.float32)
        padded[owned] = found[: owned.sum()]
        found = padded.swapaxes(1, 2) if form == "all" else padded
    assert_weights(found, form, backend.family == "sm90" and H == 576, **call)


def test_the_oracle_gives_a_repeat_to_its_first_place():
    call = inputs(1, 4, B=1, N=1, K=1) | {"scale": 0.0}
    call["selection"] = jax_sdpa.Selection(np.int32([[[[3, -1, 0, 3, 9]]]]))
    assert oracle.weights("selection", **call).ravel().tolist() == [0.5, 0, 0.5, 0, 0]
