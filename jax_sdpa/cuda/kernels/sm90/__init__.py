"""Plans and launches of the Hopper kernels."""

from jax_sdpa.cuda.kernels.sm90.backward import add_backward, backward_tilings
from jax_sdpa.cuda.kernels.sm90.forward import add_forward, forward_tilings

__all__ = ["add_backward", "add_forward", "backward_tilings", "forward_tilings"]
