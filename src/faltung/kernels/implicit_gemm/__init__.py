"""The kernels of `algorithms.implicit_gemm`."""

from faltung.aliases import former_names

__getattr__ = former_names(__name__)
