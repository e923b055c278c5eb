"""What second/sweep.cu is compiled for."""

import dataclasses

from jax_sdpa import trace
from jax_sdpa.cuda.kernels.common import mma_tiles
from jax_sdpa.cuda.kernels.common.capture_sums import CaptureSums
from jax_sdpa.cuda.kernels.config import KernelConfig
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.shared_memory import Array, Member, SharedMemory, Struct, Type

STAT_STRIP = Type("StatStrip", 5 * 16 * 4, 16, "second/stats.h")
_RECORD_BYTES = {True: 1024, False: 128}  # with wgmma and without


@dataclasses.dataclass(frozen=True)
class Role:
    """What a launch finds. A front is queries or keys, and a back dO, values or the output."""

    is_tangent: bool
    owns_keys: bool
    finds_front: bool
    finds_back: bool
    refines: bool = False  # the stats of its queries


TANGENT = Role(is_tangent=True, owns_keys=False, finds_front=False, finds_back=True)
REFINE = Role(is_tangent=False, owns_keys=False, finds_front=False, finds_back=False, refines=True)
DQ = Role(is_tangent=False, owns_keys=False, finds_front=True, finds_back=False)
DK = Role(is_tangent=False, owns_keys=True, finds_front=True, finds_back=False)
DV = Role(is_tangent=False, owns_keys=True, finds_front=False, finds_back=True)
DK_AND_DV = Role(is_tangent=False, owns_keys=True, finds_front=True, finds_back=True)
_NAMES = {TANGENT: "tangent", REFINE: "refine", DQ: "dq", DK: "dk", DV: "dv", DK_AND_DV: "dk_dv"}


@dataclasses.dataclass(frozen=True)
class Moves:
    """Which have tangents, beside the queries, keys and values."""

    cotangent_tangent: bool = False
    bias_tangent: bool = False
    scale_tangent: bool = False
    capture_tangent: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepConfig(KernelConfig):
    """A CTA holds `rows` of one side, and blocks of `columns` of the other stream past.

    Attributes:
      own_backs: How many of the back and its tangent a tile holds, and `block_backs` a block.
      sums_bias: Whether the bias is the same in all columns, whose gradients then add up first.
      key_sites: A bit for each load of a capture whose gradient the tiles of keys add up.
      result: The type that it writes gradients in.
    """

    source = "second/sweep"
    role: Role
    moves: Moves
    wgmma: bool
    rows: int
    columns: int
    own_backs: int
    block_backs: int
    stages: int = 2
    own_stages: int = 1
    producer_registers: int = 40
    saves_error: bool = False
    bias_gradient: bool = False
    sums_bias: bool = False
    scale_gradient: bool = False
    score_captures: int = 0
    capture_sums: CaptureSums = dataclasses.field(default_factory=CaptureSums)
    key_sites: int = 0
    result: str = "QElement"

    @property
    def name(self) -> str:
        return f"second_{_NAMES[self.role]}"

    def shared_memory(self, job: Job) -> SharedMemory:
        tile = mma_tiles.wgmma_tile if self.wgmma else mma_tiles.tile

        def side(rows: int, backs: int) -> dict[str, Member]:
            return {
                "front": Array(tile("QElement", job.dtype, rows, job.sizes.head_dim), 2),
                "back": Array(tile("QElement", job.dtype, rows, job.sizes.value_dim), backs),
            }

        return SharedMemory(
            _RECORD_BYTES[self.wgmma],
            own=Array(Struct("OwnSide", side(self.rows, self.own_backs)), self.own_stages),
            blocks=Array(Struct("BlockSide", side(self.columns, self.block_backs)), self.stages),
            stats=Array(STAT_STRIP, self.role.owns_keys * self.stages * self.columns // 16),
        )

    def declaration(self, job: Job) -> str:
        mod = job.problem.score_mod
        functions = trace.cuda_tangents(mod, self.moves.capture_tangent) if mod else ""
        return functions + super().declaration(job)
