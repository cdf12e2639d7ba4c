import re
import shutil
from dataclasses import replace

import pytest
from helpers.made_up_results import (
    GPU,
    demo_run,
    full_run,
    library_studies,
    peer_run,
    row,
    run,
    runs_with,
    slowed,
    steady_runs,
    study,
    with_markup_everywhere,
)
from typer.testing import CliRunner

from tkernels.cli import build_app
from tkernels.perf.dashboard import write_dashboard
from tkernels.perf.measuring import program
from tkernels.perf.results import Row

pytestmark = pytest.mark.ecosystem

ROWS = "#device-1-rows tbody tr:visible"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert path, "Chromium is not on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a dashboard offline. The test fails if the page logs an error or asks for any other file."""
    context, complaints = browser.new_context(offline=True), []

    def open_page(*runs, width=1280, address="", scheme="light"):
        path = tmp_path / "page.html"
        write_dashboard(runs, path)
        page = context.new_page()
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        page.on("console", lambda message: message.type in ("error", "warning") and complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on(
            "request", lambda request: request.url.partition("#")[0] == path.as_uri() or complaints.append(request.url)
        )
        page.goto(path.as_uri() + address)
        wait_for_charts(page)
        return page

    yield open_page
    context.close()
    assert complaints == []


def wait_for_charts(page):
    for chart in page.locator(".chart:visible").all():
        chart.locator(".point").first.wait_for(state="attached")


def names(page):
    return [text.splitlines()[0].strip() for text in page.locator(f"{ROWS} th").all_inner_texts()]


def test_the_table_filters_and_sorts(opened):
    page = opened(full_run())
    assert len(names(page)) == 31
    page.get_by_label("Filter by name").fill("REINDEX case")
    assert names(page) == ["reindex case 0", "reindex case 1"]
    assert page.locator("#device-1-rows output").inner_text() == "2 of 31 rows"
    page.get_by_label("Filter by name").fill("")
    page.get_by_label("Outcome").select_option("loss")
    assert names(page) == ["index_select case 3", "cat case 2"]
    page.get_by_label("Outcome").select_option("")
    page.get_by_label("Op", exact=True).select_option("cat")
    page.get_by_label("Group").select_option("workload")
    for expected in (["cat case 2", "cat case 1", "cat case 0"], ["cat case 0", "cat case 1", "cat case 2"]):
        page.locator("#device-1-rows th", has_text="Speed").click()
        assert names(page) == [*expected, "too big"]


def test_hidden_charts_are_drawn_when_shown(opened):
    cpu = run([row("a", 10, 10)], device="CPU (Imaginary)", studies=[study("estimated")])
    page = opened(full_run(1), full_run(2), cpu)
    page.get_by_role("button", name="Wall time").click()
    page.locator("#device-1 .study:visible > summary").click()
    page.locator("#device-1 .study .point").first.wait_for(state="attached")
    wait_for_charts(page)
    assert page.locator("#device-1-wall .chart:visible").count() == 3
    assert page.locator("#device-1 details .chart:visible").count() == 1
    page.get_by_role("button", name="CPU (Imaginary)").click()
    wait_for_charts(page)
    assert page.locator("h1:visible").all_inner_texts() == ["CPU (Imaginary)"]


def test_a_phone_shows_the_headline_at_once_and_never_scrolls_sideways(opened):
    results = full_run()
    results.rows[0].name = "a_name_with_no_space_" * 8
    page = opened(results, width=375)
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    by_op = page.locator(".ops").bounding_box()
    assert by_op["y"] + by_op["height"] < 800


def test_names_stay_text_in_the_charts_too(opened):
    markup = '</script><img src=x onerror="console.error(1)"><a href="#">link</a>%{x}'
    page = opened(*[with_markup_everywhere(full_run(day), markup) for day in (1, 2)])
    page.locator(".study:visible > summary").first.click()
    page.locator(".study .point").first.wait_for(state="attached")
    assert page.locator("h1").inner_text() == markup
    assert page.locator("img, .chart a").count() == 0
    assert f"cat case 0{markup}" in page.locator(".comparison th").all_text_contents()
    assert f"cat{markup}" in page.locator("#device-1-history .narrow h3").all_text_contents()


def compared(page):
    rows = page.locator(".comparison:visible tbody tr").all_inner_texts()
    return [" ".join(text.replace("µ", "u").split()) for text in rows]


def test_a_planted_regression_is_found_from_the_first_screen(opened):
    first, second, third = steady_runs(3)
    page = opened(first, second, slowed(third, "cat case 1", 2), demo_run(4))
    page.locator(".overview:visible").get_by_role("link", name="cat case 1").click()
    (finding,) = page.locator("#device-1-history .slowdowns li").all()
    assert re.match(r"cat case 1 \(cat\) is 100% slower.*c0ffee2.*c0ffee3", finding.inner_text())
    chart = page.locator("[data-when=workload]:visible .chart")
    chart.locator(".point").first.wait_for(state="attached")
    assert 0 < chart.bounding_box()["y"] < 200
    before, same, after = chart.evaluate("chart => chart.data[0].y")
    assert 2 * before == 2 * same == after
    assert re.fullmatch(r"cat case 1 auto, device .* \+100.0% .* SLOWER", compared(page)[0])


@pytest.mark.parametrize("width", [1280, 375])
@pytest.mark.parametrize(
    ("times", "finding"),
    [
        ([100, 100, 161, 161, 161], r"b \(gather\) is 61% slower.*went.*c0ffee2.*c0ffee3"),
        ([100 * 1.025**step for step in range(10)], r"b \(gather\) is 25% slower.*drifted.*c0ffee1\).*c0ffee10"),
    ],
    ids=["step", "drift"],
)
def test_a_slowdown_stays_on_the_first_screen(opened, times, finding, width):
    page = opened(*runs_with(times), width=width)
    warning = page.locator(".overview .slowdowns")
    assert re.match(finding, warning.inner_text())
    assert warning.bounding_box()["y"] + warning.bounding_box()["height"] < 500
    assert "No regression" not in page.locator("#device-1-history").inner_text()
    assert compared(page)[0].endswith("SLOWER")


def test_noise_is_a_tie_wherever_it_shows(opened):
    page = opened(run([row(f"step {at}", 100, 104, spread=160) for at in range(4)], device="CPU"))
    assert page.locator(".tally").inner_text().split() == ["Wins", "0", "Ties", "4", "Losses", "0"]
    assert page.locator(".win").count() == 0


@pytest.mark.parametrize("other", ["CPU (B)", GPU])
def test_it_opens_on_a_benchmark_and_the_buttons_name_the_kind_of_run(opened, other):
    demo = replace(demo_run(2), device=other, is_gpu=other == GPU)
    page = opened(run([row("a", 10, 20)], device="CPU (A)"), demo)
    assert page.locator(".masthead button").all_inner_texts() == ["CPU (A), benchmark", f"{other}, demo"]
    assert page.locator("h1:visible").inner_text() == "CPU (A)"


@pytest.mark.parametrize("runs", [1, 2])
def test_a_link_to_what_the_page_lacks_says_so_and_the_links_still_work(opened, runs):
    page = opened(*runs_with([100] * runs))
    for name in ("op", "old", "workload", "section", "sort.rows"):
        page.goto(f"{page.url.partition('#')[0]}#q=b&{name}=gone")
        assert "gone" in page.get_by_role("alert").inner_text()
        page.get_by_role("link", name="All measurements").click()
        assert page.evaluate("scrollY") > 0
        assert 0 <= page.locator("#device-1-rows").bounding_box()["y"] < 800
        assert (page.get_by_role("alert").count(), "gone" in page.url, "q=b" in page.url) == (0, False, True)


def test_each_of_many_ops_has_a_chart_under_its_name(opened):
    ops = [f"op_{at}" for at in range(13)]
    page = opened(*[run([row(op, 10, 10, op) for op in ops], day=day) for day in (1, 2)])
    cards = page.locator("#device-1-history .narrow .card").all()
    assert [(card.locator("h3").inner_text(), card.locator(".point").count()) for card in cards] == [
        (op, 2) for op in ops
    ]


def test_a_studys_chosen_trial_is_marked(opened):
    found = study()
    page = opened(run(studies=[replace(found, best_config=found.trials[2].config)]))
    page.locator(".study > summary").click()
    page.locator(".study .point").first.wait_for(state="attached")
    assert "chosen" in page.locator(".study .legendtext").all_text_contents()
    assert page.locator(".study .chart").evaluate("chart => chart.data.at(-1).x") == [3]


@pytest.mark.parametrize("day", [1, 3])
def test_sampling_shows_its_figure_against_pyg_lib_and_its_route(opened, day):
    benchmark = run([row("Sampling", 100, 500, "sample_neighbors", route="cpu")], "CPU", day=2)
    page = opened(benchmark, peer_run(day, device="CPU"))
    assert re.search(r"(?s)5.00.*of 1 workload.*Against pyg-lib: 3.20", page.locator(".totals:visible").inner_text())
    bar = page.locator("#device-1-speedups .line", has_text="against pyg-lib").inner_text()
    assert re.search(r"(?s)route cpu.*3.20.*100\sµs\s+320\sµs", bar)
    assert page.locator(f"{ROWS} td:last-child").all_inner_texts() == ["cpu", "cpu"]


def test_any_two_runs_compare_as_the_command_compares_them(opened, tmp_path):
    runs = [full_run(day) for day in (1, 2, 3, 4)]
    page = opened(*runs, demo_run(5))
    for old, new in ((0, 2), (1, 3)):
        page.get_by_label("Old run").select_option(index=old)
        page.get_by_label("New run").select_option(index=new)
        runs[old].save(tmp_path / "old.json")
        runs[new].save(tmp_path / "new.json")
        output = CliRunner().invoke(build_app(), ["compare", str(tmp_path / "old.json"), str(tmp_path / "new.json")])
        printed = [" ".join(line.split()) for line in output.output.splitlines()[2:]]
        assert len(compared(page)) > 9
        assert sorted(compared(page) + page.locator(".remarks li").all_inner_texts()) == sorted(printed)
    page.get_by_label("New run").select_option(index=4)
    assert (compared(page), "cannot be compared" in page.locator(".remarks").inner_text()) == ([], True)


def view_of(page):
    return {
        "device": page.locator("nav:visible .device").inner_text(),
        "choices": page.locator("select:visible, input:visible").evaluate_all("all => all.map(each => each.value)"),
        "pressed": page.locator("[aria-pressed=true]:visible").all_inner_texts(),
        "rows": page.locator("[data-table=rows]:visible tbody tr:visible th").all_inner_texts(),
        "compared": compared(page),
    }


def test_a_link_a_reload_and_back_each_give_the_same_view(opened):
    others = [full_run(day) for day in (1, 2, 3)]
    for each in others:
        each.device = "Other GPU & co #2"
    page = opened(full_run(4), *others)
    shown = page.locator("article:visible")
    views = [view_of(page)]
    for step in (
        lambda: page.get_by_role("button", name="Other GPU").click(),
        lambda: shown.get_by_role("button", name="Wall time").click(),
        lambda: shown.get_by_label("Old run").select_option(index=0),
        lambda: shown.get_by_label("Op", exact=True).select_option("cat"),
        lambda: shown.get_by_label("Filter by name").press_sequentially("case"),
        lambda: shown.locator("[data-table=rows] th", has_text="Speed").click(),
    ):
        step()
        views.append(view_of(page))
        assert views[-1] != views[-2]
    assert [text.split("\n")[0] for text in views[-1]["rows"]] == ["cat case 2", "cat case 1", "cat case 0"]
    link = "#" + page.url.partition("#")[2]
    page.reload()
    for earlier in reversed(views):
        assert view_of(page) == earlier
        page.go_back()

    # The page has since been written again, and another device comes first.
    colleague = opened(*others, full_run(4), run([row("a", 1, 2)], "Third GPU", 9, is_gpu=True), address=link)
    assert view_of(colleague) == views[-1]
    assert colleague.locator("nav:visible .device").bounding_box()["y"] < 20
    assert 0 < colleague.locator("[data-table=rows]:visible").bounding_box()["y"] < 800


def test_a_link_to_a_device_that_the_page_lacks_says_so(opened):
    page = opened(full_run(), address="#view=Gone+GPU&section=rows")
    assert "Gone GPU" in page.get_by_role("alert").inner_text()
    assert (page.evaluate("scrollY"), view_of(page)["device"]) == (0, GPU)


def test_sweeps_are_marked_among_the_workloads(opened):
    page = opened(full_run())
    assert all(name.endswith("sweep") == (" at " in name) for name in names(page))


def test_the_banner_leads_to_each_failed_row(opened):
    results = full_run()
    results.rows.append(Row(name="host gather", op="gather", group="host", failure="no C compiler"))
    page = opened(results, address="#op=reindex")
    page.get_by_text("2 rows failed").click()
    page.get_by_role("link", name="host gather").click()
    assert 0 < page.locator("#device-1-host .failure").bounding_box()["y"] < 800
    page.get_by_role("link", name="too big").click()
    assert names(page) == ["too big"]


def test_a_phone_keeps_row_names_in_view_and_the_keyboard_reaches_a_charts_values(opened):
    page = opened(*steady_runs(3), width=375)
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    page.locator("#device-1-rows .scroll").evaluate("table => table.scrollLeft = 500")
    assert 0 < page.locator(f"{ROWS} th").first.bounding_box()["x"] < 20
    page.get_by_role("link", name="Bandwidth").press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert re.search(r"cat case 0\s+tkernels: [\d,]+ GB/s", page.locator("#device-1-bandwidth .values").inner_text())


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_line_stands_out_from_its_card(opened, scheme):
    def luminance(colour):
        channels = [int(value) / 255 for value in re.findall(r"\d+", colour)[:3]]
        return sum(weight * value**2.2 for weight, value in zip((0.2126, 0.7152, 0.0722), channels, strict=True))

    page = opened(full_run(), scheme=scheme)
    card = page.locator(".card").first.evaluate("card => getComputedStyle(card).backgroundColor")
    style = "line => [getComputedStyle(line).stroke, getComputedStyle(line.closest('.trace')).opacity]"
    lines = [line.evaluate(style) for line in page.locator("#device-1-device .scatterlayer .js-line").all()]
    assert lines
    for stroke, opacity in lines:
        darker, lighter = sorted(map(luminance, (stroke, card)))
        assert ((lighter + 0.05) / (darker + 0.05) > 3, opacity) == (True, "1")


def on_first_screen(locator):
    box = locator.bounding_box()
    return box["y"] >= 0 and box["y"] + box["height"] < 800


@pytest.mark.parametrize("width", [1280, 375])
def test_what_is_wrong_in_another_view_is_on_the_first_screen(opened, width):
    whole, partial = steady_runs(2)
    partial.rows = [replace(partial.rows[0], failure="the result differs")]
    whole.rows = [each for each in whole.rows if each.failure is None]
    page = opened(whole, partial, *runs_with([100, 200], device="CPU (B)"), width=width)
    notice = page.locator(".elsewhere:visible")
    assert on_first_screen(notice)
    assert re.search(r"(?s)partial run.*the result differs.*CPU \(B\).*b is 100% slower", notice.inner_text())
    notice.get_by_role("link", name="b", exact=True).click()
    assert page.locator("h1:visible").inner_text() == "CPU (B)"
    assert on_first_screen(page.locator("[data-when=workload]:visible .chart"))


def test_the_link_to_a_slower_sweep_lands_on_its_chart_too(opened):
    first, second = steady_runs(2)
    page = opened(first, slowed(second, "cat at 65536", 3))
    page.locator(".overview").get_by_role("link", name="cat at 65536").click()
    page.reload()
    chart = page.get_by_role("img", name="Time of cat at 65536 in each run")
    assert on_first_screen(chart)


def kernel_rows(page):
    return [text.split() for text in page.locator("[data-table=kernels] tbody tr:visible").all_inner_texts()]


def test_a_page_of_tuning_opens_on_its_kernels_with_the_wrong_ones_first(opened):
    page = opened(run(studies=library_studies(60, 5, wrong=(7, 20, 33, 46))))
    assert page.locator("section:visible").count() == 2
    assert on_first_screen(page.get_by_text("4 configs gave wrong results"))
    assert on_first_screen(page.locator("[data-table=kernels] tbody tr").nth(3))
    rows = kernel_rows(page)
    assert (len(rows), [each[2] for each in rows[:5]]) == (60, ["1", "1", "1", "1", "0"])
    assert rows[0] == ["library.ops.kernel_20", "2.23\N{MULTIPLICATION SIGN}", "1", "0", "5", "2", "7.50"]


def test_the_kernels_sort_and_filter_and_a_link_leads_to_one(opened):
    results = run(studies=library_studies(300, 10, wrong=(7, 20)))
    page = opened(results)
    page.get_by_role("link", name="2 kernels").click()
    page.locator("[data-table=kernels] th", has_text="Gain").click()
    assert [each[0] for each in kernel_rows(page)] == ["library.ops.kernel_7", "library.ops.kernel_20"]
    page.get_by_label("Filter by kernel").fill("_7")
    page.get_by_role("link", name="library.ops.kernel_7", exact=True).click()

    colleague = opened(results, address="#" + page.url.partition("#")[2])
    panel = colleague.locator(".kernel:visible")
    panel.locator(".point").first.wait_for(state="attached")
    assert len(kernel_rows(colleague)) == 1
    assert on_first_screen(panel.locator(".chart").first)
    assert "BLOCK=128 num_warps=4 gave a wrong result at 10 of 10 sizes" in panel.inner_text()
    assert "2 configs are enough" in panel.inner_text()
    traces = panel.locator(".chart").first.evaluate("chart => chart.data.map(each => [each.name, each.y[9]])")
    assert sorted(traces) == [["BLOCK=1024 num_warps=4", 5120], ["BLOCK=64 num_warps=4", 7168]]
    # That is what keeps the page quick: of 3,600 charts, only those in view exist.
    assert colleague.locator(".chart").count() == 2


def test_a_wrong_default_a_lack_of_time_and_a_second_gpu_each_say_so(opened):
    right = study()
    wrong_default = replace(right.trials[0], cost=None, failure="a wrong result: it differs")
    studies = [
        replace(right, op="wrong", trials=[wrong_default, *right.trials[1:]], default_cost=None),
        replace(right, op="late", trials=[], best_config=None, best_cost=None, default_cost=None),
        right,
        replace(right, device="Other GPU"),
    ]
    page = opened(run(studies=studies))
    wrong, late, first, second = (" ".join(each) for each in kernel_rows(page))
    assert (wrong.endswith("The default is wrong at 1 size"), late.endswith("Time ran out at 1 size")) == (True, True)
    assert (first.startswith(f"cat {GPU}"), second.startswith("cat Other GPU")) == (True, True)
    assert "The default is wrong" in page.locator(".study:visible > summary").inner_text()


def test_a_programs_page_opens_on_its_total_and_its_costliest_call(opened):
    rows = [row("rare", 900, 900, calls=1), row("frequent", 10, 40, calls=1000)]
    page = opened(run([program.total_of(rows), *rows], kind="program", program="model"))
    assert re.search(r"(?s)3.75.*1,001 calls take 10.9\sms.*40.9\sms", page.locator(".totals").inner_text())
    first = page.locator("[data-table=calls] tbody tr").first
    assert (first.inner_text().split()[:3], on_first_screen(first)) == (["frequent", "1,000", "92%"], True)
