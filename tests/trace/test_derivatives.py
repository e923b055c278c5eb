"""Values, slopes and capture gradients against JAX's own, for the function as it was written."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_sdpa import trace
from jax_sdpa.trace import program
from tests.trace import generated

TABLE = np.random.default_rng(0).normal(size=(3, 5)).astype(np.float32)
_random = np.random.default_rng(1)
SCORE = np.array([0, 1, -1, 0.5, 1e-3, -0.05, 0.15, *_random.normal(0, 2, 33)], np.float32)
INDICES = [_random.integers(low, 8, 40).astype(np.int32) for low in (0, 0, -8, 0)]


@jax.custom_jvp
def straight_through(x, gain):
    return jnp.round(x) * gain


@straight_through.defjvp
def _(primals, tangents):
    return straight_through(*primals), tangents[0] * primals[1] ** 2 + 3 * tangents[1]


@jax.custom_vjp
def reversed_gradient(x, gain):
    return x * gain


reversed_gradient.defvjp(
    lambda x, gain: (x * gain, (x, gain)), lambda saved, g: (-g * saved[1] ** 2, g * saved[0] / 2)
)


def _switch(t, s, b, h, i, j):
    """Two branches share a logarithm that the third must not differentiate."""
    branches = [
        lambda: s * jnp.log(t[h, j]),
        lambda: lax.cond(i > 0, lambda: jnp.log(t[h, j]) / i, lambda: s),
        lambda: jnp.sqrt(-t[h, j]) * s,
    ]
    return lax.switch(jnp.where(t[h, j] > 0, b % 2, 2), branches)


def _within_domain(name):
    def function(t, s, b, h, i, j):
        x = s / 8
        x = x + 2 if name in ("log", "log2", "sqrt", "rsqrt", "acosh", "cbrt") else x
        return (getattr(lax, name, None) or getattr(jnp, name))(x)

    return function


FUNCTIONS = {name: _within_domain(name) for name in program.FUNCTIONS}
CASES = {
    "table": lambda t, s, b, h, i, j: s + t[h, jnp.clip(j - i, -2, 2) + 2],
    "two loads": lambda t, s, b, h, i, j: s * t[h][j] / (3 + t[b, i] ** 2),
    "one load twice": lambda t, s, b, h, i, j: t[h, j] * s + jnp.sin(t[h, j] * i * 100),
    "fill": lambda t, s, b, h, i, j: s * t.at[h, i].get(mode="fill", fill_value=2),
    "clip": lambda t, s, b, h, i, j: s * t.at[h, i].get(mode="clip"),
    "gather": lambda t, s, b, h, i, j: s * t[jnp.stack([h, b]), i].sum(),
    "views": lambda t, s, b, h, i, j: s * (t[h] * i)[::-1][1:].reshape(2, 2).T[b, j],
    "vectors": lambda t, s, b, h, i, j: s * (t[h] @ t[b]) + jnp.abs(t[h] - t[b]).max(),
    "joined": lambda t, s, b, h, i, j: jnp.concatenate([t[h], s[None], jnp.split(t[b], [2])[1]])[j],
    "hoisted": lambda t, s, b, h, i, j: s * jnp.exp(t @ t.T)[h, b] / 100 + t.sum(),
    "stopped": lambda t, s, b, h, i, j: s * lax.stop_gradient(s + t[h, j]) + t[h, j],
    "ties": lambda t, s, b, h, i, j: jnp.clip(s, 0, 1) + abs(s) + lax.clamp(-1.0, s, t[h, j]),
    "relu": lambda t, s, b, h, i, j: jax.nn.relu(s) ** 2 + jax.nn.relu(s) * jax.nn.sigmoid(s),
    "softplus": lambda t, s, b, h, i, j: jax.nn.softplus(s * t[h, j]),
    "gelu": lambda t, s, b, h, i, j: jax.nn.gelu(s) + jax.nn.silu(s),
    "custom": lambda t, s, b, h, i, j: straight_through(s, t[h, j]),
    "cap": lambda t, s, b, h, i, j: 30 * jnp.tanh(s / 30),
    "powers": lambda t, s, b, h, i, j: 2**s + (1 + s * s) ** t[h, j] + (s + 9) ** -2,
    "steps": lambda t, s, b, h, i, j: jnp.sign(s) * s + jnp.floor(s) + s % (t[h, j] + 4),
    "angle": lambda t, s, b, h, i, j: jnp.arctan2(s, t[h, j]) + jnp.copysign(s, t[b, j]),
    "cond": lambda t, s, b, h, i, j: lax.cond(i < j, lambda: s * t[h, j], lambda: -s),
    "undefined branch": lambda t, s, b, h, i, j: (
        s - lax.cond(i > j, lambda: t[h, 0] * jnp.log(i - j), lambda: 0.0)
    ),
    "root": lambda t, s, b, h, i, j: lax.cond(s * t[b, 1] > 0, jnp.sqrt, jnp.sin, s * t[b, 1]),
    "switch": _switch,
    "vector relu": lambda t, s, b, h, i, j: jax.nn.relu(s * t[h]) @ t[b],
    "custom_vjp": lambda t, s, b, h, i, j: reversed_gradient(s, t[h, j]),
    "loop": lambda t, s, b, h, i, j: lax.fori_loop(0, 3, lambda n, x: jnp.sin(x) * t[h, n], s),
    "buckets": lambda t, s, b, h, i, j: (
        s * jnp.searchsorted(jnp.sort(t[0]), s) + t[h, jnp.digitize(i, jnp.array([-3, 0, 4]))]
    ),
    "exponents": lambda t, s, b, h, i, j: jnp.ldexp(s + 9, b - 3) + jnp.frexp(s + 9)[1],
    "select": lambda t, s, b, h, i, j: jnp.select([i < 0, i < j], [s, -s], (t[h] * s).argmin()),
    "hidden": lambda t, s, b, h, i, j: jnp.where(j <= i, jax.checkpoint(jnp.sin)(s), -jnp.inf),
    "bfloat16": lambda t, s, b, h, i, j: s + t.astype(jnp.bfloat16)[h, j] * (i % 3),
}


def close(found, expected, name):
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-5, err_msg=name)


@functools.cache
def by_jax(case):
    """The value, and its gradients by the table and the score, at each point."""
    # Not under `vmap`, where JAX drops the gradient of a clamped index that it otherwise keeps.
    function = jax.jit(jax.value_and_grad(case, (0, 1)))
    with jax.default_device(jax.devices("cpu")[0]):
        results = [function(TABLE, *point) for point in zip(SCORE, *INDICES, strict=True)]
    return jax.tree.map(lambda *x: np.stack(x), *results)


def traced(case, table=TABLE):
    mod, captures = trace.score_mod(functools.partial(case, jnp.asarray(table)))
    assert mod.unsupported is None
    return mod, captures


def captures_as_floats(case, table):
    return [x.astype(np.float32) for x in traced(case, table)[1]]


def test_generated_code(run):
    check_generated_code(run, FUNCTIONS | CASES)


@jax.default_matmul_precision("highest")  # a GPU would multiply the tables in TF32
def check_generated_code(run, cases):
    results = run([traced(case) for case in cases.values()], SCORE, *INDICES)
    for (name, case), found in zip(cases.items(), results, strict=True):
        value, (by_table, slope) = by_jax(case)
        close(found.value, value, name)
        close(found.slope, slope, name)
        if found.gradients:
            chains = jax.jit(jax.jacfwd(functools.partial(captures_as_floats, case)))(TABLE)
            pairs = zip(found.gradients, chains, strict=True)
            close(sum(np.tensordot(x, y, 1) for x, y in pairs), by_table, name)
        else:
            assert not by_table.any()


def test_generated_tangents(run):
    names = ("two loads", "stopped", "softplus", "powers", "switch", "undefined branch")
    check_generated_tangents(run, {name: CASES[name] for name in names})


@jax.default_matmul_precision("highest")
def check_generated_tangents(run, cases):
    """Against JAX's derivatives of `evaluate`, which the other tests hold to the function."""
    programs = [traced(case) for case in cases.values()]
    moves = [[np.cos(np.float32(x)).astype(x.dtype) for x in own] for _, own in programs]
    moving = [(mod, [*own, *x]) for (mod, own), x in zip(programs, moves, strict=True)]
    results = run(moving, SCORE, *INDICES, moving=True)
    for name, (mod, captures), own, found in zip(cases, programs, moves, results, strict=True):
        floats = [n for n, x in enumerate(mod.captures) if x.type == program.FLOAT]
        with jax.default_device(jax.devices("cpu")[0]):
            tangent, (by_score, by_captures) = tangents_by_jax(mod, floats, captures, own)
        # Second derivatives are larger, and the fast functions' errors with them.
        compare = functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=1e-4, err_msg=name)
        compare(found.tangent, tangent)
        compare(found.of_score_gradient, by_score)
        for n, expected in zip(floats, by_captures, strict=True):
            compare(found.of_gradients[n], expected.reshape(len(SCORE), -1))


def tangents_by_jax(mod, floats, captures, moves):
    captures = jax.device_get(captures)

    def at(point):
        def function(score, own):
            arrays = [own[floats.index(n)] if n in floats else x for n, x in enumerate(captures)]
            indices = (x.reshape(1, 1, 1) for x in (score, *point[1:]))
            return trace.evaluate(mod, arrays, *indices).reshape(())

        def weighed(*primals):
            direction = np.float32(generated.SCORE_TANGENT), [moves[n] for n in floats]
            value, tangent = jax.jvp(function, primals, direction)
            return generated.GRADIENT_TANGENT * value + generated.GRADIENT * tangent, tangent

        return jax.grad(weighed, (0, 1), has_aux=True)(point[0], [captures[n] for n in floats])[
            ::-1
        ]

    return jax.jit(lambda *points: lax.map(at, points))(SCORE, *INDICES)


@pytest.mark.parametrize("name", CASES)
def test_evaluate(name, on_cpu):
    check_evaluate(name, CASES[name])


def check_evaluate(name, case):
    def values(table, score):
        points = (x.reshape(1, 1, -1) for x in (score, *INDICES))
        return trace.evaluate(*traced(case, table), *points).ravel()

    value, (by_table, slope) = by_jax(case)
    both = jax.jit(lambda *x: (values(*x), jax.jacrev(values, (0, 1))(*x)))
    found, (found_by_table, found_by_score) = both(TABLE, SCORE)
    close(found, value, name)
    close(found_by_table, by_table, name)
    close(np.diagonal(found_by_score), slope, name)


@pytest.mark.parametrize("name", ["relu", "softplus", "custom", "vector relu", "root", "switch"])
def test_second_derivatives_follow_custom_rules_and_branches(name, on_cpu):
    check_second_derivatives(name, CASES[name])


def check_second_derivatives(name, case):
    def ours(score, *indices):
        points = (x.reshape(1, 1, 1) for x in (score, *indices))
        return trace.evaluate(*traced(case), *points).reshape(())

    found, expected = (
        lax.map(lambda x, f=function: jax.jacfwd(jax.grad(f))(*x), (SCORE, *INDICES))
        for function in (ours, functools.partial(case, jnp.asarray(TABLE)))
    )
    close(found, expected, name)


@pytest.mark.parametrize("name", ["undefined branch", "root", "switch"])
def test_branches_in_a_function_that_only_jax_runs(name, on_cpu):
    def case(t, s, b, h, i, j):
        return CASES[name](t, s, b % 3, h % 3, i, j % 5) + lax.lgamma(j + 1.0)

    def values(table, score):
        mod, captures = trace.score_mod(functools.partial(case, table))
        assert mod.unsupported == "lgamma"
        return trace.evaluate(mod, captures, *(x[None, None] for x in (score, *INDICES))).ravel()

    value, (by_table, slope) = by_jax(case)
    found_by_table, found_by_score = jax.jit(jax.jacrev(values, (0, 1)))(TABLE, SCORE)
    close(jax.jit(values)(TABLE, SCORE), value, name)
    close(found_by_table, by_table, name)
    close(np.diagonal(found_by_score), slope, name)


def test_costs():
    additive = trace.cost(traced(CASES["table"])[0])
    assert (additive.has_slope, additive.loads) == (False, 1)
    assert [(x.capture, x.uses) for x in additive.sites] == [(0, {"h", "q", "kv"})]
    scaled = trace.cost(traced(CASES["two loads"])[0])
    assert (scaled.has_slope, scaled.operations, scaled.loads, len(scaled.sites)) == (True, 2, 0, 2)
    either, _ = trace.score_mod(lambda s, b, h, i, j: jnp.where(i < j, s - 1, s))
    assert not trace.cost(either).has_slope
    frozen, _ = traced(lambda t, s, b, h, i, j: s + lax.stop_gradient(t[h, j]))
    assert not trace.cost(frozen).sites
