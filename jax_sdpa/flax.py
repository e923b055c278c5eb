"""`attention` in the form that Flax's attention layers call. It does not import Flax."""

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_sdpa.api import checks, jax_nn
from jax_sdpa.api.arguments import Arguments
from jax_sdpa.api.attention import Implementation, attention, results_of
from jax_sdpa.api.validation import check_call
from jax_sdpa.core import dropout
from jax_sdpa.core.config import Config
from jax_sdpa.core.operands import Operands
from jax_sdpa.core.problem import Problem
from jax_sdpa.primitives import autodiff

_OPTIONS = tuple(inspect.signature(attention).parameters)[3:]  # all but the query, key and value


def make_attention_fn(**options: Any) -> Callable[..., jax.Array]:
    """An `attention_fn` for a `flax.linen` or `flax.nnx` layer, with any of `attention`'s keywords.

    Unlike with `functools.partial`, the layer cannot undo them. What it asks for applies too: its
    mask, its bias and its `is_causal`. A layer that has dropout decides when to drop and
    gives the key, at the options' rate if they have one. A causal layer can decode from its cache.

    Raises:
      TypeError: An option is not a keyword of `attention`.
      ValueError: An option asks for more results than the output, or is a `dropout_key`.
    """
    for name in options:
        if name not in _OPTIONS:
            raise TypeError(
                f"make_attention_fn got {name!r}, which is not one of attention's keywords: "
                + ", ".join(_OPTIONS)
            )
    for name in ("return_residual", "return_max_logits", "return_weights"):
        if name in options and (isinstance(options[name], str) or checks.flag(name, options[name])):
            raise ValueError(
                f"a Flax layer takes only the output, and {name}={options[name]!r} adds a result: "
                "call jax_sdpa.attention in an attention_fn of your own"
            )
    if options.get("dropout_key") is not None:
        raise ValueError(
            "a dropout_key given to make_attention_fn would drop the same elements at every step: "
            "give the layer the dropout_rate, and it draws a new key for each step of training"
        )
    # It needs attention_fn's signature, which flax.linen reads. The annotations would not pickle.
    function = functools.partial(_with_options, options)
    return functools.update_wrapper(function, attention_fn, assigned=["__name__"])


# flax.linen passes only the keywords that it finds here by name. So each one is named, even those
# that can only be refused.
def attention_fn(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: object = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: object = None,
    attn_weights_value_einsum: object = None,
    is_causal: bool = False,
    implementation: Implementation = None,
    config: Config | None = None,
) -> jax.Array:
    """The `attention_fn` of a `flax.linen` or `flax.nnx` attention layer.

    The arguments mean what they mean in Flax, and `implementation` and `config` what they mean in
    `attention`. A mask of any dtype hides the keys where it is 0. The softmax is always in float32
    or wider. As in Flax, a query whose keys are all masked gives the mean of the values.

    Raises:
      ValueError: The layer asks for its own einsums.
    """
    layer = {
        "query": query,
        "key": key,
        "value": value,
        "bias": bias,
        "mask": mask,
        "broadcast_dropout": broadcast_dropout,
        "dropout_rng": dropout_rng,
        "dropout_rate": dropout_rate,
        "deterministic": deterministic,
        "dtype": dtype,
        "precision": precision,
        "module": module,
        "force_fp32_for_softmax": force_fp32_for_softmax,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
        "is_causal": is_causal,
        "implementation": implementation,
        "config": config,
    }
    _check_nothing_was_replaced(layer)
    return _attend(layer, {})


def _check_nothing_was_replaced(arguments: Mapping[str, Any]) -> None:
    """A layer's own keywords silently replace those that `functools.partial` has bound."""
    function = getattr(_layer_variables().get("self"), "attention_fn", None)
    if not isinstance(function, functools.partial) or function.func is not attention_fn:
        return
    for name, bound in function.keywords.items():
        given = arguments.get(name, bound)
        is_scalar = bool(np.isscalar(given))  # or mypy narrows `given` to types that NumPy refuses
        if given is not bound and not (is_scalar and np.array_equal(given, bound)):
            raise ValueError(
                f"the Flax layer has replaced the {name} that functools.partial gave attention_fn: "
                "give it to the layer, or to jax_sdpa.flax.make_attention_fn"
            )


def _with_options(options: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> jax.Array:
    call = inspect.signature(attention_fn).bind(*args, **kwargs)
    call.apply_defaults()
    return _attend(call.arguments, options)


def _attend(layer: Mapping[str, Any], options: Mapping[str, Any]) -> jax.Array:
    """`layer` has the arguments of `attention_fn`, and `options` those of the factory."""
    if (layer["qk_attn_weights_einsum"], layer["attn_weights_value_einsum"]) != (None, None):
        raise ValueError(
            "qk_attn_weights_einsum and attn_weights_value_einsum must be None: "
            "jax_sdpa does both products itself"
        )
    given = [layer[name] for name in ("query", "key", "value")]
    dtype = jnp.result_type(*given, float) if layer["dtype"] is None else layer["dtype"]
    query, key, value = (jnp.asarray(x, dtype) for x in given)
    mask = None if layer["mask"] is None else jnp.asarray(layer["mask"], bool)
    keywords = {
        **options,
        **_dropout(layer, options),
        "bias": _combine(jnp.add, layer["bias"], options.get("bias")),
        # A product of bools is their conjunction, and any other dtype stays to be refused.
        "mask": _combine(jnp.multiply, mask, options.get("mask")),
        "is_causal": options.get("is_causal") or layer["is_causal"],
        "implementation": layer["implementation"] or options.get("implementation"),
        "config": layer["config"] or options.get("config"),
    }
    if query.shape[-3:-2] == (1,) and key.shape[-3:-2] > (1,):
        decodes, offset = _layer_decodes(), options.get("query_offset")
        # A number on the host cannot follow the cache's index from step to step.
        if offset is None or (decodes and not checks.is_on_device(offset)):
            if decodes and options.get("is_causal"):
                keywords["is_causal"] = False  # the layer masks the later keys itself
            _check_position_is_unused(query, key, value, keywords)
    # Sequence lengths promise that padding enters no result, and so no mean either.
    has_lengths = any(options.get(f"{x}_seq_lengths") is not None for x in ("query", "key_value"))
    fills_rows = mask is not None and not has_lengths
    keywords |= {"return_residual": fills_rows, "residual_layout": "BNT"}
    keywords["return_weights"] = None if layer["module"] is None else "all"
    with _matmul_precision(layer["precision"]):
        if layer["broadcast_dropout"] and keywords["dropout_rate"]:
            results = _with_one_dropout_pattern(
                fills_rows, *check_call(query, key, value, **keywords)
            )
        else:
            results = attention(query, key, value, **keywords)
    out, *others = jax.tree.leaves(results)
    if layer["module"] is not None:
        weights = others[-1]
        if fills_rows:
            weights = jnp.where(others[0][..., None] == -jnp.inf, 1 / key.shape[-3], weights)
        _sow(layer["module"], weights if layer["force_fp32_for_softmax"] else weights.astype(dtype))
    return jax_nn.with_mean_value(out, value, others[0].mT == -jnp.inf) if fills_rows else out


def _sow(module: Any, weights: jax.Array) -> None:
    """Where Flax's own function puts them."""
    nnx = sys.modules.get("flax.nnx")
    collection = nnx.Intermediate if nnx and isinstance(module, nnx.Module) else "intermediates"
    module.sow(collection, "attention_weights", weights)


def _layer_decodes() -> bool:
    """Whether the Flax layer that is calling decodes from its cache.

    Its arguments do not say: the mask of a cache looks like one of padding. nnx has `decode` as a
    variable, and linen as a field.
    """
    variables = _layer_variables()
    return bool(variables.get("decode", getattr(variables.get("self"), "decode", False)))


def _layer_variables() -> Mapping[str, Any]:
    """The local variables of the Flax layer that is calling, if one is."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") in ("flax.linen.attention", "flax.nnx.nn.attention"):
            return frame.f_locals
    return {}


def _combine(operation: Callable[..., jax.Array], first: Any, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    return operation(jnp.asarray(first), jnp.asarray(second))


def _dropout(layer: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    rate = options.get("dropout_rate") or layer["dropout_rate"]
    if rate and not layer["dropout_rate"]:
        # Such a layer has no key, and says `deterministic=True` in training too.
        raise ValueError(
            f"make_attention_fn has dropout_rate={rate}, but the layer has none, and so does not "
            "say when it trains: give the layer the dropout_rate"
        )
    if not rate or layer["deterministic"]:
        return {"dropout_rate": 0.0, "dropout_key": None}
    if layer["dropout_rng"] is None:
        raise ValueError(f"dropout_rate={rate} needs a dropout_rng, got None")
    return {"dropout_rate": rate, "dropout_key": layer["dropout_rng"]}


def _check_position_is_unused(
    query: jax.Array, key: jax.Array, value: jax.Array, keywords: Mapping[str, Any]
) -> None:
    """A layer that decodes does not say where its query is, and `attention` would put it first."""
    if keywords["is_causal"]:
        raise ValueError(
            "is_causal=True would let a single query see only the first key: "
            "leave it out when decoding, where the layer masks its cache itself, or give "
            "make_attention_fn the query's position as query_offset"
        )
    problem, _ = check_call(query, key, value, **keywords)
    for name, reads_position in (
        ("local_window_size", keywords.get("local_window_size") is not None),
        ("score_mod", problem.score_mod and "q" in problem.score_mod.uses),
        ("mask_mod", problem.mask_mod and "q" in problem.mask_mod.uses),
    ):
        if reads_position:
            raise ValueError(
                f"{name} needs the query's position, which a Flax layer does not pass on when it "
                "decodes: give make_attention_fn the cache's index, a JAX array, as query_offset"
            )


def _matmul_precision(precision: Any) -> contextlib.AbstractContextManager[Any]:
    if precision is None:
        return contextlib.nullcontext()
    try:
        pair = precision if isinstance(precision, tuple | list) else [precision]
        highest = max((jax.lax.Precision(one) for one in pair), key=lambda level: level.value)
    except ValueError:
        raise ValueError(
            f"precision must be a jax.lax.Precision, its name or a pair of them, got {precision!r}"
        ) from None
    return jax.default_matmul_precision(highest.name.lower())


@functools.partial(jax.jit, static_argnums=(0, 1))
def _with_one_dropout_pattern(return_residual: bool, problem: Problem, arguments: Arguments) -> Any:
    """Flax's default: every example and head drops the same elements, so they share their seeds."""

    def attend(problem: Problem, operands: Operands) -> autodiff.Returned:
        seeds = dropout.make_seeds(arguments.dropout_key, (), 1)
        shared = jnp.broadcast_to(seeds, operands.dropout_seeds.shape)
        return autodiff.attend(problem, operands._replace(dropout_seeds=shared))

    return results_of(attend, problem, return_residual, arguments)
