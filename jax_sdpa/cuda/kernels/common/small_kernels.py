"""The launch of a small kernel, whose warps share out a pass over memory."""

import dataclasses
from collections.abc import Mapping

from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.config import KernelConfig
from jax_sdpa.cuda.kernels.params import Value
from jax_sdpa.cuda.kernels.tiling import ceil_div


@dataclasses.dataclass(frozen=True, kw_only=True)
class SmallConfig(KernelConfig):
    threads: int = 256


def launch(
    builder: Builder,
    config: SmallConfig,
    members: Mapping[str, Value],
    *,
    warps: int,
    mask_bits: str = "mask_bits",
) -> None:
    """Adds a launch that has work for so many warps."""
    builder.launch(
        config,
        members,
        # Far more than fit at once, so that the hardware evens out the finish.
        ctas_per_multiprocessor=64,
        max_ctas=min(ceil_div(warps, config.threads // 32), 1 << 20),
        mask_bits=mask_bits,
    )
