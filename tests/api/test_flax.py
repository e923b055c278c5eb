"""Flax's layers give the same results with our attention_fn as with their own."""

import functools
import inspect
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa.flax import attention_fn, make_attention_fn

linen = pytest.importorskip("flax.linen")
nnx = pytest.importorskip("flax.nnx")

X = np.random.default_rng(0).normal(size=(2, 3, 6, 16)).astype(np.float32)  # two batch axes
PADDING = (np.arange(6) < np.array([6, 2, 4])[:, None]).astype(np.float32)[None, :, None, None]


def assert_close(results, expected):
    check = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
    jax.tree.map(check, results, expected)


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def linen_layer(**fields):
    return linen.MultiHeadDotProductAttention(4, **{"attention_fn": attention_fn} | fields)


def nnx_layer(**fields):
    defaults = {"attention_fn": attention_fn, "num_kv_heads": 2, "decode": False}
    return nnx.MultiHeadAttention(4, 16, rngs=nnx.Rngs(0), **defaults | fields)


@pytest.fixture(scope="module")
def variables():
    return jax.jit(linen.MultiHeadDotProductAttention(4).init)(jax.random.key(0), X)


def test_linen_with_a_float_mask(variables):
    @functools.partial(jax.jit, static_argnums=0)
    def out_and_gradients(function):
        mask = linen.make_causal_mask(X[..., 0]) * PADDING
        apply = functools.partial(linen_layer(attention_fn=function).apply, mask=mask)
        out, backward = jax.vjp(apply, variables, X)
        return out, backward(X)

    assert_close(out_and_gradients(attention_fn), out_and_gradients(linen.dot_product_attention))


def test_sown_weights(variables):
    """One query has no key, and so attends to all alike."""
    mask = (np.tri(6) * PADDING * (np.arange(6) != 3)[:, None]).astype(bool)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def sown(of_linen, of_nnx):
        options = {"mask": mask, "sow_weights": True}
        _, state = linen_layer(attention_fn=of_linen).apply(variables, X, **options, mutable=True)
        layer = nnx_layer(attention_fn=of_nnx, num_kv_heads=4)
        layer(X, **options)
        return state["intermediates"], jax.tree.leaves(nnx.state(layer, nnx.Intermediate))

    expected = sown(linen.dot_product_attention, nnx.dot_product_attention)
    assert len(jax.tree.leaves(expected)) == 2
    assert_close(sown(attention_fn, attention_fn), expected)


def test_linen_decodes_from_its_cache(variables):
    layer = linen_layer(decode=True)

    def step(cache, x):
        out, cache = layer.apply(variables | cache, x[..., None, :], mutable="cache")
        return cache, out[..., 0, :]

    cache = {"cache": jax.jit(layer.init)(jax.random.key(0), X)["cache"]}
    _, steps = jax.lax.scan(step, cache, np.moveaxis(X, 2, 0))
    whole = jax.jit(linen.MultiHeadDotProductAttention(4).apply)
    assert_close(np.moveaxis(steps, 0, 2), whole(variables, X, mask=np.tri(6)))


def test_nnx_with_grouped_heads_causal_and_decoding():
    call = nnx.jit(lambda layer, x, mask: layer(x, mask=mask, is_causal=True))
    mask = np.broadcast_to(PADDING, (2, 3, 1, 1, 6))
    expected = call(nnx_layer(attention_fn=nnx.dot_product_attention), X, mask)
    assert_close(call(nnx_layer(), X, mask), expected)
    decoder = nnx_layer(decode=True)
    decoder.init_cache(X.shape)
    step = nnx.jit(lambda layer, x: layer(x, mask=mask))
    steps = [step(decoder, X[:, :, t : t + 1]) for t in range(6)]
    assert_close(np.concatenate(steps, axis=2), expected)


def test_causal_decoding_from_the_first_key_is_refused():
    """Some releases of Flax pass `is_causal` on while they decode."""
    cache = np.zeros((1, 6, 2, 8), np.float32)
    with pytest.raises(ValueError, match="leave it out when decoding"):
        attention_fn(cache[:, :1], cache, cache, is_causal=True)


@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout_is_shared_as_flax_shares_it_in_both_passes(broadcast):
    # With equal scores and one-hot values, the output is the dropped-out weights.
    query, key = np.zeros((2, 32, 4, 32), np.float32), np.zeros((2, 32, 2, 32), np.float32)
    value = np.broadcast_to(np.eye(32, dtype=np.float32)[:, None], key.shape)

    @jax.jit
    def weights_and_gradient(rng):
        dropout = {"dropout_rate": 0.25, "dropout_rng": rng, "broadcast_dropout": broadcast}
        out, backward = jax.vjp(functools.partial(attention_fn, query, key, **dropout), value)
        return out, *backward(jnp.ones_like(out))

    weights, gradient = map(np.asarray, weights_and_gradient(jax.random.key(1)))
    kept = weights > 0
    assert_close(weights, kept / 32 / 0.75)
    assert 0.7 < kept.mean() < 0.8
    patterns = {kept[b, :, n].tobytes() for b in range(2) for n in range(4)}
    assert len(patterns) == (1 if broadcast else 8)
    assert_close(gradient[..., 0], np.einsum("btkgs->bsk", weights.reshape(2, 32, 2, 2, 32)))
    assert not np.array_equal(weights, weights_and_gradient(jax.random.key(2))[0])


def test_layers_drop_out_only_in_training(variables):
    apply = jax.jit(linen_layer(dropout_rate=0.5).apply, static_argnames="deterministic")
    expected = jax.jit(linen.MultiHeadDotProductAttention(4).apply)(variables, X)
    assert_close(apply(variables, X, deterministic=True), expected)
    dropped = apply(variables, X, deterministic=False, rngs={"dropout": jax.random.key(0)})
    assert np.abs(dropped - expected).mean() > 0.1


def traced(function, *args, **kwargs):
    return jax.make_jaxpr(functools.partial(function, **kwargs))(*args)


def test_dtype_precision_and_config_arrive():
    half = X.astype(jnp.bfloat16)
    assert traced(attention_fn, half, X, half).out_avals[0].dtype == jnp.float32
    assert traced(attention_fn, X, X, X, dtype=jnp.bfloat16).out_avals[0].dtype == jnp.bfloat16
    with jax.default_matmul_precision("default"):
        assert "full_precision=False" in str(traced(attention_fn, X, X, X))
        for precision in "float32", jax.lax.Precision.HIGHEST, ("default", "highest"):
            assert "full_precision=True" in str(traced(attention_fn, X, X, X, precision=precision))
    config = jax_sdpa.Config(deterministic=True)
    assert repr(config) in str(traced(attention_fn, X, X, X, config=config))


def test_what_cannot_be_honoured_raises(variables):
    with pytest.raises(ValueError, match="qk_attn_weights_einsum"):
        traced(linen_layer(qk_attn_weights_einsum_cls=lambda: jnp.einsum).apply, variables, X)
    with pytest.raises(ValueError, match="precision must be"):
        attention_fn(X, X, X, precision=jax.lax.DotAlgorithmPreset.F32_F32_F32)
    with pytest.raises(ValueError, match="needs a dropout_rng"):
        attention_fn(X, X, X, dropout_rate=0.1)
    with pytest.raises(ValueError, match="leave it out when decoding"):
        attention_fn(X[:, :1], X, X, is_causal=True)


@pytest.mark.parametrize("function", [attention_fn, make_attention_fn(is_causal=True)])
def test_every_keyword_that_linen_offers_is_named(function):
    """linen leaves out, without a word, any keyword that attention_fn does not name."""
    offered = set(inspect.signature(linen.dot_product_attention).parameters)
    assert offered - set(inspect.signature(function).parameters) <= {"einsum_dot_general"}


def test_a_factorys_causality_survives_both_kinds_of_layer(variables):
    causal = make_attention_fn(is_causal=True)
    call = nnx.jit(lambda layer, mask: layer(X, mask=mask))
    flax_own = nnx_layer(attention_fn=nnx.dot_product_attention)
    expected = call(flax_own, linen.make_causal_mask(X[..., 0]))
    assert_close(call(nnx_layer(attention_fn=causal), None), expected)

    expected = jax.jit(linen.MultiHeadDotProductAttention(4).apply)(variables, X, mask=np.tri(6))
    assert_close(jax.jit(linen_layer(attention_fn=causal).apply)(variables, X), expected)


def test_one_causal_layer_trains_and_decodes():
    layer = nnx_layer(attention_fn=make_attention_fn(is_causal=True))
    whole = nnx.jit(lambda layer: layer(X))(layer)
    layer.init_cache(X.shape)
    step = nnx.jit(lambda layer, x: layer(x, decode=True))
    assert_close(np.concatenate([step(layer, X[:, :, t : t + 1]) for t in range(6)], 2), whole)


QKV = np.random.default_rng(1).normal(size=(3, 2, 6, 4, 8)).astype(np.float32)
PAIRS = np.random.default_rng(2).normal(size=(2, 6, 6)).astype(np.float32)


def as_nnx_calls(function, *arrays, **changes):
    """With every default that a layer spells out."""
    defaults = {"mask": None, "dropout_rng": None, "dropout_rate": 0.0, "broadcast_dropout": True}
    defaults |= {"deterministic": True, "dtype": None, "precision": None, "is_causal": False}
    return function(*arrays or QKV, module=None, **defaults | changes)


@pytest.mark.parametrize(
    "options",
    [
        {"bias": PAIRS[0], "mask": PAIRS[1] > 0, "scale": 0.7, "logits_soft_cap": 2.0},
        {"local_window_size": (2, 1), "query_offset": 1, "sinks": np.ones(4, np.float32)},
        {"segment_ids": np.int32([[0, 0, 0, 1, 1, 2]] * 2), "key_value_seq_lengths": [4, 6]},
        {"score_mod": lambda s, b, h, i, j: s + h * j, "mask_mod": lambda b, h, i, j: i != j},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_factory_gives_what_attention_gives(options):
    expected = jax_sdpa.attention(*QKV, **options)
    assert_close(as_nnx_calls(make_attention_fn(**options)), expected)


def test_a_layers_own_arguments_apply_too():
    ours = make_attention_fn(bias=PAIRS[0], mask=PAIRS[1] > -1, is_causal=False)
    out = as_nnx_calls(ours, bias=PAIRS[1], mask=np.float32(PAIRS[0] > -1), is_causal=True)
    both = {"bias": PAIRS.sum(0), "mask": (PAIRS > -1).all(0), "is_causal": True}
    assert_close(out, jax_sdpa.attention(*QKV, **both))


def test_a_layer_with_dropout_still_decides_when_to_drop():
    layer = {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0), "deterministic": False}
    ours = make_attention_fn(dropout_rate=0.5, scale=8**-0.5)
    expected = as_nnx_calls(attention_fn, **layer | {"dropout_rate": 0.5})
    assert_close(as_nnx_calls(ours, **layer), expected)
    assert_close(as_nnx_calls(ours, dropout_rate=0.1), jax_sdpa.attention(*QKV))
    with pytest.raises(ValueError, match="give the layer the dropout_rate"):
        as_nnx_calls(ours)
    with pytest.raises(ValueError, match="the same elements at every step"):
        make_attention_fn(dropout_rate=0.5, dropout_key=jax.random.key(0))


def test_a_factorys_config_and_implementation_arrive_and_pickle():
    config = jax_sdpa.Config(deterministic=True)
    ours = pickle.loads(pickle.dumps(make_attention_fn(config=config, implementation="xla")))
    jaxpr = str(traced(nnx_layer(attention_fn=ours), X))
    assert repr(config) in jaxpr and "implementation='xla'" in jaxpr


def test_options_that_read_the_querys_position_need_it_when_decoding():
    step = functools.partial(as_nnx_calls, mask=np.arange(6) <= 3)
    arrays = QKV[0][:, 3:4], *QKV[1:]
    for options in {"local_window_size": 1}, {"mask_mod": lambda b, h, i, j: abs(i - j) <= 1}:
        with pytest.raises(ValueError, match=f"{next(iter(options))} needs the query's position"):
            step(make_attention_fn(**options), *arrays)
        out = step(make_attention_fn(**options, query_offset=3), *arrays)
        assert_close(out, jax_sdpa.attention(arrays[0], *QKV[1:, :, 2:4]))
    halved = step(make_attention_fn(score_mod=lambda s, b, h, i, j: s / 2), *arrays)
    assert_close(halved, jax_sdpa.attention(arrays[0] / 2, *QKV[1:, :, :4]))
    with pytest.raises(ValueError, match="leave it out when decoding"):
        as_nnx_calls(make_attention_fn(is_causal=True), *arrays)


def test_one_masked_query_stays_causal_in_a_layer_that_does_not_decode(variables):
    """Its mask looks like that of a cache."""
    causal, arrays = make_attention_fn(is_causal=True), (X[:, :, :1], X)
    with pytest.raises(ValueError, match="only the first key"):
        traced(nnx_layer(attention_fn=causal), *arrays, mask=PADDING)
    with pytest.raises(ValueError, match="only the first key"):
        traced(linen_layer(attention_fn=causal).apply, variables, *arrays, mask=PADDING)


def test_a_causal_linen_layer_decodes_but_not_from_a_fixed_offset(variables):
    def second_step(function):
        layer = linen_layer(decode=True, attention_fn=function)
        cache = {"cache": jax.jit(layer.init)(jax.random.key(0), X)["cache"]}
        step = jax.jit(functools.partial(layer.apply, mutable="cache"))
        _, cache = step(variables | cache, X[:, :, :1])
        return step(variables | cache, X[:, :, 1:2])[0]

    expected = second_step(linen.dot_product_attention)
    assert_close(second_step(make_attention_fn(is_causal=True, query_offset=0)), expected)
    with pytest.raises(ValueError, match="the cache's index, a JAX array"):
        second_step(make_attention_fn(local_window_size=1, query_offset=3))


def test_a_wholly_masked_query_gives_what_flax_gives(variables):
    @functools.partial(jax.jit, static_argnums=0)
    def out_and_gradients(function):
        mask = PADDING * PADDING.swapaxes(-1, -2)
        apply = functools.partial(linen_layer(attention_fn=function).apply, mask=mask)
        out, backward = jax.vjp(apply, variables, X)
        return out, backward(X)

    assert_close(out_and_gradients(attention_fn), out_and_gradients(linen.dot_product_attention))


def test_a_factory_refuses_what_it_cannot_pass_on():
    for name in "causal", "deterministic", "query":
        with pytest.raises(TypeError, match=f"got '{name}'.*is_causal"):
            make_attention_fn(**{name: True})
    for name in "return_residual", "return_max_logits":
        with pytest.raises(ValueError, match=f"{name}=True"):
            make_attention_fn(**{name: True})
    additive = make_attention_fn(mask=PAIRS[0])
    for mask in None, np.ones(6):
        with pytest.raises(TypeError, match="mask must have dtype bool"):
            as_nnx_calls(additive, mask=mask)


def test_flax_stays_optional():
    code = "import sys, jax_sdpa; jax_sdpa.flax.attention_fn; sys.exit('flax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_layer_cannot_silently_undo_a_partial(variables):
    with pytest.raises(ValueError, match=r"replaced the is_causal.*make_attention_fn"):
        nnx_layer(attention_fn=functools.partial(attention_fn, is_causal=True))(X)
    with pytest.raises(ValueError, match="replaced the mask"):
        masked = functools.partial(attention_fn, mask=PADDING)
        linen_layer(attention_fn=masked).apply(variables, X)
    # linen leaves this one alone.
    bound, made = functools.partial(attention_fn, is_causal=True), make_attention_fn(is_causal=True)
    assert_close(*(linen_layer(attention_fn=x).apply(variables, X) for x in (bound, made)))
