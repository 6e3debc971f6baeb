"""Draw the manual's charts from the result files, or print them as Markdown tables with --tables."""

import argparse
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import common

from faltung.bench import results
from faltung.bench.units import duration, times

MAIN = ("bf16-channels-last", "bf16-channels-first", "tf32-channels-first")
NETWORK_SIDES = {"faltung": "enable()", "channels_last": "enable(channels_last=True)"}
WIN, LOSS, INK, RULE = "#1f6fc5", "#c8500f", "#1c2128", "#e2e6ea"


def _title(report: results.Report) -> str:
    return f"{report['setup']['dtype']}, {report['setup']['layout']}"


def _main_reports(folder: Path) -> list[results.Report]:
    reports = (common.load(folder / f"{name}.json") for name in MAIN)
    return [report for report in reports if report and report["summaries"]]


def _ratios(report: results.Report) -> dict[str, tuple[float, bool]]:
    """Each model's ratio and the geometric mean, and whether passes are missing from it."""
    summary = report["summaries"]["PyTorch"]
    ratios = {model: (total["ratio"], total["left_out"] > 0) for model, total in summary["models"].items()}
    whole = ratios.keys() == results.by_model(report["rows"]).keys() and not any(
        r[1] for r in ratios.values()
    )
    return ratios | {"geometric mean": (summary["geometric_mean"] or math.nan, not whole)}


def _names(columns: list[dict[str, tuple[float, bool]]]) -> list[str]:
    """The best first, by the first column that has the model."""
    known = {name: ratio for column in reversed(columns) for name, (ratio, _) in column.items()}
    return sorted(known, key=lambda name: (name == "geometric mean", -known[name]))


def _marked(ratio: float, partial: bool) -> str:
    return times(ratio) + " (part)" * partial


def draw(reports: list[results.Report], path: Path) -> None:
    heading = f"Speed of each model's convolutions beside PyTorch\n{reports[0]['setup']['device']}"
    _draw_bars({_title(report): _ratios(report) for report in reports}, heading, path)


def _network_columns(
    report: dict[str, Any], titles: dict[str, str], networks: int
) -> dict[str, dict[str, tuple[float, bool]]]:
    columns = {}
    for side, title in titles.items():
        rows = [row for row in report.get("networks", ()) if f"{side}_ratio" in row]
        if rows:
            mean = report["geometric_mean"][side], len(rows) < networks
            columns[title] = {row["network"]: (row[f"{side}_ratio"], False) for row in rows}
            columns[title]["geometric mean"] = mean
    return columns


def draw_networks(eager: dict[str, Any], compiled: dict[str, Any], path: Path) -> None:
    """`compiled` may be empty."""
    networks = len({row["network"] for report in (eager, compiled) for row in report.get("networks", ())})
    columns, device = _network_columns(eager, NETWORK_SIDES, networks), eager["machine"]["device"]
    if compiled:
        other = compiled["machine"]["device"]
        title = "both sides compiled" + f",\non {other}" * (other != device)
        columns |= _network_columns(compiled, {"faltung": title}, networks)
    _draw_bars(columns, f"Speed of whole {'' if compiled else 'eager '}steps beside PyTorch\n{device}", path)


def _draw_bars(titled: dict[str, dict[str, tuple[float, bool]]], heading: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    columns = list(titled.values())
    names = _names(columns)
    values = [ratio for column in columns for ratio, _ in column.values()]
    low, high = min(0.7, *values) / 1.15, max(2, *values) * 2.8
    figure = Figure(figsize=(1.6 + 2.7 * len(columns), 1.1 + 0.28 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    for panel, (title, column) in zip(panels, titled.items(), strict=True):
        for at, name in enumerate(names):
            if name in column:
                ratio = column[name][0]
                panel.barh(at, ratio - 1, left=1, height=0.62, color=WIN if ratio >= 1 else LOSS, zorder=2)
                style = {
                    "color": INK if ratio >= 1 else LOSS,
                    "weight": "bold" if at == len(names) - 1 else None,
                }
                panel.text(1.06 * max(ratio, 1), at, _marked(*column[name]), va="center", size=9, **style)
            else:
                panel.text(1.06, at, "not measured", va="center", size=9, color=INK)
        panel.axvline(1, color=INK, linewidth=0.8, zorder=3)
        panel.set_xscale("log", base=2)
        panel.set_xlim(low, high)
        panel.xaxis.set_major_formatter("{x:g}×")
        panel.grid(axis="x", color=RULE)
        panel.spines[:].set_visible(False)
        panel.tick_params(length=0, labelsize=9, colors=INK)
        panel.set_title(title, size=9.5, color=INK, loc="left")
    panels[0].set_yticks(range(len(names)), names, parse_math=False)
    panels[0].get_yticklabels()[-1].set_weight("bold")
    panels[0].invert_yaxis()
    figure.suptitle(f"{heading}; left of 1× is slower", size=11, color=INK)
    with matplotlib.rc_context({"svg.hashsalt": "faltung"}):  # the same file from the same results
        figure.savefig(path, metadata={"Date": None})


def _table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    body = "\n".join(
        "| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines
    )
    return f"### {title}\n\n{body}\n"


def _totals_table(name: str, report: results.Report) -> str:
    lines = [
        [
            model,
            rival,
            duration(total["rival_us"]),
            duration(total["us"]),
            duration(total["floor_us"]) if total["floor_us"] else "",
            _marked(total["ratio"], total["left_out"] > 0),
        ]
        for rival, summary in report["summaries"].items()
        for model, total in summary["models"].items()
    ]
    return _table(f"{name}: {_title(report)}", ["", "rival", "its time", "Faltung", "floor", "ratio"], lines)


def _faults_line(name: str, report: results.Report) -> list[object]:
    rows = report["rows"]
    slower = ", ".join(f"{len(each['slower'])} ({rival})" for rival, each in report["summaries"].items())
    return [
        name,
        len(rows),
        slower,
        sum(bool(row.get("wrong")) for row in rows),
        sum("us" not in row for row in rows),
    ]


def _records_table(title: str, records: list[dict[str, Any]]) -> str:
    records = [common.flat(record) for record in records]
    fields = dict.fromkeys(key for record in records for key in record)
    return _table(
        title,
        [key.replace("_", " ") for key in fields],
        ([each.get(key, "") for key in fields] for each in records),
    )


def tables(folder: Path) -> Iterator[str]:
    if reports := _main_reports(folder):
        columns = [_ratios(report) for report in reports]
        lines = (
            [name, *(_marked(*each[name]) if name in each else "not measured" for each in columns)]
            for name in _names(columns)
        )
        yield _table(
            f"Beside PyTorch on {reports[0]['setup']['device']}", ["model", *map(_title, reports)], lines
        )
    files = {path.stem: common.load(path) for path in sorted(folder.glob("*.json"))}
    races = {name: content for name, content in files.items() if "summaries" in content}
    for name, report in races.items():
        yield _totals_table(name, report)
    if races:
        headings = ["run", "passes", "slower by over 5% and 3 µs", "wrong", "not measured"]
        yield _table("Passes that lose", headings, (_faults_line(*item) for item in races.items()))
    for name in sorted(files.keys() - races.keys()):
        for section, records in files[name].items():
            if isinstance(records, list):
                yield _records_table(f"{name}: {section}", records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=common.RESULTS, help="the folder of result files")
    parser.add_argument("--chart", type=Path, default=common.RESULTS.parents[1] / "docs" / "speed.svg")
    parser.add_argument("--tables", action="store_true", help="print the tables and draw nothing")
    arguments = parser.parse_args()
    if arguments.tables:
        print("\n".join(tables(arguments.results)))
    elif reports := _main_reports(arguments.results):
        draw(reports, arguments.chart)
        if networks := common.load(arguments.results / "whole-networks.json"):
            compiled = common.load(arguments.results / "whole-networks-compiled.json")
            draw_networks(networks, compiled, arguments.chart.with_stem("networks"))
    else:
        parser.error(f"{arguments.results} has none of {', '.join(f'{name}.json' for name in MAIN)}")


if __name__ == "__main__":
    main()
