"""`context_parallel_attention`: its checks, and the shard_map for global arrays."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Any, Literal, get_args

import jax
from jax.sharding import AbstractMesh, PartitionSpec
from jax.typing import ArrayLike

from jax_sdpa.api.arguments import Arguments
from jax_sdpa.api.attention import Implementation, MaskMod, ScoreMod, Vectors, Window, results_of
from jax_sdpa.api.checks import describe
from jax_sdpa.api.mod_calls import Arrangement
from jax_sdpa.api.selection import Selection
from jax_sdpa.api.validation import check_call
from jax_sdpa.context_parallel.positions import axis_of
from jax_sdpa.core import selection as selections
from jax_sdpa.core.config import Config
from jax_sdpa.core.operands import Operands, map_present
from jax_sdpa.core.problem import Problem
from jax_sdpa.core.shards import Shards, Strategy
from jax_sdpa.primitives import autodiff

_TOKEN_ORDERS = ("contiguous", "zigzag")


def context_parallel_attention(
    query: Vectors,
    key: Vectors,
    value: Vectors | None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    axis_name: Hashable,
    strategy: Strategy | None = None,
    token_order: Literal["contiguous", "zigzag"] = "contiguous",
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: Window = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    return_residual: bool = False,
    implementation: Implementation = None,
    config: Config | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    query_offset: ArrayLike = 0,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    residual_layout: str = "BTN",
    return_max_logits: bool = False,
    selection: Selection | None = None,
    value_dim: int | None = None,
) -> Any:
    """`attention` over a sequence that is split along named axes.

    `attention` itself keeps a sharded sequence sharded. This is for `shard_map` and `pmap`, and for
    choosing the strategy by hand.

    Where `axis_name` is bound, arrays with an axis of queries or keys are this device's shards, but
    the key axis of a bias or a mask is whole. Elsewhere the arrays are global, and it names axes of
    the current mesh. Lengths, offsets, windows, selected indices and a mod's positions are always
    global, in the original token order. The arguments that are not listed here are `attention`'s.

    Args:
      query: [B, T, N, H].
      key: [B, S, K, H].
      value: [B, S, K, V].
      bias: Broadcasts to [B, N, T, S].
      mask: Likewise.
      axis_name: The axis that splits the sequence, or a tuple of them with the slowest first.
      strategy: None chooses. "ring" passes keys and values from device to device, and needs the
        least memory. "all_gather" gives each device all of them. "all_to_all" gives each device the
        whole sequence for some of the heads.
      token_order: "contiguous", or "zigzag" if the split axes are in the order that
        `jax_sdpa.zigzag` makes. The results have the same order. The key axis of a bias or a mask,
        and the arrays that a mod reads, keep the original order.

    Raises:
      TypeError, ValueError: An argument is wrong, or an axis does not divide over the devices.
    """
    axes = names_of(axis_name)
    bound = bound_size(axes)
    problem, arguments = check_call(
        query,
        key,
        value,
        bias,
        mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        implementation=implementation,
        return_residual=return_residual,
        query_offset=query_offset,
        segment_ids=segment_ids,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        residual_layout=residual_layout,
        config=config,
        return_max_logits=return_max_logits,
        score_mod=score_mod,
        mask_mod=mask_mod,
        selection=selection,
        value_dim=value_dim,
        arrangement=Arrangement(shards=bound or 1, is_context_parallel=True),
    )
    _check_choice("strategy", strategy, (None, *get_args(Strategy)))
    _check_choice("token_order", token_order, _TOKEN_ORDERS)
    mesh = None if bound else _find_mesh(axis_name, axes, arguments)
    count = math.prod(mesh.shape[name] for name in axes) if mesh else bound or 1
    shards = Shards(count, axes, is_zigzag=token_order == "zigzag", strategy=strategy)
    _check_sizes(problem, arguments, shards, is_global=mesh is not None)
    traced_on = jax.sharding.get_abstract_mesh()
    is_mixed = traced_on.auto_axes and set(axes) & set(traced_on.explicit_axes)
    if problem.unsupported_mod and is_mixed and count > 1:
        raise ValueError(
            f"{problem.unsupported_mod}, so only XLA can run it, and not over Explicit axes beside "
            "Auto axes: call context_parallel_attention in a shard_map, or call attention"
        )
    return _attend(problem, bool(return_residual), shards, mesh, arguments)


def names_of(axis_name: Any) -> tuple[Hashable, ...]:
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    if not names or not all(isinstance(x, Hashable) for x in names) or len(set(names)) < len(names):
        raise TypeError(
            f"axis_name must be an axis's name, or a tuple of different ones, got {axis_name!r}"
        )
    return names


def bound_size(axes: tuple[Hashable, ...]) -> int | None:
    """The size of axes that a shard_map, pmap or vmap binds, or None if none is bound."""
    sizes = {}
    for name in axes:
        with contextlib.suppress(NameError):
            sizes[name] = jax.lax.axis_size(name)
    if 0 < len(sizes) < len(axes):
        raise ValueError(f"of the axes {axes}, only {tuple(sizes)} are bound: bind all or none")
    return math.prod(sizes.values()) if sizes else None


def _check_choice(name: str, given: Any, choices: tuple[str | None, ...]) -> None:
    if not isinstance(given, str | None) or given not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {given!r}")


def _find_mesh(axis_name: Any, axes: tuple[Hashable, ...], arguments: Arguments) -> AbstractMesh:
    arrays = [x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array)]
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or not set(axes) <= set(mesh.axis_names):
        found = "there is no mesh" if mesh is None else f"the mesh has the axes {mesh.axis_names}"
        raise ValueError(
            f"axis_name={axis_name!r} is not bound, and {found}. Call this inside a shard_map, "
            "pmap or vmap over that axis, or under jax.set_mesh with a mesh that has it."
        )
    return mesh


def _check_sizes(problem: Problem, arguments: Arguments, shards: Shards, is_global: bool) -> None:
    query, key, value = arguments.arrays[:3]
    value = key if value is None else value
    devices = f"the {shards.count} devices of {' and '.join(map(repr, shards.axes))}"
    if problem.config.batch_invariant and shards.strategy == "ring":
        raise ValueError(
            'strategy="ring" cannot honour Config(batch_invariant=True), since it cuts a row\'s '
            "keys by the sequence's length: leave the strategy out"
        )
    if len(query.shape) < 3 or {len(key.shape), len(value.shape)} != {len(query.shape)}:
        raise ValueError(
            "query, key and value must all have the axes [batch..., sequence, heads, head dim], "
            f"got {describe(query)}, {describe(key)} and {describe(value)}"
        )
    chunks = (shards.count if is_global else 1) * (2 if shards.is_zigzag else 1)
    for name, length in (("query", query.shape[-3]), ("key", key.shape[-3])):
        if length % chunks:
            raise ValueError(
                f"{name}'s sequence length must be a multiple of {chunks} in "
                f"{_TOKEN_ORDERS[shards.is_zigzag]} order {'over' if is_global else 'on each of'} "
                f"{devices}, got {length}: pad it to {-(-length // chunks) * chunks}, and pass "
                "the sequence lengths"
            )
    if shards.strategy == "all_to_all" and query.shape[-2] % shards.count:
        raise ValueError(
            f'strategy="all_to_all" splits the query heads over {devices}, but there are '
            f"{query.shape[-2]}: use a multiple of {shards.count}, or leave the strategy out"
        )


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _attend(
    problem: Problem,
    return_residual: bool,
    shards: Shards,
    mesh: AbstractMesh | None,
    arguments: Arguments,
) -> Any:
    if shards.count == 1 or any(0 in x.shape for x in jax.tree.leaves(arguments.arrays[:3])):
        return results_of(autodiff.attend, problem, return_residual, arguments)
    if mesh is None:
        problem = dataclasses.replace(problem, shards=shards)
        return results_of(autodiff.attend, problem, return_residual, arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        return results_of(
            functools.partial(_on_mesh, shards, mesh), problem, return_residual, arguments
        )


def _on_mesh(
    shards: Shards, mesh: AbstractMesh, problem: Problem, operands: Operands
) -> autodiff.Returned:
    operands = selections.spread(problem, operands)

    def in_spec(name: str, x: jax.Array) -> PartitionSpec:
        axis = axis_of("T", operands, name, x) or axis_of("S", operands, name, x)
        return PartitionSpec(*[None] * (x.ndim + axis), shards.axes) if axis else PartitionSpec()

    def out_specs(entries: dict[Any, Any]) -> tuple[PartitionSpec, ...]:
        names = ("out", "residual", *["max_logit"] * problem.max_logits)
        return tuple(PartitionSpec(*map(entries.get, problem.axes(x, operands))) for x in names)

    def on_shards(operands: Operands) -> autodiff.Returned:
        return jax.shard_map(
            functools.partial(autodiff.attend, dataclasses.replace(problem, shards=shards)),
            in_specs=(map_present(in_spec, operands),),
            out_specs=out_specs({"T": shards.axes}),
            axis_names=frozenset(shards.axes),
        )(operands)

    if not mesh.explicit_axes:
        return on_shards(operands)
    # In JAX 0.10, a shard_map gathers the Explicit axes that it does not make manual.
    spec = jax.typeof(operands.query).sharding.spec
    explicit = {
        axis: tuple(x for x in jax.tree.leaves(entry) if x not in shards.axes) or None
        for axis, entry in zip(problem.axes("query", operands), spec, strict=True)
    }
    explicit["T"] = tuple(x for x in shards.axes if x in mesh.explicit_axes) or None
    return jax.sharding.auto_axes(
        on_shards, axes=mesh.explicit_axes, out_sharding=out_specs(explicit)
    )(operands)
