"""64-bit values in a function: which keep it from the kernels, and that none is cut short."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_sdpa import mods, trace
from tests.trace import generated

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("on_cpu")]

ORDER = np.random.default_rng(0).permutation(16)
MILLISECONDS = 1_700_000_000_000 + ORDER * 2**29
SECONDS = 1_700_000_000 + ORDER / 2
# JAX remembers how it converted an array, so the tests without x64 have arrays of their own.
LATER_MILLISECONDS, LATER_SECONDS = MILLISECONDS + 1, SECONDS + 1
ROWS, KEYS = np.indices((16, 16), np.int32).reshape(2, -1)


def by_time(times, xp=jnp):
    return lambda b, h, i, j: xp.asarray(times)[j] <= xp.asarray(times)[i]


def masks(xp):
    """Each, and a word of the reason for which the kernels cannot run it."""
    small = xp.asarray(ORDER)
    return {
        "int64": (by_time(MILLISECONDS, xp), "int64"),
        "uint64": (by_time(ORDER.astype(np.uint64) << np.uint64(60), xp), "uint64"),
        "float64": (by_time(SECONDS, xp), "float64"),
        "beyond-float32": (by_time(1e300 * ORDER, xp), "float64"),
        "scalar": (lambda b, h, i, j: j < xp.asarray([2**32 + 3]).sum(), "int64"),
        "folded": (lambda b, h, i, j: (j.astype("int64") << 33) >> 32 < 5, "int64"),
        "sum": (lambda b, h, i, j: j.astype("float64") + 2.0**30 <= i + 2.0**30, "float64"),
        "literal": (lambda b, h, i, j: i.astype("int8") < np.float64(3 + 1e-9), "float64"),
        "small-int64": (lambda b, h, i, j: abs(small[i] - small[j]) < 3, None),
        "short-float64": (by_time(ORDER / 4, xp), None),
        "narrowed": (lambda b, h, i, j: xp.asarray(MILLISECONDS).astype("int32")[j] > i, None),
        "rounded": (lambda b, h, i, j: xp.asarray(ORDER / 10)[j].astype("float32") > 0.35, None),
    }


@pytest.mark.parametrize("name", masks(np))
def test_masks_are_as_written(name):
    with jax.enable_x64():
        function, reason = masks(jnp)[name]
        traced = trace.mask_mod(function)
        found = generated.evaluated(traced, None, 0, 0, ROWS, KEYS)
    np.testing.assert_array_equal(found, masks(np)[name][0](0, 0, ROWS, KEYS))
    assert reason in traced[0].unsupported if reason else traced[0].unsupported is None


def test_traced_values_reach_the_kernels_only_in_32_bits():
    def by_device(b, h, i, j):
        return j < jax.lax.axis_index("x").astype(jnp.int64) * 2**40

    def local(ids, width, slopes):
        for mask in (by_time(ids), by_device):
            assert "traced int64" in trace.mask_mod(mask)[0].unsupported
        for mask in (
            lambda b, h, i, j: ids.astype(jnp.int32)[i] == ids.astype(jnp.int32)[j],
            lambda b, h, i, j: i - j < width,
        ):
            assert trace.mask_mod(mask)[0].unsupported is None
        for score in (mods.alibi(slopes), lambda s, b, h, i, j: s + 0.1 * (j - i)):
            assert trace.score_mod(score)[0].unsupported is None

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    with jax.enable_x64():
        jax.jit(jax.shard_map(local, mesh=mesh, in_specs=jax.P(), out_specs=None)).trace(
            ORDER, 5, np.ones(4)
        )


@pytest.mark.parametrize(
    "function",
    [
        by_time(LATER_MILLISECONDS),
        by_time(LATER_SECONDS),
        mods.all_of(mods.causal(), lambda b, h, i, j: jnp.take(LATER_MILLISECONDS, j) > 0),
        functools.partial(lambda last, b, h, i, j: j < last, np.int64(2**32 + 3)),
    ],
)
def test_without_x64_numpy_values_that_do_not_fit_are_refused(function):
    with pytest.raises(ValueError, match=r"^mask_mod reads a NumPy \w+64 .* jax_enable_x64"):
        trace.mask_mod(function)


def test_without_x64_numpy_values_that_fit_are_taken():
    def since_the_first(b, h, i, j):
        return jnp.asarray(SECONDS - SECONDS.min())[j] < i

    for function in (
        by_time(ORDER),
        by_time(np.log(ORDER + 1) - 1e30 * (ORDER > 9)),
        since_the_first,
    ):
        assert trace.mask_mod(function)[0].unsupported is None
