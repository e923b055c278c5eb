"""Every way to run a pass, in the order in which they are tried."""

from jax_sdpa import xla
from jax_sdpa.core import config
from jax_sdpa.cuda import cudnn
from jax_sdpa.cuda.kernels import (
    decode,
    float32,
    operand_gradients,
    second,
    sm80,
    sm90,
    sparse,
    top,
    weights,
)

ENTRIES = (
    *cudnn.ENTRIES,
    *sm90.ENTRIES,
    *float32.ENTRIES,
    *sm80.ENTRIES,
    decode.entry(sm90.prelude.add_prefixes),
    *sparse.ENTRIES,
    *operand_gradients.ENTRIES,
    *second.ENTRIES,
    *weights.ENTRIES,
    *top.ENTRIES,
    *xla.ENTRIES,
)

config.KERNEL_FAMILIES[:] = dict.fromkeys(name for entry in ENTRIES for name in entry.families)
