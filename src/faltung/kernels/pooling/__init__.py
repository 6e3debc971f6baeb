"""The kernels of `pooling`."""
