"""Measures the host's time to tune one more key in a large tuning folder, against an empty one.

The kernel is tiny, is compiled beforehand and has made-up times. So nearly all that is timed is the tuner's own work.
"""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

import torch

import tkernels as tk
from tkernels.autotune import studying
from tkernels.core.private.optional_triton import tl
from tkernels.core.tables import table_files
from tkernels.language.definitions import Value, device_function
from tkernels.perf.host_time import BARE, constant_time, gpu_or_cpu, gpu_or_executor
from tkernels.perf.measuring.empty_tables import empty_tables
from tkernels.perf.results import AUTO, Row, Timing

# What the large folder holds.
ENTRIES = 5000
STUDIES = 2000
KERNELS = 300
_LENGTH = 64


@device_function
def _copy_kernel(out_ptr: Value, source_ptr: Value, size: Value, BLOCK: tl.constexpr) -> None:
    # `size` serves only as the tuning key, so that every key does the same work.
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + position, tl.load(source_ptr + position))


def one_more_key_row(rounds: int, entries: int = ENTRIES, studies: int = STUDIES) -> Row:
    """Time the tuning of `rounds` new keys, in a process that has read the folder already."""
    in_empty_folder = _time_new_keys(rounds, entries=0, studies=0)
    in_large_folder = _time_new_keys(rounds, entries=entries, studies=studies)
    return Row(
        name="triton.autotune, host time, tuning one more key",
        op="triton.autotune",
        group="host",
        shapes=f"beside {entries:,} entries and {studies:,} studies; bare is an empty folder",
        route="triton",
        timings={BARE: in_empty_folder, AUTO: in_large_folder},
    )


def _time_new_keys(rounds: int, *, entries: int, studies: int) -> Timing:
    import triton

    source = torch.rand(_LENGTH, device=gpu_or_cpu())
    configs = [triton.Config({"BLOCK": block}) for block in (16, 32, 64)]
    kernel = triton.autotune(configs, ["size"], do_bench=constant_time)(_copy_kernel)

    def tune_us(size: int) -> float:
        start = time.perf_counter()
        kernel[lambda meta: (_LENGTH // meta["BLOCK"],)](torch.empty_like(source), source, size)
        return (time.perf_counter() - start) * 1e6

    with empty_tables(), gpu_or_executor(), tk.triton.enabled("tune") as summary:
        tune_us(16)  # This compiles the configs, and leaves an entry and a study to copy.
        _fill_folder(entries, studies)
        times_us = [tune_us(32 << at) for at in range(rounds)]

    tuned_keys = [study for study in summary.studies if study.best_config is not None]
    if len(tuned_keys) != rounds + 1:
        raise RuntimeError(f"not every key was tuned: {summary}")
    return Timing.on_host(times_us)


def _fill_folder(entries: int, studies: int) -> None:
    """Add copies of the folder's one entry and one study, as if they belonged to other kernels."""
    from tkernels.autotune.searching.sampler import quiet_optuna  # It loads Optuna.

    (path,) = table_files.table_paths(table_files.user_folder())
    (entry,) = table_files.read_table(path)
    table_files.merge_into(path, [replace(entry, **_fields_of_copy(at)) for at in range(entries)])

    with studying.open_storage() as opened:
        storage = opened.optuna
        (study,) = storage.get_all_studies()
        trials = storage.get_all_trials(storage.get_study_id_from_name(study.study_name))
        with quiet_optuna():
            for at in range(studies):
                copy = storage.create_new_study(study.directions, f"copy {at}")
                storage.set_study_user_attr(copy, "about", study.user_attrs["about"] | _fields_of_copy(at))
                for trial in trials:
                    storage.create_new_trial(copy, trial)


def _fields_of_copy(number: int) -> dict[str, Any]:
    """Return the fields that give a copy a kernel and a key of its own."""
    doublings, kernel = divmod(number, KERNELS)
    return {"op": f"library.kernel_{kernel}", "key": {"size": 16 << doublings}, "kernel_hash": f"{kernel:016}"}
