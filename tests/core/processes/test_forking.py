import math
import os
import signal
from functools import partial

import pytest

from tkernels.core.processes.forking import in_processes, isolated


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
