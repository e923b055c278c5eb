"""Calls given by their shapes alone."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_sdpa.api.arguments import abstract_operands
from jax_sdpa.api.validation import check_call
from jax_sdpa.cuda.kernels import plan
from jax_sdpa.cuda.runtime import device


def stand_in(*shape, dtype=np.int32):
    return jax.ShapeDtypeStruct(shape, dtype)


def shapes(T, S, *, B=2, N=4, K=2, H=64, dtype=jnp.bfloat16):
    cache = stand_in(B, S, K, H, dtype=dtype)
    return {"query": stand_in(B, T, N, H, dtype=dtype), "key": cache, "value": cache}


def job_of(target=device.H100, **call):
    problem, arguments = check_call(**call)
    return plan.job_for(problem, abstract_operands(problem, arguments), target)


def plans_of(job):
    return plan.candidates(job.problem, job.operands, job.target)
