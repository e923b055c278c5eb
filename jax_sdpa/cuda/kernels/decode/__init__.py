"""The split-KV (Flash-Decoding) kernel, which serves both families on every card."""

import functools

from jax_sdpa.core.cards import FROM_AMPERE
from jax_sdpa.core.entry import Entry
from jax_sdpa.cuda.kernels import features
from jax_sdpa.cuda.kernels.decode import launch, prefixes, tilings
from jax_sdpa.cuda.kernels.planner import KernelPlanner


def entry(add_prefixes: prefixes.AddPrefixes) -> Entry:
    """A family may have a faster kernel for shared prefixes than `prefixes.add`."""
    add = functools.partial(launch.add, add_prefixes=add_prefixes)
    return Entry(
        "decode/forward",
        "forward",
        ("sm90", "sm80"),
        FROM_AMPERE,
        features.FORWARD | features.HALF | features.FLOAT32,
        KernelPlanner(tilings.forward_tilings, add, tilings.defers),
    )
