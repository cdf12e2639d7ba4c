import math
import statistics

import numpy as np
import pytest

import tkernels as tk
from tkernels.autotune import replay
from tkernels.autotune.searching import proposals
from tkernels.core.space import config_at, listed_space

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
    unguided = [tk.autotune.search(SPACE, bowl, budget=8, seed=seed).cost for seed in range(5)]
    assert result.cost <= 2 < statistics.median(unguided)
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


SIZES = (16, 32, 64, 128, 256, 512, 1024)
TILES = tk.Space(M=SIZES, N=SIZES, K=SIZES, stages=range(1, 6), warps=(2, 4, 8))
GIVEN = {"M": 128, "N": 256, "K": 32, "stages": 2, "warps": 8}
MIDDLE = {"M": 128, "N": 128, "K": 128, "stages": 3, "warps": 4}


def tile_time(config):
    """Larger tiles are faster, until they no longer fit."""
    if (config["M"] + config["N"]) * config["K"] * config["stages"] > 50_000:
        raise MemoryError
    return 1 + 64 / config["M"] + 64 / config["N"] + 16 / config["K"] + 1 / config["stages"]


def test_the_opening_steps_from_a_given_config_and_is_known_before_any_result():
    opening = [config_at(TILES, point) for point in proposals.Proposer(TILES, 20, 0, [GIVEN]).certain(())]
    assert [trial.config for trial in tk.autotune.search(TILES, tile_time, budget=6, first=[GIVEN]).trials] == opening
    given, *steps, middle = opening
    assert (given, middle) == (GIVEN, MIDDLE)
    changed = [name for step in steps for name in step if step[name] != GIVEN[name]]
    assert len(changed) == len(set(changed)) == len(steps) == 4


def test_with_no_given_config_the_search_opens_in_the_middle():
    assert tk.autotune.search(TILES, lambda config: 1, budget=1).best == MIDDLE


def test_a_list_with_no_single_steps_still_has_a_whole_opening():
    space = listed_space({"a": at, "b": at} for at in range(30))
    assert len(set(proposals.Proposer(space, 20, 0, [{"a": 0, "b": 0}]).certain(()))) == proposals.OPENING_TRIALS


def test_failures_teach_the_search_to_avoid_their_like(monkeypatch):
    def failures():
        results = [tk.autotune.search(TILES, tile_time, budget=25, seed=seed, first=[GIVEN]) for seed in range(6)]
        return sum(trial.cost is None for result in results for trial in result.trials[6:])

    taught = failures()
    monkeypatch.setattr(proposals, "chance_to_pass", lambda *_: 1)
    assert taught < 0.8 * failures()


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


def test_replay_starts_from_a_given_config_and_can_leave_failures_out_of_the_count(tmp_path):
    (tmp_path / "line.csv").write_text("a,time_ms\n" + "".join(f"{at},{at + 1}\n" for at in range(100)))
    assert replay.Landscape(tmp_path / "line.csv", first=[77]).searched(seed=0)[0] == 78
    with pytest.raises(ValueError, match="no row for the first config"):
        replay.Landscape(tmp_path / "line.csv", first=[100])
    assert replay._without_free_failures([5, math.inf, 4, 3], budget=2) == [5, 4]
    assert replay._without_free_failures([5, *[math.inf] * 5, 4], budget=2) == [5]


def test_replay_reports_the_best_found_over_the_optimum(tmp_path, capsys):
    (tmp_path / "tiny.csv").write_text("a,b,time_ms\n1,1,4\n1,2,\n2,1,2\n")
    landscape = replay.Landscape(tmp_path / "tiny.csv")
    assert sorted(landscape.drawn(seed=0)) == [2, 4, math.inf]
    assert landscape.searched(seed=0)[-1] == landscape.study(0).cost == 2
    assert [(trial.config["a"], trial.cost) for trial in landscape.reversed(0).trials] == [(1, 2), (1, 4), (2, None)]
    assert landscape.ratios([[4] * 20 + [3] * 20 + [2]]) == [2, 1.5, 1]
    replay.main([str(tmp_path / "tiny.csv"), "--seeds", "2"])
    assert capsys.readouterr().out.splitlines()[-1].split() == ["geometric", "mean", *["1.000"] * 7]
    replay.main([str(tmp_path / "tiny.csv")] * 2 + ["--seeds", "1", "--transfer"])
    assert capsys.readouterr().out.splitlines()[-1].split() == ["geometric", "mean", *["1.000"] * 12]
