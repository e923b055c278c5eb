"""Random mods, and the ready-made ones at every head dim, against NumPy in both passes.

A card's compiler sees code that the emulator's never does, so a card runs hundreds of them.
`--examples N` runs the first N seeds on each back end. A seed always gives the same case.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa import mods
from tests import oracle
from tests.backends import random_mods
from tests.backends.random_mods import Score, Sizes, pick
from tests.harness import cotangents, inputs, jit

SEEDS = {"xla": 6, "emulated-sm90": 2, "emulated-sm80": 1, "sm90": 300, "sm80": 100}
HEAD_DIMS = (32, 64, 96, 128, 192, 256, 512)
TOKENS = 320


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        asked = metafunc.config.getoption("--examples")
        counts = {name: asked or count for name, count in SEEDS.items()}
        seeds = [
            pytest.param(n, marks=pytest.mark.backends(*(x for x in counts if n < counts[x])))
            for n in range(max(counts.values()))
        ]
        metafunc.parametrize("seed", seeds)


def indices(call):
    (batch, queries, heads, _), keys = call["query"].shape, call["key"].shape[1]
    b, h, i, j = np.indices((batch, heads, queries, keys), np.int32, sparse=True)
    return b, h, i + np.int32(call.get("query_offset", 0)), j


def by_numpy(call, visible, score, d_out, d_residual):
    """The results in float64, and the size of the terms that each table's gradient sums."""
    at, group = indices(call), call["query"].shape[2] // call["key"].shape[2]
    q, k, v, d_out = (
        np.float64(x).swapaxes(1, 2) for x in (call["query"], call["key"], call["value"], d_out)
    )
    k, v, scale = k.repeat(group, 1), v.repeat(group, 1), q.shape[-1] ** -0.5
    products = scale * q @ k.mT
    rules = {name: x for name, x in call.items() if name not in ("query", "key", "value")}
    visible = oracle.visibility(products.shape, mask=visible, **rules)

    tables = score.tables if score else []
    places = [
        np.broadcast_to(read(np, np.arange(x.size).reshape(x.shape), *at), products.shape)
        for x, read in zip(tables, score.reads if score else (), strict=True)
    ]
    point = [products, *(np.float64(x).ravel()[n] for x, n in zip(tables, places, strict=True))]

    def changed(s, *elements):
        with np.errstate(all="ignore"):
            return score.function(np, elements, s, *at) if score else s

    def slope(n):
        return changed(*point[:n], point[n] + 1e-30j, *point[n + 1 :]).imag * 1e30 if score else 1

    weights = np.exp(np.where(visible, changed(*point), -np.inf))  # no score here is large
    total = weights.sum(-1, keepdims=True)
    weights /= np.where(total == 0, 1, total)
    d_weights = d_out @ v.mT
    delta = (weights * d_weights).sum(-1, keepdims=True) - d_residual.swapaxes(1, 2)[..., None]
    d_scores = weights * (d_weights - delta)
    d_products = d_scores * slope(0) * scale

    def per_key(x):
        return x.reshape(len(x), -1, group, *x.shape[2:]).sum(2).swapaxes(1, 2)

    with np.errstate(divide="ignore"):
        residual = np.log(total[..., 0]).swapaxes(1, 2)
    results = {
        "out": (weights @ v).swapaxes(1, 2),
        "residual": residual,
        "d_query": (d_products @ k).swapaxes(1, 2),
        "d_key": per_key(d_products.mT @ q),
        "d_value": per_key(weights.mT @ d_out),
    }
    term_sizes = {}
    for n, (table, place) in enumerate(zip(tables, places, strict=True)):
        terms = (d_scores * slope(n + 1)).ravel()
        sums, squares = (np.bincount(place.ravel(), x, table.size) for x in (terms, terms**2))
        results[f"d_table{n}"] = sums.reshape(table.shape)
        term_sizes[f"d_table{n}"] = math.sqrt(squares.sum())
    return results, term_sizes


def check_both_passes(backend, call, visible, score, make_mods, config=None):
    """`make_mods(tables)` gives the functions, whose meanings are `visible` and `score`."""
    rules = {name: x for name, x in call.items() if name not in ("query", "key", "value")}
    point = {name: call[name] for name in ("query", "key", "value")}
    point |= {f"table{n}": x for n, x in enumerate(score.tables if score else ())}
    given = cotangents(call)

    def attend(point):
        tables = [point[name] for name in sorted(point) if name.startswith("table")]
        arrays = (point[name] for name in ("query", "key", "value"))
        options = {"return_residual": True, "config": config}
        return backend.attention(*arrays, **rules, **make_mods(tables), **options)

    def both_passes(point, d_out, d_residual):
        (out, residual), pull_back = jax.vjp(attend, point)
        (gradients,) = pull_back((d_out, d_residual))
        return {"out": out, "residual": residual} | {f"d_{k}": x for k, x in gradients.items()}

    found = jax.device_get(jit(both_passes)(point, **given))
    exact, term_sizes = by_numpy(call, visible, score, **given)
    # A few roundings to the inputs' dtype, in the whole and in each token's vector.
    bound = 2 * float(jnp.finfo(call["query"].dtype).eps)
    np.testing.assert_allclose(found.pop("residual"), exact["residual"], rtol=0, atol=bound / 2)
    for name, x in found.items():
        error = np.float64(x) - exact[name]
        size = max(np.linalg.norm(exact[name]), term_sizes.get(name, 0))
        assert np.linalg.norm(error) <= bound * size, f"{name}: {np.linalg.norm(error) / size:.2%}"
        if name not in term_sizes:
            lengths = np.linalg.norm(exact[name], axis=-1)
            excess = np.linalg.norm(error, axis=-1) - 2 * bound * (lengths + lengths.mean())
            assert excess.max() <= 0, f"{name} at {np.argwhere(excess > 0)[:5].tolist()}"


def random_call(random, seed, family):
    """The first seeds, which run on every machine, have small heads."""
    dims = (32, 32, 64, 64, 64, 64, 128, 128, 128, 96, 192, 256)
    widest = 256 if family == "sm80" else 512  # that has a backward pass
    H = 32 if seed < 2 else widest if seed % 37 == 36 else pick(random, dims)
    N, K = pick(random, ((2, 2), (2, 2), (2, 1), (4, 2), (3, 1)))
    T, S = pick(random, [(TOKENS, TOKENS)] * 5 + [(256, 384), (301, 333), (130, 400), (3, 400)])
    call = inputs(T, S, N=N, K=K, H=H, dtype=pick(random, [jnp.bfloat16] * 3 + [jnp.float16]))
    if random.random() < 0.25:
        call["is_causal"] = True
    if T < S and (T == 3 or random.random() < 0.5):
        call["query_offset"] = S - T
    if random.random() < 0.2:
        call["query_seq_lengths"] = np.int32([T, random.integers(1, T + 1)])
        call["key_value_seq_lengths"] = np.int32([random.integers(1, S + 1), S])
    return call, Sizes(2, N, T + call.get("query_offset", 0), S)


def test_random(backend, seed):
    random = np.random.default_rng(seed)
    call, sizes = random_call(random, seed, backend.family)
    config = jax_sdpa.Config(deterministic=bool(random.random() < 0.25))
    has_mask, has_score = [(True, False), (True, True), (True, False), (False, True)][seed % 4]
    mask, visible = None, None
    while has_mask and not (mask and 0.02 < visible.mean() < 0.98):
        mask = random_mods.mask(random, sizes)
        visible = mask.function(np, *indices(call))
    score = random_mods.score(random, sizes) if has_score else None
    print(jax.tree.map(lambda x: jax.typeof(x) if np.ndim(x) > 1 else x, call), config)
    print("mask_mod:", mask and mask.text, "\nscore_mod:", score and score.text)

    def make_mods(tables):
        def score_mod(s, *at):
            elements = [read(jnp, x, *at) for read, x in zip(score.reads, tables, strict=True)]
            return score.function(jnp, elements, s, *at)

        return {
            "mask_mod": mask and (lambda *at: mask.function(jnp, *at)),
            "score_mod": score and score_mod,
        }

    check_both_passes(backend, call, visible, score, make_mods, config)


def ready_made_masks():
    """Each factory's function, and its meaning on NumPy indices."""
    random, steps = np.random.default_rng(0), np.arange(TOKENS)
    prefix = np.int32([130, 7])
    spans = np.int32([np.where(steps % n < 50, steps // n + 1, 0) for n in (90, 140)])
    frames = np.int32([steps // 24, np.where(steps % 50 == 9, -1, steps // 7)])
    blocks = random.random((2, 2, 10, 10)) < 0.3
    start, parents = TOKENS - 40, random.integers(-1, np.arange(40))
    tree = np.tri(TOKENS, dtype=bool)
    for token, parent in enumerate(parents, start):
        tree[token, start:token] = parent >= 0 and tree[start + parent, start:token]

    def near(i, j):
        return (abs(i // 20 - j // 20) <= 2) & (abs(i % 20 - j % 20) <= 3)

    def inside(i, j):
        return near(np.clip(i // 20, 2, 13) * 20 + np.clip(i % 20, 3, 16), j)

    return {
        "causal": (mods.causal, lambda b, h, i, j: j <= i),
        "sliding_window": (
            lambda: mods.sliding_window(70, 9),
            lambda b, h, i, j: (i - j <= 70) & (j - i <= 9),
        ),
        "prefix_lm": (
            lambda: mods.prefix_lm(prefix),
            lambda b, h, i, j: (j <= i) | (j < prefix[b]),
        ),
        "any_of-bidirectional_spans": (
            lambda: mods.any_of(mods.causal(), mods.bidirectional_spans(spans)),
            lambda b, h, i, j: (j <= i) | ((spans[b, i] > 0) & (spans[b, i] == spans[b, j])),
        ),
        "all_of-chunks": (
            lambda: mods.all_of(mods.causal(), mods.chunks(32)),
            lambda b, h, i, j: (j <= i) & (i // 32 == j // 32),
        ),
        "causal_by_position": (
            lambda: mods.causal_by_position(frames, abs(frames), window=5),
            lambda b, h, i, j: (
                np.isin(abs(frames[b, i]) - frames[b, j], range(5)) & (frames[b, j] >= 0)
            ),
        ),
        "neighborhood": (
            lambda: mods.neighborhood((16, 20), (2, 3)),
            lambda b, h, i, j: near(i, j),
        ),
        "neighborhood-shifted": (
            lambda: mods.neighborhood((16, 20), (2, 3), shift_at_edges=True),
            lambda b, h, i, j: inside(i, j),
        ),
        "block_sparse": (
            lambda: mods.block_sparse(blocks[0, 0], 32),
            lambda b, h, i, j: blocks[0, 0, i // 32, j // 32],
        ),
        "block_sparse-per-head": (
            lambda: mods.block_sparse(blocks, 32),
            lambda b, h, i, j: blocks[b, h, i // 32, j // 32],
        ),
        "draft_tree": (lambda: mods.draft_tree(parents, start), lambda b, h, i, j: tree[i, j]),
    }


def ready_made_scores():
    """Each factory, and the meaning of its function."""
    table = np.float32(np.random.default_rng(0).uniform(-1, 1, (2, 41)))

    def added(table, read):
        return Score("", lambda xp, t, s, *at: s + t[0], [table], [read])

    def t5_bucket(offset):
        """Where T5 starts each of 8 buckets, for a max_distance of 64."""
        return np.digitize(abs(offset), [1, 2, 3, 4, 8, 16, 32]) + 8 * (offset > 0)

    return {
        "alibi": (
            mods.alibi,
            Score(
                "",
                lambda xp, t, s, b, h, i, j: s - t[0] * abs(j - i),
                [np.float32([0.06, 0.004])],
                [lambda xp, t, b, h, i, j: t[h]],
            ),
        ),
        "relative_bias": (
            mods.relative_bias,
            added(table, lambda xp, t, b, h, i, j: t[h, np.clip(j - i, -20, 20) + 20]),
        ),
        "t5_bias": (
            lambda table: mods.t5_bias(table, max_distance=64),
            added(table[:, :16], lambda xp, t, b, h, i, j: t[h, t5_bucket(j - i)]),
        ),
    }


MASKS, SCORES = ready_made_masks(), ready_made_scores()


def check_ready_made(backend, name, H):
    call = inputs(TOKENS, N=2, K=2, H=H)
    if name in MASKS:
        make, meaning = MASKS[name]
        visible = meaning(*indices(call))
        check_both_passes(backend, call, visible, None, lambda _: {"mask_mod": make()})
    else:
        make, score = SCORES[name]
        check_both_passes(backend, call, None, score, lambda x: {"score_mod": make(*x)})


@pytest.mark.backends("sm90")
@pytest.mark.parametrize("H", HEAD_DIMS)
@pytest.mark.parametrize("name", [*MASKS, *SCORES])
def test_ready_made(backend, name, H):
    check_ready_made(backend, name, H)
