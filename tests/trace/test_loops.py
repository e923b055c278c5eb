"""Long reductions and dot products: their values, derivatives, bounds, limits and stored form."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_sdpa import trace
from tests.trace import generated, test_derivatives


def on_long_rows(function):
    """A case for test_derivatives.py, whose table becomes one of six rows of 20."""

    def case(t, s, *indices):
        table = jnp.sin(t.reshape(-1, 1) * jnp.arange(1, 9)).reshape(6, 20)
        return function(table, s, *(x % 6 for x in indices))

    return case


def rotated(x, position):
    angles, (u, v) = position * 0.3 ** jnp.arange(10), jnp.split(x, 2)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([u * cos - v * sin, v * cos + u * sin])


def two_layers(width, t, s, b, h, i, j):
    hidden = jax.nn.relu(s * t[0, :width] + t[h, :width])
    return jax.nn.relu((t.T @ t / 5)[:width, :width] @ hidden) @ t[b, :width] / 9


def undefined_in_a_branch(t, s, b, h, i, j):
    def taken():
        return (t[i] * jnp.log(i)) @ t[j] + (t[h] * jnp.log(i - j)) @ t[j]

    return s * lax.cond(i > j, taken, lambda: 1.0)


def logsumexp(x):
    return x.max() + jnp.log(jnp.exp(x - x.max()).sum())


_CASES = {
    "rotary": lambda t, s, b, h, i, j: s + rotated(t[h, 0] * t[i], i) @ rotated(t[j], j),
    "of the score": lambda t, s, b, h, i, j: jnp.tanh(s * t[h] + t[b, 1]).mean() + (s + t[j]).sum(),
    "ties": lambda t, s, b, h, i, j: (s * t[i] - t[j]).max() + jnp.clip(s * t[i], -0.5, 1).min(),
    "argmax": lambda t, s, b, h, i, j: s * t[h, jnp.round(t[i] * s).argmax()],
    "two axes": lambda t, s, b, h, i, j: jnp.cos(t * s + i).mean() + (t * t[j]).sum(1).max(),
    "logsumexp": lambda t, s, b, h, i, j: logsumexp(jax.nn.softplus(s * t[h])),
    "relu of a product": lambda t, s, b, h, i, j: s * jax.nn.relu(t[i] @ t[j]),
    "bilinear": lambda t, s, b, h, i, j: s + t[i] @ (t.T @ t / 9) @ t[j],
    "two layers": functools.partial(two_layers, 20),
    "too long to unroll": functools.partial(two_layers, 12),
    "branch": undefined_in_a_branch,
}
CASES = {name: on_long_rows(function) for name, function in _CASES.items()}


@pytest.mark.slow
def test_generated_code(run):
    test_derivatives.check_generated_code(run, CASES)


@pytest.mark.parametrize("name", ["ties", "relu of a product", "bilinear", "two layers", "branch"])
def test_evaluate(name, on_cpu):
    test_derivatives.check_evaluate(name, CASES[name])


@pytest.mark.quick
def test_second_derivatives(on_cpu):
    test_derivatives.check_second_derivatives("logsumexp", CASES["logsumexp"])


@pytest.mark.quick
def test_a_rule_that_mixes_elements_is_not_taken_for_an_elementwise_one():
    centred = jax.custom_jvp(lambda x: x - x.mean())
    centred.defjvp(lambda x, dx: (centred(*x), dx[0] - dx[0].mean()))
    mod, _ = trace.score_mod(lambda s, b, h, i, j: centred(s * jnp.arange(20))[j])
    assert "custom_jvp that mixes" in mod.unsupported


_random = np.random.default_rng(0)
WORDS = _random.integers(-(2**31), 2**31, (48, 20), dtype=np.int32)
FLOATS = _random.normal(size=(48, 20)).astype(np.float32)
FLOATS[5, [3, 9]] = np.nan
MARKED = np.int32([*range(3, 20), 40])


def masks(xp):
    words, floats, marked = map(xp.asarray, (WORDS, FLOATS, MARKED))
    unsigned, small = words.astype("uint32"), words.astype("int8")
    finite = xp.nan_to_num(floats)  # the bits of a NaN differ from one machine to another

    def guarded(fixed, x):
        return (fixed > 0) & (fixed == x)

    def in_order(x):
        """NumPy's `sum` adds in pairs."""
        return x.sum() if xp is jnp else x.cumsum()[-1]

    return {
        "any": lambda i, j: (marked == j).any(),
        "lists": lambda i, j: ((words[i // 4] & 63) == j).any(),
        "all": lambda i, j: (abs(marked - j) != i).all(),
        "count": lambda i, j: (marked < i).sum() == (marked < j).sum(),
        "guarded": lambda i, j: (marked == i).any() | guarded(marked[1], marked[j % 18]),
        "wrapping": lambda i, j: words[i] @ words[j] > (words[j] | 1).prod(dtype="int32"),
        "narrow": lambda i, j: small[i] @ small[j] > small[j].max() - 127,
        "unsigned": lambda i, j: unsigned[i].max() < (unsigned[j] | 9).max(),
        "bits": lambda i, j: xp.bitwise_xor.reduce(words[j]) < (words[i] >> 9).min(),
        "floats": lambda i, j: (floats[i] - floats[j]).max() < 2.5,
        "argmin": lambda i, j: floats[i].argmin() < small[j].argmax(),
        "last bit": lambda i, j: in_order(finite[i] * finite[j]).view("int32") & 1 == 1,
    }


ROWS, KEYS = np.indices((24, 48), np.int32)


@functools.cache
def traced_masks():
    """Each mask, and its values by NumPy."""
    found = {}
    for name, mask in masks(jnp).items():
        traced = trace.mask_mod(lambda b, h, i, j, mask=mask: mask(i, j))
        assert traced[0].has_loops, name
        with np.errstate(invalid="ignore"):
            found[name] = traced, np.vectorize(masks(np)[name])(ROWS, KEYS)
    return found


@pytest.mark.slow
def test_masks_and_their_bounds(run):
    traced = [x for x, _ in traced_masks().values()]
    for side in (1, 4):
        rows, keys = ROWS[::side, ::side], KEYS[::side, ::side]
        results = run(traced, 0, 0, 0, rows, keys, rows + side - 1, keys + side - 1)
        for (name, (_, seen)), found in zip(traced_masks().items(), results, strict=True):
            np.testing.assert_array_equal(found.value, seen[rows, keys].ravel(), name)
            blocks = seen.reshape(len(rows), side, -1, side)
            full, some = blocks.all((1, 3)).ravel(), blocks.any((1, 3)).ravel()
            assert full[found.surely_all].all() and found.maybe_some[some].all(), name
            if name in ("any", "lists"):
                np.testing.assert_array_equal(found.maybe_some, some)


def test_masks_in_jax(on_cpu):
    for name, (traced, seen) in traced_masks().items():
        found = generated.evaluated(traced, None, 0, 0, ROWS, KEYS)
        np.testing.assert_array_equal(found, seen.ravel(), name)


@pytest.mark.quick
def test_int64_loops_reach_the_kernels_only_if_they_fit():
    def reason(reduce):
        return trace.mask_mod(lambda b, h, i, j: reduce(jnp.asarray(WORDS)[j]) > i)[0].unsupported

    with jax.enable_x64():
        assert reason(lambda x: (x > 0).sum()) is None
        assert "int64" in reason(lambda x: x.astype(jnp.int64).sum())
        assert "int64" in reason(lambda x: (x & 7).astype(jnp.int64).prod())


@pytest.mark.quick
def test_the_limits_on_work():
    def reason(*widths):
        def network(s, b, h, i, j):
            x = jnp.log1p(abs(i - j))[None]
            for width in widths:
                x = jax.nn.relu(np.ones((width, len(x))) @ x + np.ones(width))
            return s + np.ones(len(x)) @ x

        return trace.score_mod(network)[0].unsupported

    assert reason(512) is None and reason(32, 32) is None  # as in Swin V2 and FIRE
    assert reason(128, 128) == "loops of more than 32768 operations for each score"
    assert "loops whose gradient takes more than" in reason(48, 48)


@pytest.mark.quick
def test_stored_form():
    (mod, _), _ = traced_masks()["any"]
    stored = json.loads(json.dumps(mod.to_json()))
    # A release that has no loops then says to upgrade.
    assert stored["version"] == 2 and trace.Mod.from_json(stored) == mod
    *body, (op, kind, (_, element), _) = stored["nodes"]
    with pytest.raises(ValueError, match="damaged"):
        trace.Mod.from_json(stored | {"nodes": body})
    with pytest.raises(ValueError, match="unknown operation"):
        trace.Mod.from_json(stored | {"nodes": [*body, [op, kind, [element, element], 0]]})
