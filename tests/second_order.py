"""Runs second derivatives, and holds them to central differences of the float64 oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_sdpa
from tests import oracle
from tests.harness import cotangents, jit, layout_axes, normal, random_tangents

# Of a result's norm: a few roundings to the format. TF32 has float16's bits.
TOLERANCES = {"bfloat16": 0.008, "float16": 0.001, "float32": 0.001}


def wide(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float64), tree)


def difference(function, point, direction, step=1e-5):
    point, direction = wide(point), wide(direction)
    ahead, behind = (
        function(point | {name: point[name] + h * x for name, x in direction.items()})
        for h in (step, -step)
    )
    return jax.tree.map(lambda x, y: (x - y) / (2 * step), ahead, behind)


def half_square(out):
    return jnp.sum(out.astype(jnp.float32) ** 2) / 2


def attention_of(backend, call):
    """On Hopper, float32 takes whichever kernels are the default."""
    if backend.family == "sm90" and call["query"].dtype == np.float32:
        return functools.partial(jax_sdpa.attention, implementation="cuda")
    return backend.attention


def split(call):
    """The arguments that have gradients, and the others."""
    point = {name: call[name] for name in random_tangents(call)}
    return point, {name: x for name, x in call.items() if name not in point}


def second_derivatives(attention, call, order, given, direction, wrap=jit):
    """The tangents of the gradients, or their cotangents' gradients in the operands and in dO."""
    point, options = split(call)
    axes = np.argsort(layout_axes(call.get("residual_layout", "BTN"), call["query"].ndim - 3))

    def gradients(point):
        def attend(x):
            out, residual = attention(**x, **options, return_residual=True)
            return out, residual.transpose(axes.tolist())

        own = {name: x for name, x in point.items() if name not in given}
        return jax.vjp(attend, own)[1]((point["d_out"], point["d_residual"]))[0]

    def forward(point, direction):
        return jax.jvp(gradients, (point,), (direction,))[1]

    def reverse(point, direction):
        found, pull_back = jax.vjp(gradients, point)
        return pull_back({name: direction[name] for name in found})[0]

    return wrap(forward if order == "jvp-of-grad" else reverse)(point | given, direction)


def exact_second_derivatives(call, order, given, direction):
    point, options = split(call)
    options = {name: x for name, x in options.items() if name != "residual_layout"}

    def gradients(x):
        found = oracle.attention(**x, **options)
        return {name: found[f"d_{name}"] for name in point}

    if order == "jvp-of-grad":
        return difference(gradients, point | given, direction)
    direction = {name: direction[name] for name in point}
    moved = oracle.attention(**point, **options, tangents=direction)
    found = difference(gradients, point | given, direction)
    return found | {"d_out": moved["out_tangent"], "d_residual": moved["residual_tangent"]}


def relative_errors(found, exact):
    assert found.keys() == exact.keys()
    assert all(found[name].shape == x.shape for name, x in exact.items())
    return {
        name: np.linalg.norm(np.float64(found[name]) - x) / np.linalg.norm(x)
        for name, x in exact.items()
    }


def random_direction(call):
    given = cotangents(call)
    moved = {name: normal(x.shape, x.dtype, seed=300) for name, x in given.items()}
    return given, random_tangents(call) | moved


def check_second(attention, call, order, given=None, direction=None, tolerance=None):
    if given is None:
        given, direction = random_direction(call)
    found = second_derivatives(attention, call, order, given, direction)
    assert all(x.dtype == (call | given)[name].dtype for name, x in found.items())
    errors = relative_errors(found, exact_second_derivatives(call, order, given, direction))
    tolerance = tolerance or TOLERANCES[call["query"].dtype.name]
    assert all(x < tolerance for x in errors.values()), errors
    return found
