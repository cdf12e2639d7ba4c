import itertools
import math
import sys

import pytest

import tkernels as tk
from tkernels.bridge.registry import load_module, op_behind, registry, select_ops
from tkernels.core import keys

SOURCE = '''
import functools
import triton
import triton.language as tl
import tkernels as tk

SCALE = tl.constexpr(2)

@triton.jit
def scaled(x):
    return x * SCALE

@triton.heuristics({"EVEN": lambda args: True})
@triton.jit
def kernel(out, EVEN: tl.constexpr):
    """Stores a number."""
    if EVEN:
        value = 1
        # Only now is it known.
        tl.store(out, scaled(value))

@functools.lru_cache
def programs():
    return 7

def unrelated():
    return 5

@tk.op(meta=None, reference=None, space=tk.Space(), default={}, key=None, inputs=None, bytes_moved=None)
def declared(config, out):
    kernel[(1,)](out)
    kernel[(programs(),)](out)
'''
_numbers = itertools.count()


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(source, name=None):
        registry.pop("declared", None)
        path = tmp_path / f"{name or f'user_ops_{next(_numbers)}'}.py"
        path.write_text(source)
        load_module(str(path))
        return registry.pop("declared")

    monkeypatch.setattr(sys, "path", sys.path.copy())
    return load


@pytest.mark.parametrize(
    ("old", "new", "is_stale"),
    [
        ("Stores a number.", "Reworded.", False),
        ("Only now", "Now", False),
        ("return 5", "return 6", False),
        ("value = 1", "value = 2", True),
        ("x * SCALE", "x + SCALE", True),
        ("constexpr(2)", "constexpr(3)", True),
        ("        tl.store", "    tl.store", True),
        ("(1,)", "(2,)", True),
        ("return 7", "return 8", True),
    ],
)
def test_the_kernel_hash_follows_the_code_and_not_its_prose(load, old, new, is_stale):
    assert old in SOURCE
    assert (load(SOURCE).kernel_hash != load(SOURCE.replace(old, new)).kernel_hash) == is_stale


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("1 / 0", None, "failed to import: ZeroDivisionError"),
        ("raise SystemExit(0)", None, "failed to import: SystemExit"),
        ("", "json", "another module is already named json"),
    ],
)
def test_a_module_that_cannot_be_loaded_is_explained(load, source, name, message):
    with pytest.raises(ValueError, match=message):
        load(source, name)


def test_ops_are_selected_by_any_public_name():
    assert [op.name for op in select_ops(["stack", "cat", "embedding"])] == ["cat", "index_select"]


def test_a_bucket_is_the_nearest_power_of_two():
    assert [tk.bucket(size) for size in (0, 1, 3, 4, 5, 6, 724, 725, 2**40 + 1)] == [0, 1, 3, 4, 4, 8, 512, 1024, 2**40]


def test_distance_counts_doublings_between_keys_that_are_otherwise_equal():
    key = {"dtype": "int8", "rows": 1, "width": 64}
    assert keys.distance(key, {"width": 16, "rows": 2, "dtype": "int8"}) == 3
    assert keys.distance(key, {**key, "rows": 0}) == 1
    assert keys.distance(key, {**key, "rows": 2**2000}) == 2000
    assert keys.distance(key, {**key, "dtype": "bool"}) == keys.distance(key, {"dtype": "int8"}) == math.inf


def test_a_space_lists_each_legal_config_once():
    space = tk.Space(lambda config: config["a"] < config["b"], a=(1, 2, 1), b=iter([2, 3]))
    assert list(space) == [{"a": 1, "b": 2}, {"a": 1, "b": 3}, {"a": 2, "b": 3}]
    assert not any(config in space for config in ({"a": 2, "b": 2}, {"a": 1}, {"a": 0, "b": 2}, None))
    with pytest.raises(TypeError, match=r"BLOCK=\(64,\)"):
        tk.Space(BLOCK=64)
    with pytest.raises(ValueError, match="BLOCK has no choices"):
        tk.Space(BLOCK=())


def test_a_public_function_stands_for_its_op():
    assert [op_behind(each) for each in (tk.gather_nd, tk.stack, len)] == [registry["gather_nd"], registry["cat"], None]
    with pytest.raises(TypeError, match="a job needs a function of tkernels"):
        tk.autotune.tune([(len, {})], budget=1)
