"""A program that was written against any release keeps working."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from public_api import public_api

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


def test_a_function_that_the_release_pickled_loads():
    assert pickle.loads(b"ctkernels.integration.compatible\ncat\n.") is tk.cat
    assert pickle.loads(b"ctkernels.integration.functional\ngather_nd\n.") is tk.gather_nd


@pytest.mark.parametrize("release", ["f111713", "31740e3"])
def test_what_a_release_pickled_loads(release):
    functions, graph, sample = pickle.loads((HERE / release / "objects.pickle").read_bytes())
    assert [name for name, function in functions.items() if function is not getattr(tk, name)] == []
    assert isinstance(sample, tk.Sample)
    again = tk.sample_neighbors(graph, sample.nodes[:2], [-1, -1], seed_time=torch.tensor([5, 2]))
    assert_same(again[:4], sample[:4])
