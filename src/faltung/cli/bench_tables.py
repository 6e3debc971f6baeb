"""A benchmark's report in the terminal."""

from rich.text import Text

from faltung.bench import results
from faltung.bench.results import Report, Row, Summary, Total
from faltung.bench.units import duration, span, times
from faltung.cli.output import console, plain, say, table

WIDE = 150  # a terminal with room for the layers' shapes
MOST_LISTED = 20


def _ratio(ratio: float, is_loss: bool, is_noise: bool) -> Text:
    if is_noise:
        return plain(f"~{times(ratio)}", "dim")
    return plain(times(ratio), "red" if is_loss else "green" if ratio >= 1.05 else "")


def _cells(row: Row, rivals: list[str]) -> list[object]:
    if "us" not in row:
        return [plain("not run", "yellow")]
    rival = rivals[0]
    ratio = _ratio(
        row["rivals"][rival] / row["us"], results.is_slower(row, rival), results.is_noise(row, rival)
    )
    return [
        row["winner"],
        *(duration(row["rivals"][name]) if name in row["rivals"] else "" for name in rivals),
        duration(row["us"]),
        plain("WRONG", "bold red") if "wrong" in row else ratio,
        duration(row["floor_us"]) if results.has_floor(row) else "",
    ]


def _print_layers(model: str, rows: list[Row], rivals: list[str]) -> None:
    out = console()
    labels = ["layer", "shape"] if out.width >= WIDE else ["layer"]
    lines = []
    for layer in results.by_layer(rows):
        first = layer[0]
        cells = [first["name"] + f" ×{first['count']}" * (first["count"] > 1), first["shape"]][: len(labels)]
        for row in layer:
            lines.append(
                [*(cell * (row is first) for cell in cells), row["layer_pass"], *_cells(row, rivals)]
            )
    numbers = [*rivals, "Faltung", "ratio", "floor"]
    say(f"\n{model}", "bold")
    out.print(table([*labels, "pass", "winner", *numbers], lines, numbers))


def _noise(total: Total | Summary) -> str:
    if "interval" not in total:
        return ""
    return span(total["interval"]) + ": within the noise" * total["within_noise"]


def _print_totals(rival: str, summary: Summary, rows: list[Row]) -> None:
    lines = [
        [
            model + " (incomplete)" * (total["left_out"] > 0),
            duration(total["rival_us"]),
            duration(total["us"]),
            _ratio(
                total["ratio"], total["ratio"] < 1 - results.SLOWER_FRACTION, total.get("within_noise", False)
            ),
            duration(total["floor_us"])
            if results.is_below(total["floor_us"], total["us"], total["rival_us"])
            else "",
            _noise(total),
        ]
        for model, total in summary["models"].items()
    ]
    if len(lines) > 1 and (mean := summary["geometric_mean"]):
        lines.append(
            [
                plain("geometric mean", "bold"),
                "",
                "",
                _ratio(mean, mean < 1, summary.get("within_noise", False)),
                "",
                _noise(summary),
            ]
        )
    numbers = [rival, "Faltung", "ratio", "floor"]
    say(f"\nTotals beside {rival}, with each layer counted as often as it occurs", "bold")
    console().print(table(["model", *numbers, "the scatter allows"], lines, numbers))
    timed = results.timed(rows, rival)
    slower = [row for row in timed if results.is_slower(row, rival)]
    slower.sort(key=lambda row: row["count"] * (row["rivals"][rival] - row["us"]))
    if noisy := sum(results.is_noise(row, rival) for row in timed):
        say(f"\nWithin the noise, and marked ~: {noisy} of {len(timed)} passes")
    among = results.noise_among_slower(rows, rival)
    say(f"\nSlower than {rival} by more than 5% and 3 µs: {len(slower)} of {len(timed)} passes{among}")
    slower = [row for row in slower if not results.is_noise(row, rival)]
    for row in slower[:MOST_LISTED]:
        say(f"  {results.label(row)}: {duration(row['us'])} against {duration(row['rivals'][rival])}")
    if len(slower) > MOST_LISTED:
        say(f"  and {len(slower) - MOST_LISTED} that cost less")


def print_report(report: Report) -> None:
    setup, rows = report["setup"], report["rows"]
    say(f"{setup['device']}: {setup['contest']}, {setup['dtype']}, {setup['layout']}", "bold")
    if ceilings := setup.get("ceilings"):
        say(f"Ceilings: {ceilings['flops'] / 1e9:,.0f} GFLOP/s, {ceilings['bandwidth'] / 1e9:,.0f} GB/s")
        for model, model_rows in results.by_model(rows).items():
            _print_layers(model, model_rows, list(report["summaries"]))
    for rival, summary in report["summaries"].items():
        _print_totals(rival, summary, rows)
    for row in rows:
        if "failure" in row:
            say(f"Not run: {results.label(row)}: {row['failure']}", "yellow")
        if "wrong" in row:
            say(f"WRONG: {results.label(row)}, by {row['winner']}: {row['wrong']}", "bold red")
    for doubt in results.doubts(rows):
        say(doubt, "yellow")
    checked = [row for row in rows if "us" in row]
    say(f"Checked {len(checked)} results: {sum('wrong' in row for row in checked)} wrong.")
