"""The back end in plain JAX: every feature on every platform, in memory linear in length."""

from jax_sdpa.xla.blocks import describe
from jax_sdpa.xla.passes import backward, forward

__all__ = ["backward", "describe", "forward"]
