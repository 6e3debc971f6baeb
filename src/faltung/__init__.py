"""Faster, memory-bounded and repeatable convolutions for PyTorch."""

__version__ = "0.1.0"
