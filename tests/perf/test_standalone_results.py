"""Results files of the standalone benchmarks, on the dashboard and in `tkernels compare`. The times are made up."""

import re
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from tkernels.cli import build_app
from tkernels.perf.reading import read_results
from tkernels.perf.results import Results, Row, Standalone, Timing

GPU, TIMES = "Imaginary GPU", "\N{MULTIPLICATION SIGN}"


def timings(times):
    return {name: Timing.on_host([us]) for name, us in times.items()}


def run(day, *rows, device=GPU):
    date = f"2026-01-{day:02}T00:00:00+00:00"
    return Results(device=device, is_gpu=device == GPU, versions={}, commit=None, date=date, rows=list(rows))


def standalone(benchmark, clock, name, times):
    about = Standalone(benchmark=benchmark, clock=clock, remarks=[f"A remark on {name}."])
    return Row(name=name, op=name, group="standalone", timings=timings(times), standalone=about)


def main_run(day):
    return run(day, Row(name="Video", op="cat", timings=timings({"auto": 100, "torch": 200})))


def sharded(day, us=1000):
    times = {"auto": us, "torch's embedding": 7000, "a tenth of the rows": 800}
    return run(day, standalone("sharded tables", "wall", "gather_rows", times))


def contest(day):
    return run(day, standalone("autotune contest", "device", "matmul", {"auto": 50, "triton.autotune": 49}))


@pytest.fixture
def tkernels_on(tmp_path):
    """Save the runs in a folder, and run a command on it."""

    def invoke(command, runs, *options):
        for at, results in enumerate(runs):
            results.save(tmp_path / f"{at}.json")
        return CliRunner().invoke(build_app(), [command, str(tmp_path), *options])

    return invoke


@pytest.fixture
def views_of(tkernels_on, tmp_path):
    """Build the page, and return the text of each section of each view."""
    pytest.importorskip("plotly")

    def build(*runs):
        finished = tkernels_on("report", runs, "--out", str(tmp_path / "page.html"))
        assert finished.exit_code == 0, finished.exception
        page, views = (tmp_path / "page.html").read_text(encoding="utf-8"), {}
        for name, article in re.findall(r'(?s)<article [^>]*data-view="(.*?)"(.*?)</article>', page):
            sections = re.findall(r'(?s)<section [^>]*data-section="(\w+)"[^>]*>(.*?)</section>', article)
            views[name] = {part: " ".join(re.sub("<.*?>", " ", html).split()) for part, html in sections}
        return views

    return build


@pytest.mark.parametrize("day_of_main_run", [1, 9])
def test_the_page_names_their_rivals_and_leaves_the_main_run_as_it_was(views_of, day_of_main_run):
    alone = views_of(main_run(day_of_main_run))[GPU]
    views = views_of(main_run(day_of_main_run), sharded(2), contest(3))
    assert list(views) == [GPU, f"{GPU}, sharded tables", f"{GPU}, autotune contest"]
    assert f"2.00{TIMES} Geometric mean of 1 workload" in alone["overview"]
    assert all(views[GPU][section] == alone[section] for section in alone.keys() - {"history"})

    shown = views[GPU]["standalone"]
    assert "A remark on gather_rows. wall time 1.00 ms" in shown
    assert f"embedding: 7.00 ms tkernels is 7.00{TIMES} as fast" in shown
    assert f"a tenth of the rows: 800 µs tkernels takes 1.25{TIMES} as long" in shown
    assert "device time 50.0 µs IQR 0.0% triton.autotune: 49.0 µs" in shown
    assert shown.count("within the noise") == 1


def test_alone_they_get_no_headline_and_cpu_times_stay_off_the_gpu(views_of):
    executor = run(3, standalone("executor speed", "CPU", "softmax", {"auto": 5}), device="CPU")
    views = views_of(sharded(1), sharded(2, us=2000), executor)
    assert list(views[GPU]) == ["overview", "standalone", "history"]
    assert "Geometric mean" not in views[GPU]["overview"]
    assert "100% slower in wall time" in views[GPU]["overview"]
    assert "softmax" not in str(views[GPU])
    assert "This run had no GPU" in views["CPU"]["overview"]


def test_compare_judges_each_benchmark_by_its_own_runs_and_clock(tkernels_on):
    runs = [sharded(1), contest(2), main_run(3), sharded(4, us=2000), contest(5), main_run(6)]
    finished = tkernels_on("compare", runs)
    assert finished.exit_code == 1
    assert finished.output.count("No regression") == 2
    assert re.search(r"gather_rows +auto, wall .* SLOWER", finished.output)


def test_relative_judges_them_against_their_first_rival(tkernels_on):
    assert tkernels_on("compare", [sharded(1), sharded(2, us=2000)], "--relative").exit_code == 1


@pytest.mark.parametrize(
    "rows",
    [
        [replace(sharded(1).rows[0], group="workload")],
        [replace(sharded(1).rows[0], standalone=None)],
        sharded(1).rows + main_run(1).rows,
        sharded(1).rows + contest(1).rows,
    ],
)
def test_a_file_that_mixes_benchmarks_is_refused(tkernels_on, rows):
    assert "standalone" in str(tkernels_on("compare", [run(1, *rows)]).exception)


@pytest.mark.parametrize(("instructions", "word", "status"), [(6_000_000, "met", 0), (4_000_000, "missed", 1)])
def test_the_executors_benchmark_saves_cpu_times_and_exits_1_on_a_missed_goal(
    monkeypatch, tmp_path, capsys, instructions, word, status
):
    pytest.importorskip("triton")
    from tkernels.perf import executor_speed

    one_second = executor_speed.ExecutionTime(Timing.on_host([1e6]), instructions)
    monkeypatch.setattr(executor_speed, "time_call", lambda *args, **kwargs: one_second)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    assert executor_speed.main(tmp_path / "run.json") == status
    assert f"The goal of 5 million is {word}." in capsys.readouterr().out
    assert not read_results(tmp_path / "run.json").is_gpu
