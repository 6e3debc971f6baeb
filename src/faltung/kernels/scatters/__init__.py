"""The kernels of `scatters`."""
