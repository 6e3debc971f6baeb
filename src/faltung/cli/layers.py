"""`faltung layers`."""

import sys
from dataclasses import asdict

from faltung.cli.options import Json, Workloads
from faltung.cli.output import print_json
from faltung.workloads import to_csv


def layers(workloads: Workloads, as_json: Json = False) -> None:
    """Print the layers of workloads as CSV."""
    found = workloads.layers()
    if as_json:
        print_json([asdict(layer) for layer in found])
    else:
        sys.stdout.buffer.write(to_csv(found).encode())  # UTF-8 whatever the locale, as the reader expects
        sys.stdout.flush()
