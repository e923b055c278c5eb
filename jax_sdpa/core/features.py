"""Names what a task asks for, beyond plain attention, so that an entry can be held to its list.

Every operand, every tangent, and every field of the Problem or the Config that is not at its
default counts, unless it is excused here. So a new one is refused until an entry declares it.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from jax_sdpa.core import scales
from jax_sdpa.core.operands import present
from jax_sdpa.core.passes import Backward, Forward, Hessian, Tangent
from jax_sdpa.core.problem import product_dtype
from jax_sdpa.core.task import Task

DTYPES = ("bfloat16", "float16", "float32", "float64")

# Every entry handles the first ones, and the others choose among entries or are named below.
_EXCUSED = frozenset(
    {
        *("scale", "residual_error_layout", "weights", "top_k", "top_block", "top_relu"),
        *("implementation", "config", "kernel", "target", "forward_mode", "precise_gradients"),
        "has_other_keys",
    }
)
_OF_THE_FORWARD_PASS = frozenset({"batch_invariant", "max_logits"})
_NAMES = {
    **dict.fromkeys(("window_left", "window_right", "query_offset"), "window"),
    **dict.fromkeys(("selection_block", "selection_rows"), "selection"),
}
_WORDS = {
    **dict.fromkeys(("selection", "selection_block", "selection_rows"), "a selection"),
    "max_logits": "return_max_logits",
    "full_precision": "a jax_default_matmul_precision above TF32",
}


def features_of(task: Task) -> dict[str, str]:
    """Each feature's name, and the reason that an entry which lacks it gives."""
    problem, operands, arrays = task.problem, task.operands, task.arrays
    dtype = product_dtype(operands.query.dtype).name
    found = {dtype: f"it takes other dtypes, not {dtype}"}
    if not all(isinstance(n, int) for x in jax.tree.leaves(operands) for n in x.shape):
        found["symbolic_shapes"] = "it needs known shapes, not symbolic ones"
    if reason := problem.unsupported_mod:
        found["opaque_mod"] = f"{reason}, which the kernels lack"
    words = {
        name: _WORDS.get(name, f"an array of {name.replace('_', ' ')}")
        for name, _ in present(operands._replace(query=None, key=None, value=None))
    }
    words |= {_NAMES.get(x, x): _WORDS.get(x, x) for x in _set_fields(problem)}
    words |= {x: f"Config.{x}" for x in _set_fields(problem.config)}
    if problem.is_precise:
        words["precise_gradients"] = "Config.precise_gradients"
    if operands.key.dtype.itemsize == 1:
        words["eight_bit_keys"] = "eight-bit keys"
    elif operands.key.dtype != operands.query.dtype:
        words["sixteen_bit_cache"] = "16-bit keys beside a float32 query"
    if any(
        map(scales.is_by_block, (operands.query_scale, operands.key_scale, operands.value_scale))
    ):
        words["block_scales"] = "scales for blocks of columns"
    if isinstance(arrays, Backward | Hessian) and arrays.cotangents.residual is not None:
        words["residual_cotangent"] = "a cotangent of the residual"
    mask = problem.mask_mod
    if problem.top_k and mask and "h" in mask.uses and task.sizes.group != 1:
        words["mask_within_list"] = "a mask_mod that differs among the heads of a list"
    if isinstance(arrays, Tangent | Hessian):
        moved = [name for name, _ in present(arrays.tangents)]
        words |= {f"{x}_tangent": f"a tangent of the {x.replace('_', ' ')}" for x in moved}
        if problem.score_mod and "bias" in moved:
            words["bias_tangent_through_mod"] = "a tangent of the bias beside a score_mod"
    ignored = () if isinstance(arrays, Forward) else _OF_THE_FORWARD_PASS
    return found | {x: f"it does not take {what}" for x, what in words.items() if x not in ignored}


def _set_fields(instance: Any) -> Iterator[str]:
    for field in dataclasses.fields(instance):
        if field.name not in _EXCUSED and getattr(instance, field.name) != field.default:
            yield field.name
