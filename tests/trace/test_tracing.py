"""What a function becomes: its captures, its identity, its stored form, and its errors."""

import functools
import itertools
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.special import gammaln

from jax_sdpa import trace
from jax_sdpa.trace import builder, program
from tests.trace import patterns

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("on_cpu")]

TABLE = np.linspace(1, 2, 12, dtype=np.float32).reshape(3, 4)
SCORE = np.random.default_rng(0).uniform(1, 2, (2, 3, 4, 5)).astype(np.float32)
BLOCK = np.indices(SCORE.shape, np.int32, sparse=True)


def on_block(function, score=SCORE):
    mod, captures = trace.score_mod(function)
    return trace.evaluate(mod, [x[None] for x in captures], score, *BLOCK)


def directly(function):
    points = [x.ravel() for x in np.broadcast_arrays(SCORE, *BLOCK)]
    return jax.jit(jax.vmap(function))(*points).reshape(SCORE.shape)


def scaled(table, outer=lambda x: x):
    return lambda s, b, h, i, j: outer(s * jnp.asarray(table)[h, i]) + j // 2


def test_captures_are_flat_and_wide():
    half, small = jnp.asarray(TABLE, jnp.bfloat16), jnp.asarray([-3, 2], jnp.int8)
    flags, gain = jnp.asarray([True, False]), jnp.asarray(2.0)

    def function(s, b, h, i, j):
        return jnp.where(flags[j], s * half[h, i], s * gain) + (small[b] * i) + 0.5

    mod, captures = trace.score_mod(function)
    assert mod.unsupported is None
    assert [(x.size, x.dtype) for x in mod.captures] == [(x.size, x.dtype) for x in captures]
    found = sorted((x.shape, str(x.dtype)) for x in captures)
    assert found == [((1,), "float32"), ((2,), "bool"), ((2,), "int32"), ((12,), "float32")]
    np.testing.assert_allclose(on_block(function), directly(function), 1e-6)


def test_fixed_work_is_done_outside():
    def function(s, b, h, i, j):
        return s + (2.0 ** -jnp.arange(3))[h] * jnp.sort(jnp.asarray(TABLE.T) @ TABLE)[i, 0]

    mod, captures = trace.score_mod(function)
    assert mod.unsupported is None and not {"pow", "exp2"} & {x.op for x in mod.nodes}
    np.testing.assert_allclose(captures[0], [1, 0.5, 0.25])
    assert not trace.score_mod(lambda s, b, h, i, j: s / jnp.sqrt(jnp.float32(64)))[1]


def test_division_is_one_operation_with_one_capture():
    size = jnp.asarray(3)
    mod, captures = trace.mask_mod(lambda b, h, i, j: i // size == j % size)
    assert len(captures) == 1
    assert [x.op for x in mod.nodes if len(x.operands) > 1] == ["floor_divide", "modulo", "equal"]


def test_a_namesake_of_an_idiom_keeps_its_meaning():
    @jax.jit
    def remainder(x, y):
        return x - y

    found = on_block(lambda s, b, h, i, j: s + remainder(j, 2))
    np.testing.assert_allclose(found, SCORE + (BLOCK[3] - 2), 1e-6)


def test_uses():
    assert trace.score_mod(scaled(TABLE))[0].uses == {"score", "h", "q", "kv"}
    assert trace.score_mod(scaled(TABLE, gammaln))[0].uses == {"score", "h", "q", "kv"}
    assert trace.mask_mod(lambda b, h, i, j: (j >= 0) & (i > b))[0].uses == {"b", "q"}
    assert not trace.mask_mod(lambda b, h, i, j: True)[0].uses


@pytest.mark.parametrize("outer", [jax.nn.softplus, lambda x: gammaln(jax.nn.softplus(x))])
def test_equal_computations_are_equal(outer):
    first, second = (trace.score_mod(scaled(x, outer))[0] for x in (TABLE, 2 * TABLE))
    assert first == second and hash(first) == hash(second)
    assert first != trace.score_mod(scaled(TABLE.T, outer))[0]
    assert first != trace.score_mod(scaled(TABLE, lambda x: outer(x * 1.0000001)))[0]


def test_custom_rules_tell_functions_apart():
    def with_gain(gain):
        function = jax.custom_vjp(lambda x: x)
        function.defvjp(lambda x: (x, None), lambda _, g: (jnp.minimum(g, gain),))
        return scaled(TABLE, function)

    one, again, two = (trace.score_mod(with_gain(x))[0] for x in (0.25, 0.25, 0.5))
    assert "custom_vjp" in one.unsupported and one == again != two
    slope = jax.grad(lambda s: on_block(with_gain(0.25), s).sum())(SCORE)
    np.testing.assert_allclose(slope[0, :, :, 0], 0.25 * TABLE)


def test_a_function_is_traced_afresh():
    state = {"gain": 1.0}

    def function(s, b, h, i, j):
        return s * state["gain"]

    before = trace.score_mod(function)[0]
    state["gain"] = 2.0
    assert trace.score_mod(function)[0] != before


def test_json():
    def function(s, b, h, i, j):
        odd = jnp.where(i < j, -jnp.inf, jnp.where(i == j, jnp.nan, s * 0.1 - 0.0))
        return odd + jax.nn.relu(jnp.asarray(TABLE)[h, j])

    mod, _ = trace.score_mod(function)
    stored = json.loads(json.dumps(mod.to_json(), allow_nan=False))
    assert trace.Mod.from_json(stored) == mod
    with pytest.raises(ValueError, match="upgrade"):
        trace.Mod.from_json(stored | {"version": program.VERSION + 1})
    with pytest.raises(ValueError, match="unknown operation"):
        trace.Mod.from_json(stored | {"nodes": [["exit()", "int", [], 0]]})


def test_version_1_stays_readable():
    nodes = [["kv", "int", [], 0], ["q", "int", [], 0], ["less_equal", "bool", [0, 1], 0]]
    stored = {"version": 1, "captures": [], "nodes": nodes}
    mod, _ = trace.mask_mod(lambda b, h, i, j: j <= i)
    assert trace.Mod.from_json(stored) == mod and mod.to_json() == stored


def test_source_holds_no_text_of_the_function():
    @jax.jit
    def secret_name(s, b, h, i, j):
        return jax.ad_checkpoint.checkpoint_name(s * 2, "secret_label")

    source = trace.cuda_source(trace.score_mod(secret_name)[0], None)
    assert "score_mod" in source and "secret" not in source and "mask_mod" not in source
    assert trace.cuda_source(None, None) == ""


UNSUPPORTED = {
    "lgamma": scaled(TABLE, gammaln),
    "scan": scaled(TABLE, lambda x: lax.fori_loop(0, 17, lambda n, y: (y + x) / 3, x)),
    "cumsum": lambda s, b, h, i, j: (s * jnp.arange(40)).cumsum()[j],
    "random": lambda s, b, h, i, j: (
        s + jax.random.uniform(jax.random.fold_in(jax.random.key(3), j))
    ),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_unsupported_functions_run_in_jax(name):
    function = UNSUPPORTED[name]
    mod, _ = trace.score_mod(function)
    assert name in mod.unsupported
    found, slope = jax.jit(
        lambda s: jax.jvp(functools.partial(on_block, function), (s,), (s / s,))
    )(SCORE)
    np.testing.assert_allclose(found, directly(function), 1e-5, 1e-5)
    np.testing.assert_allclose(slope, directly(jax.grad(function)), 1e-5, 1e-5)
    with pytest.raises(ValueError, match=name):
        mod.to_json()


@pytest.mark.parametrize("outer", [jax.nn.softplus, gammaln])
@pytest.mark.parametrize("how", ["vmap", "batched", "scan", "shard_map"])
def test_under_transformations(how, outer):
    tables = np.stack([TABLE, TABLE + 1])

    def of(table):
        mod, _ = trace.score_mod(scaled(table, outer))
        assert mod == trace.score_mod(scaled(TABLE, outer))[0]
        return on_block(scaled(table, outer))

    def batched(tables):
        mod, _ = trace.score_mod(scaled(TABLE, outer))
        return trace.evaluate(mod, [tables.reshape(2, 1, -1)], *(x[None] for x in (SCORE, *BLOCK)))

    mesh, rows = jax.sharding.Mesh(jax.devices("cpu")[:2], "x"), jax.P("x")
    mapped = {
        "vmap": jax.vmap(of),
        "batched": batched,
        "scan": functools.partial(lax.map, of),
        "shard_map": jax.shard_map(
            lambda x: of(x[0])[None], mesh=mesh, in_specs=rows, out_specs=rows
        ),
    }[how]
    found = jax.jit(jax.grad(lambda x: mapped(x).sum()))(tables)
    expected = jax.jit(jax.grad(lambda x: outer(SCORE * x[:, None, ..., None]).sum()))(tables)
    np.testing.assert_allclose(found, expected, 1e-5, 1e-5)


@pytest.mark.parametrize("manual", [{"x"}, {"x", "y"}])
def test_a_function_traced_in_shard_map_runs_on_local_data(manual):
    def outer(x):
        return gammaln(lax.fori_loop(0, 2, lambda n, y: jax.nn.softplus(y) * x, x) + 3)

    found = []

    def local(table):
        mod, captures = trace.score_mod(scaled(jax.nn.relu(table), outer))
        found.append(mod)
        return captures[0]

    mesh, rows = jax.sharding.Mesh([jax.devices("cpu")[:2]], ("y", "x")), jax.P("x")
    mapped = jax.shard_map(local, mesh=mesh, in_specs=rows, out_specs=rows, axis_names=manual)
    flat = np.asarray(jax.jit(mapped)(np.tile(TABLE, (2, 1))))[None, : TABLE.size]

    # Under jit, as in a back end. JAX's eager dispatch would keep the mesh of an earlier case.
    @jax.jit
    def evaluate(captures):
        return trace.evaluate(found[0], [captures], SCORE, *BLOCK)

    values, _ = jax.jvp(evaluate, (flat,), (flat,))
    np.testing.assert_allclose(values, directly(scaled(TABLE, outer)), 1e-5)


def test_results_keep_their_broadcast_shapes():
    for outer in (jnp.sin, gammaln):
        assert on_block(lambda s, b, h, i, j, f=outer: f(1.0 + j)).shape == (1, 1, 1, 5)
    assert on_block(lambda s, b, h, i, j: 0.0).shape == (1, 1, 1, 1)


def test_with_64_bits_and_strict_ranks():
    plain = {name: trace.mask_mod(mask)[0] for name, mask in patterns.masks().items()}
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        assert {name: trace.mask_mod(mask)[0] for name, mask in patterns.masks().items()} == plain
        order, wide = jnp.asarray([2, -1, 0]), jnp.asarray(TABLE, jnp.float64)

        def function(s, b, h, i, j):
            return (s + jnp.where(i < j, 1, 0) * 0.5 + j % 3) * wide[order[h], order[i] // 2]

        assert trace.score_mod(function)[0].unsupported is None
        found = on_block(function)
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, directly(function), 1e-6)

        def overflows(s, b, h, i, j):
            return s + j.astype(jnp.int64) * 2**30 % 7

        assert "int64" in trace.score_mod(overflows)[0].unsupported
        np.testing.assert_allclose(on_block(overflows), directly(overflows), 1e-6)


def sines(count, x):
    return functools.reduce(lambda x, _: jnp.sin(x), range(count), x)


def test_the_longest_program():
    function = functools.partial(sines, trace.MAX_OPERATIONS)
    assert trace.score_mod(lambda s, *_: function(s))[0].unsupported is None


@pytest.mark.parametrize(
    "function",
    [
        lambda s, *_: sines(trace.MAX_OPERATIONS + 1, s),
        lambda s, *_: sines(400, s * jnp.ones(2)).sum(),
        lambda s, *_: (s * jnp.arange(16**4).reshape((16,) * 4)).prod(0).prod(0).prod(0).prod(0),
    ],
)
def test_a_longer_one_soon_goes_to_jax(function, monkeypatch):
    made = itertools.count()
    monkeypatch.setattr(builder, "Node", lambda *x, **y: (next(made), program.Node(*x, **y))[1])
    assert trace.score_mod(function)[0].unsupported == "more than 256 operations"
    assert next(made) < 100_000


def test_many_captures():
    def function(s, b, h, i, j):
        return sum((jnp.asarray(TABLE[0] + n)[i] for n in range(20)), s)

    mod, captures = trace.score_mod(function)
    assert mod.unsupported is None and len(captures) == 20
    np.testing.assert_allclose(on_block(function), directly(function), 1e-6)


@pytest.mark.parametrize(
    ("role", "function", "error", "advice"),
    [
        ("score_mod", TABLE, TypeError, "must be a function.*`bias`"),
        ("mask_mod", lambda i, j: j <= i, TypeError, "must take 4 arguments"),
        ("score_mod", lambda s, b, h, i, j: s + TABLE[h, j], TypeError, "jnp.asarray"),
        ("score_mod", lambda s, b, h, i, j: s + [1, 2][h], TypeError, "jnp.asarray"),
        ("score_mod", lambda s, b, h, i, j: s if j <= i else 0.0, TypeError, "jnp.where"),
        ("score_mod", lambda s, b, h, i, j: math.exp(s), TypeError, "`math`"),
        ("mask_mod", lambda b, h, i, j: j <= i and j > 2, TypeError, "`and`"),
        ("score_mod", lambda s, b, h, i, j: s + TABLE[0], ValueError, r"shape \(4,\)"),
        ("score_mod", lambda s, b, h, i, j: j <= i, TypeError, "returns bool.*mask_mod"),
        ("score_mod", lambda s, b, h, i, j: None, TypeError, "returns NoneType"),
        ("mask_mod", lambda b, h, i, j: i - j, TypeError, "returns int32.*comparison"),
        ("mask_mod", lambda b, h, i, j: (i < j, i > j), TypeError, "returns tuple"),
        ("mask_mod", lambda b, h, i, j: jnp.tri(2**16, dtype=bool)[i, j], ValueError, "elements"),
    ],
)
def test_errors(role, function, error, advice):
    with pytest.raises(error, match=f"^{role} .*{advice}"):
        getattr(trace, role)(function)
