import importlib
from pathlib import Path

import pytest

from faltung.launch import limits

pytestmark = pytest.mark.host


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def test_a_sample_of_kernels_fits_other_gpus(script, capsys, monkeypatch):
    main, sample = script("other_gpus").main, ["--sample=5", "--candidates=1"]
    assert main(sample) == 0
    assert capsys.readouterr().out == "5 passes, 5 candidates, 0 refused, 0 unserved\n"
    monkeypatch.setattr(limits, "misfit", lambda *_: "is too large")
    assert main(["--sample=1", "--candidates=1"]) == 1
    assert "is too large" in capsys.readouterr().out


def test_sanitizing_fails_on_a_finding_or_a_kernel_that_never_ran(script):
    sanitize = script("sanitize")
    kernels = sanitize.kernels()
    assert {
        "faltung.kernels.sliding.wgrad.weight_gradient",
        "faltung.kernels.shared.finish_pass.copy_tiles",
    } < set(kernels)
    assert "faltung.kernels.shared.common.divide" not in kernels
    launches = {f"test_{i}": [kernel] for i, kernel in enumerate(kernels * 3)}
    chosen = {test: launches[test] for test in sanitize.sample(launches, 1, seed=0)}
    clean = sanitize.Run(0, "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", chosen)
    assert sanitize.report("racecheck", [clean])
    assert not sanitize.report("racecheck", [clean._replace(output="RACECHECK SUMMARY: 1 hazard displayed")])
    assert not sanitize.report("racecheck", [clean._replace(status=1)])
    assert not sanitize.report("racecheck", [clean._replace(launches={"test": kernels[1:]})])


def test_only_the_handover_to_specialised_warps_is_excused(script):
    from faltung.kernels.sliding import convolve

    sanitize, path = script("sanitize"), Path(convolve.__file__)
    lines = path.read_text().splitlines()
    start, inner = (
        lines.index(f"def {name}") + 1
        for name in ("convolve(", "_weight_layout(columns, depth, depth_adjacent, dtype):")
    )

    def is_clean(*accesses):
        places = [
            f"{kind} access at convolve+0x10" + f" in {path}:{line}" * bool(line) for kind, line in accesses
        ]
        output = f"Race reported between {' and '.join(places)}\nRACECHECK SUMMARY: 1 hazard displayed"
        return sanitize.report("racecheck", [sanitize.Run(0, output, {"test": sanitize.kernels()})])

    assert is_clean(("Read", start), ("Write", start), ("Write", len(lines)))
    assert not is_clean(("Read", start), ("Write", inner))
    assert not is_clean(("Read", len(lines)), ("Write", start))
    assert not is_clean(("Write", start), ("Write", start))
    assert not is_clean(("Read", None), ("Write", None))
