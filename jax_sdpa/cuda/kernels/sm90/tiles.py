"""A selection whose blocks are chosen by whole tiles of queries. The dense kernels walk it."""

import dataclasses

from jax_sdpa.core.entry import Unsupported
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.sm90 import backward_dq, forward, key_tilings, memory, query_tilings
from jax_sdpa.cuda.kernels.sm90.key_config import BLOCK_KV, KeyTiling
from jax_sdpa.cuda.kernels.sm90.query_config import QueryTiling
from jax_sdpa.cuda.kernels.sparse import lists
from jax_sdpa.cuda.kernels.sparse.inverted import Inversion

_REGIME = "tiles: whole tiles of queries share a list of blocks"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ListedQueryTiling(QueryTiling):
    regime = _REGIME


def forward_tilings(job: Job) -> list[QueryTiling]:
    """The tilings, the one expected to be fastest first."""
    memory.require_width(job, is_wide=False)
    offered = [ListedQueryTiling(**vars(x)) for x in query_tilings.listed(job, forward.fit)]
    if not offered:
        raise Unsupported(
            "it needs 64 rows to share a list, and blocks that are multiples of 32 keys"
        )
    if len(offered) > 1 and not job.problem.config.block_q:  # one warpgroup hides no softmax
        offered = [x for x in offered if x.block_q > 64]
    times = {x: t for tiling in offered for x, t in forward.expected_times(job, tiling).items()}
    return sorted(times, key=times.__getitem__)


def backward_tilings(job: Job) -> list[KeyTiling]:
    block = job.problem.selection_block
    if block % BLOCK_KV:
        raise Unsupported(f"it needs blocks that are multiples of {BLOCK_KV} keys")
    Inversion.whole(job, block).check()
    has_dq = bool(backward_dq.listed_tilings(job))
    offered = [x for x in key_tilings.tilings(job) if x.fused_dq or has_dq]
    offered = [x for x in offered if lists.shares_list(job, x.block_q)]
    if not offered:
        raise Unsupported("its blocks of queries would not share a list")
    return offered
