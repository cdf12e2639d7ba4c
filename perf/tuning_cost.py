"""What tuning one more key costs the host in a large tuning folder, against an empty one.

The kernel is tiny, compiled beforehand and has made-up times, so nearly all that is timed is the tuner's own work.
"""

from __future__ import annotations

import time
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

import tkernels as tk
from tkernels.autotune import studying
from tkernels.core.measuring.timers import Samples
from tkernels.core.private.optional_triton import tl
from tkernels.core.tables import table_files
from tkernels.language.definitions import Value, device_function
from tkernels.perf.against_autotune import empty_tables
from tkernels.perf.results import AUTO, Row, Timing
from tkernels.testing import execute

ENTRIES, STUDIES, KERNELS = 5000, 2000, 300
_COUNT = 64


@device_function
def _copy_kernel(out_ptr: Value, source_ptr: Value, size: Value, BLOCK: tl.constexpr) -> None:
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + position, tl.load(source_ptr + position))


def _of_another_kernel(at: int) -> dict[str, Any]:
    size, kernel = divmod(at, KERNELS)
    return {"op": f"library.kernel_{kernel}", "key": {"size": 16 << size}, "kernel_hash": f"{kernel:016}"}


def _crowd_the_folder(entries: int, studies: int) -> None:
    """Add copies of the folder's one entry and one study, as if they were other kernels'."""
    from tkernels.autotune.searching.sampler import quiet_optuna  # It loads Optuna.

    (path,) = table_files.table_paths(table_files.user_folder())
    (entry,) = table_files.read_table(path)
    table_files.merge_into(path, [replace(entry, **_of_another_kernel(at)) for at in range(entries)])
    with studying.open_storage() as opened:
        storage = opened.optuna
        (study,) = storage.get_all_studies()
        trials = storage.get_all_trials(storage.get_study_id_from_name(study.study_name))
        with quiet_optuna():
            for at in range(studies):
                copy = storage.create_new_study(study.directions, f"copy {at}")
                storage.set_study_user_attr(copy, "about", study.user_attrs["about"] | _of_another_kernel(at))
                for trial in trials:
                    storage.create_new_trial(copy, trial)


def _microseconds_of_each_key(rounds: int, entries: int, studies: int) -> list[float]:
    import triton

    on_gpu = torch.cuda.is_available()
    source = torch.rand(_COUNT, device="cuda" if on_gpu else "cpu")
    configs = [triton.Config({"BLOCK": block}) for block in (16, 32, 64)]
    kernel = triton.autotune(configs, ["size"], do_bench=lambda launch, quantiles: 1.0)(_copy_kernel)

    def tune(size: int) -> float:
        start = time.perf_counter()
        kernel[lambda meta: (_COUNT // meta["BLOCK"],)](torch.empty_like(source), source, size)
        return (time.perf_counter() - start) * 1e6

    with empty_tables(), nullcontext() if on_gpu else execute(), tk.triton.enabled("tune") as summary:
        tune(16)
        _crowd_the_folder(entries, studies)
        times = [tune(32 << at) for at in range(rounds)]
    if sum(study.best_config is not None for study in summary.studies) != rounds + 1:
        raise RuntimeError(f"not every key was tuned: {summary}")
    return times


def one_more_key_row(rounds: int, entries: int = ENTRIES, studies: int = STUDIES) -> Row:
    """In a process that has read the folder already."""
    times = {"bare": _microseconds_of_each_key(rounds, 0, 0), AUTO: _microseconds_of_each_key(rounds, entries, studies)}
    return Row(
        name="triton.autotune, host time, tuning one more key",
        op="triton.autotune",
        group="host",
        shapes=f"beside {entries:,} entries and {studies:,} studies; bare is an empty folder",
        route="triton",
        timings={name: Timing.of(Samples(each, each)) for name, each in times.items()},
    )
