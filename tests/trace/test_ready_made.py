"""`jax_sdpa.mods` against the definitions, written out in Python."""

import math

import numpy as np
import pytest

from jax_sdpa import mods, trace
from tests.trace import generated

POINTS = np.indices((2, 2, 24, 24)).reshape(4, -1)
_random = np.random.default_rng(0)
TABLE = _random.normal(size=(2, 8)).astype(np.float32)
IDS = np.repeat(_random.integers(-1, 4, (2, 8)), 3, axis=1)
BLOCKS = _random.random((2, 6, 3)) < 0.5
PARENTS = np.array([[-1, 0, 0, 1, -1, 4], [-1, 0, 1, 2, 3, 4]])


def t5_bucket(offset, buckets, limit, bidirectional):
    first = 0
    if bidirectional:
        buckets //= 2
        first, offset = buckets * (offset > 0), -abs(offset)
    distance, near = max(-offset, 0), buckets // 2
    if distance < near:
        return first + distance
    step = math.log2(distance / near) / math.log2(limit / near)
    return first + min(near + int(step * (buckets - near)), buckets - 1)


def is_near(i, j, shape, radii, shift):
    for x, y, size, radius in zip(
        *(np.unravel_index(n, shape) for n in (i, j)), shape, radii, strict=True
    ):
        first = max(min(x - radius, size - 2 * radius - 1), 0) if shift else x - radius
        if not first <= y <= first + 2 * radius:
            return False
    return True


def in_tree(b, h, i, j):
    start = (10, 15)[b]
    if j < start:
        return j <= i
    node = min(i - start, 5)
    while node >= 0 and node != j - start:
        node = PARENTS[b, node]
    return node >= 0


def scores():
    return [
        (mods.alibi([0.5, 0.25]), lambda b, h, i, j: -abs(i - j) / 2 ** (h + 1)),
        (mods.relative_bias(TABLE[:, :7]), lambda b, h, i, j: TABLE[h, min(max(j - i + 3, 0), 6)]),
        (
            mods.t5_bias(TABLE, max_distance=8),
            lambda b, h, i, j: TABLE[h, t5_bucket(j - i, 8, 8, True)],
        ),
        (
            mods.t5_bias(TABLE, max_distance=16, bidirectional=False),
            lambda b, h, i, j: TABLE[h, t5_bucket(j - i, 8, 16, False)],
        ),
    ]


def masks():
    return [
        (mods.sliding_window(3, 1), lambda b, h, i, j: -3 <= j - i <= 1),
        (mods.prefix_lm(5), lambda b, h, i, j: j <= max(i, 4)),
        (mods.prefix_lm([5, 9]), lambda b, h, i, j: j <= max(i, (4, 8)[b])),
        (
            mods.any_of(mods.causal(), mods.bidirectional_spans(IDS)),
            lambda b, h, i, j: j <= i or IDS[b, i] == IDS[b, j] > 0,
        ),
        (mods.all_of(mods.causal(), mods.chunks(5)), lambda b, h, i, j: i - i % 5 <= j <= i),
        (mods.causal_by_position(IDS, IDS), lambda b, h, i, j: 0 <= IDS[b, j] <= IDS[b, i]),
        (
            mods.causal_by_position(IDS, window=2),
            lambda b, h, i, j: IDS[b, j] >= 0 and IDS[b, j] in (i - 1, i),
        ),
        (mods.neighborhood((4, 6), 1), lambda b, h, i, j: is_near(i, j, (4, 6), (1, 1), False)),
        (
            mods.neighborhood((2, 3, 4), (2, 0, 1), shift_at_edges=True),
            lambda b, h, i, j: is_near(i, j, (2, 3, 4), (2, 0, 1), True),
        ),
        (mods.block_sparse(BLOCKS, (4, 8)), lambda b, h, i, j: BLOCKS[h, i // 4, j // 8]),
        (mods.draft_tree(PARENTS, [10, 15]), in_tree),
        (mods.all_of(), lambda b, h, i, j: True),
        (mods.any_of(), lambda b, h, i, j: False),
    ]


def test_values(run):
    traced = [trace.score_mod(x) for x, _ in scores()] + [trace.mask_mod(x) for x, _ in masks()]
    definitions = [x for _, x in scores() + masks()]
    zeros = np.zeros(POINTS.shape[1])
    for number, found in enumerate(run(traced, zeros, *POINTS)):
        expected = [definitions[number](*point) for point in POINTS.T.tolist()]
        np.testing.assert_array_equal(found.value, expected, str(number))
        in_jax = generated.evaluated(traced[number], zeros, *POINTS)
        np.testing.assert_array_equal(in_jax, expected, str(number))


def test_alibi_slopes():
    np.testing.assert_allclose(-np.log2(mods.alibi_slopes(4)), [2, 4, 6, 8])
    np.testing.assert_allclose(-np.log2(mods.alibi_slopes(6)), [2, 4, 6, 8, 1, 3])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mods.relative_bias(TABLE), r"\[N, 2 \* reach \+ 1\]"),
        (lambda: mods.t5_bias(TABLE, max_distance=2), r"\[N, buckets\]"),
        (lambda: mods.neighborhood((4, 6), (1, 1, 1)), "one for each axis"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
