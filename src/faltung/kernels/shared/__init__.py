"""What the kernels have in common, and the small kernels of `algorithms.shared`."""
