"""What outlives a process: the folder of records, and plan files."""

from faltung.aliases import former_names

__getattr__ = former_names(__name__)
