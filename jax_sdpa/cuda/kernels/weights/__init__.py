"""The kernels that find the attention weights, after any forward pass. They serve every card."""

from jax_sdpa.core.cards import FROM_AMPERE
from jax_sdpa.core.entry import Entry
from jax_sdpa.cuda.kernels import features
from jax_sdpa.cuda.kernels.planner import KernelPlanner
from jax_sdpa.cuda.kernels.weights import dense, selected

_FEATURES = features.HALF | features.FORWARD | features.FLOAT32


def _entry(name: str, more: set[str], planner: KernelPlanner) -> Entry:
    needs = "selection" if "selection" in more else None
    families = ("sm90", "sm80")
    return Entry(
        f"weights/{name}", "weights", families, FROM_AMPERE, _FEATURES | more, planner, needs
    )


ENTRIES = (
    _entry("dense", {"query_starts"}, KernelPlanner(dense.tilings, dense.add)),
    _entry(
        "by_key",
        {"selection"},
        KernelPlanner(selected.by_key_tilings, selected.add_by_key, selected.defers_to_by_query),
    ),
    _entry(
        "by_query",
        {"selection", "query_starts"},
        KernelPlanner(selected.by_query_tilings, selected.add_by_query),
    ),
)
