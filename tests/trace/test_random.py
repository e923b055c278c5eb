"""Random functions against NumPy: in JAX, as generated code, and as bounds on blocks."""

import hypothesis
import numpy as np
from hypothesis import strategies as st

from jax_sdpa import trace
from tests.trace import expressions, generated
from tests.trace.expressions import INT_MAX, INT_MIN

COUNT = 192
SIDE = 12  # the most rows or keys in a block


def blocks():
    """Scores, and blocks around zero and at the ends of every range."""
    random = np.random.default_rng(1)

    def near(*centres):
        return random.choice(centres, COUNT) + random.integers(0, 60, COUNT)

    q = near(-70, -30, 0, 0, 0, 46300, 2**30, INT_MIN, INT_MAX - 59)
    q[:2] = INT_MIN, INT_MAX
    kv = near(0, 0, 0, 46300, 2**30 - 60)
    b, h = (random.choice([0, 1, 2, 3, 6, 2**30 - 1], COUNT) for _ in "bh")
    last_q, last_kv = (
        np.minimum(x + random.choice([0, 1, 3, SIDE - 1], COUNT), top)
        for x, top in ((q, INT_MAX), (kv, 2**30 - 1))
    )
    score = (random.integers(-30, 30, COUNT) / 4).astype(np.float32)
    return score, *(x.astype(np.int32) for x in (b, h, q, kv, last_q, last_kv))


def batches(kind, count, **options):
    """Many functions share a kernel, since compiling is what takes the time."""
    return st.lists(expressions.expressions(kind, 4, **options), min_size=count, max_size=count)


def test_masks_and_their_bounds(run, property_settings):
    score, b, h, q, kv, last_q, last_kv = blocks()
    steps = np.arange(SIDE)[:, None]
    rows = np.minimum(q + steps, last_q).astype(np.int32)[:, None]
    keys = np.minimum(kv + steps, last_kv).astype(np.int32)

    @property_settings(3)
    @hypothesis.given(batches("b", 20))
    def check(trees):
        traced = [trace.mask_mod(expressions.in_jax(tree)) for tree in trees]
        results = run(traced, score, b, h, q, kv, last_q, last_kv)
        for tree, found in zip(trees, results, strict=True):
            seen = expressions.in_numpy(tree, b, h, rows, keys)
            np.testing.assert_array_equal(found.value, seen[0, 0], str(tree))
            assert seen.all((0, 1))[found.surely_all].all(), tree
            assert found.maybe_some[seen.any((0, 1))].all(), tree

    check()


def test_scores(run, property_settings):
    points = blocks()[:5]

    @property_settings(2)
    @hypothesis.given(batches("f", 20, has_score=True))
    def check(trees):
        traced = [trace.score_mod(expressions.in_jax(tree)) for tree in trees]
        for tree, found in zip(trees, run(traced, *points), strict=True):
            expected = expressions.in_numpy(tree, *points)
            np.testing.assert_array_equal(found.value, expected, str(tree))
            np.testing.assert_array_equal(found.value_after_bias, expected, str(tree))

    check()


def test_every_operation_and_its_bounds(run):
    """Each alone, so that no other operation hides its faults."""
    score, b, h, q, kv, last_q, last_kv = blocks()
    steps = np.arange(SIDE)[:, None]
    rows = np.minimum(q + steps, last_q).astype(np.int32)[:, None]
    keys = np.minimum(kv + steps, last_kv).astype(np.int32)
    around_zero = ("i:ii", "subtract", "kv", np.int32(20))
    trees = []
    for key in ("i:ii", "i:i"):
        for name in expressions.OPERATIONS[key]:
            value = (key, name, *("q", around_zero)[: len(key) - 2])
            trees.append(("b:ii", "less", value, ("i:ii", "subtract", "b", "h")))
    traced = [trace.mask_mod(expressions.in_jax(tree)) for tree in trees]
    for tree, found in zip(trees, run(traced, score, b, h, q, kv, last_q, last_kv), strict=True):
        seen = expressions.in_numpy(tree, b, h, rows, keys)
        np.testing.assert_array_equal(found.value, seen[0, 0], str(tree))
        assert seen.all((0, 1))[found.surely_all].all(), tree
        assert found.maybe_some[seen.any((0, 1))].all(), tree


def test_evaluate(on_cpu, property_settings):
    score, *indices = blocks()[:5]

    @property_settings(12)
    @hypothesis.given(expressions.expressions("b", 4), expressions.expressions("f", 4, True))
    def check(mask, change):
        traced = trace.mask_mod(expressions.in_jax(mask))
        found = generated.evaluated(traced, None, *indices)
        np.testing.assert_array_equal(found, expressions.in_numpy(mask, *indices))
        traced = trace.score_mod(expressions.in_jax(change))
        found = generated.evaluated(traced, score, *indices)
        np.testing.assert_array_equal(found, expressions.in_numpy(change, score, *indices))

    check()
