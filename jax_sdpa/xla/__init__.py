"""The back end in plain JAX: every pass on every platform, in memory linear in the length."""

from typing import Any

from jax_sdpa.core import latent
from jax_sdpa.core.entry import Choose, Entry
from jax_sdpa.core.features import DTYPES
from jax_sdpa.core.operands import DIFFERENTIABLE
from jax_sdpa.core.passes import Outputs, Pass
from jax_sdpa.core.problem import Problem
from jax_sdpa.core.task import Task
from jax_sdpa.xla import blocks, derivatives, ragged, selected, top, weights

_PASSES: dict[str, Any] = {
    "forward": selected.forward,
    "backward": selected.backward,
    "tangent": derivatives.of_forward,
    "hessian": derivatives.hessian,
    "curvature": derivatives.of_forward,
    "backwardcurvature": derivatives.of_backward,
    "weights": weights.find,
    "top": top.forward,
    "topbackward": top.backward,
}

_FEATURES = frozenset(
    {
        *(*DTYPES, "full_precision", "symbolic_shapes", "mapped_axes"),
        *("residual_layout", "residual_out", "residual_start", "max_logits"),
        *("window", "band", "query_offset", "query_lengths", "key_lengths"),
        *("query_segments", "key_segments", "mask", "bias", "scale", "soft_cap", "sinks"),
        *("dropout_rate", "dropout_seeds", "page_table", "query_starts", "value_columns"),
        *("selection", "head_weights", "mask_within_list"),
        *("eight_bit_keys", "query_scale", "key_scale", "value_scale"),
        *("block_scales", "sixteen_bit_cache"),
        *("score_mod", "mask_mod", "opaque_mod", "float_captures", "word_captures"),
        *("bool_captures", "capture_bounds", "batch_ids", "head_ids", "query_origin", "key_origin"),
        *("precise_gradients", "residual_cotangent", "bias_gradient", "capture_gradient"),
        *(*(f"{name}_tangent" for name in DIFFERENTIABLE), "bias_tangent_through_mod"),
        "precise_tangent",
        # It is always deterministic, and the tuning fields of a Config are for the kernels.
        *("deterministic", "block_q", "block_kv", "pack_gqa", "num_splits"),
    }
)


class _Planner:
    def plans(self, task: Task) -> list[None]:
        return [None]

    def defers(self, task: Task, plan: None) -> None:
        return None

    def run(self, task: Task, plan: None, choose: Choose) -> Outputs:
        return run(task)

    def describe(self, task: Task, plan: None, choose: Choose) -> dict[str, object]:
        if task.operands.selection is not None:
            return {"kernel": "blockwise attention in plain JAX", "regime": "gathered keys"}
        has_mask_mod = task.problem.mask_mod is not None
        axes = blocks.axes_of(task.sizes, task.placement.on_accelerator, has_mask_mod)
        rows, keys = (x.block_size for x in axes)
        return {"kernel": "blockwise attention in plain JAX", "tile": f"{rows} x {keys}"}


def run(task: Task) -> Outputs:
    """Traces the pass."""

    def run_pass(problem: Problem, arrays: Pass) -> Outputs:
        return _PASSES[task.pass_name](problem, task.placement.on_accelerator, *arrays)

    if task.sizes.is_ragged:
        return ragged.run(run_pass, task.problem, task.arrays)
    if latent.needs_own_values(task.arrays):
        return latent.with_own_values(run_pass, task.problem, task.arrays)
    return run_pass(task.problem, task.arrays)


ENTRIES = tuple(Entry(f"xla/{name}", name, (), None, _FEATURES, _Planner()) for name in _PASSES)
