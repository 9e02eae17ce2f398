"""Turns fused array operations into kernels for CUDA and OpenCL, and runs them."""
