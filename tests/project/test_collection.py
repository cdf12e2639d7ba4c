"""Workers of xdist must collect the same tests in the same order, and `make gpu` resumes by their ids."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

COLLECT = """
import pathlib, sys, time
import pytest

if sys.argv[1] == "2":
    now = time.time
    time.time = lambda: now() + 10**8
    for name in ("glob", "iterdir"):
        listing = getattr(pathlib.Path, name)
        setattr(pathlib.Path, name, lambda *args, listing=listing, **options: iter([*listing(*args, **options)][::-1]))
sys.exit(pytest.main(["--collect-only", "-q", "-m", "", "-p", "no:cacheprovider"]))
"""


@pytest.mark.ecosystem
def test_ids_depend_on_no_clock_hash_address_or_order_of_files():
    def ids(seed):
        command, environment = [sys.executable, "-c", COLLECT, seed], os.environ | {"PYTHONHASHSEED": seed}
        printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, text=True)
        return [line for line in printed.splitlines() if "::" in line]

    assert ids("1") == ids("2") != []
