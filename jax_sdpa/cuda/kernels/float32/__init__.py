"""float32 on the Hopper kernels, which multiply 16-bit copies of the vectors."""

from jax_sdpa.core.cards import HOPPER
from jax_sdpa.core.entry import Entry
from jax_sdpa.cuda.kernels import features, sm90
from jax_sdpa.cuda.kernels.float32.passes import BACKWARD, FORWARD, TANGENT
from jax_sdpa.cuda.kernels.planner import KernelPlanner
from jax_sdpa.cuda.kernels.sm90 import query_tilings


def _entry(pass_name: str, planner: KernelPlanner) -> Entry:
    """It takes what the 16-bit entry does, but copies no cache and gives no invariant bits."""
    (twin,) = (x for x in sm90.ENTRIES if x.name == f"sm90/{pass_name}")
    lacking = features.HALF | features.EIGHT_BITS | features.WHOLE_TILES | {"page_table"}
    declared = twin.features - lacking | features.FLOAT32
    name = f"sm90/float32_{pass_name}"
    return Entry(name, pass_name, ("sm90",), HOPPER, declared, planner, "float32")


ENTRIES = (
    _entry("forward", KernelPlanner(FORWARD.tilings, FORWARD.add, query_tilings.defers)),
    _entry("backward", KernelPlanner(BACKWARD.tilings, BACKWARD.add)),
    _entry("tangent", KernelPlanner(TANGENT.tilings, TANGENT.add)),
)
