"""Whether a device can run a binary as a launch would start it."""

from collections.abc import Sequence

from faltung.launch.arguments import TensorMap
from faltung.launch.worker import Binary
from faltung.problem import Device, Ints


def misfit(
    binary: Binary, device: Device, grid: Ints, parameters: Sequence[int | str | TensorMap]
) -> str | None:
    """Why not, if not. The parameters are those of `driver.Kernel`, without the scratch pointers."""
    if binary.shared_memory > device.shared_memory:
        return f"needs {binary.shared_memory} bytes of shared memory; the device has {device.shared_memory}"
    return None
