"""Prints what a user sees when PyTorch lacks each private name in turn, as one JSON object.

PyTorch itself needs most of them, so each is renamed in Faltung's table instead, in a fork of its own.
"""

import json
import logging
import multiprocessing
import sys

import torch
import torch._dynamo  # here, or forks would import it one by one
import torch.nn.functional as F

import faltung
from faltung import compat

torch.set_num_threads(1)
torch.autograd.set_multithreading_enabled(False)
x, w = torch.randn(2, 4, 6, 6, requires_grad=True), torch.randn(4, 4, 3, 3, requires_grad=True)


def step(convolve):
    y = convolve(x, w, padding=1)
    return y, *torch.autograd.grad(y.square().mean(), (x, w))


def is_right(convolve):
    pairs = zip(step(convolve), expected, strict=True)
    return all(torch.allclose(actual, wanted, atol=1e-4) for actual, wanted in pairs)


def error_of(function):
    try:
        function()
    except faltung.FaltungError as error:
        return str(error)


def without(name):
    private = compat._NAMES[name]
    compat._NAMES[name] = compat.PYTORCH[name] = private._replace(path=f"{private.path}_gone")
    if name in compat.OPTIONAL:
        del compat.PYTORCH[name]
    warnings, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("faltung").addHandler(handler)
    faltung.enable(search="heuristic")
    rights = [is_right(convolve) for convolve in (F.conv2d, faltung.conv, F.conv2d)]
    calls, limited = faltung.stats().calls, faltung.Policy(workspace_limit="1MiB", search="heuristic")
    errors = [
        error_of(lambda: faltung.enable(workspace_limit="1MiB")),
        error_of(lambda: faltung.conv(x, w, policy=limited)),
    ]
    return {"right": all(rights), "calls": calls, "warnings": warnings, "errors": errors}


expected, names = step(F.conv2d), sys.argv[1:]
with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    print(json.dumps(dict(zip(names, pool.map(without, names, chunksize=1), strict=True))))
