"""The Hopper kernels."""

from jax_sdpa.core.cards import HOPPER
from jax_sdpa.core.entry import Entry
from jax_sdpa.cuda.kernels import features
from jax_sdpa.cuda.kernels.planner import KernelPlanner
from jax_sdpa.cuda.kernels.sm90 import (
    backward,
    forward,
    fp8,
    key_tilings,
    prelude,
    query_tilings,
    tangent,
    tiles,
    tokens,
    weights,
    wide,
)


def _entry(name: str, pass_name: str, declared: frozenset[str], planner: KernelPlanner) -> Entry:
    return Entry(f"sm90/{name}", pass_name, ("sm90",), HOPPER, declared | features.HALF, planner)


def _listed(name: str, pass_name: str, declared: frozenset[str], planner: KernelPlanner) -> Entry:
    declared |= {"selection"}
    return Entry(f"sm90/{name}", pass_name, ("sm90",), HOPPER, declared, planner, "selection")


_FORWARD = features.FORWARD | features.WHOLE_TILES
_FP8 = features.BASIC | features.BANDS | features.PLAIN_SCORES | features.EIGHT_BITS
_TANGENTS = {f"{x}_tangent" for x in ("query", "key", "value", "bias", "scale", "sinks")}
# They would shift the blocks of a kernel that owns keys off those of a selection.
_LENGTHS = {"query_lengths", "key_lengths"}
_WEIGHTS = KernelPlanner(weights.tilings, weights.add, weights.defers)

ENTRIES = (
    _entry(
        "fp8_forward", "forward", _FP8, KernelPlanner(fp8.tilings, fp8.add, has_fp8_products=True)
    ),
    _entry(
        "forward",
        "forward",
        _FORWARD,
        KernelPlanner(forward.tilings, prelude.before(forward.add), query_tilings.defers),
    ),
    _entry(
        "wide_forward",
        "forward",
        _FORWARD,
        KernelPlanner(wide.forward_tilings, prelude.before(wide.add_forward), query_tilings.defers),
    ),
    _entry(
        "backward", "backward", features.BACKWARD, KernelPlanner(key_tilings.tilings, backward.add)
    ),
    _entry(
        "wide_backward",
        "backward",
        features.BACKWARD,
        KernelPlanner(wide.backward_tilings, wide.add_backward),
    ),
    _entry(
        "tangent",
        "tangent",
        features.DERIVATIVE | _TANGENTS,
        KernelPlanner(tangent.tilings, tangent.add),
    ),
    _entry("weights", "weights", features.DERIVATIVE, _WEIGHTS),
    _listed(
        "tiles_forward",
        "forward",
        features.FORWARD | features.HALF | {"query_starts"},
        KernelPlanner(tiles.forward_tilings, forward.add),
    ),
    _listed(
        "tokens_forward",
        "forward",
        features.FORWARD - features.EIGHT_BITS | features.HALF | {"query_starts", "keeps_weights"},
        KernelPlanner(tokens.forward_tilings, tokens.add_forward),
    ),
    _listed(
        "tiles_backward",
        "backward",
        features.BACKWARD - _LENGTHS | features.HALF,
        KernelPlanner(tiles.backward_tilings, backward.add),
    ),
    _listed("tiles_weights", "weights", features.DERIVATIVE - _LENGTHS | features.HALF, _WEIGHTS),
    _listed(
        "tokens_backward",
        "backward",
        features.BACKWARD - {"deterministic"} | {"bfloat16"},
        KernelPlanner(tokens.backward_tilings, tokens.add_backward, has_latent_gradient=True),
    ),
)
