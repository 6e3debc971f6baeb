"""Compile a runner's kernels for a GPU that isn't there."""

import contextlib
from unittest import mock

from faltung.launch.kernel import Launch


@contextlib.contextmanager
def recorded_launches():
    """Collects each `Launch` made inside. `launch.binary()` raises unless it compiles and fits its device."""
    launches, original = [], Launch.__init__

    def record(self, *args, **kwargs):
        original(self, *args, **kwargs)
        launches.append(self)

    with mock.patch.object(Launch, "__init__", record):
        yield launches
