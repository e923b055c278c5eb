"""The mma.sync kernels, which run on every card from Ampere on."""

from jax_sdpa.core.cards import FROM_AMPERE
from jax_sdpa.core.entry import Entry
from jax_sdpa.cuda.kernels import features
from jax_sdpa.cuda.kernels.planner import KernelPlanner
from jax_sdpa.cuda.kernels.sm80 import backward, forward

_DTYPES = features.HALF | features.FLOAT32

ENTRIES = (
    Entry(
        "sm80/forward",
        "forward",
        ("sm80",),
        FROM_AMPERE,
        features.FORWARD | features.WHOLE_TILES | _DTYPES,
        KernelPlanner(forward.tilings, forward.add, forward.defers),
    ),
    Entry(
        "sm80/backward",
        "backward",
        ("sm80",),
        FROM_AMPERE,
        features.BACKWARD | _DTYPES,
        KernelPlanner(backward.tilings, backward.add),
    ),
)
