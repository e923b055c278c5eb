"""Gradients where one key takes nearly all of each row's weight."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from tests import oracle
from tests.harness import check, check_tangents, coin, inputs, jit, normal, poison


def with_sink(lead, dtype=jnp.bfloat16, T=384, S=384, H=64):
    """Key 0 is ahead by `lead` in every row's logits."""
    call = inputs(T, S, B=1, N=2, K=2, H=H, dtype=np.float32)
    call["query"][..., 0], call["key"][..., 0] = H**0.5, 0
    call["key"][:, 0, :, 0] = lead
    return {name: x.astype(dtype) for name, x in call.items()} | {"is_causal": T == S}


def with_shared_offsets():
    call = inputs(384, B=1, N=2, K=2, dtype=np.float32)
    for seed, (name, own, shared) in enumerate([("query", 3, 20), ("key", 3, 60), ("value", 1, 4)]):
        call[name] = (own * call[name] + shared * normal((64,), np.float32, seed)).astype(
            jnp.bfloat16
        )
    return call


CALLS = {
    "ahead-by-10": with_sink(10),
    "ahead-by-12": with_sink(12),
    "float16": with_sink(12, jnp.float16),
    "few-queries": with_sink(14, T=8, S=2048),
    "shared-offsets": with_shared_offsets(),
}


@functools.lru_cache(1)
def compiled_gradients(attention, device, **options):
    def gradients(arrays, d_out):
        return jax.vjp(lambda x: attention(**x, **options), arrays)[1](d_out)[0]

    return jit(gradients)


def gradient_errors(attention, call, **options):
    """Each gradient's distance from the oracle's, as a share of its norm."""
    arrays = {name: call[name] for name in ("query", "key", "value")}
    options |= {name: x for name, x in call.items() if name not in arrays}
    d_out = normal(call["query"].shape, call["query"].dtype, seed=9)
    exact = oracle.attention(**call, d_out=d_out)
    found = compiled_gradients(attention, jax.config.jax_default_device, **options)(arrays, d_out)
    return {
        name: np.linalg.norm(np.float64(x) - exact[f"d_{name}"])
        / np.linalg.norm(exact[f"d_{name}"])
        for name, x in found.items()
    }


def plain_attention(query, key, value, is_causal=False):
    """As `jax.nn` computes it: the softmax in float32, and every matmul's operands in 16 bits."""

    def product(spec, x, y):
        return jnp.einsum(spec, x.astype(np.float32), y.astype(np.float32), precision="highest")

    @jax.custom_vjp
    def rounded(x):
        return jax.lax.optimization_barrier(x.astype(query.dtype)).astype(np.float32)

    rounded.defvjp(lambda x: (rounded(x), None), lambda _, x: (rounded(x),))
    visible = np.tri(query.shape[1], key.shape[1], dtype=bool) | (not is_causal)
    logits = product("btnh,bsnh->bnts", query, key) / 8
    # Only the logits' cotangent is rounded.
    logits = jax.lax.stop_gradient(logits) + (
        rounded(logits) - jax.lax.stop_gradient(rounded(logits))
    )
    weights = rounded(jax.nn.softmax(jnp.where(visible, logits, -jnp.inf)))
    return product("bnts,bsnh->btnh", weights, value).astype(query.dtype)


@pytest.mark.memcheck
@pytest.mark.parametrize("name", CALLS)
def test_within_twice_the_error_of_plain_attention(backend, name):
    plain = gradient_errors(plain_attention, CALLS[name])
    ours = gradient_errors(backend.attention, CALLS[name])
    assert all(ours[x] <= 2 * plain[x] for x in plain), (ours, plain)


@pytest.mark.parametrize("lead", [15, 25])
def test_a_gradient_that_nearly_vanishes_stays_small(backend, lead):
    """From here on float32's own rounding of dP shows, in plain attention too."""
    call, flat = with_sink(lead), with_sink(0)
    errors = gradient_errors(backend.attention, call)
    d_out = normal(call["query"].shape, seed=9)
    peaked, usual = (oracle.attention(**x, d_out=d_out) for x in (call, flat))
    for name in ("query", "key"):
        size, usual_size = (np.linalg.norm(x[f"d_{name}"]) for x in (peaked, usual))
        assert errors[name] * size < 1e-4 * usual_size


@pytest.mark.backends("xla", "gpu")
@pytest.mark.parametrize("H", [32, 64, 96, 128, 192, 256, 512])
def test_within_two_percent_at_any_lead(backend, H):
    if backend.name == "xla" and H not in (64, 512):
        pytest.skip("only the kernels differ by head dim")
    if backend.name == "sm80" and H > 256:
        pytest.skip("this family has no backward pass for wide heads")
    errors = {x: gradient_errors(backend.attention, with_sink(x, H=H)) for x in range(0, 17, 2)}
    assert max(max(x["query"], x["key"]) for x in errors.values()) < 0.02, errors


def test_the_imprecise_config_is_not(backend):
    config = jax_sdpa.Config(precise_gradients=False)
    assert gradient_errors(backend.attention, CALLS["ahead-by-12"], config=config)["query"] > 0.1


@pytest.mark.backends("xla", "sm90", "sm80", "emulated-sm80")
def test_float32(backend):
    """TF32 keeps float16's 11 bits."""
    errors = gradient_errors(backend.attention, with_sink(12, np.float32))
    assert max(errors.values()) < 5e-3, errors


@pytest.mark.memcheck
@pytest.mark.parametrize("queries", [3, 200])
def test_beside_other_features(backend, queries):
    call = inputs(queries, 300, H=40)
    call["query"] = poison(call["query"], [queries, 2])
    call |= {"query_seq_lengths": np.int32([queries, 2]), "mask": coin((queries, 300))}
    call |= {"bias": normal((4, 1, 300)), "sinks": normal((4,), np.float32)}
    check(backend, **call, dropout_rate=0.2, dropout_key=jax.random.key(0))


@pytest.mark.backends("xla", "sm90", "emulated-sm90")
def test_tangents(backend):
    call = CALLS["ahead-by-12"]
    tangents = {"query": normal(call["query"].shape, seed=5)}
    found = check_tangents(backend, **call, tangents=tangents)["out_tangent"]
    exact = oracle.attention(**call, tangents=tangents)["out_tangent"]
    assert np.linalg.norm(np.float64(found) - exact) < 0.01 * np.linalg.norm(exact)
