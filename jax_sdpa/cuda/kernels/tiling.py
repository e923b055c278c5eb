"""How a pass is cut up."""

import dataclasses
from typing import ClassVar

from jax_sdpa.core.config import Config
from jax_sdpa.cuda.kernels.job import Job


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def ceil_power_of_two(x: int) -> int:
    return 1 << (x - 1).bit_length()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiling:
    """How one pass is cut up. Each kernel's planner adds the choices that it alone has.

    The autotune cache stores these fields by name, so renaming one needs a migration there. What
    follows from them and from the call is worked out at launch, and is not a field.

    Attributes:
      kernel: What `explain` and the autotune cache call its kernel, such as "sm90".
      regime: For a selection, what `explain` calls its way through the lists.
      block_q: Query rows in a block.
      block_kv: Keys in a block.
      stages: How many blocks are in flight to shared memory.
      pack: How many query heads share a tile.
      splits: Into how many parts a tile's work is cut: keys in the forward pass, the rows of
        a group's heads in the backward pass.
    """

    kernel: ClassVar[str]
    regime: ClassVar[str | None] = None
    block_q: int
    block_kv: int
    stages: int = 1
    pack: int = 1
    splits: int = 1

    # What follows is for a forward pass.

    @property
    def used_rows(self) -> int:
        """Those of a tile's rows that hold queries."""
        return self.block_q

    def query_tiles(self, job: Job) -> int:
        rows, packs = job.sizes.queries * self.pack, ceil_div(job.sizes.group, self.pack)
        return job.batch_heads * packs * ceil_div(rows, self.used_rows)

    def parts_per_tile(self, job: Job) -> int:
        """Any further ones would be empty."""
        return min(self.splits, ceil_div(job.sizes.keys, self.block_kv))

    def split_tiles(self, job: Job, tiles: int) -> int:
        """How many of the tiles are split: those of the last wave, or all if the Config asks."""
        if self.parts_per_tile(job) == 1:
            return 0
        return tiles if job.problem.config.num_splits else tiles % job.multiprocessors

    def splits_alike(self, job: Job) -> bool:
        """Whether every tile has `splits` parts."""
        tiles = self.query_tiles(job)
        return self.split_tiles(job, tiles) in (0, tiles)

    def as_config(self, job: Job) -> Config:
        """The job's Config, with the fields that describe this tiling."""
        return dataclasses.replace(
            job.problem.config,
            block_q=self.block_q,
            block_kv=self.block_kv,
            pack_gqa=None if job.sizes.group == 1 else self.pack > 1,
            num_splits=self.splits if self.splits_alike(job) else None,
        )
