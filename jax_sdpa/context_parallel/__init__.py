"""Runs a pass on a sequence that is split over devices.

The strategies lie beneath the primitives, so every argument and derivative comes with them.
"""

from jax_sdpa.context_parallel.ranks import Ranks
from jax_sdpa.context_parallel.strategies import run

__all__ = ["Ranks", "run"]
