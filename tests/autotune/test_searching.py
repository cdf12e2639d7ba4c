import math

import numpy as np
import pytest

import tkernels as tk
from tkernels.autotune import replay
from tkernels.autotune.searching import proposals

SPACE = tk.Space(lambda config: config["x"] + config["y"] <= 40, x=range(32), y=range(32), method=("a", "b"))


def bowl(config):
    return 1 + (config["x"] - 21) ** 2 + (config["y"] - 7) ** 2 + 30 * (config["method"] == "a")


def noting(calls, measure):
    return lambda config: calls.append(config) or measure(config)


def test_finds_one_optimum_in_1500_with_distinct_legal_configs():
    calls = []
    result = tk.autotune.search(SPACE, noting(calls, bowl), budget=28)
    assert (result.best, result.cost) == ({"x": 21, "y": 7, "method": "b"}, 1)
    assert len({tuple(config.values()) for config in calls}) == len(calls) == 28
    assert all(config in SPACE for config in calls)
    assert [trial.config for trial in result.trials] == calls


def shifted(by, scale=1):
    return lambda config: scale * bowl({**config, "x": config["x"] + by})


@pytest.fixture(scope="module")
def earlier():
    return [tk.autotune.search(SPACE, shifted(by, scale), budget=30, seed=9) for by, scale in ((-1, 1e-3), (2, 1e4))]


def test_earlier_studies_on_other_scales_guide_the_search_but_count_for_nothing(earlier):
    calls = []
    result = tk.autotune.search(SPACE, noting(calls, bowl), budget=8, earlier=earlier)
    assert result.cost <= 2 < tk.autotune.search(SPACE, bowl, budget=8).cost
    assert [(trial.config, trial.cost) for trial in result.trials] == [(config, bowl(config)) for config in calls]
    assert len({tuple(config.values()) for config in calls if config in SPACE}) == 8


@pytest.mark.parametrize(
    "space",
    [
        tk.Space(x=range(0, 64, 2), y=range(0, 64, 2), method=("b", "c")),
        tk.Space(y=range(32), x=range(32)),
        tk.Space(x=range(32), y=range(32), method=("a", "b"), stages=(1, 2, 3)),
    ],
    ids=["other choices", "fewer parameters", "more parameters"],
)
def test_earlier_studies_may_come_from_another_space(earlier, space):
    (trial,) = tk.autotune.search(space, lambda config: 1, budget=1, earlier=earlier).trials
    assert trial.config in space
    assert any(all(abs(trial.config[name] - each.best[name]) <= 1 for name in "xy") for each in earlier)


def test_studies_that_mislead_are_set_aside():
    wrong = tk.autotune.search(SPACE, lambda config: 1 / bowl(config), budget=30)
    assert tk.autotune.search(SPACE, bowl, budget=30, earlier=[wrong]).cost <= 2


def test_earlier_must_list_results(earlier):
    for given in (earlier[0], [earlier[0].best]):
        with pytest.raises(TypeError, match="earlier must list results of `search`"):
            tk.autotune.search(SPACE, bowl, budget=1, earlier=given)


@pytest.mark.parametrize("number", [int, float, np.int64])
def test_learns_that_aligned_sizes_are_alike(number):
    space = tk.Space(size=map(number, range(1, 400)))
    result = tk.autotune.search(space, lambda config: 1 + 1 / math.gcd(int(config["size"]), 256), budget=16)
    assert result.best == {"size": 256}


def test_the_seed_alone_decides_the_order():
    def order(seed, budget):
        return [trial.config for trial in tk.autotune.search(SPACE, bowl, budget=budget, seed=seed).trials]

    assert order(1, 13)[:12] == order(1, 12) != order(2, 12)


def test_a_space_within_the_budget_is_enumerated_without_a_model(monkeypatch):
    monkeypatch.delattr(proposals.FreshModel, "promise")
    calls = []
    result = tk.autotune.search(tk.Space(n=range(30)), noting(calls, lambda config: abs(config["n"] - 9)), budget=99)
    assert sorted(config["n"] for config in calls) == list(range(30))
    assert result.best == {"n": 9}


def test_given_configs_go_first_unless_illegal():
    first = [{"x": 31, "y": 31, "method": "a"}, {"x": 1, "y": 2, "method": "a"}, {"method": "b", "x": 3, "y": 4}]
    assert [trial.config for trial in tk.autotune.search(SPACE, bowl, budget=2, first=first).trials] == first[1:]


def test_a_config_that_raises_or_gives_no_number_fails_and_counts():
    def measure(config):
        return {0: math.nan, 1: -math.inf, 2: None}.get(config["n"] % 5, 100 / (config["n"] % 5 - 3) - config["n"])

    result = tk.autotune.search(tk.Space(n=range(200)), measure, budget=14)
    assert len(result.trials) == 14
    assert all((trial.failure is None) == (trial.config["n"] % 5 == 4) for trial in result.trials)
    assert result.best["n"] % 5 == 4


def test_costs_may_be_zero_or_negative_and_choices_anything_hashable():
    space = tk.Space(tile=[(size, size) for size in range(40)], fixed=[None])
    assert tk.autotune.search(space, lambda config: -config["tile"][0], budget=14).best["tile"] == (39, 39)


def test_a_grid_too_large_to_list_is_searched():
    space = tk.Space(lambda config: config["p0"] != 3, **{f"p{at}": range(10) for at in range(12)})
    trials = tk.autotune.search(space, lambda config: 1 + sum(config.values()), budget=14).trials
    assert all(trial.config in space for trial in trials)
    assert min(trial.cost for trial in trials[5:]) < min(trial.cost for trial in trials[:5])


def test_a_search_with_nothing_to_return_says_why():
    with pytest.raises(RuntimeError, match=r"all 12 configs failed.*ZeroDivisionError"):
        tk.autotune.search(SPACE, lambda config: 1 / 0, budget=12)
    with pytest.raises(ValueError, match="no legal config"):
        tk.autotune.search(tk.Space(lambda config: False, n=(1, 2)), bowl, budget=1)
    with pytest.raises(ValueError, match="budget"):
        tk.autotune.search(SPACE, bowl, budget=0)


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "must have a header"), ("a,time\n1,2\n", "must be time_ms"), ("a,time_ms\nx,2\n", "must be a number")],
)
def test_replay_names_what_is_wrong_with_a_file(text, message, tmp_path, capsys):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(SystemExit):
        replay.main([str(tmp_path / "bad.csv")])
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_replay_reports_the_best_found_over_the_optimum(tmp_path, capsys):
    (tmp_path / "tiny.csv").write_text("a,b,time_ms\n1,1,4\n1,2,\n2,1,2\n")
    landscape = replay.Landscape(tmp_path / "tiny.csv")
    assert sorted(landscape.drawn(seed=0)) == [2, 4, math.inf]
    assert landscape.searched(seed=0)[-1] == landscape.study(0).cost == 2
    assert [(trial.config["a"], trial.cost) for trial in landscape.reversed(0).trials] == [(1, 2), (1, 4), (2, None)]
    assert landscape.ratios([[4] * 20 + [3] * 20 + [2]]) == [2, 1.5, 1]
    replay.main([str(tmp_path / "tiny.csv"), "--seeds", "2"])
    assert capsys.readouterr().out.splitlines()[-1].split() == ["geometric", "mean", *["1.000"] * 6]
    replay.main([str(tmp_path / "tiny.csv")] * 2 + ["--seeds", "1", "--transfer"])
    assert capsys.readouterr().out.splitlines()[-1].split() == ["geometric", "mean", *["1.000"] * 12]
