"""Runs a call on a back end and holds it to the oracle. Most tests are one `check`."""

import dataclasses
import functools
import hashlib
import math

import jax
import jax.numpy as jnp
import numpy as np

import jax_sdpa
from tests import oracle

DIFFERENTIABLE = ("query", "key", "value", "bias", "scale", "sinks")
_NOT_MATHEMATICS = ("config", "residual_layout")


@dataclasses.dataclass(frozen=True)
class Backend:
    """Calls the package so that one back end runs, and a fallback is an error."""

    name: str

    @property
    def family(self):
        return None if self.name == "xla" else self.name.removeprefix("emulated-")

    @property
    def kind(self):
        if self.name == "xla":
            return "xla"
        return "emulated" if self.name.startswith("emulated-") else "gpu"

    def options(self, config=None):
        config = dataclasses.replace(config or jax_sdpa.Config(), kernel=self.family)
        if self.family == "cudnn":  # or our own kernels would take both passes of a gradient
            config = dataclasses.replace(config, precise_gradients=False)
        return {"implementation": "cuda" if self.family else "xla", "config": config}

    def attention(self, *args, config=None, **kwargs):
        return jax_sdpa.attention(*args, **kwargs, **self.options(config))

    def paged_attention(self, *args, config=None, **kwargs):
        return jax_sdpa.paged_attention(*args, **kwargs, **self.options(config))

    def storage(self, dtype):
        """The format in which this back end may round the matrices of a call in `dtype`."""
        return "tf32" if dtype == np.float32 and self.family else dtype


def jit(function):
    """`jax.jit` for the outermost function of a test, whose time on a CPU goes on compiling."""
    device = jax.config.jax_default_device or jax.devices()[0]
    options = {"xla_backend_optimization_level": 0} if device.platform == "cpu" else None
    return jax.jit(function, compiler_options=options)


def normal(shape, dtype=jnp.bfloat16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(dtype)


def coin(shape, probability=0.5, seed=0):
    return np.random.default_rng([seed, *shape]).random(shape) < probability


def inputs(T, S=None, *, B=2, N=4, K=2, H=64, V=None, dtype=jnp.bfloat16, seed=0):
    """Random queries, keys and values as keyword arguments. B is an int or a tuple of axes."""
    batch = B if isinstance(B, tuple) else (B,)
    S, V = T if S is None else S, H if V is None else V
    return {
        "query": normal((*batch, T, N, H), dtype, 3 * seed),
        "key": normal((*batch, S, K, H), dtype, 3 * seed + 1),
        "value": normal((*batch, S, K, V), dtype, 3 * seed + 2),
    }


def cotangents(call):
    rows = call["query"].shape[:-1]
    columns = call.get("value_dim") or call["value"].shape[-1]
    return {
        "d_out": normal((*rows, columns), call["query"].dtype, seed=101),
        "d_residual": normal(rows, np.float32, seed=102),
    }


def layout_axes(layout, batch_rank=1):
    """The transposition that takes [*b, T, N] to `layout`."""
    axes = {"B": range(batch_rank), "T": [batch_rank], "N": [batch_rank + 1]}
    return [axis for letter in layout for axis in axes[letter]]


def arrays_of(call):
    """The arguments that tests trace. The others stay static."""
    return {k: x for k, x in call.items() if any(hasattr(y, "dtype") for y in jax.tree.leaves(x))}


def with_gradients(attention, call):
    """A function of (arrays, d_out, d_residual) that gives a dict named like the oracle's.

    `arrays` replace arguments of `call`. Without `d_out` it runs forward only.
    """
    axes = layout_axes(call.get("residual_layout", "BTN"), call["query"].ndim - 3)

    def run(arrays, d_out=None, d_residual=None):
        def attend(primals):
            out, residual = attention(**call | arrays | primals, return_residual=True)
            residual = residual.transpose(np.argsort(axes).tolist())
            return (out, None if d_residual is None else residual), residual

        primals = {name: arrays[name] for name in DIFFERENTIABLE if name in arrays}
        if d_out is None:
            (out, _), residual = attend(primals)
            return {"out": out, "residual": residual}
        (out, _), pull_back, residual = jax.vjp(attend, primals, has_aux=True)
        (gradients,) = pull_back((d_out, d_residual))
        return {"out": out, "residual": residual} | {f"d_{k}": x for k, x in gradients.items()}

    return run


def compile_call(attention, call):
    """`with_gradients`, jitted, as a function of a whole call that gives NumPy arrays."""
    compiled = jit(with_gradients(attention, call))
    return lambda call, **given: jax.device_get(compiled(arrays_of(call), **given))


def check(backend, *, attention=None, gradients=True, d_out=None, d_residual=None, **call):
    """Runs `attention(**call)` and its VJP on the back end, checks them and returns them.

    Both cotangents are random unless `d_out` is given. `attention` replaces
    `backend.attention` by another way to compute the same thing.
    """
    given = {"d_out": d_out, "d_residual": d_residual}
    if gradients and d_out is None:
        given = cotangents(call)
        if backend.name == "cudnn":  # or our own kernels would take the backward pass
            given["d_residual"] = None
    results = compile_call(attention or backend.attention, call)(call, **given)
    assert_accurate(results, storage=backend.storage(call["query"].dtype), **call, **given)
    return results


def random_tangents(call, names=DIFFERENTIABLE):
    return {
        name: normal(np.shape(call[name]), call[name].dtype, seed=200 + index)
        for index, name in enumerate(names)
        if hasattr(call.get(name), "dtype")
    }


def check_tangents(backend, *, tangents=None, config=None, **call):
    """Runs `jax.jvp` of the call on the back end, checks its results and returns them."""
    config = dataclasses.replace(config or jax_sdpa.Config(), forward_mode=True)
    tangents = tangents or random_tangents(call)
    axes = layout_axes(call.get("residual_layout", "BTN"), call["query"].ndim - 3)

    def run(arrays, tangents):
        def attend(primals):
            arguments = call | arrays | primals
            out, residual = backend.attention(**arguments, return_residual=True, config=config)
            return out, residual.transpose(np.argsort(axes).tolist())

        results, moves = jax.jvp(attend, ({x: arrays[x] for x in tangents},), (tangents,))
        names = ("out", "residual", "out_tangent", "residual_tangent")
        return dict(zip(names, (*results, *moves), strict=True))

    results = jax.device_get(jit(run)(arrays_of(call), tangents))
    storage = backend.storage(call["query"].dtype)
    assert_accurate(results, storage=storage, **call, tangents=tangents)
    return results


def assert_accurate(results, *, storage=None, **call):
    """Each result must be within twice the error of plain low-precision attention.

    `results` is a dict named like the oracle's, and `call` holds the oracle's arguments.
    """
    call = {name: x for name, x in call.items() if name not in _NOT_MATHEMATICS}
    exact, plain_errors = _references(_Call(call), storage or call["query"].dtype, tuple(results))
    for name, result in results.items():
        result = np.asarray(result)
        kind = name.removesuffix("_tangent")
        source = {"out": "query", "residual": None}.get(kind, name.removeprefix("d_"))
        assert result.dtype == (call[source].dtype if source else np.float32), name
        assert result.shape == exact[name].shape, name
        result = result.astype(np.float64)
        np.testing.assert_array_equal(np.isfinite(result), np.isfinite(exact[name]), name)
        np.testing.assert_array_equal(result == -np.inf, exact[name] == -np.inf, name)
        np.testing.assert_array_equal(result[_unseen(name, exact)], 0, f"unseen part of {name}")
        error = _error(name, result, exact[name])
        assert error <= 2 * plain_errors[name], (
            f"{name} is off by {error:.3g}, and plain attention by {plain_errors[name]:.3g}. "
            f"The worst element is {_worst(result, exact[name])} of {result.shape}."
        )


@dataclasses.dataclass(unsafe_hash=True)
class _Call:
    """The oracle's arguments, compared by their values."""

    arguments: dict = dataclasses.field(compare=False)
    digest: bytes = dataclasses.field(init=False)

    def __post_init__(self):
        leaves, structure = jax.tree.flatten(self.arguments)
        hasher = hashlib.sha256(str(structure).encode())
        for x in leaves:
            is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
            array = np.asarray(jax.random.key_data(x) if is_key else x)
            hasher.update(f"{type(x)} {array.dtype} {array.shape}".encode() + array.tobytes())
        self.digest = hasher.digest()


# Every back end makes the same calls, one soon after another.
@functools.lru_cache(32)
def _references(call, storage, names):
    """The oracle's results, and the error of plain attention in each of those named."""
    exact = oracle.attention(**call.arguments)
    plain_errors = dict.fromkeys(names, 0.0)
    for generator in _generators(exact, names):
        plain = oracle.attention(**call.arguments, rounding=oracle.Rounding(storage, generator))
        for name in names:
            # A huge residual's error is float32's own, and must not excuse the other rows.
            error = _distance(plain[name], exact[name])[np.abs(exact[name]) < 2**15].max(initial=0)
            plain_errors[name] = max(plain_errors[name], error)
    return exact, plain_errors


def _generators(exact, names):
    """One for each plain run.

    The largest of a few rounding errors can be near 0 by luck. So where a result is small, the
    plain error is the worst of several runs that round on different grids.
    """
    smallest = min(np.count_nonzero(np.isfinite(exact[x]) & (exact[x] != 0)) for x in names)
    runs = min(math.ceil(4096 / max(smallest, 1)), 2_000_000 // exact["visible"].size, 32)
    return [None, *(np.random.default_rng(seed) for seed in range(max(runs, 1)))]


def _distance(x, exact):
    finite = np.isfinite(exact)
    return np.abs(np.where(finite, x, 0) - np.where(finite, exact, 0))


def _error(name, x, exact):
    distance = _distance(x, exact)
    if name == "residual":
        # It is float32 whatever the inputs are, so its last two bits are never held against it.
        distance = distance[distance > 2.0**-22 * np.maximum(np.abs(exact), 1)]
    return distance.max(initial=0)


def _worst(x, exact):
    return tuple(map(int, np.unravel_index(_distance(x, exact).argmax(), x.shape)))


def _unseen(name, exact):
    """Where a result must be exactly 0, as an index into it."""
    visible = exact["visible"]
    if name in ("out", "out_tangent", "d_query"):
        return ~visible.any(-1).swapaxes(-1, -2)
    if name in ("d_key", "d_value"):
        *batch, keys, key_heads, _ = exact[name].shape
        return ~visible.reshape(*batch, key_heads, -1, keys).any(-2).swapaxes(-1, -2)
    if name == "d_bias":
        return oracle.sum_to_shape(visible, exact[name].shape) == 0
    return False


def assert_identical(actual, expected):
    """Two trees of arrays must be equal bit for bit, the sign of zero aside."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, x), y in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert (x.dtype, x.shape) == (y.dtype, y.shape), path
        np.testing.assert_array_equal(np.float64(x), np.float64(y), jax.tree_util.keystr(path))


def poison(x, lengths):
    """`x` with NaN past each example's length."""
    x = x.copy()
    for example, length in enumerate(lengths):
        x[example, max(length, 0) :] = np.nan
    return x
