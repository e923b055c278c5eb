"""How the kernels get a call's vectors: padded, widened or in place."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_sdpa.core import scales
from jax_sdpa.core.entry import Unsupported
from jax_sdpa.core.operands import Operands, Shaped
from jax_sdpa.core.problem import Problem
from jax_sdpa.core.task import Task
from jax_sdpa.cuda.kernels.call import ELEMENT_TYPES
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.tiling import round_up


def job_for(task: Task, *, has_fp8_products: bool = False) -> Job:
    """The call's shapes as the kernels get them. Most multiply eight-bit queries in 16 bits."""
    problem, operands = task.problem, task.operands
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
    if shapes.page_table is not None:  # the kernels find it from the lengths
        shapes = shapes._replace(query_offset=None)
    if shapes.bias is not None and shapes.bias.dtype.name not in ELEMENT_TYPES:
        shapes = shapes._replace(bias=shapes.bias.update(dtype=jnp.float32))
    if shapes.query.dtype.itemsize == 1 and not has_fp8_products:
        shapes = shapes._replace(query=shapes.query.update(dtype=jnp.bfloat16), query_scale=None)

    unit = 16 if shapes.key.dtype.itemsize == 1 else 8
    query, key, value = shapes[:3]
    _check_blocks(key, shapes.key_scale)
    _check_blocks(key if problem.value_columns else value, shapes.value_scale)
    if problem.value_columns and query.shape[-1] % unit:
        problem = dataclasses.replace(problem, value_columns=None)
        key, value = (_with_columns(key, x.shape[-1]) for x in (query, value))
    query, key, value = (_with_columns(x, round_up(x.shape[-1], unit)) for x in (query, key, value))
    assert task.card, "only an entry for some cards plans a job"
    shapes = shapes._replace(query=query, key=key, value=value)
    return Job(problem, shapes, task.card, task.placement.spare_multiprocessors)


def as_in(job: Job, problem: Problem, operands: Operands) -> Operands:
    """The arrays, changed as `job_for` has changed their shapes, padding aside."""
    if operands.query_scale is not None and job.operands.query_scale is None:
        operands = operands._replace(
            query=scales.apply(operands.query.astype(jnp.float32), operands.query_scale)
        )
    if problem.value_columns and not job.problem.value_columns:
        pool, dim = operands.key, operands.query.shape[-1]
        operands = operands._replace(
            key=pool[..., :dim], value=pool[..., slice(*problem.value_columns)]
        )
    return operands


def _check_blocks(x: Shaped, scale: Shaped) -> None:
    if scale is not None and scale.shape[-1] > 1 and (block := x.shape[-1] // scale.shape[-1]) % 16:
        raise Unsupported(f"the kernels take scales for multiples of 16 columns, not {block}")


def _with_columns(x: Shaped, columns: int) -> Shaped:
    return x.update(shape=(*x.shape[:-1], columns))
