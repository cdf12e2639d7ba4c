"""numba's loops where users run them: in threads, in forked workers, from a cache and from a read-only install."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import tkernels as tk

FACTORIZES = """
import sys, torch, tkernels as tk

def factorizes(_=None):
    return [each.tolist() for each in tk.factorize(torch.tensor([9, 4, 9]))] == [[0, 1, 0], [9, 4]]

def cache_hits():
    from tkernels.cpu.compiling import _dispatchers
    return {len(each.stats.cache_hits) for each in _dispatchers}

few, edges = torch.zeros(100, 1), torch.ones(3)
tk.bucketize(few, edges), tk.searchsorted(edges, few)
tk.bucketize_columns(few, [edges]), tk.popart.bucketize(few, edges)
assert "numba" not in sys.modules
"""


def run(script, prefix=(), cwd=None, **variables):
    environment = {name: value for name, value in (os.environ | variables).items() if value is not None}
    command = [*prefix, sys.executable, "-c", FACTORIZES + script]
    done = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture
def install(tmp_path):
    shutil.copytree(Path(tk.__file__).parent, tmp_path / "tkernels", ignore=shutil.ignore_patterns("*.nb[ic]"))
    return tmp_path


def test_the_gil_is_released():
    """With no forced switches, this thread can only run before the other ends if a loop lets it."""
    from tkernels.cpu.loading import loops
    from tkernels.cpu.vectors import vector
    from tkernels.ops.numbering.tables import new_table

    number, table = loops("numbering", "numbering").number, new_table(1)
    endless, uniques = vector(torch.zeros(1, dtype=torch.int64).expand(10**6)), vector(torch.arange(2))
    has_run, has_given_up = [], []

    def work():
        for _ in range(2000):
            number(endless, endless, uniques, 0, table, 0)
            if has_run:
                return
        has_given_up.append(True)

    interval, worker = sys.getswitchinterval(), threading.Thread(target=work)
    sys.setswitchinterval(1000)
    try:
        worker.start()
        has_run.append(True)
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert not has_given_up


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_workers_before_during_and_after_the_first_use():
    run("""
import threading, time

def workers_factorize():
    loader = torch.utils.data.DataLoader(
        range(2), num_workers=1, collate_fn=factorizes, multiprocessing_context="fork", timeout=120
    )
    return list(loader) == [True, True]

assert workers_factorize() and "numba" not in sys.modules
first_use = threading.Thread(target=factorizes)
first_use.start()
while "numba" not in sys.modules:
    time.sleep(0.001)
assert workers_factorize()
first_use.join()
assert factorizes() and workers_factorize() and cache_hits() == {1}
""")


def test_a_read_only_install_with_a_read_only_home(install):
    # Root ignores permissions unless it gives that right up.
    prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []
    if prefix and (not shutil.which("setpriv") or subprocess.run([*prefix, "true"]).returncode):
        pytest.skip("root needs setpriv to be refused a write")
    folders = [install, *filter(Path.is_dir, install.rglob("*"))]
    script = f"""
import pathlib
assert tk.__file__.startswith({str(install)!r})
try:
    pathlib.Path(tk.__file__).with_name("written").touch()
except PermissionError:
    print(factorizes())
"""
    try:
        for folder in folders:
            folder.chmod(0o555)
        assert run(script, prefix, install, HOME=str(install), XDG_CACHE_HOME=None, NUMBA_CACHE_DIR=None) == "True"
    finally:
        for folder in folders:
            folder.chmod(0o755)
    assert not list(install.rglob("*.nbi"))


@pytest.mark.ecosystem
def test_the_cache_is_used_until_any_source_of_the_loops_changes(install):
    def hits():
        return run("assert factorizes(); print(cache_hits())", cwd=install, NUMBA_CACHE_DIR=None)

    assert [hits(), hits()] == ["{0}", "{1}"]
    with (install / "tkernels/ops/numbering/loops/hashing.py").open("a") as source:
        source.write("# An upgrade.\n")
    assert hits() == "{0}"


@pytest.mark.ecosystem
def test_a_first_use_at_exit_while_a_daemon_thread_searches():
    script = """
import atexit, threading

def search_until_stopped():
    while not stop.is_set():
        tk.bucketize(torch.zeros(2**18), edges)
        has_searched.set()

torch.set_num_threads(5)
has_searched, stop = threading.Event(), threading.Event()
searcher = threading.Thread(target=search_until_stopped, daemon=True)
searcher.start()
has_searched.wait()
# torch aborts if a daemon thread is inside one of its ops when Python ends.
atexit.register(lambda: (print(factorizes()), stop.set(), searcher.join()))
"""
    assert run(script) == "True"
