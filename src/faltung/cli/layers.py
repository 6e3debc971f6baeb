"""`faltung layers`."""

import sys

from faltung.cli.options import Json, Workloads
from faltung.cli.output import print_json
from faltung.workloads import Layer, to_csv
from faltung.workloads.layouts import Layout


def _as_json(layer: Layer) -> dict[str, object]:
    return {name: str(value) if isinstance(value, Layout) else value for name, value in vars(layer).items()}


def layers(workloads: Workloads, as_json: Json = False) -> None:
    """Print the layers of workloads as CSV."""
    found = workloads.layers()
    if as_json:
        print_json(list(map(_as_json, found)))
    else:
        sys.stdout.buffer.write(to_csv(found).encode())  # UTF-8 whatever the locale, as the reader expects
        sys.stdout.flush()
