"""Compares a contender's results with attention in float32.

The first and the last key head are checked, in every batch row and at every position.
"""

import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import Inputs, Workload, input_shapes

# Of ||result - expected|| / ||expected||. Rounding to bfloat16 alone costs about 0.002.
TOLERANCES = {"bfloat16": 1e-2, "float32": 2e-3}
RESULT_NAMES = ("out", "d_query", "d_key", "d_value", "d_bias")
_HEAD_AXES = (2, 2, 2, 2, 1)
_SCORES_AT_ONCE = 2**27
# Tuning it, or compiling it with Triton, would take longer than the reference runs.
_QUICK_COMPILE = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_disable_hlo_passes": "triton-softmax-rewriter",
}

Results = Sequence[jax.Array]  # in the order of RESULT_NAMES; the forward pass has one


class WrongResult(Exception):
    """A result is further from float32 attention than its dtype explains."""


def _checked_heads(w: Workload, x: jax.Array, axis: int = 2) -> jax.Array:
    if w.kv_heads > 2:
        group = x.shape[axis] // w.kv_heads
        parts = jnp.split(x, [group, x.shape[axis] - group], axis)
        x = jnp.concatenate([parts[0], parts[2]], axis)
    return x.astype(jnp.float32)


def _attend(w: Workload, query, key, value, bias=None) -> jax.Array:
    batch, queries, heads, _ = query.shape
    einsum = functools.partial(jnp.einsum, precision="highest")

    @jax.checkpoint
    def attend_row(row):
        query_row, bias_row, first, end = row
        grouped = query_row.reshape(batch, key.shape[2], -1, w.head_dim)
        scores = einsum("bkgh,bskh->bkgs", grouped, key) * w.head_dim**-0.5
        if w.soft_cap:
            scores = w.soft_cap * jnp.tanh(scores / w.soft_cap)
        if bias_row is not None:
            scores += bias_row.reshape(scores.shape[1:])
        keys = jnp.arange(w.kv_len)
        visible = ((first[:, None] <= keys) & (keys < end[:, None]))[:, None, None]
        weights = jax.nn.softmax(jnp.where(visible, scores, -1e30)) * visible
        return einsum("bkgs,bskv->bkgv", weights, value).reshape(batch, heads, w.value_dim)

    first, end = w.key_ranges()
    rows = (query.swapaxes(0, 1), None if bias is None else bias[0].swapaxes(0, 1), first.T, end.T)
    most = max(1, _SCORES_AT_ONCE // (batch * heads * w.kv_len))
    at_once = max(count for count in range(1, min(most, queries) + 1) if queries % count == 0)
    return jax.lax.map(attend_row, rows, batch_size=at_once).swapaxes(0, 1)


def _expected(w: Workload, inputs: Inputs) -> Results:
    operands = [_checked_heads(w, x) for x in (inputs.query, inputs.key, inputs.value)]
    if inputs.bias is not None:
        operands.append(_checked_heads(w, inputs.bias, axis=1))
    if w.is_decode:
        return (_attend(w, *operands),)
    out, backward = jax.vjp(functools.partial(_attend, w), *operands)
    return (out, *backward(_checked_heads(w, inputs.d_out)))


def _errors(w: Workload, results: Results, expected: Results) -> jax.Array:
    errors = []
    for result, wanted, axis in zip(results, expected, _HEAD_AXES, strict=False):
        difference = _checked_heads(w, result, axis) - wanted
        if w.lengths and not w.is_decode and axis == 2:
            # Some peers leave the padding unwritten.
            live = np.arange(result.shape[1]) < w.key_lengths()[:, None]
            difference = jnp.where(live[:, :, None, None], difference, 0)
        errors.append(jnp.sqrt(jnp.sum(difference**2) / jnp.sum(wanted**2)))
    return jnp.stack(errors)


@functools.cache
def reference(workload: Workload) -> Callable[[Inputs], Results]:
    """The compiled function from inputs to what `check` expects, for either pass."""
    lowered = jax.jit(functools.partial(_expected, workload)).lower(input_shapes(workload))
    return lowered.compile(_QUICK_COMPILE)


@functools.cache
def comparison(workload: Workload, train: bool) -> Callable[[Results, Results], jax.Array]:
    """The compiled function from results and expected ones to the error of each."""
    shapes = input_shapes(workload)
    out = jax.ShapeDtypeStruct((*shapes.query.shape[:-1], workload.value_dim), workload.dtype)
    gradients = (shapes.query, shapes.key, shapes.value, shapes.bias) if train else ()
    results = (out, *(x for x in gradients if x is not None))
    expected = tuple(
        jax.eval_shape(functools.partial(_checked_heads, workload, axis=axis), result)
        for result, axis in zip(results, _HEAD_AXES, strict=False)
    )
    lowered = jax.jit(functools.partial(_errors, workload)).lower(results, expected)
    return lowered.compile(_QUICK_COMPILE)


def errors_of(workload: Workload, results: Results, expected: Results) -> dict[str, float]:
    """The relative error of each result, by name."""
    compare = comparison(workload, len(results) > 1)
    values = np.asarray(compare(tuple(results), tuple(expected[: len(results)]))).tolist()
    return dict(zip(RESULT_NAMES, values, strict=False))


def are_right(workload: Workload, errors: Iterable[float]) -> bool:
    return all(error <= TOLERANCES[workload.dtype] for error in errors)  # so that NaN fails


def check(
    workload: Workload, results: Results, expected: Results, gradients: bool = True
) -> dict[str, float]:
    """Gives `errors_of`, or raises WrongResult. Without `gradients`, only the output can fail."""
    errors = errors_of(workload, results, expected)
    if not are_right(workload, errors.values() if gradients else [errors["out"]]):
        listed = ", ".join(f"{name} {error:.2g}" for name, error in errors.items())
        raise WrongResult(f"relative errors are {listed}, over {TOLERANCES[workload.dtype]}")
    return errors
