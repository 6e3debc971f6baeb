"""Compile a runner's kernels for a GPU that isn't there."""

import contextlib
from unittest import mock

from faltung.launch.kernel import Launch


@contextlib.contextmanager
def recorded_launches():
    """Collects each `Launch` made inside. `launch.binary()` raises unless it compiles and fits its device."""
    launches, original = [], Launch.start_compiling

    def record(self):
        original(self)
        if self not in launches:
            launches.append(self)

    with mock.patch.object(Launch, "start_compiling", record):
        yield launches
