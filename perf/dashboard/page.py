"""Renders the templates into the page.

Jinja and Plotly are imported only when a page is written, because benchmarking needs neither.
"""

import base64
import gzip
from collections.abc import Sequence
from pathlib import Path

from tkernels.core.keys import describe
from tkernels.core.measuring.noise import LEAST_SHARE, LEAST_US
from tkernels.perf import units
from tkernels.perf.dashboard import charts, figures, tuning_charts
from tkernels.perf.dashboard.ratio_axis import RatioAxis
from tkernels.perf.dashboard.variants import label_of, peers_in, variants_in
from tkernels.perf.dashboard.views import views_of
from tkernels.perf.history.clocks import time_of
from tkernels.perf.history.commits import date_of
from tkernels.perf.history.runs import rows_in
from tkernels.perf.results import Results, Row
from tkernels.perf.tables import kernels


def write_dashboard(
    runs: Sequence[Results], path: Path, *, tables: Sequence[Results] = (), folders: Sequence[Path] = ()
) -> None:
    """Write a page that shows each device's newest runs, their history, and its tuning.

    `tables` hold the studies of tuning tables, and `folders` are where git may know the runs' commits.
    """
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
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals.update(
        charts=charts,
        figures=figures,
        tuning=kernels,
        tuning_charts=tuning_charts,
        LEAST_US=LEAST_US,
        RatioAxis=RatioAxis,
        LEAST_SHARE=LEAST_SHARE,
        counted=units.counted,
        peers_in=peers_in,
        rows_in=rows_in,
        time_of=time_of,
        variants_in=variants_in,
    )
    environment.filters.update(
        best_peer=figures.best_peer,
        cost_us=Row.cost_us,
        date=_format_date,
        describe=describe,
        duration=_format_duration,
        factor=_format_factor,
        label=label_of,
        packed=_packed,
        significant=units.significant,
        size=units.size,
    )

    page = environment.get_template("page.html").render(views=views_of(runs, tables, folders), plotly=get_plotlyjs())
    path.parent.mkdir(parents=True, exist_ok=True)
    # A string from a JSON file can hold half of a surrogate pair, which UTF-8 cannot encode.
    path.write_bytes(page.encode(errors="replace"))


def _packed(html: str) -> str:
    """Compress a part of the page for `templates/packed.js`."""
    return base64.b64encode(gzip.compress(html.encode(errors="replace"), mtime=0)).decode()


def _format_date(results: Results) -> str:
    return date_of(results).strftime("%Y-%m-%d %H:%M %Z")


def _format_duration(us: float) -> str:
    return units.duration(us).replace("us", "µs").replace(" ", "\N{NO-BREAK SPACE}")


def _format_factor(ratio: float) -> str:
    return units.factor(ratio).replace("x", "\N{MULTIPLICATION SIGN}")
