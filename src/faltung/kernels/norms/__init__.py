"""The kernels of `norms`. A pass reduces parts of the tensor, merges the parts, and maps every element."""
