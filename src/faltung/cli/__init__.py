"""The `faltung` command. Its modules import torch only inside functions, so that `--help` answers at once."""

from faltung.cli.app import main

__all__ = ["main"]
