"""Benchmarks of jax_sdpa. `python -m benchmarks.run --help` is the place to start."""
