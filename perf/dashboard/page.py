"""Filling in the templates. Jinja and Plotly are imported on use: benchmarking needs neither."""

from collections.abc import Sequence
from pathlib import Path

from tkernels.core.keys import describe
from tkernels.core.measuring import noise
from tkernels.perf import units
from tkernels.perf.dashboard import charts, figures
from tkernels.perf.dashboard.history import History
from tkernels.perf.dashboard.views import views_of
from tkernels.perf.history import clocks
from tkernels.perf.history.runs import date_of, rows_in
from tkernels.perf.results import Results


def write_dashboard(runs: Sequence[Results], path: Path) -> None:
    """Write a page that shows, for each device apart, its newest benchmark and the history of all its runs."""
    try:
        import jinja2
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        raise RuntimeError(f"the dashboard needs plotly and jinja2 ({error}); install them with pip") from error

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        charts=charts,
        figures=figures,
        History=History,
        counted=units.counted,
        noise=noise,
        clocks=clocks,
        rows_in=rows_in,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(
        best_peer=figures.best_peer,
        date=lambda results: date_of(results).strftime("%Y-%m-%d %H:%M %Z"),
        describe=describe,
        label=charts.label,
        significant=units.significant,
        size=units.size,
        duration=lambda us: units.duration(us).replace("us", "µs").replace(" ", "\N{NO-BREAK SPACE}"),
        factor=lambda ratio: units.factor(ratio).replace("x", "\N{MULTIPLICATION SIGN}"),
    )
    page = environment.get_template("page.html").render(views=views_of(runs), plotly=get_plotlyjs())
    path.parent.mkdir(parents=True, exist_ok=True)
    # JSON can hold half a surrogate pair, which UTF-8 cannot.
    path.write_bytes(page.encode(errors="replace"))
