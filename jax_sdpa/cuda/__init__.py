"""The CUDA back end: planning, compiling and launching."""
