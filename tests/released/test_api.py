"""A program that was written against any release keeps working."""

import importlib
import json
import pickle
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from public_api import MODULES, public_api

import tkernels as tk
from tkernels.testing import assert_same

HERE = Path(__file__).parent


def breaks(released, current):
    """Why a call that the released parameters took might fail or mean something else now."""
    places = {name: (place, kind, default) for place, (name, kind, default) in enumerate(current)}
    for place, (name, kind, default) in enumerate(released):
        if name not in places:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = places.pop(name)
        if kind not in ("KEYWORD_ONLY", "VAR_KEYWORD") and (place, kind) != (new_place, new_kind):
            yield f"{name} has moved"
        # None stands for "not given", which keeps its meaning.
        if default is not None and new_default not in (default, "None"):
            yield f"the default of {name} has changed"
    yield from (
        f"{name} is required" for name, (_, kind, default) in places.items() if not default and "VAR" not in kind
    )


@pytest.mark.parametrize(
    ("release", "of_pyg"),
    [
        *((release, False) for release in ("4f782ad", "f111713", "31740e3")),
        *(pytest.param(release, True, marks=pytest.mark.ecosystem) for release in ("f111713", "31740e3")),
    ],
)
def test_every_released_name_and_parameter_is_still_there(release, of_pyg):
    current = public_api([".pyg"]) if of_pyg else public_api()
    stored = json.loads((HERE / f"public_api_{release}.json").read_text())
    released = {name: value for name, value in stored.items() if name.startswith("tkernels.pyg") == of_pyg}
    assert released.keys() - current.keys() == set()
    assert [f"{name}: {why}" for name in released for why in breaks(released[name], current[name])] == []


@pytest.mark.parametrize(
    ("current", "why"),
    [
        ([], "dim is gone"),
        ([["dim", "KEYWORD_ONLY", "0"]], "dim has moved"),
        ([["dim", "POSITIONAL_OR_KEYWORD", "1"]], "the default of dim has changed"),
        ([["dim", "POSITIONAL_OR_KEYWORD", "0"], ["out", "KEYWORD_ONLY", None]], "out is required"),
    ],
)
def test_a_break_is_noticed(current, why):
    assert list(breaks([["dim", "POSITIONAL_OR_KEYWORD", "0"]], current)) == [why]


def of_part(names, of_pyg):
    return [name for name in names if name[0].startswith("tkernels.pyg") == of_pyg]


PARTS = [False, pytest.param(True, marks=pytest.mark.ecosystem)]


@pytest.mark.parametrize("of_pyg", PARTS)
def test_each_name_loads_as_any_release_pickled_it(of_pyg):
    for name, pickled in of_part(json.loads((HERE / "pickled_names.json").read_text()), of_pyg):
        if pickled.startswith("ctkernels.autotune.searching\nsearch\n"):
            continue  # The first release's path of this function now names a module.
        assert pickle.loads(pickled.encode()) is pkgutil.resolve_name(":".join(name.rsplit(".", 1))), pickled


@pytest.mark.parametrize("of_pyg", PARTS)
def test_each_name_pickles_by_its_public_package(of_pyg):
    for suffix in [".pyg"] if of_pyg else MODULES:
        package = importlib.import_module(f"tkernels{suffix}")
        for value in map(vars(package).get, getattr(package, "__all__", [])):
            if callable(value) and not hasattr(value, "fn"):  # Triton's functions do not pickle.
                assert pickle.dumps(value, 0).startswith(f"c{package.__name__}\n".encode()), value


def test_an_old_pickle_loads_before_tkernels_is_imported():
    program = r"import pickle; print(pickle.loads(b'ctkernels.ops.graphs.graph\nGraph\n.'))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "<class 'tkernels.Graph'>\n"


@pytest.mark.parametrize("release", ["f111713", "31740e3"])
def test_what_a_release_pickled_loads(release):
    functions, graph, sample = pickle.loads((HERE / release / "objects.pickle").read_bytes())
    assert [name for name, function in functions.items() if function is not getattr(tk, name)] == []
    assert isinstance(sample, tk.Sample)
    again = tk.sample_neighbors(graph, sample.nodes[:2], [-1, -1], seed_time=torch.tensor([5, 2]))
    assert_same(again[:4], sample[:4])
