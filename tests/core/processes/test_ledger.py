"""The counts that the processes of a command report through a folder."""

import os
import pickle
import resource
import shutil
import signal
import threading
from collections import Counter
from contextlib import contextmanager

import pytest

from tkernels.core.processes.ledger import Ledger, read_ledgers
from tkernels.triton.summary import ServingSummary, Source

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def totals_in(folder):
    totals = Counter()
    for label, counts in read_ledgers(folder):
        totals[label] += sum(counts)
    return totals


@contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_many_labels_and_long_notes_come_back_in_order_from_few_files(tmp_path):
    ledger = Ledger(tmp_path)
    for label in range(5000):
        ledger.add(label, 1, label)
    ledger.note("long" * 100_000)
    expected = [(label, (1, label)) for label in range(5000)]
    assert list(read_ledgers(tmp_path)) == [*expected, ("long" * 100_000, ())]
    assert len(list(tmp_path.iterdir())) < 10


def test_threads_lose_no_count(tmp_path):
    ledger = Ledger(tmp_path)

    def count():
        for at in range(10_000):
            ledger.add(at % 100, 1)

    threads = [threading.Thread(target=count) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals_in(tmp_path) == dict.fromkeys(range(100), 400)


def test_forked_children_count_for_themselves_and_may_be_killed(tmp_path):
    ledger = Ledger(tmp_path)
    ledger.add("calls", 5)
    tally = ledger.tally("calls", 1)
    children = []
    for _ in range(3):
        child = os.fork()
        if child == 0:
            try:
                for _ in range(100_000):
                    tally.counts[0] += 1
            finally:
                os.kill(os.getpid(), signal.SIGKILL)
        children.append(child)
    for child in children:
        os.waitpid(child, 0)
    assert (list(tally.counts), totals_in(tmp_path)) == ([5], {"calls": 300_005})


def test_what_a_full_disk_refused_is_saved_by_the_next_change(tmp_path, capsys):
    ledger = Ledger(tmp_path)
    ledger.add("early", 1)
    with full_disk():
        ledger.note("long" * 10_000)
        late = ledger.tally("late", 1)
        late.counts[0] += 1
        ledger.add("early", 1)
        assert totals_in(tmp_path) == {"early": 2}
    late.counts[0] += 1
    assert list(read_ledgers(tmp_path)) == [("early", (2,)), ("long" * 10_000, ()), ("late", (2,))]
    assert capsys.readouterr().err.count("no room") == 1


def test_a_process_may_outlive_the_folder(tmp_path, capsys):
    folder = tmp_path / "gone"
    folder.mkdir()
    ledger = Ledger(folder)
    shutil.rmtree(folder)
    ledger.add("calls", 2)
    ledger.note("a note")
    assert (ledger.tally("calls", 1).counts, capsys.readouterr().err) == ([2], "")


def test_a_summary_that_holds_a_ledger_can_be_pickled():
    summary = ServingSummary()
    summary.of("kernel").calls[Source.ENTRY] += 3
    assert str(pickle.loads(pickle.dumps(summary))) == str(summary)
