"""`score_mod` and its captures' gradients, against JAX's own derivatives of the whole matrix."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_sdpa
from jax_sdpa import mods
from tests import oracle
from tests.harness import assert_identical, check, coin, inputs, jit, normal, random_tangents

# A function of the captures, and those.
MODS = {
    "alibi": (mods.alibi, np.float32([0.9, 0.2, 0.03, 0.002])),
    "relative": (mods.relative_bias, normal((4, 41), np.float32)),
    "t5": (functools.partial(mods.t5_bias, max_distance=30), normal((4, 16), np.float32)),
    "temperature": (
        lambda x: lambda s, b, h, i, j: x[b, h] * jnp.tanh(s) + jax.nn.sigmoid(s * x[0, 0]),
        2 + normal((2, 4), np.float32),
    ),
    "per-token": (
        lambda x: lambda s, b, h, i, j: s * jnp.exp(x[0, i] / 4) + x[1, j],
        normal((2, 400), np.float32),
    ),
    # NaN where the key comes after the query, and for a negative position.
    "undefined-where-hidden": (
        lambda x: lambda s, b, h, i, j: s / jnp.sqrt(x[h] * (i - j + 1)) + jnp.log(j + 1.0),
        np.float32([1, 2, 3, 4]),
    ),
    "undefined-where-not-taken": (
        lambda x: (
            lambda s, b, h, i, j: (
                lax.cond(s > 0, lambda: jnp.sqrt(s) * s * s / (1 + s), lambda: s)
                - lax.cond(i > j, lambda: x[h] * jnp.log(i - j), lambda: 0.0)
            )
        ),
        np.float32([1, 0.5, 0.25, 2]),
    ),
    "hides-keys": (
        lambda x: lambda s, b, h, i, j: jnp.where((i % 50 == 3) | (j % 3 == 1), -jnp.inf, x[h] * s),
        np.float32([1, -1, 0.5, 2]),
    ),
}


def whole_matrix(query, key, value, score_mod, bias=0.0, logits_soft_cap=None, **masks):
    """In float32. The function is called only where the key is visible."""
    batch, _, heads, depth = query.shape
    key, value = (jnp.repeat(x, heads // x.shape[2], 2) for x in (key, value))
    scores = jnp.einsum("btnh,bsnh->bnts", query, key, precision="highest") / depth**0.5
    if logits_soft_cap:
        scores = logits_soft_cap * jnp.tanh(scores / logits_soft_cap)
    b, h, i, j = seen = np.nonzero(oracle.visibility(scores.shape, **masks))
    positions = i + np.broadcast_to(masks.get("query_offset", 0), batch)[b]
    # Or XLA would spend seconds on folding these constants.
    seen, indices = jax.lax.optimization_barrier((seen, tuple(np.int32([b, h, positions, j]))))
    changed = jax.vmap(score_mod)((scores + bias)[seen], *indices)
    scores = jnp.full_like(scores, -jnp.inf).at[seen].set(changed)
    is_empty = (scores == -jnp.inf).all(-1, keepdims=True)
    weights = jnp.where(is_empty, 0, jax.nn.softmax(jnp.where(is_empty, 0, scores)))
    return jnp.einsum("bnts,bsnh->btnh", weights, value, precision="highest")


def as_function(attention, name, **options):
    def attend(point):
        point = dict(point)
        return attention(**options, score_mod=MODS[name][0](point.pop("capture")), **point)

    return attend


def wide(tree):
    return jax.tree.map(np.float32, tree)


def both_passes(attend, point):
    out, pull_back = jax.vjp(attend, point)
    return {"out": out} | pull_back(normal(out.shape).astype(out.dtype))[0]


def assert_close(found, exact):
    """Within a few roundings to bfloat16."""
    for (path, x), y in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(exact), strict=True):
        assert np.linalg.norm(np.float32(x) - y) < 0.01 * np.linalg.norm(y), path


def exactly(function, *arrays):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jit(function)(*wide(arrays)))


def check_mod(attention, name, point, **options):
    point = point | {"capture": MODS[name][1]}
    found = jit(functools.partial(both_passes, as_function(attention, name, **options)))(point)
    plain = as_function(whole_matrix, name, **options)
    assert_close(found, exactly(functools.partial(both_passes, plain), point))
    return found


@pytest.mark.memcheck
@pytest.mark.parametrize("name", MODS)
def test_values_and_gradients(backend, name):
    check_mod(backend.attention, name, inputs(230, 300, H=32), is_causal=name != "relative")


@pytest.mark.memcheck
@pytest.mark.parametrize("name", ["undefined-where-hidden", "relative"])
@pytest.mark.parametrize("queries", [2, 100])
def test_with_lengths_offsets_cap_and_bias(backend, name, queries):
    point = inputs(queries, 300, H=32) | {"bias": normal((4, queries, 300), np.float32)}
    options = {"is_causal": True, "query_offset": np.int32([200, 30]), "logits_soft_cap": 3.0}
    lengths = {
        "key_value_seq_lengths": np.int32([290, 77]),
        "query_seq_lengths": np.int32([100, 1]),
    }
    check_mod(backend.attention, name, point, **options, **lengths)


@pytest.mark.memcheck
def test_deterministic_covers_captures(backend):
    attention = functools.partial(backend.attention, config=jax_sdpa.Config(deterministic=True))
    runs = [check_mod(attention, "relative", inputs(300, H=32)) for _ in range(2)]
    assert_identical(*runs)


def test_vmap_over_a_capture(backend):
    point, tables = inputs(70, H=32), normal((3, 4, 41), np.float32)

    def mapped(attention, point):
        attend = as_function(attention, "relative")
        return jax.vmap(lambda x: both_passes(attend, point | {"capture": x}))(tables)

    found = jit(functools.partial(mapped, backend.attention))(point)
    assert_close(found, exactly(functools.partial(mapped, whole_matrix), point))


@pytest.mark.backends("xla", "sm90", "emulated-sm90")
@pytest.mark.parametrize("moving", [("query", "key", "value"), ("capture", "key")], ids="+".join)
def test_tangents_and_second_derivatives(backend, moving):
    check_derivatives(backend, "temperature", moving)


@pytest.mark.backends("xla", "sm90")
def test_second_derivatives_of_branches(backend):
    check_derivatives(backend, "undefined-where-not-taken", ("capture", "key"))


def check_derivatives(backend, name, moving):
    point = inputs(100, H=32) | {"capture": MODS[name][1]}
    direction = random_tangents(point, moving)

    def derivatives(attention, point, direction):
        attend = as_function(attention, name, is_causal=True)
        moved = {x: point[x] for x in moving}
        return jax.jvp(lambda x: both_passes(attend, point | x), (moved,), (direction,))[1]

    found = jit(functools.partial(derivatives, backend.attention))(point, direction)
    assert_close(found, exactly(functools.partial(derivatives, whole_matrix), point, direction))


def paired(table, only_in_jax):
    def function(s, b, h, i, j):
        return lax.cond(i > j, lambda: s + table[i] @ table[j], lambda: s)

    return without_a_program(function) if only_in_jax else function


def without_a_program(function):
    """The kernels have no `lgamma`."""
    return lambda s, b, h, i, j: function(s, b, h, i, j) + lax.lgamma(j % 3 + 1.0)


@pytest.mark.backends("xla")
@pytest.mark.parametrize("only_in_jax", [False, True])
def test_a_branch_does_not_copy_its_table_for_each_score(backend, only_in_jax):
    def loss(table, call):
        return backend.attention(**call, score_mod=paired(table, only_in_jax)).sum()

    def scratch(tokens):
        call = inputs(tokens, B=1, N=2, K=2, H=32)
        compiled = jit(jax.grad(loss)).lower(np.zeros((tokens, 32), np.float32), call).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(1024) < 16 * 2**20
    assert scratch(10240) < 160 * 2**20


@pytest.mark.backends("xla")
@pytest.mark.parametrize("only_in_jax", [False, True])
def test_a_dot_product_may_be_undefined_where_hidden(backend, only_in_jax):
    call, table = inputs(70, H=32), normal((70, 32), np.float32) / 4
    table[60:] = np.nan

    def gradients(attention, point):
        def attend(point):
            x = point.pop("capture")

            def function(s, b, h, i, j):
                changed = paired(x, only_in_jax)(s, b, h, i, j)
                return changed / jnp.sqrt((2 + x[0, h]) * (i - j + 1))

            lengths = dict.fromkeys(
                ("query_seq_lengths", "key_value_seq_lengths"), np.int32([60, 9])
            )
            return attention(**point, **lengths, score_mod=function, is_causal=True)

        return both_passes(attend, point)

    point = call | {"capture": table}
    found = jit(functools.partial(gradients, backend.attention))(point)
    assert_close(found, exactly(functools.partial(gradients, whole_matrix), point))


@pytest.mark.backends("xla")
def test_branches_that_only_jax_runs_inside_shard_map(backend):
    call, table = inputs(40, H=8, dtype=np.float32), normal((40, 32), np.float32) / 4

    def attend(attention, call, x):
        def function(s, b, h, i, j):
            return lax.cond(i > j, lambda: s + x[i] @ x[j] * jnp.log(i - j), lambda: s)

        return attention(**call, score_mod=without_a_program(function))

    def gradient(attend, call, table):
        return jax.grad(lambda x: (attend(call, x) ** 2).sum())(table)

    mesh, rows = jax.sharding.Mesh(jax.devices("cpu")[:2], "x"), jax.P("x")
    local, plain = (functools.partial(attend, x) for x in (backend.attention, whole_matrix))
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows)
    found = jit(functools.partial(gradient, mapped))(call, table)
    assert_close(found, exactly(functools.partial(gradient, plain), call, table))


@pytest.mark.backends("xla")
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-11)])
def test_float64_stays_float64(backend, dtype, tolerance):
    call, times = inputs(70, H=8, dtype=dtype), 1.7e9 + np.cumsum(abs(normal((70,), np.float64)))
    d_out = normal(call["query"].shape, dtype)

    def attend(times):
        def decay(s, b, h, i, j):
            return s - abs(times[i] - times[j]) / 7

        return backend.attention(**call, score_mod=decay)

    with jax.enable_x64():
        out, pull_back = jax.vjp(jax.jit(attend), times)
        (d_times,) = pull_back(d_out)
    gaps = times[:, None] - times
    exact = oracle.attention(**call, bias=-abs(gaps) / 7, d_out=d_out)
    d_gaps = -np.sign(gaps) * exact["d_bias"] / 7
    np.testing.assert_allclose(out, exact["out"], atol=tolerance, rtol=0)
    np.testing.assert_allclose(d_times, d_gaps.sum(1) - d_gaps.sum(0), atol=tolerance, rtol=0)


@pytest.mark.memcheck
def test_both_mods_beside_every_other_feature(backend):
    """Its kernels have the most parameters of any."""
    call = inputs(150, H=32, dtype=jnp.float16) | {"scale": np.float32(0.2), "is_causal": True}
    ids, steps = np.int32(np.arange(300).reshape(2, 150) // 100), normal((2, 4), np.float32) / 50
    is_kept, (i, j) = coin((150,), 0.9), np.ogrid[:150, :150]
    added = np.float32(steps[..., None, None] * (j - i - 3))
    dense = coin((150, 150), 0.9)

    def attention(bias, mask, local_window_size, **call):
        return backend.attention(
            **call,
            bias=bias - added,
            mask=dense,
            local_window_size=jnp.asarray(local_window_size),
            score_mod=lambda s, b, h, i, j: s + jnp.asarray(steps)[b, h] * (j - i),
            mask_mod=lambda b, h, i, j: jnp.asarray(is_kept)[j] & (jnp.asarray(ids)[b, j] != 1),
        )

    check(
        backend,
        attention=attention,
        **call,
        bias=normal(added.shape, np.float32) + added,
        mask=dense & is_kept & (ids != 1)[:, None, None],
        segment_ids=ids,
        sinks=normal((4,), np.float32),
        query_offset=np.int32(3),
        local_window_size=np.int32([90, 0]),
        dropout_rate=0.1,
        dropout_key=jax.random.key(0),
    )
