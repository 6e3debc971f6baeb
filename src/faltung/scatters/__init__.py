"""Repeatable kernels for operators in which PyTorch's GPU threads race to add or store into one place."""
