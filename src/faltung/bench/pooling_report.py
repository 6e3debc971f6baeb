"""The pooling race as a report, in which each case is a model of its own."""

from collections.abc import Callable, Iterable, Sequence

from faltung.bench import pooling
from faltung.bench.contest import Contest
from faltung.bench.results import Journal, Measurement, Report, Row, is_settled, make_report
from faltung.bench.schedule import explain_failure

Track = Callable[[Sequence[pooling.Case]], Iterable[pooling.Case]]


def _measure(case: pooling.Case, contest: Contest) -> Measurement:
    try:
        raced, interval = pooling.sample_case(
            case, contest.dtype, contest.layout == "channels-last", contest.device.to_torch()
        )
    except Exception as error:
        return {"failure": explain_failure(error)}
    measurement: Measurement = {
        "us": round(raced.faltung_us, 2),
        "winner": "gather",
        "rivals": {"PyTorch": round(raced.torch_us, 2)},
        "intervals": {"PyTorch": interval},
    }
    if not raced.ok:
        measurement["wrong"] = "the gradient differs from float64 by more than rounding"
    return measurement


def pooling_report(contest: Contest, journal: Journal, track: Track = iter) -> Report:
    rows: list[Row] = []
    for case in track(pooling.cases_for(contest.device.to_torch())):
        key = f"{contest.fingerprint()} pooling {case.name}"
        if not is_settled(journal.records.get(key)):
            journal.add(key, _measure(case, contest))
        row = {"model": case.name, "name": "pool", "count": 1, "shape": case.name, "layer_pass": "gradient"}
        rows.append(row | journal.records[key])
    notices = [] if contest.device.is_gpu else ["Running on the CPU, with small tensors."]
    return make_report(contest.setup() | {"contest": "pooling gradients"}, notices, rows)
