"""cuDNN as a back end, for Blackwell cards, whose own instructions our kernels do not use.

It takes only calls whose results it gets right. Extreme logits, which it gets wrong, depend on
the data: they show in its logsumexp, and the pass then runs on our kernels.
"""

import dataclasses
import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fmha

from jax_sdpa.core import residuals
from jax_sdpa.core.cards import Cards
from jax_sdpa.core.entry import Choose, Entry, Unsupported
from jax_sdpa.core.operands import Operands, Results
from jax_sdpa.core.passes import Backward, Outputs
from jax_sdpa.core.problem import Problem, Sizes
from jax_sdpa.core.task import Task
from jax_sdpa.cuda.kernels.job import FEW_QUERIES
from jax_sdpa.cuda.runtime import device

_LAYOUT = fmha.AttentionLayout.BTNH.value
_MAX_HEAD_DIM = 128
_MAX_GRID_AXIS = 65535
# Up to here, rounding the logsumexp moves a probability by under 2^-13 of itself.
_LARGEST_LOGSUMEXP = 1024
# Its backward pass gives a tile's padding the score 0, whose weight overflows from about -88 down.
_LEAST_LOGSUMEXP = -64

# For each card that it is known to have attention for, the first version that JAX can use there.
_OLDEST = 90800
_FIRST_VERSIONS = {
    **dict.fromkeys([(8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)], _OLDEST),
    (10, 3): 91100,
}
_FASTER_THAN_OURS = ((10, 0), (10, 3))
# Before it, the backward pass reads out of bounds under CUDA graphs unless 128 divides the keys.
_READS_IN_BOUNDS = 91501


class _Planner:
    def plans(self, task: Task) -> list[None]:
        assert task.card, "its entries are for some cards"
        if task.problem.config.kernel != "cudnn":
            _check_default(task, task.card.capability)
        _check_sizes(task.problem, task.sizes)
        try:
            _check_version(task, task.card.capability)
            jax.eval_shape(lambda arrays: _call(task.problem, *arrays), task.arrays)
        except Unsupported:
            raise
        except Exception as error:  # JAX's private interface promises no kind of error
            raise Unsupported(f"JAX refuses it: {error}") from error
        return [None]

    def defers(self, task: Task, plan: None) -> None:
        return None

    def run(self, task: Task, plan: None, choose: Choose) -> Outputs:
        def on_our_kernels() -> Outputs:
            choice = choose(own := _without_cudnn(task))
            return choice.entry.planner.run(own, choice.plan, choose)

        problem, arrays = task.problem, task.arrays
        if isinstance(arrays, Backward):
            rows = residuals.load(problem, arrays.results.residual, arrays.results.out.shape[:-1])
            is_safe = _is_ordinary(rows) & jnp.all(rows >= _LEAST_LOGSUMEXP)
            return jax.lax.cond(is_safe, lambda: _call(problem, *arrays), on_our_kernels)
        found = _call(problem, *arrays)
        is_safe = _is_ordinary(found.residual)
        return jax.lax.cond(is_safe, lambda: _stored(problem, task.operands, found), on_our_kernels)

    def describe(self, task: Task, plan: None, choose: Choose) -> dict[str, object]:
        choice = choose(own := _without_cudnn(task))
        standby = choice.entry.planner.describe(own, choice.plan, choose)
        return {"kernel": "cudnn", "extreme_logits": standby["kernel"]}


_CARDS = Cards(", ".join(f"{x}.{y}" for x, y in _FIRST_VERSIONS), _FIRST_VERSIONS.__contains__)
# It has no precise gradients. Its backward pass adds in any order, and its dS can overflow float16.
_FEATURES = frozenset({"bfloat16", "window", "mapped_axes", "residual_layout", "residual_start"})
_OF_FORWARD = _FEATURES | {"float16", "deterministic", "residual_out"}

ENTRIES = (
    Entry("cudnn/forward", "forward", ("cudnn",), _CARDS, _OF_FORWARD, _Planner(), hands_over=True),
    Entry("cudnn/backward", "backward", ("cudnn",), _CARDS, _FEATURES, _Planner()),
)


def _without_cudnn(task: Task) -> Task:
    placement = dataclasses.replace(task.placement, self_contained=True)
    return dataclasses.replace(task.configured(kernel=None), placement=placement)


def _check_default(task: Task, capability: tuple[int, int]) -> None:
    """Raises Unsupported where it must be asked for."""
    if capability not in _FASTER_THAN_OURS:
        raise Unsupported("on this card it runs only if Config.kernel asks for it")
    if task.placement.self_contained:
        raise Unsupported("an export that names no card calls only our kernels")
    if task.sizes.queries <= FEW_QUERIES:
        raise Unsupported("decoding is bound by memory, and needs no newer matmul")


def _check_version(task: Task, capability: tuple[int, int]) -> None:
    """With no GPU here the program is for another machine, which may have the oldest version."""
    version = fmha.check_cudnn_version() if device.has_gpu() else _OLDEST
    is_backward = isinstance(task.arrays, Backward)
    needed = _FIRST_VERSIONS[capability]
    if is_backward and task.sizes.keys % 128:
        needed = max(needed, _READS_IN_BOUNDS)
    if version < needed:
        raise Unsupported(
            f"this pass needs cuDNN {_dotted(needed)}, and may get {_dotted(version)}"
        )
    query, key, value, *_ = jax.eval_shape(_inputs, task.operands)
    fmha.check_is_flash_attention(query, key, value, _LAYOUT, version, False, is_backward)


def _dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def _check_sizes(problem: Problem, sizes: Sizes) -> None:
    if sizes.head_dim != sizes.value_dim or sizes.head_dim % 8 or sizes.head_dim > _MAX_HEAD_DIM:
        raise Unsupported(f"cuDNN takes one head dim, a multiple of 8 up to {_MAX_HEAD_DIM}")
    if not problem.scale or problem.scale < 2**-30:
        raise Unsupported("cuDNN takes a positive scale")
    if min(sizes.queries, sizes.keys) < 2:
        raise Unsupported("cuDNN takes at least two queries and keys")
    batch, length = math.prod(sizes.batch), max(sizes.queries, sizes.keys)
    elements = batch * length * sizes.heads * sizes.head_dim
    if elements >= 2**31 or max(batch, sizes.heads) > _MAX_GRID_AXIS:
        raise Unsupported(
            f"cuDNN takes under 2^31 elements, and up to {_MAX_GRID_AXIS} examples and heads"
        )
    left, right = _window(problem, sizes)
    is_causal = right == 0 and sizes.queries == sizes.keys and (left or 0) >= 0
    if (left, right) != (None, None) and not is_causal:
        raise Unsupported(
            "cuDNN's one mask is causal, with as many queries as keys, no offset, and any window"
        )


def _call(
    problem: Problem,
    operands: Operands,
    results: Results | None = None,
    cotangents: Results | None = None,
) -> Any:
    """Gives the output and the logsumexp as [*batch, T, N] or, with cotangents, the gradients.

    These are JAX's inner primitives: its public function needs a GPU while tracing, and shards by
    itself.
    """
    sizes = Sizes.of(operands)
    inputs, parameters = _inputs(operands), _parameters(problem, sizes)

    def with_batch(x: jax.Array) -> jax.Array:
        return x.reshape(*sizes.batch, *x.shape[1:])

    if results is None or cotangents is None:
        out, by_head = fmha._dot_product_attention_fwd_p.bind(
            *inputs, **parameters, is_training=True
        )
        return Results(with_batch(out), with_batch(by_head.mT))
    rows = residuals.load(problem, results.residual, results.out.shape[:-1])
    gradients = fmha._dot_product_attention_bwd_p.bind(
        *inputs,
        rows.reshape(-1, sizes.queries, sizes.heads).mT,
        _with_one_batch_axis(results.out, sizes),
        _with_one_batch_axis(cotangents.out, sizes),
        **parameters,
    )
    return Operands(*map(with_batch, gradients))


def _stored(problem: Problem, operands: Operands, found: Results) -> Results:
    """The forward pass's results, in the problem's layouts."""
    results = Results(found.out, residuals.store(problem, found.residual, operands.residual_out))
    if "residual_error" not in problem.results:
        return results
    error = residuals.store(problem, jnp.zeros_like(found.residual), name="residual_error")
    return results._replace(residual_error=error)


def _is_ordinary(logsumexp: jax.Array) -> jax.Array:
    return jnp.all(jnp.abs(logsumexp) <= _LARGEST_LOGSUMEXP)  # which NaN is not


def _window(problem: Problem, sizes: Sizes) -> tuple[int | None, int | None]:
    """How far left and right of key i query i sees. A bound that hides nothing is None."""

    def reach(bound: int | None, shift: int, length: int) -> int | None:
        return None if bound is None or bound + shift >= length - 1 else bound + shift

    return (
        reach(problem.window_left, -problem.query_offset, sizes.queries),
        reach(problem.window_right, problem.query_offset, sizes.keys),
    )


def _with_one_batch_axis(x: jax.Array, sizes: Sizes) -> jax.Array:
    return jnp.broadcast_to(x, (*sizes.batch, *x.shape[-3:])).reshape(-1, *x.shape[-3:])


def _inputs(operands: Operands) -> list[jax.Array]:
    """Empty arrays stand for the bias, and for two each of lengths, offsets and page tables."""
    vectors = [_with_one_batch_axis(x, Sizes.of(operands)) for x in operands[:3]]
    return vectors + [jnp.zeros(0, operands.query.dtype)] * 7


def _parameters(problem: Problem, sizes: Sizes) -> dict[str, Any]:
    left, right = _window(problem, sizes)
    accepted = inspect.signature(fmha._dot_product_attention_fwd_cuda_lowering).parameters
    return {
        "scale": problem.scale,
        "mask_type": fmha.MaskType.NO_MASK if right is None else fmha.MaskType.CAUSAL,
        "sliding_window_length": None if left is None else left + 1,
        "layout": _LAYOUT,
        "variadic_args": (False, False),  # no bias, and no gradient of one
        "dropout_rate": 0.0,
        "seed": 0,
        # JAX 0.12 added these two.
        **{name: None for name in ("score_mod_name", "score_mod_jaxpr") if name in accepted},
    }
