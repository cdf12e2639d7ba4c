"""`strided=` and `replay=`: what a launcher is spared unless its op promises otherwise."""

import os
import subprocess
import sys
from itertools import count

import pytest
import torch
from helpers.declared import declare, like_first, scale_kernel

import tkernels as tk
from tkernels.language import ceil_div, launch
from tkernels.testing import assert_same, execute
from tkernels.testing.check.checking import check

pytestmark = pytest.mark.usefixtures("own_ops")


def scale(out, x, factor):
    launch(scale_kernel, ceil_div(x.numel(), 128), out, x, x.numel(), factor, 128)


def twice(config, out, x):
    scale(out, x, 2.0)


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("meta", [None, like_first, tk.shapes.TensorMeta.from_tensor])
def test_a_launcher_that_ignores_strides_is_right(meta, replay):
    op = declare(twice, lambda x: 2 * x, meta=meta and (lambda x: meta(x)), replay=replay)
    images = torch.arange(120.0).view(2, 3, 4, 5)
    with execute():
        for x in (images[0, 0].t(), images[..., ::2], images.contiguous(memory_format=torch.channels_last)):
            for step in range(3):
                assert torch.equal(op(x.add_(step)), 2 * x)


def test_a_strided_view_is_written_in_place():
    def double(config, out, x):
        scale(x, x, 2.0)

    op, x = declare(double, lambda x: x.mul_(2), meta=lambda x: None, mutates=["x"]), torch.ones(4, 6)
    with execute():
        op(x[:, ::2])
    assert x.tolist() == [[2, 1] * 3] * 4


def column_major_meta(x):
    if x.stride(0) != 1:
        raise ValueError("x must be column-major")
    return like_first(x)


@pytest.mark.parametrize(
    "fields",
    [
        {"strided": True},
        {"strided": True, "meta": like_first},
        {"meta": column_major_meta},
        {"meta": like_first, "unsupported": lambda x: None if x.stride(0) == 1 else "x is not column-major"},
    ],
)
def test_an_op_that_asks_for_strides_gets_them(fields):
    seen = []
    op = declare(lambda config, out, x: seen.append(x.stride()), lambda x: x + 1, **fields)
    with execute():
        op(torch.ones(3, 4).t())
    assert seen == [(1, 4)]


@pytest.mark.parametrize(
    "choice",
    [{"default": lambda key: {"ROWS": key["rows"]}}, {"fits": lambda config, key: config["ROWS"] == key["rows"]}],
)
def test_the_config_suits_the_layout_that_the_launcher_gets(choice):
    seen = []
    op = declare(
        lambda config, out, x: seen.append((config["ROWS"], x.is_contiguous())),
        lambda x: x + 1,
        meta=like_first,
        key=lambda x: {"rows": int(x.is_contiguous())},
        space=[{"ROWS": 0}, {"ROWS": 1}],
        **choice,
    )
    with execute():
        op(torch.ones(3, 4).t())
    assert seen == [(1, True)]


def test_a_launcher_sees_a_changed_setting():
    settings, x = {}, torch.ones(100)
    op = declare(lambda config, out, x: scale(out, x, settings["scale"]), lambda x: settings["scale"] * x)
    with execute():
        for settings["scale"] in (1.0, 2.0, 3.0, 4.0):
            assert_same(op(x), settings["scale"] * x)


@pytest.mark.parametrize(("step", "replay"), [(0.0, True), (1.0, False), (1.0, True)])
def test_check_holds_a_launcher_to_its_promise(step, replay):
    factors = count(1.0, step)
    op = declare(
        lambda config, out, x: scale(out, x, next(factors)),
        lambda x: x + 0,
        verify=lambda result, x: None,  # As for a random op, which no reference can equal.
        examples=[lambda device: (torch.ones(259, device=device),)],
        replay=replay,
    )
    (outcome,) = check(op)
    if step and replay:
        assert "declares replay=True, but its launches differ" in outcome.failure
    else:
        assert outcome.failure is None


def test_one_strided_view_that_is_written_under_two_names_gets_both_writes():
    def double_both(config, out, x, y):
        scale(x, x, 2.0)
        scale(y, y, 2.0)

    op, x = declare(double_both, lambda x, y: (x.mul_(2), y.mul_(2)), mutates=["x", "y"]), torch.ones(4, 6).t()
    with execute():
        op(x, x)
    assert x.unique().tolist() == [4]


def test_a_strided_tensor_inside_a_dict_does_not_reach_the_launcher():
    def twice_other(config, out, x, others):
        scale(out, others["y"], 2.0)

    op = declare(twice_other, lambda x, others: 2 * others["y"], meta=lambda x, others: like_first(x))
    x = torch.arange(6.0).view(2, 3)
    with execute():
        assert_same(op(x, {"y": x}), 2 * x)
        with pytest.raises(RuntimeError, match="inside a dict is not contiguous"):
            op(x.t(), {"y": x.t()})


def test_compiling_does_not_merge_the_calls_of_a_random_op():
    def noisy(config, out, x):
        scale(out, x, torch.rand(()).item())

    op = declare(noisy, lambda x: x * torch.rand(()), backward=lambda ctx, grad: grad)
    compiled = torch.compile(lambda x: (op(x) + 1, op(x) + 1), backend="aot_eager", fullgraph=True)
    torch.manual_seed(0)
    with execute():
        assert not torch.equal(*compiled(torch.ones(8, requires_grad=True)))


CHECKPOINTED = """
import sys, torch, tkernels as tk
from torch.utils.checkpoint import checkpoint

factor = float(sys.argv[1])

@tk.op(reference=lambda x: x * factor, space=[{}], backward=lambda ctx, grad: grad * factor)
def scaled(config, out, x): ...

x = torch.ones(1, requires_grad=True)
torch.compile(lambda x: checkpoint(lambda x: scaled(x) + 1, x, use_reentrant=False))(x).sum().backward()
assert x.grad.item() == factor, x.grad
"""


@pytest.mark.ecosystem
def test_an_edited_backward_is_not_served_from_torchs_compile_cache(tmp_path):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    for factor in ("2", "3"):
        subprocess.run([sys.executable, "-c", CHECKPOINTED, factor], env=environment, check=True)
