"""Runs a pass on each device's batch entries, heads and tokens, whatever the kind of mesh."""

from jax_sdpa.sharding.router import Router

__all__ = ["Router"]
