"""The study of a kernel that is no op, with made-up times."""

import multiprocessing
import os
from dataclasses import dataclass, replace

import optuna
import pytest

from tkernels.autotune import studying
from tkernels.autotune.measuring.workers import Failure
from tkernels.autotune.storing import entries
from tkernels.autotune.storing.summary import TrialSummary
from tkernels.core import keys
from tkernels.core.space import Space, listed_space
from tkernels.core.tables import lookup

pytestmark = [pytest.mark.usefixtures("tuning_dir"), pytest.mark.filterwarnings("ignore:.*use of fork")]

CONFIGS = [{"B": 64}, {"B": 32, "where": "L2"}, {"B": 16, "where": None}, {"B": 128, "SPLIT": True}]
KEY = keys.as_key({"n": 1000, "a b/c": None, "causal": False, "scale": 0.5})


@dataclass(frozen=True)
class Kernel:
    space: Space
    name: str = "library.kernel"
    kernel_hash: str = "0"


def tune(configs=CONFIGS, measure=lambda config: config["B"], *, budget=20, key=KEY, device="GPU", **fields):
    """The kernel, its study, and the configs that this run measured."""
    kernel, measured = Kernel(listed_space(configs)), []
    task = studying.Task(
        kernel=kernel,
        key=key,
        device=device,
        space=kernel.space,
        default=configs[0],
        measure=lambda config, best: measured.append(config) or measure(config),
        **fields,
    )
    with studying.open_storage() as storage:
        summary, verdict = studying.run_study(task, storage, budget=budget)
    if verdict is not None:
        entries.store(entries.entry_of(kernel, summary, verdict))
    return kernel, summary, measured


def served(kernel, key=KEY):
    stored = lookup.entries_of(kernel.name)
    choices = [*lookup.own_choices(stored, kernel.space, key)] or lookup.nearest_choices(stored, kernel.space, key)
    return [(choice.config["B"], choice.source) for choice in choices]


def test_configs_with_differing_parameters_are_tuned_stored_and_served_best_first():
    kernel, summary, measured = tune()
    assert (summary.best_config, summary.best_cost, summary.default_cost) == (CONFIGS[2], 16, 64)
    assert sorted(measured, key=CONFIGS.index) == CONFIGS
    assert served(kernel) == [(size, "measured") for size in (16, 32, 64, 128)]
    assert served(kernel, {**KEY, "n": 64}) == [(size, "nearest") for size in (16, 32, 64, 128)]
    assert served(kernel, {**KEY, "causal": True}) == []
    assert tune()[1:] == (summary, [])


@pytest.mark.parametrize("budget", [3, 20])
@pytest.mark.parametrize("new", [{"B": 8}, {"B": 16}, {"B": 8, "NEW": 1}])
def test_after_an_edit_of_the_list_only_what_is_new_is_measured(budget, new):
    _, before, _ = tune(budget=budget)
    _, after, measured = tune([*CONFIGS, new], budget=budget)
    assert measured == [new]
    assert after.trials[:-1] == before.trials
    assert tune([*CONFIGS, new], budget=budget)[2] == []


def test_a_winner_that_is_no_longer_listed_gives_way_to_the_next():
    tune()
    assert served(Kernel(listed_space(CONFIGS[:2]))) == [(32, "measured"), (64, "measured")]
    assert tune(CONFIGS[:2])[2] == []


def exit_code_of_a_run(measure):
    process = multiprocessing.get_context("fork").Process(target=tune, args=(CONFIGS, measure))
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.parametrize("is_fault", [False, True])
@pytest.mark.parametrize(("deaths", "best"), [(1, 16), (2, 32)])
def test_a_config_is_banned_once_it_has_twice_been_running_when_a_process_died(is_fault, deaths, best):
    def measure(config):
        if config["B"] == 16 and is_fault:
            raise studying.Fatal("an illegal address")
        return os._exit(1) if config["B"] == 16 else config["B"]

    assert [exit_code_of_a_run(measure) for _ in range(deaths)] == [1] * deaths
    _, summary, measured = tune()
    assert (summary.best_config["B"], CONFIGS[2] in measured) == (best, deaths == 1)
    assert sum(trial.failure is not None for trial in summary.trials) == deaths - 1


def test_ctrl_c_while_a_trial_is_recorded_blames_no_config_however_often():
    def interrupt(*args):
        raise KeyboardInterrupt

    def measure(config):
        if config["B"] == 16:
            optuna.storages.JournalStorage.set_trial_state_values = interrupt
        return config["B"]

    assert [exit_code_of_a_run(measure) for _ in range(3)] == [1] * 3
    assert tune()[1].best_config["B"] == 16


@pytest.mark.parametrize("in_another_process", [False, True])
def test_a_full_disk_costs_only_the_running_trial(monkeypatch, in_another_process):
    def no_space(*args):
        raise OSError("No space left on device")

    def fill_the_disk(config):
        if config["B"] == 16:
            patch.setattr(optuna.storages.journal.JournalFileBackend, "append_logs", no_space)
        return config["B"]

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        tune(measure=fill_the_disk)
    monkeypatch.setattr(studying.time, "sleep", lambda seconds: pytest.fail("it waits for the lost claim"))
    if in_another_process:
        assert exit_code_of_a_run(lambda config: config["B"]) == 0
    _, summary, measured = tune()
    assert (summary.best_config["B"], CONFIGS[0] in measured) == (16, False)


def test_a_config_that_fails_or_is_found_wrong_later_is_never_served():
    def measure(config):
        if config["B"] == 128:
            raise Failure("it does not compile")
        return config["B"]

    def decide(ranked, default, failed):
        wrong = TrialSummary(config=ranked[0].config, failure="a wrong result")
        return replace(studying.cheapest(ranked[1:], default), rejected=[wrong])

    kernel, summary, _ = tune(measure=measure, decide=decide)
    assert served(kernel) == [(32, "measured"), (64, "measured")]
    assert {trial.failure for trial in summary.trials} == {None, "a wrong result", "it does not compile"}
    assert tune()[1] == summary


@pytest.mark.parametrize("cause", ["it crashed: Killed", "OSError: No space left on device"])
def test_a_kill_or_a_full_disk_during_the_verdict_rejects_a_config_for_one_run_only(cause):
    def decide(ranked, default, failed):
        return replace(studying.cheapest(ranked[1:], default), rejected=[replace(ranked[0], cost=None, failure=cause)])

    assert [tune(decide=decide)[1].best_config["B"], tune()[1].best_config["B"]] == [32, 16]


GRID = [{"B": 2**b, "K": k} for b in range(10) for k in range(20)]


def valley(config):
    return 1 + abs(config["B"].bit_length() - 7) + abs(config["K"] - 13)


@pytest.mark.parametrize("kept", ["*.journal", "*.table.json"])
@pytest.mark.parametrize("elsewhere", [{"device": "Another GPU"}, {"key": {**KEY, "n": 64}}])
def test_a_study_starts_from_the_kernels_studies_or_entries_elsewhere(tuning_dir, kept, elsewhere):
    _, earlier, _ = tune(GRID, lambda config: 1000 * valley(config), budget=12, **elsewhere)
    for path in set(tuning_dir.iterdir()) - set(tuning_dir.glob(kept)):
        path.unlink()
    lookup.forget()
    _, summary, measured = tune(GRID, valley, budget=2)
    assert measured == [GRID[0], earlier.best_config]
    assert summary.best_cost == earlier.best_cost / 1000


@pytest.mark.parametrize("stand_in", ["interpreter", "stand-in sm_90"])
def test_a_stand_ins_times_do_not_guide_a_real_gpu(tuning_dir, monkeypatch, stand_in):
    configs = [{"B": size} for size in range(1, 41)]
    unguided = tune(configs, budget=3)[2]
    monkeypatch.setenv("TKERNELS_TUNING_DIR", str(tuning_dir / "other"))
    lookup.forget()
    tune(configs, lambda config: abs(config["B"] - 29) + 1, budget=40, device=stand_in)
    assert tune(configs, budget=3)[2] == unguided


def test_the_nearest_earlier_study_has_the_most_say():
    for n, best in ((2**20, 16), (512, 32), (2**19, 16)):
        tune(measure=lambda config, best=best: 1 + (config["B"] != best), key={**KEY, "n": n})
    assert tune(budget=2)[2] == CONFIGS[:2]


def test_an_untuned_size_gets_the_config_that_is_fast_at_all_its_neighbours():
    for n, times in ((512, {16: 10, 32: 30, 64: 11}), (4096, {16: 300, 32: 100, 64: 105})):
        kernel, *_ = tune(CONFIGS[:3], lambda config, times=times: times[config["B"]], key={**KEY, "n": n})
    assert served(kernel)[0] == (64, "nearest")
    assert served(kernel, {**KEY, "n": 512})[0] == (16, "measured")
