"""One self-contained HTML page from a report."""

import jinja2

from faltung.bench import plots, results, units
from faltung.bench.results import Report


def template(name: str) -> jinja2.Template:
    """By its path in the package."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("faltung", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(duration=units.duration, size=units.size, times=units.times, span=units.span)
    return environment.get_template(name)


def render(report: Report) -> str:
    return template("bench/report.html").render(
        report=report, setup=report["setup"], plots=plots, results=results
    )
