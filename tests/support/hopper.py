"""A Hopper GPU for tests: the real one, or without a GPU, `support.gluon_model`."""

import contextlib
from dataclasses import replace

from faltung.devices import describe
from support.problems import DEVICE, GPUS

HOPPER = describe("cuda") if DEVICE == "cuda" else replace(GPUS["sm_90"], type="cpu", index=None)
# With few multiprocessors a program takes several boxes and laps its ring, even in a small problem.
SMALL = replace(HOPPER, multiprocessors=2)


@contextlib.contextmanager
def running(*host_modules):
    """Inside, these modules' Gluon kernels can be launched."""
    with contextlib.ExitStack() as stack:
        if DEVICE != "cuda":
            from support.gluon_model import modelled

            for module in host_modules:
                stack.enter_context(modelled(module))
        yield
