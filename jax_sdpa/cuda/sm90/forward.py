"""Tilings and the launch of sm90/forward.cu."""

from jax_sdpa.cuda import passes
from jax_sdpa.cuda.params import Builder
from jax_sdpa.cuda.program import TensorMap
from jax_sdpa.cuda.sm90 import memory
from jax_sdpa.cuda.tiling import Job, Tiling, ceil_div, round_up


def forward_tilings(job: Job) -> list[Tiling]:
    """The tilings that fit, the one expected to be fastest first."""
    sizes = job.sizes
    packs = dict.fromkeys((max(p for p in range(1, 65) if sizes.group % p == 0), 1))
    fitting = (
        tiling
        for block_q in (128, 192, 64)
        for block_kv in (128, 112, 96, 80, 64, 48, 32, 144, 160, 176, 192, 208)
        for pack in packs
        if (tiling := fit(job, block_q, block_kv, pack))
    )
    return list(fitting)


def fit(job: Job, block_q: int, block_kv: int, pack: int) -> Tiling | None:
    """The tiling with as many stages as help and fit, or None if the tile is too large."""
    sizes = job.sizes
    registers = round_up(sizes.value_dim, 16) // 2 + 3 * block_kv // 4
    if registers > {64: 200, 128: 200, 192: 128}[block_q]:
        return None
    for stages, query_stages in ((4, 3), (4, 2), (3, 2), (2, 2), (2, 1)):
        options = {
            "kQueryStages": query_stages,
            "kStagedBias": pack == 1 and memory.can_stage_bias(job),
            "kPingPong": 1,
            "kProducerRegisters": 32 if block_q == 192 else 40,
        }
        tiling = Tiling("sm90", block_q, block_kv, stages, pack, 1, tuple(options.items()))
        if _shared_bytes(job, tiling) <= job.target.shared_bytes:
            return tiling
    return None


def _shared_bytes(job: Job, tiling: Tiling) -> int:
    sizes, options = job.sizes, dict(tiling.options)
    stage = sum(memory.tile_bytes(tiling.block_kv, dim) for dim in (sizes.head_dim, sizes.value_dim))
    if options["kStagedBias"]:
        stage += memory.tile_bytes(tiling.block_q, tiling.block_kv)
    queries = options["kQueryStages"] * memory.tile_bytes(tiling.block_q, sizes.head_dim)
    return queries + tiling.stages * stage + memory.RECORD_BYTES


def _tiles_in_stream(job: Job, tiling: Tiling) -> int:
    sizes = job.sizes
    return ceil_div(sizes.queries, tiling.block_q // tiling.pack) * (sizes.group // tiling.pack)


def _section_width(job: Job, tiling: Tiling) -> int:
    """See place_of (common/scheduler.h). A few tiles for each block even out the finish."""
    if not memory.is_triangular(job):
        return 1
    sizes = job.sizes
    in_cache = memory.L2_BYTES // (2 * sizes.keys * (sizes.head_dim + sizes.value_dim))
    wanted = ceil_div(4 * job.target.multiprocessors, _tiles_in_stream(job, tiling))
    return max(min(wanted, in_cache, job.streams), 1)


def add_forward(builder: Builder, tiling: Tiling) -> None:
    """Adds the launches of a forward pass."""
    job, options = builder.job, dict(tiling.options)
    shared_bytes = _shared_bytes(job, tiling)
    section = options.pop("section", None)
    passes.add_summaries(builder)
    builder.launch(
        "sm90_forward",
        "sm90/forward.cu",
        {
            "kBlockQ": tiling.block_q,
            "kBlockKV": tiling.block_kv,
            "kStages": tiling.stages,
            "kPack": tiling.pack,
            "kSharedBytes": shared_bytes,
            **options,
        },
        threads=128 + 2 * tiling.block_q,
        shared_bytes=shared_bytes,
        max_blocks=job.streams * _tiles_in_stream(job, tiling),
        maps=(
            TensorMap("query", tiling.block_q // tiling.pack, tiling.pack),
            TensorMap("key", tiling.block_kv),
            TensorMap("value", tiling.block_kv),
            TensorMap("bias", tiling.block_q) if options["kStagedBias"] else None,
        ),
        tensors=(builder.tile_queue(),),
        scalars=(section or _section_width(job, tiling),),
    )
