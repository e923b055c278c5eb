"""The kernels of second derivatives. They serve every card, as does their tangent kernel."""

from jax_sdpa.core.cards import FROM_AMPERE
from jax_sdpa.core.entry import Entry
from jax_sdpa.cuda.kernels import features
from jax_sdpa.cuda.kernels.planner import KernelPlanner
from jax_sdpa.cuda.kernels.second import launches, tilings

_MOVING = ("query", "key", "value", "bias", "scale", "sinks", "float_captures")
_TANGENTS = {*(f"{x}_tangent" for x in _MOVING), "bias_tangent_through_mod"}
_FEATURES = features.HALF | {"float32"} | _TANGENTS
_FAMILIES = ("sm90", "sm80")

ENTRIES = (
    Entry(
        "second/tangent",
        "tangent",
        _FAMILIES,
        FROM_AMPERE,
        _FEATURES | features.DERIVATIVE | {"precise_tangent"},
        KernelPlanner(tilings.of_tangent, launches.add_tangent),
    ),
    Entry(
        "second/hessian",
        "hessian",
        _FAMILIES,
        FROM_AMPERE,
        _FEATURES | features.BACKWARD,
        KernelPlanner(tilings.of_hessian, launches.add_hessian),
    ),
)
