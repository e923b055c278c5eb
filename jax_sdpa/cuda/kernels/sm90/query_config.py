"""What the configurations of the kernels that own tiles of queries share."""

import dataclasses
import math

from jax_sdpa.cuda.kernels.common import splits, widening
from jax_sdpa.cuda.kernels.config import KernelConfig
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.shared_memory import Array, Member, SharedMemory
from jax_sdpa.cuda.kernels.sm90 import memory
from jax_sdpa.cuda.kernels.tiling import Tiling, ceil_div

_LEAST_PIECE = 8  # rows of a TMA box; below that, cp.async is faster


@dataclasses.dataclass(frozen=True, kw_only=True)
class QueryTiling(Tiling):
    kernel = "sm90"
    query_stages: int

    @property
    def tokens(self) -> int:
        return self.block_q // self.pack

    @property
    def used_rows(self) -> int:
        return self.tokens * self.pack

    def head_tiles(self, job: Job) -> int:
        """How many tiles share one key head's keys."""
        return ceil_div(job.sizes.queries, self.tokens) * (job.sizes.group // self.pack)

    def most_parts(self, job: Job) -> int:
        return splits.most_parts(job, self, job.batch_heads * self.head_tiles(job))


@dataclasses.dataclass(frozen=True, kw_only=True)
class QueryTiles:
    """What sm90/query_walk.h, query_loads.h, block_loader.h and query_cta.h read."""

    block_q: int
    block_kv: int
    used_rows: int
    pack: int
    stages: int
    query_stages: int
    splits_keys: bool
    aligns_blocks: bool  # whether they start at multiples of their width
    column_alignment: int
    relays_blocks: bool
    piece_rows: int  # of a TMA box, where a block comes in several
    copies_keys: bool
    reads_widened: bool
    stages_bias: bool
    stages_result: bool = False
    reads_prefixes: bool = False  # whether its tiles are those of prefix/tile.h
    ping_pong: bool
    producer_registers: int

    @classmethod
    def of(
        cls,
        job: Job,
        tiling: QueryTiling,
        *,
        is_forward: bool = False,
        has_copiers: bool = False,
        may_stage_bias: bool = True,
    ) -> "QueryTiles":
        """A kernel that `has_copiers` can load pages, eight-bit keys and blocks with padding."""
        is_aligned = is_forward and _needs_alignment(job, tiling)
        piece, copies = _loads(job, tiling) if has_copiers and not job.copies else (0, False)
        lengths = None if is_aligned else job.operands.key_lengths
        alignment = memory.column_alignment(job, lengths, tiling.block_kv)
        is_busy = not job.is_wide and (job.has_lookups or (piece and job.sizes.value_dim > 128))
        producer = 72 if copies else 56 if is_busy else 40
        return cls(
            block_q=tiling.block_q,
            block_kv=tiling.block_kv,
            used_rows=tiling.used_rows,
            pack=tiling.pack,
            stages=tiling.stages,
            query_stages=tiling.query_stages,
            splits_keys=tiling.most_parts(job) > 0,
            aligns_blocks=is_aligned or alignment > 1,
            column_alignment=alignment,
            relays_blocks=relays_blocks(job),
            piece_rows=piece,
            copies_keys=copies,
            reads_widened=copies and widening.may_pay(job, tiling),
            stages_bias=may_stage_bias and stages_bias(job, tiling.pack),
            # With one block a tile, stores spread the warpgroups out by themselves.
            ping_pong=job.keys_seen(tiling.tokens) > tiling.block_kv or tiling.block_kv <= 128,
            producer_registers=32 if tiling.block_q == 192 else producer,
        )

    def with_two_query_stages(self) -> "QueryTiles":
        """A third is the first thing to give up for shared memory."""
        return dataclasses.replace(self, query_stages=min(self.query_stages, 2))

    @property
    def threads(self) -> int:
        """A warpgroup for each 64 rows, and one that assists them."""
        return 128 + 2 * self.block_q


@dataclasses.dataclass(frozen=True, kw_only=True)
class QueryConfig(KernelConfig):
    tiles: QueryTiles

    @property
    def name(self) -> str:
        return super().name + "_prefixes" * self.tiles.reads_prefixes

    @property
    def loads_values(self) -> bool:
        return True

    def staged_result(self, job: Job) -> str | None:
        """The buffer that may leave by TMA, if there is room."""
        return None

    def with_spare_room(self, job: Job) -> "QueryConfig":
        """With what else helps, as far as it fits the shared memory that is left."""
        return self

    def query_memory(self, job: Job, result_columns: int = 8, **own: Member) -> SharedMemory:
        """That of a forward pass, with the kernel's own members added or put in place."""
        tiles, dim, value_dim = self.tiles, job.sizes.head_dim, job.sizes.value_dim
        has_copiers = job.operands.key_lengths is not None or job.widens_keys
        bias = memory.bias_tile(job, tiles.block_q, tiles.block_kv)
        result = memory.staged_store(job, tiles.block_q, result_columns)
        members: dict[str, Member] = {
            "queries": Array(memory.tile(job, tiles.block_q, dim), tiles.query_stages),
            "keys": Array(memory.tile(job, tiles.block_kv, dim), tiles.stages),
            "values": Array(memory.tile(job, tiles.block_kv, value_dim), tiles.stages),
            "biases": Array(bias, tiles.stages * tiles.stages_bias),
            "result": Array(result, tiles.stages_result),
        }
        records = memory.RECORD_BYTES * (1 + (tiles.relays_blocks or has_copiers))
        return SharedMemory(records, **members | own)


def stages_bias(job: Job, pack: int) -> bool:
    return pack == 1 and memory.can_stage_bias(job)


def relays_blocks(job: Job) -> bool:
    return job.problem.mask_mod is not None and job.has_lookups and not job.is_wide


def _loads(job: Job, tiling: QueryTiling) -> tuple[int, bool]:
    """How sm90/block_loader.h works: the rows of a piece, if any, and whether it copies."""
    piece = math.gcd(job.page_size or 0, tiling.block_kv)
    if job.widens_keys or piece < _LEAST_PIECE:
        return 0, True
    has_tail = job.operands.key_lengths is not None and _needs_alignment(job, tiling)
    return piece * has_tail, False


def _needs_alignment(job: Job, tiling: QueryTiling) -> bool:
    """Whether a forward pass's blocks must start at multiples of their width."""
    is_narrow = job.operands.key.dtype.itemsize == 1
    is_fixed = job.problem.config.batch_invariant or job.operands.selection is not None
    return bool(job.page_size or is_narrow or tiling.splits > 1 or is_fixed)
