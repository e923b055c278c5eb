"""`mask_mod_bounds` is tight on the masks that models use, and sound on floats of every kind."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_sdpa import trace
from jax_sdpa.trace import program
from tests.trace import patterns
from tests.trace.patterns import LENGTH

# Every third row of cells meets each alignment of each pattern.
ROWS = np.arange(0, LENGTH, 3 * 64)[:, None]


@functools.cache
def cells(name):
    """Whether all, and whether any, of each 64 x 64 cell is visible."""
    rows = (ROWS + np.arange(64)).astype(np.int32)[..., None]
    seen = patterns.masks(np)[name](0, 0, rows, np.arange(LENGTH, dtype=np.int32))
    return seen.all(1).reshape(len(ROWS), -1, 64).all(2), seen.any(1).reshape(
        len(ROWS), -1, 64
    ).any(2)


@pytest.mark.parametrize("width", [64, 4096])
def test_tight_on_aligned_blocks(run, width):
    keys = np.arange(0, LENGTH, width)
    masks = patterns.masks()
    traced = [trace.mask_mod(mask) for mask in masks.values()]
    results = run(traced, 0, 0, 0, ROWS, keys, ROWS + 63, keys + width - 1)
    for name, found in zip(masks, results, strict=True):
        full, some = (x.reshape(-1, width // 64) for x in cells(name))
        full, some = full.all(1), some.any(1)
        assert full[found.surely_all].all() and found.maybe_some[some].all(), name
        # A block that only two rules together fill is not seen to be full.
        missed = (full & ~found.surely_all).sum()
        assert missed <= (0.02 * full.sum() if name in ("prefix", "images") else 0), name
        # A long range of ids is known only by its least and greatest.
        spare = (found.maybe_some & ~some).sum()
        assert spare <= (0.15 * some.sum() if (name, width) == ("images", 4096) else 0), name


def test_sound_on_float_functions(run):
    special = [-np.inf, -3e38, -90, -1, -0.0, 0, 1, 90, 3e38, np.inf, np.nan]
    values = jnp.asarray(np.sort(np.float32([*special, *np.linspace(-2.5, 2.5, 21)])))
    unary = [getattr(lax, name, None) or getattr(jnp, name) for name in program.FUNCTIONS]
    functions = [lambda x, y, f=f: f(x) <= y for f in (*unary, jnp.square, jnp.abs)]
    functions += [lambda x, y, f=f: f(x, y) <= 0.75 for f in (lax.mul, lax.div, lax.rem, lax.sub)]
    functions += [lambda x, y: x.astype(jnp.float16) * 3 != y, lambda x, y: x.astype(int) > y]
    traced = [trace.mask_mod(lambda b, h, i, j, f=f: f(values[i], values[j])) for f in functions]
    q, kv = np.indices((32, 32))
    for number, found in enumerate(run(traced, 0, 0, 0, q, kv, q + 2, kv + 1)):
        # The mask's own values, since the last bit of a function differs between libraries.
        seen = np.pad(found.value.reshape(32, 32), ((0, 2), (0, 1)), "edge")
        windows = np.lib.stride_tricks.sliding_window_view(seen, (3, 2)).reshape(-1, 6)
        assert windows[found.surely_all].all(), number
        assert not windows[~found.maybe_some].any(), number


def test_bounded_captures():
    masks = {name: trace.mask_mod(mask)[0] for name, mask in patterns.masks().items()}
    assert trace.bounded_captures(masks["images"]) == {0}
    assert masks["prefix"].captures and not trace.bounded_captures(masks["prefix"])
