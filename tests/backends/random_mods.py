"""Seeded random functions of the kinds that users write, each with a meaning in NumPy.

Each takes `xp`, which is numpy or jax.numpy. Indices stay within the tables.
"""

from typing import NamedTuple

import numpy as np
from jax import lax

BLOCKS = (8, 16, 16, 32, 32, 32, 64, 128)
DIVISORS = (*BLOCKS, 3, 7, 12, 24, 48, 100)


class Sizes(NamedTuple):
    batch: int
    heads: int
    queries: int  # one more than the last q_idx
    keys: int


class Mask(NamedTuple):
    text: str  # for a failure's message
    function: object  # of xp, b, h, i and j


class Score(NamedTuple):
    """`function(xp, elements, s, b, h, i, j)` takes an element of each table.

    It is analytic in those and in `s`, so NumPy can find its derivatives by a complex step.
    """

    text: str
    function: object
    tables: list
    reads: list  # for each table, `read(xp, table, b, h, i, j)` gives its element


def pick(random, options):
    return options[random.integers(len(options))]


def cond(xp, condition, if_true, if_false):
    if xp is np:
        return np.where(condition, if_true(), if_false())
    return lax.cond(condition, if_true, if_false)


def _leading(random, sizes):
    """Which of b and h a table has an axis for: its shape so far, and the index into that."""
    axes = pick(random, ("", "", "h", "b", "bh", "bh"))
    shape = tuple({"b": sizes.batch, "h": sizes.heads}[x] for x in axes)
    return shape, lambda b, h: tuple({"b": b, "h": h}[x] for x in axes)


def _block_sizes(random):
    rows = pick(random, BLOCKS if random.random() < 0.8 else DIVISORS)
    return rows, rows if random.random() < 0.7 else pick(random, BLOCKS)


def block_table(random, sizes):
    (rows, columns), (shape, lead) = _block_sizes(random), _leading(random, sizes)
    shape += (-(-sizes.queries // rows), -(-sizes.keys // columns))
    table = random.random(shape) < pick(random, (0.2, 0.5, 0.8))
    table[..., 0, 0] = True
    return Mask(
        f"table{list(shape)}[..., i // {rows}, j // {columns}]",
        lambda xp, b, h, i, j: xp.asarray(table)[(*lead(b, h), i // rows, j // columns)],
    )


def block_lists(random, sizes):
    (rows, columns), (shape, lead) = _block_sizes(random), _leading(random, sizes)
    shape += (-(-sizes.queries // rows), -(-sizes.keys // columns))
    picks = pick(random, (1, 2, 2, 2, 3, 4, 8))
    lists = np.int32(random.random(shape).argsort()[..., :picks])

    def function(xp, b, h, i, j):
        own = xp.asarray(lists)[(*lead(b, h), i // rows)]
        return (own == (j // columns)[..., None]).any(-1)

    return Mask(f"j // {columns} in lists{list(lists.shape)}[..., i // {rows}]", function)


def block_bits(random, sizes):
    rows, shift = pick(random, BLOCKS), pick(random, (4, 5, 6))
    words = random.integers(2**31, size=-(-sizes.queries // rows), dtype=np.int32)
    return Mask(
        f"words[i // {rows}] >> (j >> {shift}) & 1",
        lambda xp, b, h, i, j: xp.asarray(words)[i // rows] >> (j >> shift) & 1 == 1,
    )


def runs_of_ids(random, sizes):
    block = pick(random, (1, 1, *BLOCKS[:4]))
    count = -(-max(sizes.queries, sizes.keys) // block)
    ids = np.int32(np.cumsum(random.random((sizes.batch, count)) < block / 60, -1))
    return Mask(
        f"ids[b, i // {block}] == ids[b, j // {block}]",
        lambda xp, b, h, i, j: xp.asarray(ids)[b, i // block] == xp.asarray(ids)[b, j // block],
    )


def marked_tokens(random, sizes):
    block, is_key = pick(random, (1, *BLOCKS[:6])), random.random() < 0.6
    marks = random.random(-(-max(sizes.queries, sizes.keys) // block)) < 0.5
    return Mask(
        f"marks[{'j' if is_key else 'i'} // {block}]",
        lambda xp, b, h, i, j: xp.asarray(marks)[(j if is_key else i) // block],
    )


def arithmetic(random, sizes):
    n, m = pick(random, DIVISORS), pick(random, (2, 3, 4, 5))
    shift, bits = pick(random, (2, 3, 4, 5, 6, 7)), int(random.integers(1, 256))
    forms = {
        f"i // {n} == j // {n}": lambda xp, b, h, i, j: i // n == j // n,
        f"j // {n} <= i // {n}": lambda xp, b, h, i, j: j // n <= i // n,
        f"abs(i // {n} - j // {n}) < {m}": lambda xp, b, h, i, j: abs(i // n - j // n) < m,
        f"abs(i % {n} - j % {n}) < {m}": lambda xp, b, h, i, j: abs(i % n - j % n) < m,
        f"(j - i) // {n} % {m} == h % {m}": lambda xp, b, h, i, j: (j - i) // n % m == h % m,
        f"(j // {n} + b) % {m} != 1": lambda xp, b, h, i, j: (j // n + b) % m != 1,
        f"abs(i - j) < {n * m}": lambda xp, b, h, i, j: abs(i - j) < n * m,
        f"i & {bits} >= j & {bits}": lambda xp, b, h, i, j: i & bits >= j & bits,
        f"j & -{2**shift} <= i": lambda xp, b, h, i, j: j & -(2**shift) <= i,
        f"(i ^ j) >> {shift} < {m}": lambda xp, b, h, i, j: (i ^ j) >> shift < m,
        f"((i >> {shift}) + (j >> {shift})) & 1": (
            lambda xp, b, h, i, j: ((i >> shift) + (j >> shift)) & 1 == 0
        ),
        f"(j << {shift}) % 251 < i": lambda xp, b, h, i, j: (j << shift) % 251 < i,
        f"ceil(i / {n}) == ceil(j / {n})": lambda xp, b, h, i, j: (
            xp.ceil(i.astype("float32") / n) == xp.ceil(j.astype("float32") / n)
        ),
    }
    return Mask(*pick(random, list(forms.items())))


_MASK_TERMS = (
    *[block_table, block_lists, arithmetic] * 3,
    *(block_bits, runs_of_ids, marked_tokens),
)


def mask(random, sizes, terms=None):
    """Half have one term, since short masks are unrolled furthest."""
    terms = terms or pick(random, (1, 1, 1, 1, 2, 2, 3, 4))
    if terms == 1:
        return pick(random, _MASK_TERMS)(random, sizes)
    (left, f), (right, g) = (mask(random, sizes, n) for n in (terms // 2, -(-terms // 2)))
    n = pick(random, DIVISORS)
    forms = {
        "|": lambda *at: f(*at) | g(*at),
        "^": lambda *at: f(*at) ^ g(*at),
        "| ~": lambda *at: f(*at) | ~g(*at),
        "&": lambda *at: f(*at) & g(*at),
        f"if (i // {n} + h) % 2 else": lambda xp, b, h, i, j: cond(
            xp, (i // n + h) % 2 == 1, lambda: f(xp, b, h, i, j), lambda: g(xp, b, h, i, j)
        ),
    }
    joint, function = pick(random, list(forms.items()))
    return Mask(f"({left}) {joint} ({right})", function)


def _table(random, sizes):
    """Floats of size about 1, and a function that reads one of them."""
    (rows, columns), (shape, lead) = _block_sizes(random), _leading(random, sizes)
    n, reach = pick(random, (1, 1, *DIVISORS)), pick(random, (3, 20, 100))
    blocks = (-(-sizes.queries // rows), -(-sizes.keys // columns))
    forms = {
        f"i // {rows}, j // {columns}": (blocks, lambda xp, i, j: (i // rows, j // columns)),
        f"clip((j - i) // {n}, {reach})": (
            (2 * reach + 1,),
            lambda xp, i, j: (xp.clip((j - i) // n, -reach, reach) + reach,),
        ),
        f"j // {n}": ((-(-sizes.keys // n),), lambda xp, i, j: (j // n,)),
        f"i // {n}": ((-(-sizes.queries // n),), lambda xp, i, j: (i // n,)),
        f"(i ^ j) & {rows - 1}": ((rows,), lambda xp, i, j: ((i ^ j) & (rows - 1),)),
        "0": ((1,), lambda xp, i, j: (0,)),
    }
    text, (rest, index) = pick(random, list(forms.items()))
    table = np.float32(random.uniform(-1, 1, shape + rest))
    return (
        f"t{list(table.shape)}[..., {text}]",
        table,
        lambda xp, t, b, h, i, j: t[(*lead(b, h), *index(xp, i, j))],
    )


def _score_step(random, sizes):
    """Takes the score so far and an element of a table. No branch depends on a rounded float."""
    n, test = pick(random, DIVISORS), mask(random, sizes, 1)

    def where(xp, s, t, *at):
        return xp.where(test.function(xp, *at), s + t, s / 2)

    def branch(xp, s, t, *at):
        return cond(xp, test.function(xp, *at), lambda: s * (1 + t / 2), lambda: s - t)

    def undefined(xp, s, t, b, h, i, j):
        return s - cond(xp, i > j, lambda: t * xp.log((i - j).astype("float32")) / 4, lambda: 0.0)

    def added(xp, s, t, *at):
        return s + t

    return pick(
        random,
        [
            *[("s + t", added)] * 3,
            ("s * (1 + t / 2)", lambda xp, s, t, *at: s * (1 + t / 2)),
            ("s / (2 + t)", lambda xp, s, t, *at: s / (2 + t)),
            ("3 * tanh((s + t) / 3)", lambda xp, s, t, *at: 3 * xp.tanh((s + t) / 3)),
            (
                f"s + t * ((j - i) // {n} % 4)",
                lambda xp, s, t, b, h, i, j: s + t * ((j - i) // n % 4),
            ),
            (
                "s - exp(t) * abs(i - j) / 100",
                lambda xp, s, t, b, h, i, j: s - xp.exp(t) * abs(i - j) / 100,
            ),
            (f"where({test.text}, s + t, s / 2)", where),
            (f"cond({test.text}, s * (1 + t / 2), s - t)", branch),
            ("s - cond(i > j, t * log(i - j) / 4, 0)", undefined),
        ],
    )


def score(random, sizes):
    count = pick(random, (1, 1, 1, 2, 3))
    tables = [_table(random, sizes) for _ in range(count)]
    steps = [_score_step(random, sizes) for _ in range(count)]

    def function(xp, elements, s, *at):
        for (_, step), t in zip(steps, elements, strict=True):
            s = step(xp, s, t, *at)
        return s

    text = "; ".join(f"s = {x[0]} with {t[0]}" for x, t in zip(steps, tables, strict=True))
    return Score(text, function, [x[1] for x in tables], [x[2] for x in tables])
