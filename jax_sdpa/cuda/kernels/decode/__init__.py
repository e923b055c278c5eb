"""The split-KV (Flash-Decoding) kernel, which serves both families on every card."""

from jax_sdpa.core.cards import FROM_AMPERE
from jax_sdpa.core.entry import Entry
from jax_sdpa.cuda.kernels import features
from jax_sdpa.cuda.kernels.decode import launch, tilings
from jax_sdpa.cuda.kernels.planner import KernelPlanner

ENTRIES = (
    Entry(
        "decode/forward",
        "forward",
        ("sm90", "sm80"),
        FROM_AMPERE,
        features.FORWARD | features.HALF | {"float32"},
        KernelPlanner(tilings.forward_tilings, launch.add, tilings.defers),
    ),
)
