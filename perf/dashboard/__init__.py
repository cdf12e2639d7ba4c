"""Writes benchmark results as one self-contained HTML page. `tkernels report` is the command.

page.py             Renders the templates. Start here.
views.py            Chooses the runs that the page shows, and their order.
figures.py          Computes the numbers: speed-ups, means and bandwidths.
history_section.py  Prepares the History section, with the verdicts of `perf/history/`.
charts.py           Builds each chart as Plotly JSON, from the traces and axes of `chart_parts.py`.
tuning_charts.py    Does the same for the Tuning section.
variants.py         Gives tkernels and each of its rivals a label and a colour.
ratio_axis.py       Positions the speed-up bars, which are plain HTML.
templates/          Holds `page.html`, a template for each section, the stylesheet and the scripts.
"""

from tkernels.perf.dashboard.page import write_dashboard

__all__ = ["write_dashboard"]
