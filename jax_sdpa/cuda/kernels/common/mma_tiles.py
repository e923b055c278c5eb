"""Tiles in shared memory: for mma.sync (sm80/tiles.h, sm80/key_tiles.h), and for wgmma."""

import dataclasses

import numpy as np

from jax_sdpa.core.cards import HOPPER
from jax_sdpa.cuda.kernels.job import Copies, Job
from jax_sdpa.cuda.kernels.shared_memory import Array, Member, Struct, Type
from jax_sdpa.cuda.kernels.tiling import ceil_div, round_up


def tile(element: str, dtype: np.dtype, rows: int, columns: int, unit: int = 16) -> Type:
    """`element` is the C++ name of the dtype. Rows are padded to a multiple of `unit` columns."""
    size = rows * round_up(columns, unit) * dtype.itemsize
    return Type(f"MmaTile<{element}, {rows}, {columns}, {unit}>", size, 128, "sm80/tiles.h")


def wgmma_tile(element: str, dtype: np.dtype, rows: int, columns: int) -> Type:
    """A SharedTile (sm90/tiles.h)."""
    size = ceil_div(columns * dtype.itemsize, 128) * rows * 128
    return Type(f"SharedTile<{element}, {rows}, {columns}>", size, 1024, "sm90/tiles.h")


def copy_tile(copies: Copies, rows: int, columns: int) -> Type:
    """The same for copies of float32 vectors. Those in several parts take a SplitTile."""
    part = wgmma_tile("MatmulElement", copies.dtype, rows, columns)
    if copies.parts == 1:
        return part
    name = f"SplitTile<MatmulElement, {rows}, {columns}>"
    return Type(name, copies.parts * part.size, part.alignment, "float32/split_tiles.h")


def query_tile(job: Job, rows: int) -> Type:
    return tile("QElement", job.dtype, rows, job.sizes.head_dim)


@dataclasses.dataclass(frozen=True)
class OutputColumns:
    """A wide output is too much for one warp. Two then share the scores, and have half each."""

    column_parts: int
    own_columns: int

    @classmethod
    def of(cls, job: Job) -> "OutputColumns":
        dim = job.sizes.value_dim
        return cls(2, round_up(dim, 128) // 2) if dim > 256 else cls(1, round_up(dim, 16))


def _units(job: Job) -> tuple[int, int]:
    unit = 32 if job.widens_keys else 16
    return unit, 128 if OutputColumns.of(job).column_parts > 1 else unit


def widths(job: Job) -> tuple[int, int]:
    """The padded columns of a tile of keys and of one of values."""
    of_keys, of_values = _units(job)
    return round_up(job.sizes.head_dim, of_keys), round_up(job.sizes.value_dim, of_values)


def keys_and_values(job: Job, keys: int) -> tuple[Type, Type]:
    """A forward kernel's tiles for so many keys."""
    dtype, (of_keys, of_values) = job.operands.key.dtype, _units(job)
    return (
        tile("KVElement", dtype, keys, job.sizes.head_dim, of_keys),
        tile("KVElement", dtype, keys, job.sizes.value_dim, of_values),
    )


def scales(job: Job, keys: int) -> dict[str, Member]:
    """Those of the keys and of the values, where each has its own."""
    found: dict[str, Member] = {}
    for of_values, (name, dim) in enumerate(
        {"key": job.sizes.head_dim, "value": job.sizes.value_dim}.items()
    ):
        size = 4
        if columns := job.scale_columns[of_values]:
            size = round_up(
                ceil_div(dim, columns) * getattr(job.operands, f"{name}_scale").dtype.itemsize, 4
            )
        of_tile = Type(f"Scales<{keys}, {of_values}>", size * keys, 16, "sm80/key_tiles.h")
        found[f"{name}_scales"] = Array(of_tile, job.token_scales[of_values])
    return found


def shares_keys(job: Job) -> bool:
    """Whether the tile of keys serves as that of values."""
    keys, values = widths(job)
    return job.is_latent and values <= keys


def has_wgmma(job: Job, *, widens_in_memory: bool = False) -> bool:
    """Whether a kernel that serves both families may multiply by wgmma."""
    is_hopper = HOPPER.include(job.target.capability) and job.problem.config.kernel != "sm80"
    return is_hopper and job.dtype.itemsize == 2 and (widens_in_memory or not job.widens_keys)


def vectors(job: Job, rows: int, *, wgmma: bool) -> Type:
    """So many vectors of the queries' type, for either kind of matmul (sparse/products.h)."""
    if wgmma:
        return wgmma_tile("QElement", job.dtype, rows, job.sizes.head_dim)
    return query_tile(job, rows)


def stage(job: Job, keys: int, *, wgmma: bool = False) -> Struct:
    """All that a forward kernel loads for so many keys."""
    of_keys, of_values = keys_and_values(job, keys)
    if wgmma:
        dims = job.sizes.head_dim, job.sizes.value_dim
        of_keys, of_values = (wgmma_tile("KVElement", job.dtype, keys, dim) for dim in dims)
    values = Array(of_values, not shares_keys(job))
    return Struct("Stage", {"keys": of_keys, "values": values, **scales(job, keys)})
