"""Loops share their work among torch's threads, and give the same bits however they are run."""

import ctypes
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numba
import numpy as np
import pytest
import torch

import tkernels as tk
from tkernels.cpu.compiling import inlined
from tkernels.cpu.parts import in_parts
from tkernels.cpu.threads import share
from tkernels.ops.random_inputs import Draw

PATIENCE = 60_000


@cache
def meeting():
    """A loop that counts its visits to each unit, and in which a part waits until `parties` parts have begun."""
    sleep = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint)(("usleep", ctypes.CDLL(None)))

    @inlined
    def meet(start, stop, visits, begun, parties):
        for at in range(start, stop):
            visits[at] += 1
        begun[start] = 1
        for _ in range(PATIENCE):
            if begun.sum() >= parties:
                return True
            sleep(1000)
        return False

    return numba.njit(lambda shares, visits, begun, parties: in_parts(shares, meet, (visits, begun, parties)))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch may not use OpenMP")
@pytest.mark.parametrize(("count", "units"), [(1, 103), (2, 103), (5, 103), (5, 0)])
def test_as_many_parts_run_at_once_as_torch_has_threads(count, units, threads):
    (visits, begun), outcomes = np.zeros((2, units), np.int64), []
    with threads(count):
        assert share(lambda plan: outcomes.append(meeting()(plan, visits, begun, count)) or outcomes[0], units, 4)
    assert outcomes == [(True, min(count, units))]
    assert (visits == 1).all()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch may not use OpenMP")
def test_work_stays_on_the_caller_if_it_is_small_or_the_cores_are_busy(threads, monkeypatch):
    clock = [0.0]
    for name, value in [("monotonic", lambda: clock[0]), ("_busy_until", 0.0), ("_GRAINS_WORTH_A_STALL", 100)]:
        monkeypatch.setattr(f"tkernels.cpu.threads.{name}", value)

    def threads_for(units, seconds=0.0, workers=1):
        def loop(plan):
            clock[0] += seconds
            return plan[1], workers

        return share(loop, units, 4)

    with threads(5):
        assert [threads_for(7), threads_for(8), threads_for(8, seconds=9, workers=2)] == [1, 5, 5]
        assert threads_for(8, seconds=0.008) == 5
        assert [threads_for(8), threads_for(400), threads_for(399, seconds=2), threads_for(8)] == [1, 5, 1, 5]


@cache
def calls():
    """Each is large enough to be shared, and comes with torch's result."""
    draw, rows = Draw(torch.device("cpu"), 0), 20_011
    values, boundaries = draw.values((rows, 3), torch.float32), draw.ascending((rows, 40), torch.float32)
    edges = [boundaries[0, :length] for length in (5, 40, 33)]
    tables, picks = [values, boundaries], [draw.indices((rows,), rows) for _ in range(2)]
    made = [
        (tk.bucketize, (values, edges[0])),
        (tk.bucketize, (values, edges[1])),
        (tk.searchsorted, (boundaries, values)),
        (tk.bucketize_columns, (values, edges)),
        (tk.gather_cat, (tables, picks)),
    ]
    assert {tk.explain(function, *args).route for function, args in made} == {"cpu"}
    with tk.backend("torch"):
        return [(function, args, function(*args).numpy().tobytes()) for function, args in made]


def give_torchs_bits(_=None):
    return all(function(*args).numpy().tobytes() == expected for function, args, expected in calls())


@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_same_bits_on_any_count_of_threads(count, threads):
    calls()
    with threads(count):
        assert give_torchs_bits()


def test_the_same_bits_from_many_python_threads(threads):
    calls()
    with threads(5), ThreadPoolExecutor(6) as pool:
        assert all(pool.map(give_torchs_bits, range(12)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_same_bits_in_workers_forked_after_the_threads_have_run(threads):
    calls()
    with threads(5):
        assert give_torchs_bits()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map_async(give_torchs_bits, range(2)).get(timeout=120) == [True, True]
        assert give_torchs_bits()


@pytest.mark.parametrize("place", [0, 10_000, -1])
def test_a_bad_index_in_any_part_raises(place, threads):
    index = torch.zeros(20_011, dtype=torch.int64)
    index[place] = 1
    with threads(5), pytest.raises(IndexError, match="out of range"):
        tk.gather_cat([torch.zeros(1, 64)], [index])
