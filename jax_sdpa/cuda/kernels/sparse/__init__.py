"""The mma.sync kernels for a selection, which serve both families on every card."""

from jax_sdpa.core.cards import FROM_AMPERE
from jax_sdpa.core.entry import Entry
from jax_sdpa.cuda.kernels import features
from jax_sdpa.cuda.kernels.planner import KernelPlanner
from jax_sdpa.cuda.kernels.sparse import backward, forward, operand_gradients


def _entry(name: str, pass_name: str, declared: frozenset[str], planner: KernelPlanner) -> Entry:
    declared |= features.HALF | features.FLOAT32 | {"selection"}
    families = ("sm90", "sm80")
    return Entry(f"sparse/{name}", pass_name, families, FROM_AMPERE, declared, planner, "selection")


ENTRIES = (
    _entry(
        "by_key",
        "forward",
        features.FORWARD,
        KernelPlanner(forward.by_key_tilings, forward.add_by_key, forward.defers_to_by_query),
    ),
    _entry(
        "by_query",
        "forward",
        features.FORWARD | features.WHOLE_TILES,
        KernelPlanner(forward.by_query_tilings, forward.add_by_query),
    ),
    _entry(
        "backward", "backward", features.BACKWARD, KernelPlanner(backward.tilings, backward.add)
    ),
    _entry(
        "bias",
        "bias_gradient",
        features.BACKWARD,
        KernelPlanner(operand_gradients.bias_tilings, operand_gradients.add_bias),
    ),
    _entry(
        "captures",
        "capture_gradient",
        features.BACKWARD,
        KernelPlanner(backward.by_query_tilings, operand_gradients.add_captures),
    ),
)
