"""Auto mesh axes, while compiling: XLA asks here for a placeholder's per-device program.

This file alone uses a part of jaxlib that is not public, `xla_client`. Where that fails, `register`
says so and calls run unsplit.
"""

import concurrent.futures
import ctypes
import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from jax_sdpa import context_parallel
from jax_sdpa.context_parallel import plans
from jax_sdpa.context_parallel.ranks import Ranks, widen
from jax_sdpa.core.operands import Operands
from jax_sdpa.core.passes import Outputs, Pass
from jax_sdpa.core.problem import Problem, Sizes
from jax_sdpa.core.shards import Shards, Split
from jax_sdpa.core.task import Placement
from jax_sdpa.sharding import labels, shard
from jax_sdpa.sharding.device_ids import DeviceIds
from jax_sdpa.sharding.grid import DeviceGrid, HloSharding, parts_along
from jax_sdpa.sharding.labels import GROUP, KEYS, ROWS, SEQUENCE
from jax_sdpa.sharding.placeholder import TARGET_NAME, Placeholder

Shape = Any
# Runs a pass on one device's arrays, where they are placed.
LocalPass = Callable[[Problem, Placement, Pass], Outputs]

_CAPSULE_NAME = b"pjrt_c_api"  # a capsule only borrows its name


def register(local_pass: LocalPass) -> frozenset[str]:
    """Makes the partitioner known to XLA, and gives the platforms for which that worked."""
    callbacks = (_keep_sharding, functools.partial(_partition, local_pass), _infer_result_sharding)
    platforms = set()
    try:
        add = _xla_client().register_custom_call_partitioner
        add(TARGET_NAME, *callbacks)
        platforms.add("cpu")
        for plugin in _cuda_plugins():
            add(TARGET_NAME, *callbacks, c_api=plugin)
            platforms.add("cuda")
    except (ImportError, AttributeError, TypeError, OSError, RuntimeError):
        pass  # the caller warns, where a call needs a platform that is missing
    return frozenset(platforms)


def _xla_client() -> Any:
    return importlib.import_module("jaxlib.xla_client")


def _cuda_plugins() -> list[object]:
    """The entry points of JAX's CUDA plugins, each of which holds an XLA of its own."""
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    new_capsule = signature(("PyCapsule_New", ctypes.pythonapi))
    namespace = importlib.util.find_spec("jax_plugins")
    capsules = []
    for folder in (namespace and namespace.submodule_search_locations) or ():
        for library in Path(folder).glob("xla_cuda*/xla_cuda_plugin.so"):
            get_api = ctypes.CDLL(str(library)).GetPjrtApi
            get_api.restype = ctypes.c_void_p
            capsules.append(new_capsule(get_api(), _CAPSULE_NAME, None))
    return capsules


def _partition(
    local_pass: LocalPass,
    shapes: Sequence[Shape],
    shardings: Sequence[HloSharding],
    result: Shape,
    result_sharding: HloSharding,
    text: bytes,
) -> tuple[bytes, list[HloSharding], HloSharding]:
    """Gives the per-device program, and the shardings that XLA must bring its arrays to."""
    call = Placeholder.from_json(text, map(_array_type, shapes))
    of_results = result_sharding.tuple_elements() if result.is_tuple() else [result_sharding]
    call, grid = _settle(call, shardings, of_results)
    wanted = [_sharding(grid, label) for label in call.input_labels[: _own_inputs(call)]]
    wanted += shardings[len(wanted) :]
    local = [_array_type(s.tile(shape)) for s, shape in zip(wanted, shapes, strict=True)]
    # A new thread has none of the caller's JAX state: no mesh, and no trace in progress.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        program = thread.submit(_device_program, local_pass, call, grid, local, shardings[-1])
    return program.result(), wanted, _result_sharding(call, grid, result)


def _infer_result_sharding(
    shapes: Sequence[Shape], shardings: Sequence[HloSharding | None], result: Shape, text: bytes
) -> HloSharding:
    """Takes the place of Shardy's rule where Shardy is turned off."""
    call = Placeholder.from_json(text, map(_array_type, shapes))
    known = [sharding or _xla_client().HloSharding.replicate() for sharding in shardings]
    return _result_sharding(*_settle(call, known, []), result)


def _keep_sharding(user_sharding: HloSharding, result: Shape, text: bytes) -> HloSharding:
    return user_sharding


def _own_inputs(call: Placeholder) -> int:
    """How many inputs come before the ruler."""
    return len(jax.tree.leaves(call.arguments)) + 1


def _array_type(shape: Shape) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape.dimensions(), shape.numpy_dtype())


def _settle(
    call: Placeholder, inputs: Sequence[HloSharding], outputs: Sequence[HloSharding]
) -> tuple[Placeholder, DeviceGrid]:
    """The call with its labels settled, and how its devices share the work."""
    rows, keys = map(parts_along, (ROWS, KEYS), inputs, call.input_labels)
    split = plans.split_for(call.problem, call.arguments, rows, keys)
    call = call.settled(split)
    arrays = [
        *zip(inputs[: _own_inputs(call)], call.input_labels, strict=False),
        *zip(outputs, jax.tree.leaves(call.output_labels), strict=False),
    ]
    return call, DeviceGrid.finest(arrays, Sizes.of(call.arguments.operands))


def _sharding(grid: DeviceGrid, label: str) -> HloSharding:
    client = _xla_client()
    if grid.count(labels.factors(label)) == 1:
        return client.HloSharding.replicate()
    replicas = [client.OpSharding.Type.REPLICATED]
    return client.HloSharding.subgroup_with_device_ordering(grid.tiles(label), replicas)


def _result_sharding(call: Placeholder, grid: DeviceGrid, result: Shape) -> HloSharding:
    shardings = [_sharding(grid, label) for label in jax.tree.leaves(call.output_labels)]
    if not result.is_tuple():
        return shardings[0]
    return _xla_client().HloSharding.tuple_sharding(result, shardings)


def _device_program(
    local_pass: LocalPass,
    call: Placeholder,
    grid: DeviceGrid,
    types: Sequence[jax.ShapeDtypeStruct],
    ruler: HloSharding,
) -> bytes:
    sizes = Sizes.of(call.arguments.operands)

    def groups_along(axes: str) -> np.ndarray:
        groups = grid.groups(axes)
        if call.device_groups is None or groups.shape[1] == 1:
            return groups
        return _in_every_group(groups, call.device_groups, ruler)

    def complete(partial: jax.Array, label: str) -> jax.Array:
        groups = groups_along(labels.summed(call.output_labels, label, sizes))
        if groups.shape[1] == 1:
            return partial
        return Ranks(DeviceIds(), groups).sum(widen(partial)).astype(partial.dtype)

    def on_one_device(problem: Problem, arrays: Pass, spare_multiprocessors: int = 0) -> Outputs:
        spare = max(spare_multiprocessors, call.placement.spare_multiprocessors)
        return local_pass(
            problem, dataclasses.replace(call.placement, spare_multiprocessors=spare), arrays
        )

    def run_pass(arrays: Pass) -> Outputs:
        problem, groups = call.problem, call.sequence_groups
        if call.split:
            shards = _shards(call.split, grid.count(SEQUENCE), call.arguments.operands)
            problem, groups = (
                dataclasses.replace(problem, shards=shards),
                groups_along(SEQUENCE).tolist(),
            )
        if groups is None:
            return on_one_device(problem, arrays)
        ranks = Ranks(DeviceIds(), np.array(groups))
        return context_parallel.run(ranks, on_one_device, problem, arrays)

    def on_device(*arrays: jax.Array) -> list[jax.Array]:
        *own, key_head_of = arrays[: _own_inputs(call)]
        shards = jax.tree.unflatten(jax.tree.structure(call.arguments), own)
        partials = shard.run(run_pass, shards, key_head_of, grid.count(GROUP))
        return jax.tree.leaves(jax.tree.map(complete, partials, call.output_labels))

    with jax.enable_x64(any(x.dtype.itemsize == 8 for x in types)):
        traced = jax.jit(on_device, keep_unused=True).trace(*types)
        lowered = traced.lower(lowering_platforms=(str(call.placement.platform),))
    return mlir.module_to_bytecode(lowered.compiler_ir("stablehlo"))


def _shards(split: Split, count: int, operands: Operands) -> Shards:
    rows, keys = (
        operands.query.shape[-3],
        operands.key.shape[-3 - (operands.page_table is not None)],
    )
    is_uneven = (split != "keys" and rows % count) or (split != "rows" and keys % count)
    return Shards(count, split=split, lengths=(rows, keys) if is_uneven else None)


def _in_every_group(
    groups: np.ndarray, device_groups: list[list[int]], ruler: HloSharding
) -> np.ndarray:
    """Turns XLA's numbers for one manual position's devices into the device ids of all."""
    count = len(device_groups[0])
    if not ruler.is_tiled() or list(ruler.tile_assignment_dimensions()) != [count]:
        raise RuntimeError(
            f"jax_sdpa cannot tell which devices share a gradient (XLA gave it {ruler}): "
            "make all mesh axes of this shard_map manual, or use Explicit axes"
        )
    position = np.argsort(ruler.tile_assignment_devices())
    return np.array(device_groups)[:, position[groups]].reshape(-1, groups.shape[1])
