import json
import re
import sys
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from helpers.made_up_results import (
    BOUND,
    GPU,
    demo_run,
    full_run,
    peer_run,
    row,
    run,
    runs_with,
    slowed,
    steady_runs,
    study,
    timing,
    with_markup_everywhere,
)
from helpers.pages import unpacked_html
from typer.testing import CliRunner

from tkernels.cli import build_app
from tkernels.perf import units
from tkernels.perf.dashboard import figures, history_section, write_dashboard
from tkernels.perf.dashboard.ratio_axis import RatioAxis
from tkernels.perf.dashboard.views import views_of
from tkernels.perf.history.comparison import compare_runs
from tkernels.perf.results import Row
from tkernels.perf.workloads.catalogue import WORKLOADS

pytest.importorskip("plotly")

TIMES = "\N{MULTIPLICATION SIGN}"


class Page(HTMLParser):
    """For each device, each section's text and charts."""

    def __init__(self, path):
        super().__init__()
        self.texts, self.charts, self.tags, self.section, self.script = [], [], [], None, None
        self.feed(unpacked_html(path))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append((tag, attributes))
        self.script = attributes.get("type", "code") if tag == "script" else None
        self.script = "reports" if attributes.get("class") == "reports" else self.script
        if tag == "article":
            self.texts.append({})
            self.charts.append({})
        if tag == "section":
            self.section = attributes["data-section"]
            self.texts[-1][self.section], self.charts[-1][self.section] = "", []

    def handle_endtag(self, tag):
        self.script = None
        self.section = None if tag == "section" else self.section

    def handle_data(self, data):
        if self.script == "application/json":
            self.charts[-1][self.section].append(json.loads(data))
        elif self.section and not self.script:
            self.texts[-1][self.section] = " ".join([self.texts[-1][self.section], *data.split()])


@pytest.fixture
def page_of(tmp_path):
    def render(*runs):
        write_dashboard(runs, tmp_path / "page.html")
        return Page(tmp_path / "page.html")

    return render


def test_the_headline_counts_only_workloads_that_passed(page_of):
    rows = [
        row("fast", 10, 80),
        row("slow", 20, 10),
        row("even", 100, 102, op="gather"),
        row("swept", 1, 1000, group="sweep"),
        row("host", 1, 1000, group="host"),
        row("wrong", 1, 1000, failure="the result differs"),
    ]
    text = page_of(run(rows)).texts[0]
    assert f"1.60{TIMES} Geometric mean of 3 workloads" in text["overview"]  # The cube root of 8 * 0.5 * 1.02.
    assert "Wins 1 Ties 1 Losses 1" in text["overview"]
    assert f"cat 2.00{TIMES} 1 win, 0 ties, 1 loss" in text["overview"]
    assert "1 row failed" in text["overview"]
    assert "Failed: the result differs" in text["speedups"]
    assert f"1,000{TIMES}" not in text["speedups"]


def test_a_loss_in_wall_time_alone_is_on_the_first_screen(page_of):
    small = Row(name="small", op="cat", timings={"auto": timing(2, wall=40), "torch": timing(4, wall=10)})
    assert f"0.25{TIMES} 0 wins, 0 ties, 1 loss" in page_of(run([small])).texts[0]["overview"]


@pytest.mark.parametrize("device", [GPU, "CPU"])
@pytest.mark.parametrize(
    ("ours", "theirs", "spread"),
    [(100, 104, 0), (100, 104, 80), (100, 150, 1), (150, 100, 1), (150, 100, 30), (2, 3, 0)],
)
def test_wins_and_losses_follow_the_rule_of_regressions(device, ours, theirs, spread):
    old, new = (run([row("a", us, theirs, spread=spread)], device) for us in (theirs, ours))
    expected = {"faster": "win", "same": "tie", "slower": "loss"}[compare_runs(old, new)[0].verdict]
    score = figures.score(new.rows, figures.speedup_clock(new))
    assert (score.verdicts, score.mean.verdict) == ({expected: 1}, expected)


def test_a_call_that_waits_is_marked_and_judged_as_wall_time(page_of):
    waiting = row("a", 100, 105)
    waiting.timings["auto"] = replace(timing(100), head_started_us=20)
    text = page_of(run([waiting])).texts[0]
    assert "in wall time for 1 that wait for the GPU Wins 0 Ties 1" in text["overview"]
    assert "a waits: wall time" in text["speedups"]


def test_a_newer_kind_of_run_has_its_own_slowdowns(page_of):
    quick = [replace(each, kind="quick run") for each in runs_with([1, 100, 200, 200])[1:]]
    benchmark, lesser = page_of(*runs_with([100]), *quick).texts
    assert f"In {GPU}, quick run : b is 100% slower" in benchmark["overview"]
    assert "b ( gather ) is 100% slower" in lesser["overview"]


def test_a_peer_run_alone_shows_its_figures(page_of):
    (text,) = page_of(peer_run(1, device="CPU")).texts
    assert f"Against pyg-lib: 3.20{TIMES} 1 win" in text["overview"]


def test_a_loss_is_as_long_a_bar_as_the_same_win():
    axis = RatioAxis([0.25, 16])
    assert axis.percent(1) - axis.percent(0.25) == pytest.approx(axis.percent(4) - axis.percent(1), abs=0.02)
    assert (axis.percent(0.25), axis.percent(16)) == (0, 100)


def test_devices_are_never_blended_and_the_gpu_comes_first(page_of):
    cpu = run([row("a", 10, 5)], device="CPU (Imaginary)", day=9)
    old, new = run([row("a", 10, 20)], day=1), run([row("a", 10, 40)], day=2)
    page = page_of(new, cpu, old, new)
    assert [len(page.texts), page.texts[0]["overview"].split(" Measured")[0].strip()] == [2, GPU]
    assert f"4.00{TIMES} Geometric mean" in page.texts[0]["overview"]
    assert page.charts[0]["history"][-1]["data"][0]["y"] == pytest.approx([2, 4])
    assert "no GPU" not in page.texts[0]["overview"]
    assert "This run had no GPU" in page.texts[1]["overview"]
    assert f"0.50{TIMES} Geometric mean" in page.texts[1]["overview"]
    assert "history" not in page.texts[1]


def test_history_ignores_workloads_that_were_added_or_resized(page_of):
    old = run([row("a", 10, 20), row("b", 10, 10, scale=0.5)])
    new = run([row("a", 10, 20), row("b", 90, 90), row("c", 10, 500)], day=2)
    page = page_of(old, new)
    before, after = page.charts[0]["history"][-1]["data"][0]["y"]
    assert before == after
    assert "b 90.0 µs other size c 10.0 µs not run" in page.texts[0]["history"]
    assert "slower" not in page.texts[0]["overview"] + page.texts[0]["history"]


def test_history_names_the_workload_that_slowed_with_both_times_and_both_commits(page_of):
    times = {1: 100, 2: 101, 3: 202}
    runs = [run([row("a", 50, 100), row("b", us, 400)], day=day) for day, us in times.items()]
    page = page_of(*runs)
    finding = "b ( cat ) is 102% slower , at 202 µs. It went from 101 µs in run 2 (c0ffee2) to 202 µs in run 3"
    assert all(finding in page.texts[0][section] for section in ("overview", "history"))
    assert "b 202 µs +102%, slower 101 µs 100 µs" in page.texts[0]["history"]
    assert page.charts[0]["history"][1]["data"][0]["y"] == [100, 101, 202]
    recovered = page_of(*runs, run([row("b", 100, 400)], day=4))
    assert "slower" not in recovered.texts[0]["overview"]


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("unlike", ["demo", "quick run", "failed"])
def test_an_unlike_run_hides_no_slowdown_and_the_page_says_what_it_left_out(page_of, unlike, position):
    runs = steady_runs(3)
    odd, day = runs[position], position + 1
    if unlike == "demo":
        runs[position] = demo_run(day)
    elif unlike == "quick run":
        runs[position] = run([replace(each, scale=1 / 64) for each in odd.rows], day=day, kind="quick run")
    else:
        odd.rows = [Row(name=r.name, op=r.op, failure="it hung") if r.name == "cat case 0" else r for r in odd.rows]
    page = page_of(*runs[:2], slowed(runs[2], "cat case 0", 4))
    text = page.texts[0]["history"]
    assert re.findall(r"(\w+ case \d) \( \w+ \) is (\d+)% slower", text) == [("cat case 0", "300")]
    assert ("failed" if unlike == "failed" else f"other work: run {day} (c0ffee{day}, {unlike})") in text
    means = {chart["data"][0]["name"]: chart["data"][0]["y"] for chart in page.charts[0]["history"]}
    assert means["cat"][-2] / means["cat"][-1] == pytest.approx(4 ** (1 / 3))
    assert len(set(means["reindex"])) == 1


def test_a_part_of_the_benchmark_changes_no_headline_but_its_slowdowns_show(page_of):
    full, part, later = steady_runs(3)
    part.rows = [each for each in part.rows if each.op == "reindex"]

    def headline(page):
        return re.search(rf"\S+{TIMES} Geometric mean of \d+", page.texts[0]["overview"])[0]

    alone, both = page_of(full), page_of(full, part)
    assert headline(both) == headline(alone)
    assert "shown apart: a partial run" in both.texts[0]["overview"]
    assert "2 (c0ffee2, partial run)" in both.texts[0]["history"]
    assert re.search("2 partial run .* c0ffee2 2 0 \N{EN DASH} \N{EN DASH}", both.texts[0]["history"])
    assert "Geometric mean of 2 workloads" in both.texts[1]["overview"]
    runs = [full, slowed(part, "reindex case 1", 2), slowed(later, "reindex case 1", 2)]
    finding = "reindex case 1 ( reindex ) is 100% slower"
    assert all(finding in page_of(*runs[:count]).texts[0]["overview"] for count in (2, 3))


def test_the_page_opens_on_the_benchmark_and_a_newer_demo_has_a_view_of_its_own():
    views = views_of([demo_run(2), full_run(1)])
    assert [(view.name, view.shown.number) for view in views] == [(GPU, 1), (f"{GPU}, demo", 2)]
    assert [(view.name, view.shown.number) for view in views_of([demo_run(1), demo_run(2)])] == [(GPU, 2)]


def test_a_table_has_a_view_only_for_what_no_study_tells():
    estimated = study("estimated")
    on_cpu = run(device="CPU", studies=[estimated])

    def studies_by_view(entry):
        views = views_of([on_cpu], tables=[run(device="sm_90", day=2, studies=[entry])])
        return {view.name: view.results.studies for view in views}

    assert studies_by_view(replace(estimated, trials=[])) == {"CPU": [estimated]}
    retuned = replace(estimated, trials=[], best_config=estimated.default_config)
    assert studies_by_view(retuned) == {"CPU": [estimated], "sm_90": [retuned]}


def test_a_benchmark_that_retires_a_workload_is_still_the_benchmark():
    old, new = (run([row(str(at), 9, 9) for at in range(count)], day=day) for day, count in ((1, 34), (2, 33)))
    assert [view.shown.number for view in views_of([old, new])] == [2]


def test_the_whole_benchmark_is_not_part_of_a_run_that_also_timed_a_users_op():
    whole = [row(workload.name, 9, 9, workload.op) for workload in WORKLOADS]
    assert [view.shown.number for view in views_of([run([*whole, row("own", 9, 9, "own")]), run(whole, day=2)])] == [2]


def test_past_the_limit_the_comparisons_grow_only_as_the_runs_do(monkeypatch):
    monkeypatch.setattr(history_section, "MAX_RUNS_IN_ALL_PAIRS", 4)
    (view,) = views_of([run([row("a", 9, 9)], day=day) for day in range(1, 21)])
    assert len(history_section.HistorySection(view.runs, view.shown).comparisons()["reports"]) == 6 + 2 * 16


def test_the_ratio_to_the_best_peer_stands_beside_that_to_torch(page_of):
    peers = {"pandas": 100, "paddle": 900, "default": 1}
    text = page_of(run([row("a", 340, 547, others=peers)])).texts[0]
    assert all(f"1.61{TIMES} 0.29{TIMES} pandas" in text[section] for section in ("speedups", "rows"))
    assert "Another library is faster on 1 workload" in text["overview"]


def test_a_peer_has_one_colour_in_every_chart(page_of):
    peers = {"reindex": {"paddle": 3, "pandas": 4, "other": 5}, "factorize": {"pandas": 4, "other": 5}}
    rows = [row(op, 1, 2, op, group="sweep", others=others) for op, others in peers.items()]
    traces = [trace for chart in page_of(run(rows)).charts[0]["sweeps"] for trace in chart["data"]]
    colours = {(trace["name"], trace["line"]["color"]) for trace in traces}
    assert len(colours) == len({name for name, _ in colours}) == len({colour for _, colour in colours}) == 5


def test_a_long_failure_keeps_its_cause_and_a_study_that_torch_won_shows_no_gain(page_of):
    error = "at 12:4:\n" + "    x = tl.load(p)\n" * 60 + "the cause"
    lost = replace(study(), winner="torch", trials=[replace(study().trials[1], failure=error)])
    text = page_of(run([Row(name="a", op="cat", failure=error)], studies=[lost])).texts[0]
    assert all("the cause" in text[section] for section in ("overview", "speedups", "tuning", "rows"))
    assert ("num_warps=4 torch won" in text["tuning"], TIMES in text["tuning"]) == (True, False)


def test_an_estimate_shows_as_a_rank_and_never_as_a_time_or_a_gain(page_of):
    page = page_of(run(studies=[study("estimated", costs=(7771.0, None, 3331.0, 5551.0))]))
    text, (chart,) = page.texts[0]["tuning"], page.charts[0]["tuning"]
    assert "Nothing here was timed" in text
    assert "BLOCK=256" in text
    assert chart["data"][1]["y"] == [3, 1, 2]
    assert not re.search(f"7,?77|3,?33|5,?55|µs| us|{TIMES}", text + json.dumps(chart, ensure_ascii=False))


def test_a_measured_study_shows_its_gain_its_trials_and_its_failures(page_of):
    page = page_of(run([row("a", 10, 40, others={"default": 15, "tuned": 10})], studies=[study()]))
    text, (chart,) = page.texts[0]["tuning"], page.charts[0]["tuning"]
    assert f"a 1.50{TIMES}" in page.texts[0]["gains"]
    assert f"BLOCK=1024 num_warps=4 2.00{TIMES}" in text
    assert "it spills" in text
    assert (chart["data"][0]["x"], chart["data"][0]["y"]) == ([1, 3, 4, 5], [400, 250, 250, 200])


def test_bandwidth_is_bytes_over_device_time_under_the_copy(page_of):
    page = page_of(run([row("a", 100, 400, bytes_moved=150 * 10**6)], copy_gb_per_s=3000.0))
    (chart,) = page.charts[0]["bandwidth"]
    assert {trace["name"]: trace["y"] for trace in chart["data"][1:]} == {"torch eager": [375], "tkernels": [1500]}
    assert chart["layout"]["shapes"][0]["y0"] == 3000
    assert "150 MB 1,500 50%" in page.texts[0]["rows"]


def test_a_bound_is_labelled_as_on_paper_and_is_never_a_time_or_a_speedup(page_of):
    bounded = row("a", 100, 400, bytes_moved=150 * 10**6, others={"default": 125}, bound=BOUND)
    on_gpu, on_cpu = page_of(*(run([bounded], device, copy_gb_per_s=3000.0) for device in (GPU, "CPU"))).texts
    assert on_gpu["bounds"].endswith("On paper, lenient Triton, default, measured a sm_90 the L1 cache 1.70 1.40 2.50")
    assert on_cpu["bounds"].endswith("On paper, strict On paper, lenient a sm_90 the L1 cache 1.70 1.40")
    assert not re.search(f"µs|{TIMES}", on_gpu["bounds"])


def test_triton_overtakes_only_where_it_stays_ahead():
    kernels = {1: 5, 2: 20, 3: 5, 4: 5}
    sweep = [row(str(size), 10, 10, bytes_moved=size, others={"default": us}) for size, us in kernels.items()]
    assert figures.overtakes_from(sweep, "device").bytes_moved == 3
    assert figures.overtakes_from(sweep[:2], "device") is None


def test_two_sweeps_of_one_op_get_a_chart_each(page_of):
    rows = [
        row(f"{series}, {size:,} seeds", 1, 2, "reindex", group="sweep", bytes_moved=size)
        for series in ("reindex", "reindex at a mild skew")
        for size in (1000, 2000)
    ]
    charts = page_of(run(rows)).charts[0]["sweeps"]
    assert [chart["data"][0]["x"] for chart in charts] == [[1000, 2000]] * 4  # In device time, then in wall time.


def test_goals_show_only_on_the_gpu_and_at_the_size_that_they_were_set_for(page_of):
    def goals(device, scale):
        page = page_of(run([row("a", 10, 20, target=3.0, scale=scale)], device=device, is_gpu=True))
        return [attributes["title"] for _, attributes in page.tags if "title" in attributes]

    assert (goals("H100", 1.0), goals("H100", 0.5), goals("T4", 1.0)) == ([f"goal: 3.00{TIMES}"], [], [])


@pytest.mark.parametrize(
    ("results", "sections"),
    [
        (run(), []),
        (run(studies=[study()]), ["tuning"]),
        (run([row("a", 9, 9)]), ["speedups", "bandwidth", "rows"]),
        (run([Row(name="a", op="cat", group="sweep", failure="it hung")]), ["rows"]),
    ],
)
def test_no_section_is_empty(page_of, results, sections):
    assert list(page_of(results).texts[0]) == ["overview", *sections]


def test_a_full_run_has_every_section_and_the_page_refers_to_no_other_file(page_of):
    page = page_of(full_run(1), full_run(2))
    assert len(page.texts[0]) == 11
    links = [attributes[name] for _, attributes in page.tags for name in ("src", "href") if name in attributes]
    assert all(link.startswith(("#", "data:")) for link in links)


def test_names_stay_text(page_of):
    markup = '"></script><img src=x><a href="x">{{ 7 * 7 }}\ud800'
    page = page_of(*[with_markup_everywhere(full_run(day), markup) for day in (1, 2)])
    assert "img" not in [tag for tag, _ in page.tags]
    assert all(markup[:-1] in text for section, text in page.texts[0].items() if section != "bandwidth")
    assert not re.search("<(?!br>)", json.dumps(page.charts))


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (units.duration(0.5), "0.500 us"),
        (units.duration(9.999), "10.0 us"),
        (units.duration(999.7), "1.00 ms"),
        (units.duration(2_345_678), "2,346 ms"),
        (units.size(12), "12 B"),
        (units.size(999_999), "1.00 MB"),
        (units.size(4e12), "4,000 GB"),
    ],
)
def test_figures_keep_three_digits(shown, expected):
    assert shown == expected


def test_the_command_writes_the_page_and_never_over_a_run(tmp_path):
    full_run().save(tmp_path / "run.json")
    saved, command = (tmp_path / "run.json").read_bytes(), ["report", str(tmp_path / "run.json"), "--out"]
    assert CliRunner().invoke(build_app(), [*command, str(tmp_path / "new" / "page.html")]).exit_code == 0
    assert GPU in Page(tmp_path / "new" / "page.html").texts[0]["overview"]
    refused = CliRunner().invoke(build_app(), [*command, str(tmp_path / "run.json")])
    assert "--out must name an .html file" in str(refused.exception)
    assert (tmp_path / "run.json").read_bytes() == saved


def test_without_plotly_the_cause_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    with pytest.raises(RuntimeError, match="needs plotly"):
        write_dashboard([run()], tmp_path / "page.html")


def test_a_later_file_of_studies_joins_the_benchmark_and_does_not_hide_it(page_of):
    benchmark = run([row("a", 10, 20)], studies=[study(costs=(900.0, 100.0)), study(op="gather")])
    text = page_of(benchmark, run(studies=[study(costs=(300.0, 100.0))], day=2)).texts[0]
    assert f"2.00{TIMES} Geometric mean" in text["overview"]
    assert re.findall(rf"([\d.]+){TIMES}", text["tuning"]) == ["3.00", "2.00"] * 2  # In the table, and for each study.
    assert "history" not in text


def test_each_workload_shows_its_own_newest_time(page_of):
    times = [("bucketize", 100), ("bucketize", 200), ("gather", 50)]
    runs = [run([row(op, us, 400, op)], day=day, kind="quick run") for day, (op, us) in enumerate(times, start=1)]
    (text,) = page_of(*runs).texts
    assert f"4.00{TIMES} Geometric mean of 2 workloads" in text["overview"]
    assert "bucketize ( bucketize ) is 100% slower" in text["overview"]
    assert "From run 2 (c0ffee2, quick run): 1 row" in text["overview"]


def test_a_slower_machine_is_one_line(page_of):
    runs = [
        run([row(str(at), 100 * speed, 200 * speed) for at in range(30)], day=day) for day, speed in ((1, 1), (2, 1.3))
    ]
    overview = page_of(*runs).texts[0]["overview"]
    assert (overview.count("slower"), "The machine was 30% slower" in overview) == (1, True)


def test_the_rule_for_a_tie_is_printed_with_its_floor(page_of):
    text = page_of(run([row("a", 6.9, 6), row("b", 69, 60)])).texts[0]
    assert "Wins 0 Ties 1 Losses 1" in text["overview"]
    assert "or 3% of the shorter, or 1 µs" in text["speedups"]
