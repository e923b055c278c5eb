"""Plans and launches sm80/forward.cu."""

import dataclasses
import itertools

from jax_sdpa.cuda.kernels import ragged, registers
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import mma_tiles, scheduler, splits, summaries
from jax_sdpa.cuda.kernels.decode.tilings import LEAST_KEYS_TO_SPLIT
from jax_sdpa.cuda.kernels.job import FEW_QUERIES, Job
from jax_sdpa.cuda.kernels.shared_memory import Array, SharedMemory
from jax_sdpa.cuda.kernels.sm80 import ctas
from jax_sdpa.cuda.kernels.sm80.ctas import WarpTiling
from jax_sdpa.cuda.kernels.tiling import ceil_div

# The decode kernel pays when whole tiles leave more than this share of the card idle.
_IDLE_SHARE = 0.25


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForwardConfig(ctas.WarpConfig):
    source = "sm80/forward"
    pack: int
    output: mma_tiles.OutputColumns
    stages_bias: bool
    splits_keys: bool

    def shared_memory(self, job: Job) -> SharedMemory:
        keys, values = mma_tiles.keys_and_values(job, self.block_kv)
        return SharedMemory(
            ctas.RECORD_BYTES,
            queries=mma_tiles.query_tile(job, self.block_q),
            keys=keys,
            values=values,
            bias=Array(self.bias_tile(job), self.stages_bias),
            **mma_tiles.scales(job, self.block_kv),
        )


def _config(job: Job, tiling: WarpTiling) -> ForwardConfig:
    return ForwardConfig(
        threads=tiling.threads,
        block_q=tiling.block_q,
        block_kv=tiling.block_kv,
        pack=tiling.pack,
        output=mma_tiles.OutputColumns.of(job),
        stages_bias=ctas.has_aligned_bias(job),
        splits_keys=splits.most_parts(job, tiling, tiling.query_tiles(job)) > 0,
    )


def defers(job: Job) -> str | None:
    """Why the decode kernel would be faster, if it would."""
    if job.sizes.queries <= FEW_QUERIES:
        return "there are few queries"
    best = tilings(job)[0]
    tiles, is_long = best.query_tiles(job), job.keys_seen(best.block_q) >= LEAST_KEYS_TO_SPLIT
    if is_long and job.may_split and 1 - tiles / job.multiprocessors > _IDLE_SHARE:
        return f"{tiles} whole tiles would not fill the card"
    return None


def tilings(job: Job) -> list[WarpTiling]:
    """The tilings that fit, the one expected to be fastest first."""
    sizes, mask = job.sizes, job.operands.mask
    # Here even a staged bias passes through registers.
    is_plain = registers.cost(job, stages_bias=False).scores < registers.STEP
    widths: tuple[int, ...] = ctas.SIZES if is_plain else ctas.SIZES[1:]
    if job.problem.config.batch_invariant:
        widths = (_invariant_width(job),)
    fitting = [
        tiling
        for shape in itertools.product(
            (64, 32, 16) if job.is_wide else (128, 64), widths, {1, sizes.group}
        )
        if (tiling := _fit(job, *shape))
    ]

    # Packed heads skip only the blocks that are hidden from all of them.
    packs_well = mask is None or mask.shape[-3] == 1
    longest = job.keys_seen()

    def merit(tiling: WarpTiling) -> tuple[int, ...]:
        rows_are_many = sizes.queries * tiling.pack > 64
        fills_card = tiling.query_tiles(job) >= job.multiprocessors
        return (
            (tiling.pack > 1) == packs_well,
            tiling.block_q if job.is_wide else 0,
            tiling.block_kv >= 32,
            tiling.block_q <= 64 or (rows_are_many and fills_card),
            ctas.is_busy(job, _config(job, tiling)),
            tiling.block_kv <= max(longest // 2, 64),
            tiling.block_kv * job.dtype.itemsize >= 128,
            tiling.block_q / tiling.threads > 0.5,
            tiling.block_kv,
            tiling.block_q,
        )

    return sorted(fitting, key=merit, reverse=True)


def add(builder: Builder, tiling: WarpTiling) -> None:
    """Adds the launches of a forward pass."""
    job, sizes = builder.job, builder.job.sizes
    head_bytes = sizes.keys * (sizes.head_dim + sizes.value_dim) * job.dtype.itemsize
    tiles = ceil_div(sizes.queries * tiling.pack, tiling.block_q)
    schedule = scheduler.query_schedule(job, tiling, tiles, ctas.section_width(head_bytes))
    tickets = tiling.query_tiles(job)
    if sizes.is_ragged:
        tickets = ragged.most_entries(job, tiling, tiling.block_q) * (sizes.heads // tiling.pack)
    summaries.add(builder)
    ragged.add_prelude(builder, tiling, tiling.block_q, max(256 // tiling.threads, 1))
    splits.add_scratch(builder, tiling, splits.most_parts(job, tiling, tickets))
    members = {"schedule": schedule, "partials": builder.tensor("partials")}
    ctas.launch(builder, _config(job, tiling), members, tickets)
    splits.add_merge(builder, tiling, tiling.block_q, schedule)


def _invariant_width(job: Job) -> int:
    """A row's bits depend on it, so it follows from the dtype and the head dims alone."""
    row_bytes = max(job.sizes.head_dim, job.sizes.value_dim) * job.dtype.itemsize
    return 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16


def _fit(job: Job, block_q: int, block_kv: int, pack: int) -> WarpTiling | None:
    """The tiling of this shape, if it fits.

    Two strips for a warp halve its reads of K and V, which bound the speed.
    """
    # From Blackwell on, constants and the base of shared memory take registers too.
    most = ctas.accumulators(job) - registers.STEP * (job.target.capability >= (10, 0))
    if job.sums_rounded_weights and not job.problem.config.block_kv:
        most -= 4  # a second sum for each row
    column_parts = mma_tiles.OutputColumns.of(job).column_parts
    for strips in (2, 1) if block_q == 128 else (1,):
        threads = 2 * block_q // strips * column_parts
        tiling = WarpTiling(block_q=block_q, block_kv=block_kv, pack=pack, threads=threads)
        config = _config(job, tiling)
        accumulators = strips * (mma_tiles.widths(job)[1] // column_parts + block_kv) // 2
        if accumulators <= most and config.fits(job) and (strips == 1 or ctas.is_busy(job, config)):
            return tiling
    return None
