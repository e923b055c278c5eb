"""Programs in which XLA may hand our call a part of a larger array."""

import jax
import jax.numpy as jnp

from tests.cuda.calls import array


def over_its_keys(attention, x):
    return x.at[1].set(attention(x[1][..., ::-1] * 3, x[1], x[1]))


def over_its_keys_in_a_loop(attention, x):
    def body(i, x):
        layer = jax.lax.dynamic_slice_in_dim(x, i, 1, allow_negative_indices=False)
        out = attention(layer[..., ::-1] * 3, layer, layer)
        return jax.lax.dynamic_update_slice_in_dim(x, out, i, 0, allow_negative_indices=False)

    return jax.lax.fori_loop(0, len(x), body, x)


def _over_the_cotangent(which):
    def run(attention, x):
        _, pull_back = jax.vjp(attention, x[0] * 2, x[2] * 2, x[3] * 2)
        return x.at[1].set(pull_back(x[1])[which])

    return run


def cut_bias(attention, x, bias):
    return jax.value_and_grad(lambda x: attention(x, x, x, bias[1:257]).sum())(x)


def _cut(flat, start):
    return flat[start : start + 256 * 8 * 64].reshape(1, 256, 8, 64)


def cut_query_and_cotangent(attention, flat, x):
    out, pull_back = jax.vjp(lambda x: attention(_cut(flat, 1), x, x), x)
    return out, pull_back(_cut(flat, 3))


def cut_keys_and_values(attention, flat, x):
    return jax.value_and_grad(lambda x: attention(x, _cut(flat, 1), _cut(flat, 3)).sum())(x)


def layers_of_a_stacked_cache(attention, query, keys, values):
    query = attention(query, keys[1], values[1])
    return jax.lax.scan(lambda x, cache: (attention(x, *cache), None), query, (keys, values))[0]


LONG, SHORT, FLAT = array(4, 8192, 8, 64), array(1, 256, 8, 64), array(140_000)
STACKED = array(4, 2, 4096, 8, 64)
PROGRAMS = {
    "over-its-keys": (over_its_keys, LONG),
    "over-its-keys-in-a-loop": (over_its_keys_in_a_loop, LONG),
    "dq-over-the-cotangent": (_over_the_cotangent(0), LONG),
    "dk-over-the-cotangent": (_over_the_cotangent(1), LONG),
    "dv-over-the-cotangent": (_over_the_cotangent(2), LONG),
    "cut-bias": (cut_bias, SHORT, array(300, dtype=jnp.float32)),
    "cut-query-and-cotangent": (cut_query_and_cotangent, FLAT, SHORT),
    "cut-keys-and-values": (cut_keys_and_values, FLAT, SHORT),
    "stacked-cache": (layers_of_a_stacked_cache, array(2, 1, 8, 64), STACKED, STACKED),
}
