"""The passes as JAX primitives, with their batching, derivative and lowering rules."""
