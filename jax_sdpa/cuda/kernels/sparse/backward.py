"""Plans and launches sparse/backward.cu."""

import dataclasses
import itertools
from collections.abc import Mapping

from jax_sdpa.core.entry import Unsupported
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import gradients, mma_tiles
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import Value
from jax_sdpa.cuda.kernels.shared_memory import Array, Member, SharedMemory, Struct
from jax_sdpa.cuda.kernels.sm80 import ctas
from jax_sdpa.cuda.kernels.sparse import inverted, lists
from jax_sdpa.cuda.kernels.sparse.inverted import Inversion, RunTiling
from jax_sdpa.cuda.kernels.sparse.lists import ListTiling
from jax_sdpa.cuda.kernels.tiling import ceil_power_of_two

_OFFERED = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepsConfig(ctas.WarpConfig):
    """Of a kernel that is built on sparse/derivatives.h."""

    pack: int
    used_rows: int
    by_key: bool = False
    splits_keys: bool = False

    def memory(self, job: Job, **own: Member) -> SharedMemory:
        tiles = self.derivative_tiles(job)
        of_keys = Struct("KeyStage", {name: tiles.pop(name) for name in ("keys", "values")})
        return SharedMemory(
            lists.record_bytes(self.block_q, self.block_kv, by_key=self.by_key),
            row_stages=Array(Struct("RowStage", tiles), 1 + self.by_key),
            key_stages=Array(of_keys, 2 - self.by_key),
            **own,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackwardConfig(StepsConfig):
    source = "sparse/backward"
    adds_steps: bool
    whole_runs: bool
    bucket: str = "u32"

    @property
    def name(self) -> str:
        return "sparse_backward_by_" + ("key" if self.by_key else "query")

    def shared_memory(self, job: Job) -> SharedMemory:
        scores = mma_tiles.tile("QElement", job.dtype, self.block_q, self.block_kv)
        return self.memory(job, p=scores, ds=scores)


def fields_of(tiling: ListTiling | RunTiling) -> dict[str, int]:
    names = ("threads", "block_q", "block_kv", "pack", "used_rows")
    return {name: getattr(tiling, name) for name in names}


def _config(job: Job, tiling: ListTiling | RunTiling) -> BackwardConfig:
    is_ordered = job.problem.config.deterministic
    return BackwardConfig(
        **fields_of(tiling),  # type: ignore[arg-type]
        by_key=isinstance(tiling, RunTiling),
        adds_steps=not is_ordered,
        whole_runs=is_ordered,
    )


def _fits(job: Job, tiling: ListTiling | RunTiling) -> bool:
    """The held side's gradients stay in registers beside the scores, or the other side's."""
    rows, keys, dim = tiling.block_q, tiling.block_kv, job.sizes.head_dim
    if isinstance(tiling, RunTiling):
        held, passing = keys * ctas.vector_width(job), rows * dim
    else:
        held, passing = rows * dim, keys * max(dim, job.sizes.value_dim)
    # Some warps may have no part of a product.
    registers = (
        (held + max(passing, 2 * rows * keys)) * (4 if job.is_wide else 3) // (3 * tiling.threads)
    )
    return registers <= ctas.accumulators(job) and _config(job, tiling).fits(job)


def by_query_tilings(job: Job) -> list[ListTiling]:
    fitting = []
    for tokens, pack in dict.fromkeys(lists.sharers(job, most) for most in (64, 32, 16)):
        block_q = ceil_power_of_two(max(tokens * pack, 16))
        for block_kv, threads in itertools.product((64, 32, 16), (128, 256)):
            tiling = ListTiling(
                block_q=block_q, block_kv=block_kv, pack=pack, tokens=tokens, threads=threads
            )
            fitting += [tiling] * _fits(job, tiling)
    fitting.sort(
        key=lambda x: (x.used_rows, ctas.is_busy(job, _config(job, x)), x.block_kv), reverse=True
    )
    return fitting[:_OFFERED]


def _by_key_tilings(job: Job) -> list[RunTiling]:
    fitting = []
    for block_kv in dict.fromkeys(inverted.key_tile(job, most) for most in ctas.SIZES):
        for block_q, threads in itertools.product(ctas.SIZES, (128, 256)):
            tiling = RunTiling(
                block_q=block_q, block_kv=block_kv, pack=job.list_pack, threads=threads
            )
            fitting += [tiling] * _fits(job, tiling)

    def merit(tiling: RunTiling) -> tuple[int, ...]:
        share = tiling.block_q * tiling.block_kv // tiling.threads
        # Two small CTAs hide each other's additions.
        is_busy = ctas.is_busy(job, _config(job, tiling))
        return tiling.block_kv, is_busy, min(share, 16), -tiling.threads, share

    return sorted(fitting, key=merit, reverse=True)[:_OFFERED]


def tilings(job: Job) -> list[ListTiling | RunTiling]:
    """The held side adds to its sums least often. A deterministic pass holds each in turn."""
    if job.sizes.heads * job.sizes.queries >= 2**31:
        raise Unsupported("a batch entry has 2^31 or more rows of queries")
    by_query, by_key = by_query_tilings(job), _by_key_tilings(job)
    sharers, block = job.problem.selection_rows * job.list_pack, job.problem.selection_block
    holds_keys = min(sharers, 64) <= 2 * min(block, 64) and inverted.rows_for_each_block(job) >= 16
    if job.problem.config.deterministic or holds_keys:
        for tiling in by_key:
            _inversion(job, tiling).check()
    if job.problem.config.deterministic:
        return [*by_key] if by_query else []
    return [*by_key, *by_query] if holds_keys else [*by_query]


def _inversion(job: Job, tiling: RunTiling) -> Inversion:
    if job.problem.config.deterministic:
        return Inversion.whole(job, tiling.block_kv)
    sizes = job.sizes
    row_bytes = (sizes.head_dim + sizes.value_dim) * job.dtype.itemsize + 4 * sizes.head_dim
    return Inversion.cached(job, tiling.block_kv, row_bytes)


def add(builder: Builder, tiling: ListTiling | RunTiling) -> None:
    """Adds the launches of a backward pass."""
    job, sizes = builder.job, builder.job.sizes
    for side, dim in (
        ("query", sizes.head_dim),
        ("key", sizes.head_dim),
        ("value", sizes.value_dim),
    ):
        gradients.add_sum(builder, side, 16, ctas.padded_width(dim))
    gradients.add_prepare(builder, 1)
    if isinstance(tiling, RunTiling):
        inversion = _inversion(job, tiling)
        inversion.add(builder)
        config = dataclasses.replace(_config(job, tiling), bucket=inversion.bucket_type)
        members = {"inverted": inversion.struct(block_q=tiling.block_q), **_members(builder)}
        ctas.launch(
            builder, config, members, inversion.slices(inversion.segments, tiling.block_q)[1]
        )
    if isinstance(tiling, ListTiling) or job.problem.config.deterministic:
        own = tiling if isinstance(tiling, ListTiling) else by_query_tilings(job)[0]
        launch_by_query(builder, own, _config(job, own), {})
    gradients.add_finish(builder, 1, 16, shifts_keys=False)


def launch_by_query(
    builder: Builder, tiling: ListTiling, config: StepsConfig, members: Mapping[str, Value]
) -> None:
    lists.add(builder)
    members = {"schedule": lists.schedule(builder.job, tiling), **_members(builder), **members}
    ctas.launch(builder, config, members, tiling.query_tiles(builder.job))


def _members(builder: Builder) -> dict[str, Value]:
    return {
        "gradients": gradients.struct(builder, "d_out", *gradients.SUMS),
        "stats_block": builder.stats_block,
    }
