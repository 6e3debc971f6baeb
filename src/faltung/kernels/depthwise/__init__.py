"""The kernels of `algorithms.depthwise`."""

from faltung.aliases import former_names

__getattr__ = former_names(__name__)
