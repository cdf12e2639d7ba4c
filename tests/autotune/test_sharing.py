"""Resuming and sharing studies. A judge that answers at once stands in for the GPU, so that many tuners are cheap."""

import json
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest
import sqlalchemy
from helpers.sample_ops import add_one
from optuna.storages.journal import JournalFileBackend

import tkernels as tk
from tkernels.autotune import studying, tuner
from tkernels.autotune.measuring.judges import Verdict
from tkernels.autotune.measuring.workers import Failure, WorkerLost
from tkernels.autotune.searching.proposals import Proposer
from tkernels.autotune.storing import leases, storages, studies
from tkernels.core.tables import table_files

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

JOBS = [(add_one, {"n": 64}), (add_one, {"n": 128})]
CONFIGS = 24
fork = multiprocessing.get_context("fork")


class InstantJudge:
    kind, device, guesses = "measured", "Instant GPU", 0

    def __init__(self, log):
        self.log = log
        self.before_trial = lambda: None
        log.touch()

    @property
    def measured(self):
        return [tuple(json.loads(line)) for line in self.log.read_text().splitlines()]

    def space_for(self, op, key):
        return op.space_for(key)

    def begin(self, source, key):
        self.key = key

    def cost(self, config, best):
        self.before_trial()
        with self.log.open("a") as log:
            log.write(json.dumps([self.key["n"], *config.values(), os.getpid()]) + "\n")
        return config["BLOCK"] + config["num_warps"]

    def decide(self, ranked, default):
        return Verdict(best_config=ranked[0].config, best_cost=ranked[0].cost)

    def expect(self, configs):
        pass

    def close(self):
        pass


@pytest.fixture
def judge(tuning_dir, tmp_path, monkeypatch):
    judge = InstantJudge(tmp_path / "measured")
    monkeypatch.setattr(tuner, "_judge", lambda *_: judge)
    monkeypatch.setattr(Proposer, "is_confirmed", lambda *_: False)  # These tests count the trials of a whole budget.
    return judge


def tune(jobs=JOBS, budget=CONFIGS, **options):
    return list(tk.autotune.tune(jobs, budget=budget, **options))


def in_processes(count, work):
    barrier = fork.Barrier(count)
    processes = [fork.Process(target=lambda at=at: (barrier.wait(), work(at)), daemon=True) for at in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    return [process.exitcode for process in processes]


def raising(error):
    def fail():
        raise error

    return fail


def assert_workers_share_the_work(judge, tuning_dir, count, storage):
    def work(at):
        found = tune([*JOBS, (add_one, {"n": 2 ** (8 + at)})], budget=10, storage=storage)
        assert [len(study.trials) for study in found] == [10, 10, 10]

    judge.before_trial = lambda: time.sleep(0.1)
    assert in_processes(count, work) == [0] * count
    assert Counter(Counter(trial[:3] for trial in judge.measured).values()) == {1: 10 * (2 + count)}
    assert len({trial[3] for trial in judge.measured if trial[0] <= 128}) > 1
    assert len(table_files.read_table(table_files.table_path(tuning_dir, judge.device))) == 2 + count


def test_eight_processes_on_one_journal_repeat_and_lose_nothing(judge, tuning_dir):
    assert_workers_share_the_work(judge, tuning_dir, 8, None)


def test_a_worker_killed_in_mid_write_loses_no_finished_trial(judge, tuning_dir):
    def die_half_way_through_a_line(at):
        backend = optuna.storages.journal.JournalFileBackend
        append = backend.append_logs

        def append_or_die(self, logs):
            if len(judge.measured) == 6:
                self._lock.acquire()
                with (tuning_dir / tuner.JOURNAL_NAME).open("a") as journal:
                    journal.write(json.dumps(logs[0])[:30])
                os.kill(os.getpid(), signal.SIGKILL)
            append(self, logs)

        backend.append_logs = append_or_die
        tune()

    assert in_processes(1, die_half_way_through_a_line) == [-signal.SIGKILL]
    assert not (tuning_dir / tuner.JOURNAL_NAME).read_text().endswith("\n")
    assert [len(study.trials) for study in tune()] == [CONFIGS, CONFIGS]
    repeated = [trial for trial, times in Counter(trial[:3] for trial in judge.measured).items() if times > 1]
    assert repeated == [judge.measured[5][:3]]


def test_a_claim_from_another_machine_holds_until_it_expires(judge, tuning_dir, monkeypatch):
    about = {"op": "add_one", "key": {}, "kind": "measured", "device": "GPU"}
    with storages.opened(str(tuning_dir / "journal")) as storage:
        theirs, ours = (studies.SharedStudy(storage, add_one.space, about) for _ in range(2))
        proposer = Proposer(add_one.space, 2, 0)
        with monkeypatch.context() as patch:
            patch.setattr("socket.gethostname", lambda: "another machine")
            claimed = theirs.claim(proposer, budget=2, seconds=60)
        assert ours.claim(proposer, budget=1, seconds=60) is None
        assert ours.claim(proposer, budget=2, seconds=60) not in (None, claimed)
        ours.give_up()
        monkeypatch.setattr(leases, "time", lambda: time.time() + 61)
        assert ours.claim(proposer, budget=2, seconds=60) == claimed
        ours.give_up()
        theirs.give_up()


@pytest.mark.parametrize("host", [None, "another machine"])
def test_workers_that_die_while_they_sample_hold_up_no_other(judge, monkeypatch, host):
    """On this machine that shows at once. Those of another are all waited for together."""

    def die(at):
        Proposer.propose = lambda *_: os._exit(1)
        studies.SharedStudy._wait_for_turn = lambda *_: None
        if host:
            socket.gethostname = lambda: host
        tune()

    assert in_processes(3, die) == [1] * 3
    polls = []
    monkeypatch.setattr(studies, "_MOST_POLLS", 5)
    monkeypatch.setattr(studies, "sleep", polls.append)
    assert [trial.failure for trial in tune(JOBS[:1], budget=3)[0].trials] == [None] * 3
    assert len(polls) == (7 if host else 0)


def test_a_config_whose_worker_is_lost_is_tried_once_more(judge):
    def crash_at_the_best(config, best):
        tried.append(config == {"BLOCK": 16, "num_warps": 1})
        if tried[-1]:
            raise WorkerLost("it crashed: Killed")
        return config["BLOCK"]

    judge.cost, counts = crash_at_the_best, []
    for _ in range(3):
        tried = []
        (study,) = tune(JOBS[:1])
        counts.append(sum(tried))
        assert [trial.failure for trial in study.trials if trial.failure] == ["it crashed: Killed"]
    assert counts == [1, 1, 0]


def test_a_journal_is_read_once_until_it_is_replaced(judge, tuning_dir, monkeypatch):
    opened, journal = [], tuning_dir / tuner.JOURNAL_NAME
    monkeypatch.setattr(
        storages, "JournalStorage", lambda log: opened.append(log) or optuna.storages.JournalStorage(log)
    )
    tune(JOBS[:1], budget=2)
    shorter = journal.read_bytes()
    tune(budget=2)
    assert (len(opened), len(judge.measured)) == (1, 4)
    journal.write_bytes(shorter)
    tune(budget=2)
    assert (len(opened), len(judge.measured)) == (2, 6)


def test_a_study_that_was_deleted_meanwhile_is_measured_afresh(judge, tuning_dir):
    tune([*JOBS, (add_one, {"n": 256})], budget=2)
    theirs = optuna.storages.JournalStorage(JournalFileBackend(str(tuning_dir / tuner.JOURNAL_NAME)))
    theirs.delete_study(0)
    assert [len(study.trials) for study in tune(JOBS[::-1], budget=3)] == [3, 3]
    assert len(judge.measured) == 6 + 1 + 3


def test_no_connection_to_a_database_outlasts_the_tuning(judge, tmp_path):
    connections = []
    listeners = {"connect": lambda *_: connections.append(1), "close": lambda *_: connections.append(-1)}
    for event, listener in listeners.items():
        sqlalchemy.event.listen(sqlalchemy.Pool, event, listener)
    try:
        tune(JOBS[:1], budget=2, storage=f"sqlite:///{tmp_path}/studies.db")
    finally:
        for event, listener in listeners.items():
            sqlalchemy.event.remove(sqlalchemy.Pool, event, listener)
    assert connections.count(1) == connections.count(-1) > 0


def test_a_rerun_measures_only_what_a_larger_budget_adds(judge, tuning_dir):
    first = tune(budget=5)
    table_files.table_path(tuning_dir, judge.device).unlink()
    judge.begin = lambda *_: pytest.fail("a finished key needs no worker")
    assert tune(budget=5) == first
    assert len(table_files.read_table(table_files.table_path(tuning_dir, judge.device))) == 2
    del judge.begin
    assert tune(budget=12)[0].trials[:5] == first[0].trials
    assert len(judge.measured) == len(set(judge.measured)) == 24


def test_a_changed_kernel_starts_a_new_study(judge, monkeypatch):
    tune(JOBS[:1], budget=3)
    monkeypatch.setattr(add_one, "kernel_hash", "another")
    tune(JOBS[:1], budget=3)
    assert len(judge.measured) == 6


def test_the_deadline_settles_the_key_in_progress_and_starts_no_other(judge, tuning_dir, monkeypatch):
    for module in (tuner, studying):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: 20 * len(judge.measured)))
    (study,) = tune(minutes=1)
    assert len(study.trials) == 3
    assert [entry.config for entry in table_files.read_table(table_files.table_path(tuning_dir, judge.device))] == [
        study.best_config
    ]


def test_an_interrupted_trial_is_tried_again(judge):
    judge.before_trial = raising(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        tune()
    judge.before_trial = lambda: None
    assert [trial.failure for trial in tune()[0].trials] == [None] * CONFIGS


@pytest.mark.parametrize(("error", "trials"), [(Failure("no C compiler"), CONFIGS), (WorkerLost("it crashed"), 3)])
def test_a_key_with_no_working_config_gets_no_entry_and_a_fresh_start(judge, tuning_dir, error, trials):
    judge.before_trial = raising(error)
    (study,) = tune(JOBS[:1])
    assert study.failure == f"all {trials} configs failed; BLOCK=64 num_warps=4: {error}"
    assert not table_files.table_paths(tuning_dir)
    judge.before_trial = lambda: None
    assert tune(JOBS[:1])[0].best_config == {"BLOCK": 16, "num_warps": 1}


@pytest.mark.parametrize(
    ("failure", "best_block"), [("OSError: [Errno 28] No space left on device", 16), ("a wrong result", 64)]
)
def test_a_trial_that_lacked_disk_is_tried_again(judge, failure, best_block):
    tune(JOBS[:1], budget=1)
    judge.before_trial = raising(Failure(failure))
    assert tune(JOBS[:1])[0].best_config["BLOCK"] == 64
    judge.before_trial = lambda: None
    assert tune(JOBS[:1])[0].best_config["BLOCK"] == best_block


def test_a_garbled_last_line_of_the_journal_costs_no_trial(judge, tuning_dir):
    tune(budget=2)
    with (tuning_dir / tuner.JOURNAL_NAME).open("ab") as journal:
        journal.write(b'{"op_code":4,"wor\n')
    assert [len(study.trials) for study in tune(budget=3)] == [3, 3]
    assert len(judge.measured) == 6


@pytest.mark.parametrize(
    "storage",
    [
        "postgresql://me:secret/db",
        "postgresql://me:very@secret@/db",
        "postgresql:/me:secret@/db",
        "me:secret@db/tuning",
        "host=db password=secret",
    ],
)
def test_a_mistyped_database_is_refused_without_its_password(judge, tmp_path, monkeypatch, storage):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(storages, "RDBStorage", lambda url: pytest.fail("it tried to connect"))
    with pytest.raises(ValueError, match="write it as postgresql://") as raised:
        tune(storage=storage)
    assert "secret" not in str(raised.value)
    assert raised.value.__context__ is None
    assert not list(tmp_path.rglob("*secret*"))


def test_choices_that_a_table_cannot_hold_are_refused(judge, monkeypatch):
    monkeypatch.setattr(add_one, "space", tk.Space(TILE=[(8, 8)]))
    assert "TILE lists ((8, 8),)" in tune()[0].failure


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("instant-gpu.table.json", "{", "not valid JSON"),
        (tuner.JOURNAL_NAME, "my notes", "not an Optuna journal"),
        (tuner.JOURNAL_NAME, '{"op_code":\n{}\n', "the journal is damaged"),
    ],
)
def test_an_unreadable_file_stops_the_run_before_any_trial_and_is_kept(judge, tuning_dir, name, text, message):
    tuning_dir.mkdir()
    (tuning_dir / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        tune()
    assert ((tuning_dir / name).read_text(), judge.measured) == (text, [])


@pytest.mark.parametrize(
    ("cause", "raised"), [(OSError("disk full"), RuntimeError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_database_that_cannot_be_written_is_named_and_hides_no_ctrl_c(tmp_path, cause, raised):
    def fail_to_commit():
        try:
            raise cause
        finally:
            raise optuna.exceptions.StorageInternalError("An exception is raised during the commit.")

    with pytest.raises(raised), storages.opened(f"sqlite:///{tmp_path}/studies.db"):
        fail_to_commit()


def test_an_unusable_database_is_named_without_its_password(judge):
    with pytest.raises(RuntimeError, match="the storage cannot be used") as raised:
        tune(storage="nosuchdatabase://me:secret@/tuning")
    assert "secret" not in str(raised.value)


@pytest.fixture
def postgres():
    """The URL of a server of the test's own, on a socket in a temporary folder."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=shutil.which("initdb"))
    assert programs, "PostgreSQL is not installed"
    user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:

        def run(program, *args):
            command = [Path(programs).with_name(program), "-D", f"{folder}/data", *args]
            subprocess.run(command, check=True, user=user, cwd=folder, stdout=subprocess.DEVNULL)

        if user:
            shutil.chown(folder, user)
        run("initdb", "--username=tuner", "--auth=trust", "--no-sync")
        run("pg_ctl", "-l", f"{folder}/log", "-o", f"-k {folder} -c listen_addresses= -c fsync=off", "start")
        try:
            yield f"postgresql://tuner@/postgres?host={folder}"
        finally:
            run("pg_ctl", "--mode=immediate", "stop")


@pytest.mark.ecosystem
def test_workers_that_start_together_share_a_new_postgresql_database(judge, tuning_dir, postgres):
    assert_workers_share_the_work(judge, tuning_dir, 4, postgres)
    assert not (tuning_dir / tuner.JOURNAL_NAME).exists()


@pytest.mark.ecosystem
def test_studies_open_in_optuna_dashboard(judge, tuning_dir):
    from wsgiref.util import setup_testing_defaults

    import optuna_dashboard

    def get(path):
        request = {"PATH_INFO": path}
        setup_testing_defaults(request)
        return json.loads(b"".join(app(request, lambda *_: None)))

    tune()
    journal = optuna.storages.journal.JournalFileBackend(str(tuning_dir / tuner.JOURNAL_NAME))
    app = optuna_dashboard.wsgi(optuna.storages.JournalStorage(journal))
    first, _ = get("/api/studies")["study_summaries"]
    assert first["study_name"].startswith("add_one n=64, measured for Instant GPU")
    (best,) = get(f"/api/studies/{first['study_id']}")["best_trials"]
    assert {param["name"]: param["param_external_value"] for param in best["params"]} == {
        "BLOCK": "16",
        "num_warps": "1",
    }
