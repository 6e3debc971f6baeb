"""Lists of convolution layers, with one reader for each format. Only tracing a model imports torch."""

from faltung.workloads.layer import Layer
from faltung.workloads.sources import load
from faltung.workloads.table import to_csv
from faltung.workloads.text import WorkloadError

__all__ = ["Layer", "WorkloadError", "load", "to_csv"]
