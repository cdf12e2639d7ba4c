"""`strided=` and `replay=`: what a launcher is spared unless its op promises otherwise."""

from itertools import count

import pytest
import torch
from declared import declare, like_first, scale_kernel

import tkernels as tk
from tkernels.language import ceil_div, launch
from tkernels.testing import assert_same, execute
from tkernels.testing.checking import check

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
