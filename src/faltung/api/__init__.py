"""The public convolution functions, their arguments, autograd and operators."""
