"""Rerun a seeded sample of each kernel's GPU tests under compute-sanitizer's memcheck and racecheck.

    python benchmarks/sanitize.py [--tests-per-kernel 6] [--seed 1] [--sanitizer PATH]

A plain run first notes which tests launch which kernels, and fills Triton's cache. The exit code is 1 on any
finding or failed test, or if some kernel never ran under a tool. This file is also those runs' pytest plugin.

One kind of report is counted but excused. `warp_specialize` hands each warp its role and arguments through
shared memory. racecheck reports those accesses, though in the machine code a barrier of the whole block lies
between each write and its reads. Why it misses that barrier is not known.
"""

import argparse
import ast
import functools
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import pytest

ROOT = Path(__file__).resolve().parents[1]
TESTS = (
    "tests/algorithms/test_bias_gradient.py",
    "tests/algorithms/test_clusters.py",
    "tests/algorithms/test_depthwise.py",
    "tests/algorithms/test_finish.py",
    "tests/algorithms/test_halo.py",
    "tests/algorithms/test_implicit_gemm.py",
    "tests/algorithms/test_sliding.py",
    "tests/algorithms/test_staging.py",
    "tests/algorithms/test_tf32.py",
    "tests/norms/test_norm_operators.py",
    "tests/pooling/test_pool_passes.py",
    "tests/scatters/test_scatter_values.py",
)
# A test that fills the device would take minutes under racecheck.
SMALL_TESTS = ("-m", "not host and not large", "-k", "not full_device")
SUMMARIES = {"memcheck": r"ERROR SUMMARY: (\d+) error", "racecheck": r"RACECHECK SUMMARY: (\d+) hazard"}
MOST_LAUNCHES = 40  # a test with more repeats itself, and would take minutes under racecheck

_launched: list[str] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--share", default="0/1", help="i/n: run every nth test from the ith")
    parser.addoption("--launches", help="a file for each passed test's launches")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    from faltung.launch.kernel import Launch

    first, step = map(int, config.getoption("share").split("/"))
    items[:] = items[first::step]
    call = Launch.__call__

    def note_and_call(launch: Any, *values: Any) -> None:
        function = launch._kernel.fn
        _launched.append(f"{function.__module__}.{function.__name__}")
        call(launch, *values)

    Launch.__call__ = note_and_call


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Iterator[None]:
    _launched.clear()
    yield
    with open(item.config.getoption("launches"), "a") as file:
        print(json.dumps([item.nodeid, _launched]), file=file)


class Run(NamedTuple):
    status: int
    output: str
    launches: dict[str, list[str]]  # by passed test


@functools.cache
def _trees() -> dict[Path, ast.Module]:
    return {path: ast.parse(path.read_text()) for path in sorted(ROOT.glob("src/faltung/kernels/**/*.py"))}


def kernels() -> list[str]:
    """The jitted functions that no other one uses."""
    source, trees = ROOT / "src", _trees()
    used = {node.id for tree in trees.values() for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return [
        ".".join((*path.relative_to(source).with_suffix("").parts, node.name))
        for path, tree in trees.items()
        for node in tree.body
        if isinstance(node, ast.FunctionDef)
        and node.name not in used
        and any(re.search(r"\.jit\b", ast.unparse(decorator)) for decorator in node.decorator_list)
    ]


def is_handover(race: str) -> bool:
    """Triton gives the handover's reads the kernel's first line, and its writes any line of the kernel."""
    accesses = re.findall(r"(Read|Write) access at \S+(?: in (\S+):(\d+))?", race)
    return any(kind == "Read" for kind, _, _ in accesses) and any(
        all(
            file
            and str(path).endswith(file)
            and node.lineno <= int(line) <= (node.lineno if kind == "Read" else node.end_lineno)
            for kind, file, line in accesses
        )
        for path, tree in _trees().items()
        for node in tree.body
        if isinstance(node, ast.FunctionDef) and "gl.warp_specialize(" in ast.unparse(node)
    )


def handovers(run: Run) -> int:
    return sum(map(is_handover, run.output.split("Race reported between")[1:]))


def run_tests(prefix: list[str], arguments: list[str], **variables: str) -> Run:
    environment = (
        os.environ
        | variables
        | {
            "PYTHONPATH": os.pathsep.join([str(ROOT / "benchmarks"), str(ROOT / "src"), *sys.path]),
            "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",  # so that memcheck knows where each tensor ends
            "LOCAL_WORLD_SIZE": str(os.cpu_count()),  # one compiler process each
            "OMP_NUM_THREADS": "1",
        }
    )
    with tempfile.NamedTemporaryFile("r") as notes:
        command = [sys.executable, "-m", "pytest", "-q", "-p", "sanitize", f"--launches={notes.name}"]
        done = subprocess.run(
            [*prefix, *command, *arguments],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return Run(done.returncode, done.stdout, dict(map(json.loads, notes)))


def survey(processes: int) -> list[Run]:
    shares = ([*SMALL_TESTS, f"--share={i}/{processes}", *TESTS] for i in range(processes))
    with ThreadPoolExecutor(processes) as pool:
        return list(pool.map(lambda arguments: run_tests([], arguments), shares))


def sample(launches: dict[str, list[str]], count: int, seed: int) -> list[str]:
    rng, chosen = random.Random(seed), set()
    for kernel in kernels():
        tests = [
            test for test, seen in sorted(launches.items()) if kernel in seen and len(seen) <= MOST_LAUNCHES
        ]
        chosen.update(rng.sample(tests, min(count, len(tests))))
    return sorted(chosen)


def sanitize(sanitizer: str, tool: str, tests: list[str]) -> Run:
    names = sorted({kernel.rpartition(".")[2] for kernel in kernels()})
    prefix = [sanitizer, "--tool", tool, "--print-limit", "0", "--strip-paths", "no"]
    prefix += ["--target-processes", "application-only"]
    prefix += ["--launch-timeout", "600"]  # on a busy host, importing torch outlasts the default
    prefix += ["--report-api-errors", "no"]  # libraries probe the driver with calls that may fail
    prefix += [word for name in names for word in ("--kernel-name", f"kne={name}")]
    return run_tests(prefix, tests, **({"TRITON_DISABLE_LINE_INFO": "0"} if tool == "racecheck" else {}))


def report(tool: str, runs: list[Run]) -> bool:
    """Print what one tool found, and say whether that is nothing."""
    failed = [
        run for run in runs if run.status or re.findall(SUMMARIES[tool], run.output) != [str(handovers(run))]
    ]
    ran = {kernel for run in runs for seen in run.launches.values() for kernel in seen}
    missing = [kernel for kernel in kernels() if kernel not in ran]
    for run in failed:
        print(run.output[-3000:])
    for kernel in missing:
        print(f"{tool}: {kernel} never ran")
    tests = sum(len(run.launches) for run in runs)
    print(
        f"{tool}: {tests} tests of {len(ran)} kernels passed; {len(failed)} of {len(runs)} processes failed"
    )
    if excused := sum(map(handovers, runs)):
        print(f"{tool}: {excused} reports are of warp_specialize's handover")
    return not (failed or missing)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tests-per-kernel", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=min(16, os.cpu_count() or 1))
    parser.add_argument("--sanitizer", default="compute-sanitizer", help="it comes with the CUDA toolkit")
    options = parser.parse_args(argv)
    if not shutil.which(options.sanitizer):
        parser.error(f"can't find {options.sanitizer}; put it on the PATH, or name it with --sanitizer")
    plain = survey(options.processes)
    for run in plain:
        if run.status:
            print(f"Tests fail without the sanitizer:\n{run.output[-1500:]}")
    launches = {test: seen for run in plain for test, seen in run.launches.items()}
    tests = sample(launches, options.tests_per_kernel, options.seed)
    shares = min(len(tests), max(1, options.processes // len(SUMMARIES)))
    with ThreadPoolExecutor(options.processes) as pool:
        futures = {
            tool: [pool.submit(sanitize, options.sanitizer, tool, tests[i::shares]) for i in range(shares)]
            for tool in SUMMARIES
        }
    clean = [report(tool, [future.result() for future in runs]) for tool, runs in futures.items()]
    return int(not all(clean) or any(run.status for run in plain))


if __name__ == "__main__":
    sys.exit(main())
