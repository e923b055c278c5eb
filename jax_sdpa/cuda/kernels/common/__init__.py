"""Launches and parameters of what every family shares, in csrc/kernels/common."""
