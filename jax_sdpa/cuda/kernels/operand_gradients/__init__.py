"""The gradients of a bias and of captures, whose kernels follow any family's backward pass."""

from jax_sdpa.core.cards import FROM_AMPERE
from jax_sdpa.core.entry import Entry
from jax_sdpa.cuda.kernels import features
from jax_sdpa.cuda.kernels.operand_gradients import bias, captures
from jax_sdpa.cuda.kernels.planner import KernelPlanner

_FEATURES = features.BACKWARD | features.HALF | features.FLOAT32

ENTRIES = (
    Entry(
        "operand_gradients/bias",
        "bias_gradient",
        ("sm90", "sm80"),
        FROM_AMPERE,
        _FEATURES,
        KernelPlanner(bias.tilings, bias.add),
    ),
    Entry(
        "operand_gradients/captures",
        "capture_gradient",
        ("sm90", "sm80"),
        FROM_AMPERE,
        _FEATURES,
        KernelPlanner(captures.tilings, captures.add),
    ),
)
