"""The kernels of `algorithms.halo`."""
