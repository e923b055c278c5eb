"""Runs a pass on each device's batch entries and heads, whatever the kind of mesh."""

from jax_sdpa.sharding.router import Router

__all__ = ["Router"]
