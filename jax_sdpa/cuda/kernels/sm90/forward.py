"""Tilings and the launch of sm90/forward.cu."""

import dataclasses

import numpy as np

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import summaries
from jax_sdpa.cuda.kernels.common.mma_tiles import wgmma_tile
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.registers import STEP
from jax_sdpa.cuda.kernels.shared_memory import Array, SharedMemory, Type
from jax_sdpa.cuda.kernels.sm90 import memory, query_launch, query_tilings, query_times
from jax_sdpa.cuda.kernels.sm90.query_config import QueryConfig, QueryTiles, QueryTiling
from jax_sdpa.cuda.kernels.tiling import ceil_div, round_up

_TYPICAL_SEGMENT = 1024  # tokens; the real lengths are known only on the device


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForwardConfig(QueryConfig):
    source = "sm90/forward"
    held: memory.HeldColumns
    matmul_sums: bool = False
    sums_apart: bool = False  # see float32/block_sums.h
    narrows_queries: bool = False  # see float32/narrowed_queries.h

    def staged_result(self, job: Job) -> str | None:
        return "out"

    def shared_memory(self, job: Job) -> SharedMemory:
        ones = Type("Ones<MatmulElement>", 2048, 1024, "sm90/weight_sums.h")
        own = {"ones": Array(ones, self.matmul_sums)}
        if self.narrows_queries:
            floats = wgmma_tile("float", job.dtype, self.tiles.block_q, job.sizes.head_dim)
            own["queries"] = Array(floats, self.tiles.query_stages)
        return self.query_memory(job, job.sizes.value_dim, **own)

    def with_spare_room(self, job: Job) -> "ForwardConfig":
        # Dropout's matmul lacks some of the weights, and batch invariance needs one way to sum.
        problem = job.problem
        can_sum = (
            problem.is_precise
            and job.sums_rounded_weights
            and not (problem.dropout_rate or problem.config.batch_invariant or _adds_slabs(job))
        )
        tiles = self.tiles
        # The sums take the registers of one step of held columns.
        spare = _spare_registers(job, tiles.block_q, tiles.block_kv) - 4
        is_tight = spare < 0 and (job.operands.bias is not None or job.dtype == np.float16)
        held = min(self.held, memory.HeldColumns.within(job, spare, with_values=False))
        summing = dataclasses.replace(self, matmul_sums=True, held=held)
        offered = (summing, dataclasses.replace(summing, tiles=tiles.with_two_query_stages()))
        return next((x for x in offered if can_sum and not is_tight and x.fits(job)), self)


def config_of(job: Job, tiling: QueryTiling) -> ForwardConfig:
    tiles = QueryTiles.of(job, tiling, is_forward=True, has_copiers=True)
    spare = 0 if _adds_slabs(job) else _spare_registers(job, tiling.block_q, tiling.block_kv)
    held = query_tilings.held_columns(job, tiling, spare, with_values=False)
    # A score_mod or the largest logit could show what tiny queries lose.
    narrows = job.has_scaled_copies and not (job.problem.score_mod or job.problem.max_logits)
    narrows &= job.float_parts == 1 and not any(query_tilings.register_cost(job, tiling.pack))
    narrows &= 4 * spare >= round_up(job.sizes.head_dim, 16)
    return ForwardConfig(
        threads=tiles.threads,
        tiles=tiles,
        held=held,
        narrows_queries=narrows,
        sums_apart=_sums_apart(job),
    )


def _sums_apart(job: Job) -> bool:
    """Whether precise gradients in TF32 need an output without bias (float32/block_sums.h)."""
    return job.has_scaled_copies and job.sums_rounded_weights


def _adds_slabs(job: Job) -> bool:
    """Whether there are registers for just a slab of a block's product, as in sm90/forward.cu."""
    return _sums_apart(job) and job.sizes.value_dim > 128


def tilings(job: Job) -> list[QueryTiling]:
    """The tilings worth trying, the one expected to be fastest first.

    They are few, so that most lengths share their kernels. A Config may ask for any that fits.
    """
    memory.require_width(job, is_wide=False)
    config = job.problem.config
    offered: list[QueryTiling] = []
    for pack in query_tilings.packs(job):
        for block_q in (128, 192, 64) if config.block_q else (128, 192):
            if config.block_kv or config.block_q:
                fitting = [
                    x for width in query_tilings.WIDTHS if (x := fit(job, block_q, width, pack))
                ]
                usual = [x for x in fitting if x.block_kv <= 128][:1]
                offered += fitting if config.block_kv else usual
            offered += query_tilings.useful(job, block_q, pack, fit)
    if config.batch_invariant:
        width = _invariant_width(job)
        shapes = ((x.block_q, width, x.pack) for x in offered)
        offered = [x for shape in shapes if (x := fit(job, *shape))]
    times = {x: time for tiling in offered for x, time in expected_times(job, tiling).items()}
    return sorted(times, key=times.__getitem__)


def _invariant_width(job: Job) -> int:
    """A row's bits depend on it, so only the head dims and the scores' features decide it."""
    problem, sizes = job.problem, job.sizes
    is_plain = not (problem.score_mod or problem.dropout_rate) and job.operands.bias is None
    return 128 if is_plain and max(sizes.head_dim, sizes.value_dim) <= 128 else 64


def expected_times(job: Job, tiling: QueryTiling) -> dict[QueryTiling, float]:
    """Nanoseconds, whole and split, by a model fitted to an H200."""
    sizes, tokens = job.sizes, tiling.tokens
    width = tiling.block_kv
    blocks = query_times.mean_blocks(job, tiling)
    partial = 0.0
    if job.problem.window_right is not None:
        partial = min(blocks, ceil_div(tokens, width) + (width != tokens))
    dims = sizes.head_dim + sizes.value_dim
    key_time = 2.6 + dims * (0.0434 if tiling.block_q == 192 else 0.0305)
    tile_time = (blocks + 0.2 * partial) * (160 + width * key_time) + 150 * key_time
    narrows_queries = job.copies and config_of(job, tiling).narrows_queries
    if job.copies and not narrows_queries:
        tile_time += 0.27 * tiling.block_q * sizes.head_dim  # to copy them
    if tiling.query_stages == 1 and not narrows_queries:
        tile_time += 100 * key_time * (tiling.block_q / 128) ** 2
    has_bias_and_cap = job.operands.bias is not None and job.problem.soft_cap is not None
    if tiling.block_q == 192 and has_bias_and_cap:
        tile_time *= 1.5  # its registers spill
    if job.operands.query_segments is not None:
        # A tile that straddles two segments visits the keys of both.
        tile_time *= 1 + tokens / _TYPICAL_SEGMENT
    return query_times.with_splits(job, tiling, tile_time, 150 * key_time)


def fit(job: Job, block_q: int, block_kv: int, pack: int) -> QueryTiling | None:
    """The tiling of such a tile, or None if it is too large."""
    if block_q == 192 and job.problem.score_mod:  # three warpgroups would queue for its arithmetic
        return None
    busy = query_tilings.is_busy(job, pack)
    if _spare_registers(job, block_q, block_kv) < busy * (64 if block_q == 192 else 16):
        return None
    # Where features take most of a step's time, wide blocks only take longer to compile.
    is_crowded = query_tilings.register_cost(job, pack).scores > STEP
    # A mask_mod that loads for each column is so slow that its partial blocks should be small.
    is_crowded |= job.operands.capture_bounds is not None
    is_given = job.problem.config.block_kv or job.problem.config.batch_invariant
    # Tensor cores truncate a block's sum, and the output's bias would show in dQ.
    is_crowded |= job.float_parts > 1 or _sums_apart(job)
    # At full precision that bias must be near that of dP's sum (common/delta.h).
    is_short_sum = job.float_parts > 1 and job.problem.is_precise and job.sizes.value_dim <= 32
    if block_kv > (32 if is_short_sum else 64) and is_crowded and not is_given:
        return None
    return query_tilings.deepest(job, block_q, block_kv, pack, config_of)


def add(builder: Builder, tiling: QueryTiling) -> None:
    """Adds the launches of a forward pass."""
    summaries.add(builder)
    query_launch.add(builder, tiling, config_of(builder.job, tiling), {})


def _spare_registers(job: Job, block_q: int, block_kv: int) -> int:
    """What the output, the scores and the packed weights leave, if no feature takes any."""
    outputs = round_up(job.sizes.value_dim, 16) // 2
    used = outputs + (2 + job.float_parts) * block_kv // 4
    if job.float_parts > 1 or _sums_apart(job):
        used += 32 if _adds_slabs(job) else outputs + 4  # with the sums of the weights
    return (128 if block_q == 192 else 192) - used
