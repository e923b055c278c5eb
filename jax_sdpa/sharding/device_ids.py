"""Collectives among devices that go by their ids, since XLA's partitioner has no named axes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_sdpa.context_parallel.transports import Reduction


class DeviceIds:
    """A Transport (context_parallel/transports.py)."""

    def number(self) -> jax.Array:
        return _partition_id_p.bind().astype(jnp.int32)

    def permute(self, x: jax.Array, pairs: Sequence[tuple[int, int]]) -> jax.Array:
        return _permute_p.bind(x, table=_hashable(pairs))

    def all_gather(self, x: jax.Array, groups: np.ndarray, axis: int) -> jax.Array:
        return _all_gather_p.bind(x, table=_hashable(groups), axis=axis)

    def reduce_scatter(self, x: jax.Array, groups: np.ndarray, axis: int) -> jax.Array:
        return _reduce_scatter_p.bind(x, table=_hashable(groups), axis=axis)

    def all_to_all(self, x: jax.Array, groups: np.ndarray) -> jax.Array:
        return _all_to_all_p.bind(x, table=_hashable(groups))

    def all_reduce(self, x: jax.Array, groups: np.ndarray, reduction: Reduction) -> jax.Array:
        return _all_reduce_p.bind(x, table=_hashable(groups), reduction=reduction)


def _hashable(table: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(map(tuple, np.asarray(table).tolist()))


def _collective(
    name: str, emit: Callable[..., Any], resize: Callable[[int, int], int] | None = None
) -> Primitive:
    """`emit` takes the result's type, the operand, the table of ids and the channel.

    `resize` gives the result's length along `axis`, from the operand's and the size of a group.
    """

    def result(x: Any, *, table: Any, axis: int = 0, **_: Any) -> Any:
        if resize is None:
            return x
        return x.update(
            shape=(*x.shape[:axis], resize(x.shape[axis], len(table[0])), *x.shape[axis + 1 :])
        )

    def lower(ctx: mlir.LoweringRuleContext, x: ir.Value, *, table: Any, **parameters: Any) -> Any:
        ids: Any = np.array(table, np.int64)  # before Python 3.12 its type is not a Buffer
        like: Any = ctx.avals_out[0]
        kind = ir.RankedTensorType.get(like.shape, ir.RankedTensorType(x.type).element_type)
        channel = stablehlo.ChannelHandle.get(1, mlir.DEVICE_TO_DEVICE_TYPE)
        return emit(kind, x, ir.DenseIntElementsAttr.get(ids), channel, **parameters).results

    primitive = Primitive(f"jax_sdpa_{name}")
    primitive.def_abstract_eval(result)
    mlir.register_lowering(primitive, lower)
    return primitive


def _permute(kind: Any, x: ir.Value, pairs: Any, channel: Any) -> Any:
    return stablehlo.CollectivePermuteOp(x, pairs, channel_handle=channel)


def _all_gather(kind: Any, x: ir.Value, groups: Any, channel: Any, axis: int) -> Any:
    return stablehlo.AllGatherOp(
        [kind], [x], axis, groups, channel_handle=channel, use_global_device_ids=True
    )


def _all_to_all(kind: Any, x: ir.Value, groups: Any, channel: Any) -> Any:
    return stablehlo.AllToAllOp([x], 0, 0, kind.shape[0], groups, channel_handle=channel)


def _all_reduce(kind: Any, x: ir.Value, groups: Any, channel: Any, reduction: Reduction) -> Any:
    operation = stablehlo.AllReduceOp(
        [kind], [x], groups, channel_handle=channel, use_global_device_ids=True
    )
    return _with_body(operation, kind, reduction)


def _reduce_scatter(kind: Any, x: ir.Value, groups: Any, channel: Any, axis: int) -> Any:
    operation = stablehlo.ReduceScatterOp(
        kind, x, axis, groups, channel_handle=channel, use_global_device_ids=True
    )
    return _with_body(operation, kind, "add")


def _with_body(operation: Any, kind: Any, reduction: Reduction) -> Any:
    scalar = ir.RankedTensorType.get([], kind.element_type)
    body = operation.regions[0].blocks.append(scalar, scalar)
    with ir.InsertionPoint(body):
        stablehlo.return_([getattr(stablehlo, reduction)(*body.arguments)])
    return operation


_permute_p = _collective("permute", _permute)
_all_gather_p = _collective("all_gather", _all_gather, operator.mul)
_reduce_scatter_p = _collective("reduce_scatter", _reduce_scatter, operator.floordiv)
_all_to_all_p = _collective("all_to_all", _all_to_all)
_all_reduce_p = _collective("all_reduce", _all_reduce)

_partition_id_p = Primitive("jax_sdpa_partition_id")
_partition_id_p.def_abstract_eval(lambda: jax.typeof(np.uint32(0)))
mlir.register_lowering(_partition_id_p, lambda _: [stablehlo.partition_id()])
