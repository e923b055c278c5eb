"""`context_parallel_attention`: its checks, and the shard_map for global arrays."""

import functools
from collections.abc import Hashable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, PartitionSpec
from jax.typing import ArrayLike

from jax_sdpa.api.arguments import Arguments, to_operands
from jax_sdpa.api.attention import Implementation, MaskMod, ScoreMod, Window
from jax_sdpa.api.checks import describe
from jax_sdpa.api.mod_calls import Arrangement
from jax_sdpa.api.validation import check_call
from jax_sdpa.context_parallel import gathering, ring, sequence
from jax_sdpa.context_parallel.sequence import KEY_AXES, ROW_AXES, Ranks
from jax_sdpa.core.config import Config
from jax_sdpa.core.problem import Problem, Sizes
from jax_sdpa.primitives import autodiff

STRATEGIES = {
    "ring": ring.attend,
    "all_gather": gathering.all_gather,
    "all_to_all": gathering.all_to_all,
}
_TOKEN_ORDERS = ("contiguous", "zigzag")


def context_parallel_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    strategy: Literal["ring", "all_gather", "all_to_all"] = "ring",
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
) -> Any:
    """`attention` over a sequence that is split along the devices of one axis.

    Where `axis_name` is bound (by `shard_map`, `pmap` or `vmap`), the arrays are this device's
    shards. Elsewhere they are global arrays, and it names an axis of the current mesh. The
    arguments that are not listed here are `attention`'s.

    Args:
      query: [B, T, N, H].
      key: [B, S, K, H]. With `is_causal` or a window, S equals T.
      value: [B, S, K, V].
      axis_name: The axis that splits the sequence.
      strategy: "ring" passes keys and values from device to device, and needs the least memory.
        "all_gather" gives each device all of them. "all_to_all" gives each device the whole
        sequence for some of the heads.
      token_order: "contiguous", or "zigzag" if the arrays and `segment_ids` are in the order that
        `jax_sdpa.zigzag` makes. The results have the same order. The arrays that a mod reads keep
        the original order, which is that of its `q_idx` and `kv_idx`.

    Returns:
      The output [B, T, N, V], or with `return_residual` a pair of it and the logsumexp [B, T, N].

    Raises:
      TypeError, ValueError: An argument is wrong, or an axis does not divide over the devices.
    """
    if isinstance(axis_name, tuple) or not isinstance(axis_name, Hashable):
        raise TypeError(f"axis_name must be the name of one axis, got {axis_name!r}")
    problem, arguments = check_call(
        query,
        key,
        value,
        scale=scale,
        is_causal=is_causal,
        local_window_size=local_window_size,
        segment_ids=segment_ids,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        return_residual=return_residual,
        implementation=implementation,
        config=config,
        score_mod=score_mod,
        mask_mod=mask_mod,
        arrangement=Arrangement(shards=sequence.bound_size(axis_name) or 1),
    )
    _check_choice("strategy", strategy, tuple(STRATEGIES))
    _check_choice("token_order", token_order, _TOKEN_ORDERS)
    count, mesh = _find_axis(axis_name, arguments)
    _check_sizes(problem, arguments, strategy, token_order, count, is_global=mesh is not None)
    # Order matters only to a call that looks at positions.
    ranks = Ranks(axis_name, count, token_order == "zigzag" and sequence.uses_positions(problem))
    results = _attend(strategy, ranks, problem, mesh, arguments)
    return results if return_residual else results[0]


def _check_choice(name: str, given: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(given, str) or given not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {given!r}")


def _find_axis(axis_name: Any, arguments: Arguments) -> tuple[int, AbstractMesh | None]:
    """The number of devices along the axis, and its mesh unless it is bound."""
    if (count := sequence.bound_size(axis_name)) is not None:
        return count, None
    arrays = [x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array)]
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or axis_name not in mesh.axis_names:
        found = "there is no mesh" if mesh is None else f"the mesh has the axes {mesh.axis_names}"
        raise ValueError(
            f"axis_name={axis_name!r} is not bound, and {found}. Call this inside a shard_map, "
            "pmap or vmap over that axis, or under jax.set_mesh with a mesh that has it."
        )
    return mesh.shape[axis_name], mesh


def _check_sizes(
    problem: Problem, arguments: Arguments, strategy: str, order: str, count: int, is_global: bool
) -> None:
    query, key, value = arguments.arrays[:3]
    if arguments.window is not None:
        raise TypeError("local_window_size decides which shards travel, so it cannot be traced")
    if key.dtype.itemsize == 1:
        raise TypeError(f"context parallelism takes no eight-bit inputs, got key {describe(key)}")
    if problem.config.batch_invariant:
        raise ValueError(
            "context parallelism cannot honour Config(batch_invariant=True): how a row's keys are "
            "cut depends on the sequence's length"
        )
    if len(query.shape) < 3 or {len(key.shape), len(value.shape)} != {len(query.shape)}:
        raise ValueError(
            "query, key and value must all have the axes [batch..., sequence, heads, head dim], "
            f"got {describe(query)}, {describe(key)} and {describe(value)}"
        )
    chunks = (count if is_global else 1) * (2 if order == "zigzag" else 1)
    for name, length in (("query", query.shape[-3]), ("key", key.shape[-3])):
        if length % chunks:
            whose = f"over {count} devices" if is_global else "on each device"
            raise ValueError(
                f"{name}'s sequence length must be a multiple of {chunks} in {order} order "
                f"{whose}, got {length}: pad it to {-(-length // chunks) * chunks} with zeros, "
                "and give the padding a segment id of its own"
            )
    if sequence.has_band(problem) and query.shape[-3] != key.shape[-3]:
        raise ValueError(
            "with is_causal or local_window_size, query and key must be equally long, got "
            f"query {describe(query)} and key {describe(key)}"
        )
    if strategy == "all_to_all" and query.shape[-2] % count:
        raise ValueError(
            f'strategy="all_to_all" splits the query heads over {count} devices, but there are '
            f'{query.shape[-2]}: use a multiple of {count}, or strategy="ring" or "all_gather"'
        )


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _attend(
    strategy: str, ranks: Ranks, problem: Problem, mesh: AbstractMesh | None, arguments: Arguments
) -> tuple[jax.Array, jax.Array]:
    def on_shards(shards: Arguments) -> tuple[jax.Array, jax.Array]:
        operands = to_operands(problem, shards)
        if ranks.count == 1 or Sizes.of(operands).is_empty:
            out, residual = autodiff.attend(problem, operands)
        else:
            out, residual = STRATEGIES[strategy](ranks, problem, operands)
        residual = residual.astype(jnp.float32)
        return (out[0], residual[0]) if shards.arrays.query.ndim == 3 else (out, residual)

    if mesh is None:
        return on_shards(arguments)

    def split_along(axis: int, rank: int) -> PartitionSpec:
        return PartitionSpec(*[None] * (rank + axis), ranks.axis_name)

    axes = ROW_AXES | KEY_AXES
    in_specs = jax.tree.map(lambda _: PartitionSpec(), arguments).replace(
        **{
            name: split_along(axis, x.ndim)
            for name, axis in axes.items()
            if (x := getattr(arguments.arrays, name)) is not None
        }
    )

    def on_mesh(arrays: Arguments) -> tuple[jax.Array, jax.Array]:
        return jax.shard_map(
            on_shards,
            in_specs=(in_specs,),
            out_specs=in_specs.arrays.query,
            axis_names=frozenset([ranks.axis_name]),
        )(arrays)

    with jax.sharding.use_abstract_mesh(mesh):
        if not mesh.explicit_axes:
            return on_mesh(arguments)
        # In JAX 0.10, a shard_map gathers the Explicit axes that it does not make manual.
        rows = _spec_of_rows(arguments.arrays.query, ranks.axis_name, mesh)
        return jax.sharding.auto_axes(on_mesh, axes=mesh.explicit_axes, out_sharding=rows)(
            arguments
        )


def _spec_of_rows(query: jax.Array, name: Hashable, mesh: AbstractMesh) -> PartitionSpec:
    """The Explicit axes of the results: the query's, with the named one on the sequence."""
    *batch, _, heads, _ = (
        tuple(other for other in jax.tree.leaves(entry) if other != name) or None
        for entry in jax.typeof(query).sharding.spec
    )
    return PartitionSpec(*batch, name if name in mesh.explicit_axes else None, heads)
