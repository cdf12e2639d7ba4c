"""Which edits make a kernel another kernel."""

import importlib
import itertools
import sys

import pytest
import torch

import tkernels as tk
from tkernels import ops
from tkernels.core.identity.digests import identity_of
from tkernels.triton.kernels import Autotuned

HELPERS = """
import triton

@triton.jit
def group_of(at):
    return at // 64

def rounded(size):
    return size + 3
"""
KERNEL = '''
import triton
import triton.language as tl

import PACKAGE.helpers

ACCUMULATOR = tl.float32
mode = tl.constexpr("fast")
SHAPE = tl.constexpr((2, 4))
STEP = 5
log, calls = [], 0
LIMITS = {"programs": 12}

class Rounder:
    def __init__(self, step):
        self.step = step

    def __call__(self, size):
        return size // self.step * 13

to_blocks = Rounder(14)

@triton.jit
def relu(x):
    return tl.maximum(x, 0)

@triton.jit
def square(x):
    return x * x

@triton.jit
def cube(x):
    return x * x * x

@triton.jit
def halve(x):
    return x / 2

@triton.jit
def unused(x):
    return x + 11

@triton.constexpr_function
def lanes(block):
    return min(block, 32)

ACTIVATION = tl.constexpr(relu)
POWERS = {"first": square, "second": cube}

def clear(arguments):
    global calls
    calls += 1
    log.append(to_blocks(len(log)) + LIMITS["programs"])
    arguments["out"].fill_(0)

def make(scale, limit):
    @triton.autotune([triton.Config({"BLOCK": 16, "F": halve}, pre_hook=clear)], ["n"],
                     post_hook=lambda named, exception: 7)
    @triton.heuristics({"EVEN": lambda a: a["n"] % 2 == 0, "LIMIT": lambda a: PACKAGE.helpers.rounded(limit)})
    @triton.jit
    def kernel(out, n, EVEN: tl.constexpr, LIMIT: tl.constexpr, BLOCK: tl.constexpr, step: tl.constexpr = STEP):
        """Stores something."""
        at = tl.arange(0, lanes(BLOCK))  # A comment.
        value = tl.zeros(SHAPE, ACCUMULATOR) * scale + PACKAGE.helpers.group_of(at)
        if mode == "quick":
            tl.store(out + at, ACTIVATION(POWERS["first"](value)))

    return kernel

kernel = make(2.5, 100)
'''
_numbers = itertools.count()


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports the two modules, after an edit of either, from a folder of their own."""

    def load(old="", new="", module="kernels"):
        assert old in KERNEL + HELPERS
        folder = tmp_path / str(next(_numbers))
        (folder / "edited").mkdir(parents=True)
        for name, source in ((module, KERNEL), ("helpers", HELPERS)):
            (folder / f"edited/{name}.py").write_text(source.replace(old, new).replace("PACKAGE", "edited"))
        with monkeypatch.context() as patch:
            patch.syspath_prepend(folder)
            loaded = importlib.import_module(f"edited.{module}")
        for name in ("edited", "edited.helpers", f"edited.{module}"):
            del sys.modules[name]
        return loaded

    return load


def hash_of(module):
    return Autotuned(module.kernel).kernel_hash


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("out + at,", "out + at + 1,"),
        ("at // 64", "at // 16"),
        ("min(block, 32)", "block"),
        ("STEP = 5", "STEP = 6"),
        ("ACCUMULATOR = tl.float32", "ACCUMULATOR = tl.float16"),
        ('"fast"', '"slow"'),
        ("(2, 4)", "(4, 2)"),
        ("tl.maximum(x, 0)", "tl.maximum(x, 1)"),
        ("constexpr(relu)", "constexpr(square)"),
        ("return x * x\n", "return x * x + 1\n"),
        ('square, "second": cube', 'cube, "second": square'),
        ("make(2.5,", "make(3.5,"),
        (", 100)", ", 200)"),
        ("% 2 == 0", "% 4 == 0"),
        ("size + 3", "size + 4"),
        ('"programs": 12', '"programs": 24'),
        ("step * 13", "step * 26"),
        ("Rounder(14)", "Rounder(28)"),
        ("fill_(0)", "fill_(1)"),
        ("exception: 7", "exception: 8"),
        ('["n"],', '["n"], restore_value=["out"],'),
        ("x / 2", "x / 4"),
    ],
)
def test_an_edit_that_can_change_a_result_changes_the_identity(load, old, new):
    assert hash_of(load(old, new)) != hash_of(load())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# A comment.", "# Another."),
        ("return at // 64", "return at // 64  # At the end of a line."),
        ("Stores something.", "Reworded."),
        ("import triton\n", "\n\n\nimport triton\n"),
        ("tl.zeros(SHAPE, ACCUMULATOR)", "tl.zeros(\n            SHAPE,\n            ACCUMULATOR,\n        )"),
        (', "LIMIT": lambda', ',\n        "LIMIT": lambda'),
        ("x + 11", "x + 12"),
        ('"BLOCK": 16', '"BLOCK": 32'),
    ],
)
def test_prose_layout_other_code_and_the_list_of_configs_do_not(load, old, new):
    assert hash_of(load(old, new)) == hash_of(load())


def test_nor_does_a_move_or_the_state_that_a_hook_keeps(load):
    moved = load(module="moved")
    moved.clear({"out": torch.ones(1)})
    assert (moved.calls, hash_of(moved)) == (1, hash_of(load()))


def test_the_hash_of_a_built_in_op_covers_its_kernels_and_not_its_launcher():
    launcher = ops.index_select.declared_launcher

    def wrapped(*args):
        launcher(*args)

    assert identity_of(wrapped).kernels == ops.index_select.kernel_hash != ops.bucketize.kernel_hash
    assert identity_of(wrapped).whole != ops.index_select.identity.whole


def test_an_ops_identity_covers_the_launcher_of_an_op_that_it_calls(own_ops):
    def outer_of(factor):
        @tk.op(reference=torch.clone, space=tk.Space())
        def inner(config, out, x):
            out.copy_(x * factor)

        @tk.op(reference=torch.clone, space=tk.Space())
        def outer(config, out, x):
            out.copy_(inner(x))

        return outer

    assert outer_of(1).kernel_hash == outer_of(1).kernel_hash != outer_of(2).kernel_hash
