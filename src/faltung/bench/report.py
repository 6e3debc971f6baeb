"""One self-contained HTML page from a report."""

import jinja2

from faltung.bench import plots, results, units
from faltung.bench.results import Report


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("faltung.bench", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(duration=units.duration, size=units.size, times=units.times)
    return environment.get_template("report.html").render(report=report, plots=plots, results=results)
