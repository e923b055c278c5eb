"""Compiles, caches and launches a Program. It knows nothing of attention."""
