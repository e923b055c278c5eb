"""The passes as JAX primitives, and their batching rules."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_sdpa.core import lowering, passes
from jax_sdpa.core.operands import Operands
from jax_sdpa.core.passes import Pass
from jax_sdpa.core.problem import Problem


def run(problem: Problem, arrays: Pass) -> Any:
    """Runs a pass through its primitive."""
    leaves, tree = jax.tree.flatten(arrays)
    outputs = PRIMITIVES[passes.name_of(arrays)].bind(*leaves, problem=problem, tree=tree)
    types = jax.tree.map(jax.typeof, arrays).output_types(problem)
    return jax.tree.unflatten(jax.tree.structure(types), outputs)


def _define(name: str) -> Primitive:
    primitive = Primitive(f"jax_sdpa_{name}")
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(_abstract_eval)
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive)
    ad.primitive_jvps[primitive] = _refuse_derivative
    lowering.register(primitive)
    return primitive


def _abstract_eval(*avals: Any, problem: Problem, tree: Any) -> list[Any]:
    return jax.tree.leaves(tree.unflatten(avals).output_types(problem))


def _batch(
    primitive: Primitive,
    mapped: Any,
    arrays: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    problem: Problem,
    tree: Any,
) -> tuple[list[jax.Array], list[int | None]]:
    """Adds a leading batch axis, of size 1 where an unmapped array may broadcast."""
    if all(axis is None for axis in axes):
        results = primitive.bind(*arrays, problem=problem, tree=tree)
        return results, [None] * len(results)
    operands, *others = tree.unflatten(range(len(arrays)))
    full = set(jax.tree.leaves((operands.residual_out, others)))
    # The batch's size is read from the operands, so one of them must have it.
    if all(axes[index] is None for index in set(jax.tree.leaves(operands)) - full):
        full.add(operands.query)
    arrays = [
        batching.bdim_at_front(x, axis, mapped.size, mapped.explicit_mesh_axis)
        if index in full
        else batching.bdim_at_front(x, axis, 1)
        for index, (x, axis) in enumerate(zip(arrays, axes, strict=True))
    ]
    problem = dataclasses.replace(problem, mapped_axes=problem.mapped_axes + 1)
    results = primitive.bind(*arrays, problem=problem, tree=tree)
    return results, [0] * len(results)


def _refuse_derivative(primals: Any, tangents: Any, *, problem: Problem, tree: Any) -> NoReturn:
    operands: Operands = tree.unflatten(primals)[0]
    if operands.page_table is not None:
        raise NotImplementedError(
            "jax_sdpa.paged_attention is forward only and cannot be differentiated. Train with "
            "jax_sdpa.attention, or wrap the inputs in jax.lax.stop_gradient."
        )
    raise NotImplementedError(
        "jax_sdpa.attention has no second derivatives: its gradient cannot be differentiated."
    )


def reverse_only(x: jax.Array) -> jax.Array:
    """`x` itself, but its tangent can only be transposed, and says why if it is computed.

    JAX's own refusal to run a custom VJP forwards does not say whose VJP it is.
    """
    return _reverse_only.bind(x, is_tangent=False)


def _unless_tangent(x: Any, *, is_tangent: bool) -> Any:
    if is_tangent:
        raise NotImplementedError(
            "jax_sdpa.attention has no forward-mode derivative (jax.jvp, jax.jacfwd). Use reverse "
            "mode: jax.grad, jax.vjp or jax.jacrev."
        )
    return x


_reverse_only = Primitive("jax_sdpa_reverse_only")
_reverse_only.def_impl(_unless_tangent)
_reverse_only.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_reverse_only, lambda _, x, **params: [_unless_tangent(x, **params)])
batching.fancy_primitive_batchers[_reverse_only] = lambda _, arrays, axes, **params: (
    reverse_only(_unless_tangent(arrays[0], **params)),
    axes[0],
)
ad.primitive_jvps[_reverse_only] = lambda primals, tangents, **_: (
    primals[0],
    _reverse_only.bind(tangents[0], is_tangent=True),
)
ad.primitive_transposes[_reverse_only] = lambda cotangent, _, **params: [cotangent]

PRIMITIVES = {name: _define(name) for name in passes.BY_NAME}
