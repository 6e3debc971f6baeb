"""Eight processes tune the same layers into one folder, and three are killed as they write to it."""

import json
import multiprocessing
import os
import signal
from pathlib import Path

import torch

import faltung
from faltung import selection


def run_layers():
    for channels in range(1, 6):
        y = faltung.conv(torch.ones(1, channels, 8), torch.ones(2, channels, 3))
        assert (y == 3 * channels).all()


def job(fatal_write):
    write_text, writes = Path.write_text, []

    def write_or_die(path, text, encoding):
        writes.append(path)
        if len(writes) == fatal_write:
            write_text(path, text[:50])
            os.kill(os.getpid(), signal.SIGKILL)
        write_text(path, text, encoding)

    Path.write_text = write_or_die
    barrier.wait()
    if fatal_write:  # a layer of its own, so that it has something to write whatever the others have stored
        faltung.conv(torch.ones(1, 9, 8), torch.ones(2, 9, 3))
    run_layers()


context = multiprocessing.get_context("fork")
barrier = context.Barrier(8)
selection.stats(), faltung.conv  # import once, before the fork
jobs = [context.Process(target=job, args=(int(index < 3),)) for index in range(8)]
for process in jobs:
    process.start()
for process in jobs:
    process.join()
run_layers()
print(json.dumps({"exits": [process.exitcode for process in jobs], "timed": faltung.stats().timed}))
