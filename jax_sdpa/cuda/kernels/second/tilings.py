"""Chooses the launches of a tangent and of a Hessian-vector product, and the tiles of each."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from jax_sdpa import trace
from jax_sdpa.core.entry import Unsupported
from jax_sdpa.cuda.kernels import registers
from jax_sdpa.cuda.kernels.common import gradients, mma_tiles
from jax_sdpa.cuda.kernels.common.capture_sums import CaptureSums
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.second import config
from jax_sdpa.cuda.kernels.second.config import Moves, Role, SweepConfig
from jax_sdpa.cuda.kernels.tiling import Tiling, round_up

MAX_HEAD_DIM = 256
LEADING_POSITIONS = 64  # of the stats, and so the widest block of queries (second/stats.h)
_OPERANDS = 192  # of a thread's registers, for the matmuls of a call with no features
_WGMMA_STAGES = ((2, 4), (2, 3), (1, 4), (1, 3), (1, 2))  # of tiles and of blocks


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepTiling(Tiling):
    """The tile of the pass's first launch, where only the queries, keys and values move."""

    kernel = "second"


def of_tangent(job: Job) -> list[SweepTiling]:
    return _offer(job, (config.TANGENT,))


def of_hessian(job: Job) -> list[SweepTiling]:
    sizes = job.sizes
    if job.problem.bias_gradient and job.problem.config.deterministic:
        scores = math.prod((*sizes.batch, sizes.heads, sizes.queries, sizes.keys))
        if math.prod(gradients.bias_shape(job)) != scores:
            raise Unsupported("the kernel adds to a broadcast bias's gradient in no fixed order")
    return _offer(job, (config.DQ, config.DK, config.DV))


def _offer(job: Job, roles: tuple[Role, ...]) -> list[SweepTiling]:
    if (dim := max(job.sizes.head_dim, job.sizes.value_dim)) > MAX_HEAD_DIM:
        raise Unsupported(
            f"the kernels of this pass take head dims up to {MAX_HEAD_DIM}, not {dim}"
        )
    if not all(best(job, role, Moves(cotangent_tangent=True)) for role in roles):
        return []
    first = best(job, roles[0], Moves())
    assert first
    return [SweepTiling(block_q=first.rows, block_kv=first.columns, stages=first.stages)]


def hessian_launches(job: Job, moves: Moves) -> list[SweepConfig]:
    """That of dQ' first. dV' has its own where two sums leave room only for the narrowest block."""
    roles = (config.DQ, config.DK, config.DV, config.DK_AND_DV)
    dq, dk, dv, both = (best(job, role, moves) for role in roles)
    assert dq and dk and dv and both, "of_hessian has seen them fit"
    has_room = _widest_in_registers(job, config.DK_AND_DV, moves) >= min(dk.columns, 32)
    return [dq, both] if has_room else [dq, dk, dv]


def best(job: Job, role: Role, moves: Moves) -> SweepConfig | None:
    """The tallest tile that fits, with the widest block and then the most stages."""
    return next((x for x in _candidates(job, role, moves) if x.fits(job)), None)


def _candidates(job: Job, role: Role, moves: Moves) -> Iterator[SweepConfig]:
    base, sizes = _base(job, role, moves), job.sizes
    own, other = (sizes.keys, sizes.queries) if role.owns_keys else (sizes.queries, sizes.keys)
    widest = LEADING_POSITIONS if role.owns_keys or not base.wgmma else 128
    widest = min(widest, _widest_in_registers(job, role, moves), round_up(other, 16))
    if registers.has_long_mod(job):
        widest = 16
    heights = [128, 64] if base.wgmma else [128, 64, 32, 16]
    heights = [x for x in heights if x < 2 * own or x == heights[-1]]
    shapes = list(itertools.product(heights, range(max(widest, 16), 0, -16)))
    if not base.wgmma:
        return (dataclasses.replace(base, rows=x, columns=y, threads=2 * x) for x, y in shapes)
    # A wgmma of 16 columns waits on shared memory for longer than a second warpgroup makes up for.
    shapes.sort(key=lambda shape: shape[1] == 16)
    return (
        dataclasses.replace(
            base, rows=x, columns=y, threads=2 * x + 128, own_stages=own_stages, stages=stages
        )
        for (x, y), (own_stages, stages) in itertools.product(shapes, _WGMMA_STAGES)
    )


def _widest_in_registers(job: Job, role: Role, moves: Moves) -> int:
    """The columns whose scores fit beside the sums. A column of either takes half a register."""
    sizes, cost = job.sizes, registers.cost(job, stages_bias=False)
    sums = role.finds_front * round_up(sizes.head_dim, 16)
    sums += role.finds_back * round_up(sizes.value_dim, 16)
    # mma.sync takes its operands through registers, and a tangent adds up its weights.
    steps = moves.bias_tangent + (job.dtype == np.float16) + (not mma_tiles.has_wgmma(job))
    steps += 2 * role.is_tangent
    of_features = cost.scores + cost.slopes + cost.masking + cost.addresses + registers.STEP * steps
    arrays = 4 if role.finds_front else 2  # S and S', and dP and dP'
    return (2 * (_OPERANDS - of_features) - sums) // arrays // 16 * 16


def _base(job: Job, role: Role, moves: Moves) -> SweepConfig:
    """All but its tiles."""
    problem, wgmma = job.problem, mma_tiles.has_wgmma(job)
    of_queries = 0 if role.is_tangent else 1 + moves.cotangent_tangent
    of_keys = 0 if role == config.DV else 2
    base = SweepConfig(
        threads=0,
        rows=0,
        columns=0,
        role=role,
        moves=moves,
        wgmma=wgmma,
        own_backs=of_keys if role.owns_keys else of_queries,
        block_backs=of_queries if role.owns_keys else of_keys,
        producer_registers=40 + 16 * bool(registers.cost(job, stages_bias=False).producer),
        scale_gradient=role == config.DQ and job.operands.scale is not None,
        score_captures=len(problem.score_mod.captures) if problem.score_mod else 0,
    )
    if problem.bias_gradient and role.finds_front:
        queries, keys = job.operands.bias.shape[-2:]
        if role.owns_keys == (queries == 1):  # so that all queries do not queue at a key's element
            base = dataclasses.replace(base, bias_gradient=True, sums_bias=1 in (queries, keys))
    if not (problem.capture_gradient and problem.score_mod and role.finds_front):
        return base
    sites = trace.tangent_sites(problem.score_mod, moves.capture_tangent)
    by_keys = [i for i, site in enumerate(sites[:31]) if site.uses & {"q", "kv"} == {"kv"}]
    if not (by_keys if role.owns_keys else len(by_keys) < len(sites)):
        return base
    sums = CaptureSums(True, problem.config.deterministic, 2 * len(sites))
    return dataclasses.replace(base, capture_sums=sums, key_sites=sum(1 << i for i in by_keys))
