import gc
import math
import multiprocessing
import os
import signal
from contextlib import closing
from functools import partial

import pytest

from tkernels.core.processes import forking
from tkernels.core.processes.forking import Pool, in_processes, isolated


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_job_that_raises_or_crashes_leaves_the_others_their_results():
    with isolated([partial(abs, -1), crash, lambda: 1 / 0, os.getpid], 2, timeout=math.inf) as outcomes:
        first, crashed, raised, process = outcomes
    assert (first, str(crashed), type(raised)) == (1, "it crashed: Killed", ZeroDivisionError)
    assert process != os.getpid()


def test_a_job_that_hangs_is_killed():
    with isolated([signal.pause], 1, timeout=0.01) as outcomes:
        assert list(map(str, outcomes)) == ["it hung: no result after 0.01 s"]


def test_results_come_in_order_up_to_an_error():
    with in_processes([*(partial(abs, -n) for n in range(9)), lambda: 1 / 0], 3) as results:
        assert [next(results) for _ in range(9)] == list(range(9))
        with pytest.raises(ZeroDivisionError):
            next(results)


def test_a_daemonic_process_can_fork():
    def fork():
        with isolated([os.getppid], 1, timeout=math.inf) as outcomes:
            assert list(outcomes) == [os.getpid()]

    daemon = multiprocessing.get_context("fork").Process(target=fork, daemon=True)
    daemon.start()
    daemon.join()
    assert daemon.exitcode == 0


def test_a_fork_does_not_collect_the_programs_garbage(tmp_path):
    class Garbage:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    gc.disable()
    try:
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        with isolated([gc.collect], 1, timeout=math.inf) as outcomes:
            list(outcomes)
    finally:
        gc.enable()
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == [str(os.getpid())]


def test_a_job_does_not_queue_behind_upcoming_ones_and_may_be_added_late():
    jobs = [partial(abs, -1), signal.pause, signal.pause]
    with closing(Pool(jobs, 2, timeout=60)) as pool:
        pool.finish(0, upcoming=[1, 2])
        jobs.append(partial(abs, -4))
        pool.finish(3, upcoming=[2])
        assert pool.finished == {0: 1, 3: 4}


def test_the_last_needed_jobs_share_the_cores():
    all_three = multiprocessing.get_context("fork").Barrier(3, timeout=60)
    with closing(Pool([all_three.wait] * 3, 2, timeout=120)) as pool:
        for position in range(3):
            pool.finish(position, upcoming=range(3), are_needed=True)
        assert sorted(pool.finished.values()) == [0, 1, 2]


@pytest.mark.parametrize(
    ("variables", "quota", "processes"),
    [({}, "max 100000", 32), ({"LOCAL_WORLD_SIZE": "8"}, "max 100000", 8), ({"LOCAL_WORLD_SIZE": "2"}, "600 100", 3)],
)
def test_ranks_share_the_cores_that_the_container_has(monkeypatch, tmp_path, variables, quota, processes):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(forking, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(forking, "_BYTES_PER_PROCESS", 1)
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(32))
    assert forking.usable_processes(forking.local_ranks()) == processes
