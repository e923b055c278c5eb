"""The kernels that choose keys, and the gradient of their scores. They serve every card."""

from jax_sdpa.core.cards import FROM_AMPERE
from jax_sdpa.core.entry import Entry
from jax_sdpa.cuda.kernels import features
from jax_sdpa.cuda.kernels.planner import KernelPlanner
from jax_sdpa.cuda.kernels.top import backward, forward

_SHARED = features.HALF | features.BASIC | features.FLOAT32 | {"head_weights", "value_columns"}
_FAMILIES = ("sm90", "sm80")

ENTRIES = (
    Entry(
        "top/forward",
        "top",
        _FAMILIES,
        FROM_AMPERE,
        _SHARED
        | features.BANDS
        | (features.MODS - {"score_mod"})
        | {"mask", "page_table", "query_starts", "eight_bit_keys", "key_scale"}
        | {"block_scales", "sixteen_bit_cache"},
        KernelPlanner(forward.tilings, forward.add),
    ),
    Entry(
        "top/backward",
        "topbackward",
        _FAMILIES,
        FROM_AMPERE,
        (_SHARED - {"deterministic"}) | {"selection"},
        KernelPlanner(backward.tilings, backward.add),
    ),
)
