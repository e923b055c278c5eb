"""The outputs of a pass whose rows see nothing, which loops then fill in."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_sdpa.core.operands import map_present
from jax_sdpa.core.passes import Pass
from jax_sdpa.core.problem import Problem

_FILLERS = {"residual": -jnp.inf, "top_scores": -jnp.inf, "top_keys": -1}


def empty(problem: Problem, arrays: Pass) -> Any:
    types = jax.tree.map(jax.typeof, arrays).output_types(problem)
    return map_present(lambda name, x: jnp.full(x.shape, _FILLERS.get(name, 0), x.dtype), types)
