"""An identity function that refuses forward mode, and says why, as JAX's refusal does not."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Arrays = TypeVar("Arrays")


def reverse_only(arrays: Arrays, reason: str) -> Arrays:
    """Their tangents can be transposed, but not computed.

    One derivative of any of them lifts this for all, so a gradient may be differentiated again.
    """
    leaves, tree = jax.tree.flatten(arrays)
    return jax.tree.unflatten(tree, _guard_p.bind(*leaves, reason=reason))


def _guard_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, reason: str
) -> tuple[list[Any], list[Any]]:
    marked = [x if isinstance(x, ad.Zero) else _refusal_p.bind(x, reason=reason) for x in tangents]
    return list(primals), marked


def _refuse(*_: Any, reason: str) -> Any:
    raise NotImplementedError(reason)


_guard_p = Primitive("jax_sdpa_guard")
_guard_p.multiple_results = True
_guard_p.def_impl(lambda *arrays, **_: arrays)
_guard_p.def_abstract_eval(lambda *types, **_: types)
mlir.register_lowering(_guard_p, lambda _, *values, **__: values)
batching.fancy_primitive_batchers[_guard_p] = lambda _, arrays, axes, **params: (
    _guard_p.bind(*arrays, **params),
    axes,
)
ad.primitive_jvps[_guard_p] = _guard_jvp

# It may be traced and transposed, and nothing else.
_refusal_p = Primitive("jax_sdpa_refusal")
_refusal_p.def_impl(_refuse)
_refusal_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_refusal_p, _refuse)
batching.fancy_primitive_batchers[_refusal_p] = _refuse
ad.primitive_jvps[_refusal_p] = _refuse
ad.primitive_transposes[_refusal_p] = lambda cotangent, _, **__: [cotangent]
