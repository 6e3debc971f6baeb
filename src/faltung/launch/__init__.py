"""Compile Triton kernels in the background and launch them with little host time."""
