"""The launch of weights/places.cu, and the sums that it reads."""

import dataclasses
import math

import numpy as np

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.config import KernelConfig
from jax_sdpa.cuda.kernels.params import Tensor
from jax_sdpa.cuda.kernels.sm80 import ctas
from jax_sdpa.cuda.kernels.sparse import lists
from jax_sdpa.cuda.kernels.tiling import Tiling, ceil_div, ceil_power_of_two


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlacesConfig(KernelConfig):
    source = "weights/places"
    features = ("selection",)
    reads_vectors = False


def add_keys(builder: Builder, tiling: Tiling) -> Tensor:
    """Adds the scratch in which each tile leaves a sum for each key of its list."""
    job, sizes = builder.job, builder.job.sizes
    lists.add(builder)
    keys = builder.buffers["lists"].shape[-1] * job.problem.selection_block
    tiles = ceil_div(sizes.queries, tiling.used_rows // tiling.pack), sizes.heads // tiling.pack
    builder.output("listed_weights", (*tiles, keys), np.float32, "rhc", sizes.result_batch)
    return Tensor("listed_weights")


def add(builder: Builder, tiling: Tiling) -> None:
    job, batch = builder.job, builder.job.sizes.result_batch
    *_, rows, groups, picks = job.operands.selection.shape
    builder.output("first_places", builder.buffers["lists"].shape[-3:], np.int32, "rhc", batch)
    builder.output("selection_weights", (rows, groups, picks), np.float32, "rhc", batch)
    members = {
        **{x: Tensor(x) for x in ("listed_weights", "first_places", "selection_weights")},
        "picks": picks,
        "list_tiles": ceil_div(job.problem.selection_rows, tiling.used_rows // tiling.pack),
        "list_packs": job.sizes.heads // groups // tiling.pack,
    }
    count = math.prod(batch) * rows * groups
    most = 1024 if count < job.multiprocessors else 256
    config = PlacesConfig(threads=min(max(ceil_power_of_two(picks), 32), most))
    ctas.launch(builder, config, members, count)
