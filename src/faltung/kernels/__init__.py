"""Triton kernels and nothing else. They import no torch, so compiler processes start quickly."""
