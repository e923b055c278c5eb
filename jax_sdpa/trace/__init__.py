"""Turns a `score_mod` or `mask_mod` into a small program, and that into CUDA source or JAX.

tracing -> steps -> translate (scalars, arrays, reductions, widths, custom_rules, builder)
        -> limits -> program.Mod
Mod -> interpreter (branches, loops, rounding)                           for the XLA path
Mod -> derivatives (branches) -> cuda (the cuda_* files, loops)          for the kernels
Mod -> tangents -> derivatives -> cuda                                   for second derivatives
A function that has no program -> opaque -> replay (rounding)            for the XLA path alone
"""

from jax_sdpa.trace.builder import MAX_OPERATIONS as MAX_OPERATIONS
from jax_sdpa.trace.costs import Cost as Cost
from jax_sdpa.trace.costs import cost as cost
from jax_sdpa.trace.costs import tangent_sites as tangent_sites
from jax_sdpa.trace.cuda import cuda_score_logit as cuda_score_logit
from jax_sdpa.trace.cuda import cuda_source as cuda_source
from jax_sdpa.trace.cuda import cuda_tangents as cuda_tangents
from jax_sdpa.trace.cuda_bounds import bounded_captures as bounded_captures
from jax_sdpa.trace.interpreter import evaluate as evaluate
from jax_sdpa.trace.program import Capture as Capture
from jax_sdpa.trace.program import Mod as Mod
from jax_sdpa.trace.rounding import narrowed as narrowed
from jax_sdpa.trace.rounding import pinned as pinned
from jax_sdpa.trace.tracing import check_signature as check_signature
from jax_sdpa.trace.tracing import mask_mod as mask_mod
from jax_sdpa.trace.tracing import score_mod as score_mod
