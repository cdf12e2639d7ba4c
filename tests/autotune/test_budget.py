"""What uses a study's budget, and when a study is finished. The times are made up."""

import multiprocessing
import time
from dataclasses import replace

import pytest
from test_studying import GRID, KEY, tune, valley
from triton.runtime.errors import OutOfResources

from tkernels.autotune import studying
from tkernels.autotune.measuring.workers import Failure, Unfit, Worker
from tkernels.core.tables import lookup

pytestmark = [pytest.mark.usefixtures("tuning_dir"), pytest.mark.filterwarnings("ignore:.*use of fork")]

BEST = {"B": 64, "K": 13}


def budget_of_entry(key=KEY):
    (entry,) = [entry for entry, _ in lookup.entries_of("library.kernel") if entry.key == key]
    return entry.trials


def failing(kind, fails):
    def measure(config):
        if fails(config):
            raise kind("out of resource: shared memory")
        return valley(config)

    return measure


# Configs that do not compile or fit


@pytest.mark.parametrize("kind", [Unfit, Failure])
def test_only_an_unfit_config_is_free_whatever_its_message_says(kind):
    measure = failing(kind, lambda config: config["B"] * config["K"] > 200)
    _, summary, measured = tune(GRID, measure, budget=10)
    failed = sum(trial.cost is None for trial in summary.trials)
    assert failed > 0
    assert len(measured) == (10 + failed if kind is Unfit else 10)
    assert budget_of_entry() == 10

    assert tune(GRID, measure, budget=10)[1:] == (summary, [])
    added = {"B": 1, "K": 20}
    assert tune([*GRID, added], measure, budget=10)[2] == [added]
    assert len(tune([*GRID, added], measure, budget=13)[2]) >= 2


def test_a_space_in_which_nearly_nothing_compiles_ends_at_three_times_the_budget():
    measure = failing(Unfit, lambda config: config != GRID[0])
    _, summary, measured = tune(GRID, measure, budget=4)
    assert (len(measured), summary.best_config, budget_of_entry()) == (12, GRID[0], 4)
    assert [len(tune(GRID, measure, budget=budget)[2]) for budget in (4, 5)] == [0, 3]


def test_a_study_that_has_run_out_of_configs_is_finished_for_any_budget():
    measure = failing(Unfit, lambda config: config["K"] > 2)
    assert len(tune(GRID[:8], measure, budget=5)[2]) == budget_of_entry() == 8


def _raise(kind, *args):
    raise kind(*args)


def test_a_worker_tells_an_unfit_config_by_the_type_of_its_error():
    worker = Worker({})
    try:
        with pytest.raises(Unfit, match="shared memory"):
            worker.call(600, _raise, OutOfResources, 2, 1, "shared memory")
        with pytest.raises(Failure) as caught:
            worker.call(600, _raise, ValueError, "OutOfResources: out of resource: shared memory")
        assert caught.type is Failure
    finally:
        worker.close()


# Stopping early


def tune_neighbours(count=2):
    for n in (64, 256)[:count]:
        assert tune(GRID, valley, key={**KEY, "n": n})[1].best_config == BEST


def test_a_confirmed_favourite_finishes_the_study_until_the_budget_is_raised():
    tune_neighbours()
    _, summary, measured = tune(GRID, valley)
    assert (len(measured), summary.best_config, budget_of_entry()) == (10, BEST, 20)
    assert tune(GRID, valley, begin=lambda: pytest.fail("it began again"))[1:] == (summary, [])
    assert (len(tune(GRID, valley, budget=21)[2]), budget_of_entry()) == (11, 21)


def test_an_edit_of_the_space_after_an_early_stop_costs_only_what_is_new():
    tune_neighbours()
    tune(GRID, valley)
    added = {"B": 1, "K": 20}
    assert [tune([*GRID, added], valley)[2] for _ in range(2)] == [[added], []]


def test_an_early_stop_does_not_excuse_a_budget_that_covers_the_space():
    tune_neighbours()
    tune(GRID, valley)
    _, summary, _ = tune(GRID[120:138], valley)
    assert len(summary.trials) == 18


@pytest.mark.parametrize(
    ("neighbours", "measure"),
    [(1, valley), (2, lambda config: valley({**config, "K": config["K"] + 3}))],
    ids=["one neighbour", "the favourite loses"],
)
def test_without_confirmation_the_whole_budget_is_used(neighbours, measure):
    tune_neighbours(neighbours)
    assert len(tune(GRID, measure)[2]) == 20


def test_neighbours_that_disagree_confirm_nothing():
    tune_neighbours(1)
    tune(GRID, lambda config: valley({**config, "K": config["K"] + 1}), key={**KEY, "n": 4})
    _, summary, measured = tune(GRID, valley)
    assert (measured[1], summary.best_config, len(measured)) == (BEST, BEST, 20)


def test_a_study_that_is_resumed_with_a_larger_budget_uses_all_of_it():
    tune_neighbours()
    assert [len(tune(GRID, valley, budget=budget)[2]) for budget in (5, 20)] == [5, 15]


@pytest.mark.parametrize("has_verdict", [True, False])
def test_if_configs_disagree_after_an_early_stop_the_vote_gets_the_whole_budget(has_verdict):
    def decide(ranked, default, failed):
        voters.append(len(ranked))
        if not has_verdict:
            raise Failure("its configs give different results")
        return replace(studying.cheapest(ranked, default), rejected=[replace(ranked[-1], cost=None, failure="wrong")])

    tune_neighbours()
    voters = []
    _, summary, _ = tune(GRID, valley, decide=decide)
    assert (voters, summary.failure is None) == ([10, 20], has_verdict)
    assert tune(GRID, valley, decide=decide)[2] == []


def test_processes_that_share_a_study_stop_together():
    def slowly(config):
        time.sleep(0.02)  # So that the trials overlap.
        return valley(config)

    def work():
        barrier.wait()
        _, summary, measured = tune(GRID, slowly, budget=60)
        counts.put((len(summary.trials), len(measured)))

    tune_neighbours()
    fork = multiprocessing.get_context("fork")
    barrier, counts = fork.Barrier(3), fork.Queue()
    processes = [fork.Process(target=work, daemon=True) for _ in range(3)]
    for process in processes:
        process.start()
    seen, measured = zip(*(counts.get(timeout=120) for _ in processes), strict=True)
    for process in processes:
        process.join()
    assert 30 <= min(seen) <= max(seen) == sum(measured) < 60
    assert tune(GRID, valley, budget=60)[2] == []
