"""What follows from a declaration that gives little."""

import copy
import inspect
import io
import pickle
import typing

import pytest
import torch
import triton
from helpers.declared import declare, example, launch_scale, like_first

import tkernels as tk
from tkernels.testing import assert_same, simulate, standin

pytestmark = pytest.mark.usefixtures("own_ops")

CPU = torch.device("cpu")


def scaled(x, factor):
    return factor * x


def test_the_op_is_a_function_that_copies_and_pickles():
    update = example("in_place_kernel").update_average
    assert (update.__name__, update.__doc__) == ("update_average", "Move `average` towards `new` by the share `rate`.")
    assert str(inspect.signature(update)) == "(average, new, *, rate: float = 0.01)"
    model = torch.nn.Module()
    model.ops = [update, tk.gather_nd, tk.cat]
    with standin():
        update(torch.ones(3), torch.ones(3))
        assert copy.deepcopy(model).ops == model.ops
        torch.save(model, saved := io.BytesIO())
    saved.seek(0)
    assert torch.load(saved, weights_only=False).ops == model.ops


@pytest.mark.parametrize("meta", [None, lambda x: like_first(x)])
def test_a_keyword_only_argument_reaches_every_route(meta, device, kernels):
    def launcher(config, out, x, *, factor=2.0):
        launch_scale(config, out, x, factor)

    scale, x = declare(launcher, lambda x, *, factor=2.0: factor * x, meta=meta), torch.ones(1, device=device)
    for function in (scale, torch.compile(scale, fullgraph=True, backend="aot_eager")):
        with kernels():
            assert (function(x, factor=5.0).item(), function(x=x).item()) == (5, 2)
        with tk.backend("torch"):
            assert function(x, factor=5.0).item() == 5
    for args, kwargs in (((x, 5.0), {}), ((x,), {"facter": 5.0}), ((x,), {"x": x}), ((), {})):
        with pytest.raises(TypeError):
            scale(*args, **kwargs)


def test_a_reference_that_lacks_a_keyword_does_not_ignore_it():
    scale = declare(lambda config, out, x, *, factor=2.0: None, lambda x: 2 * x)
    assert scale(torch.ones(1)) == 2
    with pytest.raises(TypeError, match="factor"):
        scale(torch.ones(1), factor=5.0)


def test_a_launcher_may_take_any_number_of_arguments():
    def launcher(config, out, *tensors, factor=2.0):
        launch_scale(config, out, tensors[-1], factor)

    last = declare(launcher, lambda *tensors, factor: factor * tensors[-1])
    for function in (last, torch.compile(last, fullgraph=True, backend="aot_eager")):
        with simulate() as simulation:
            assert function(torch.zeros(2), torch.ones(2), factor=3.0).tolist() == [3, 3]
        assert simulation.launches


def test_without_meta_a_kernel_that_ignores_strides_is_right(device, kernels):
    scale, x = declare(launch_scale, scaled), torch.arange(12.0, device=device).view(3, 4)
    with kernels():
        for view in (x.t(), x[:, ::2], x[:1].expand(3, 4)):
            assert_same(scale(view, 2.0), 2 * view)


def test_a_reference_that_needs_data_asks_for_meta():
    scale = declare(launch_scale, lambda x, factor: x * x.max().item())
    with simulate(), pytest.raises(RuntimeError, match="give meta="):
        scale(torch.ones(2), 2.0)


def test_the_key_the_bytes_and_the_inputs_follow_from_the_tensors():
    matmul = example("matmul_kernel").matmul
    a, b = torch.empty(1000, 168).half(), torch.empty(2000, 168).half().t()
    key = matmul.key(a, b)
    assert key == {
        **{"a": "float16", "a.layout": "dense", "a.0": 1024, "a.1": 128},
        **{"b": "float16", "b.layout": "strided", "b.0": 128, "b.1": 2048},
    }
    assert matmul.bytes_moved(a, b) == a.nbytes + b.nbytes + 2 * 1000 * 2000
    drawn = matmul.inputs(key, CPU, 0)
    assert matmul.key(*drawn) == key
    assert matmul.meta(*drawn).shape == (960, 1920)
    assert_same(drawn, matmul.inputs(key, CPU, 0))
    assert not torch.equal(drawn[0], matmul.inputs(key, CPU, 1)[0])


def test_integer_tensors_come_from_an_example_or_are_refused():
    def picks(device):
        return torch.rand(9, device=device), torch.randint(9, (40,), device=device)

    pick = declare(lambda config, out, x, index: None, lambda x, index: x[index], examples=[picks])
    key, state = pick.example_key(picks), torch.get_rng_state()
    assert pick.inputs(key, CPU, 0)[1].max() < 9
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(ValueError, match="index, which is int64, cannot be guessed; give inputs="):
        pick.inputs(key | {"index.0": 64}, CPU, 0)


def test_a_list_of_configs_is_the_space_and_its_first_legal_one_the_default():
    configs = [triton.Config({"B": 128}, num_warps=8), triton.Config({"B": 64}, num_stages=2)]
    scale = declare(launch_scale, scaled, space=configs, fits=lambda config, key: config["B"] <= key["n"])
    wide, narrow = {"B": 128, "num_warps": 8, "num_stages": 3}, {"B": 64, "num_warps": 4, "num_stages": 2}
    assert list(scale.space) == [wide, narrow]
    assert {**wide, "B": 64} not in scale.space
    assert [scale.default_for({"n": n}) for n in (128, 64)] == [wide, narrow]
    assert tk.autotune.search(scale.space, lambda config: config["B"], budget=9).best == narrow


def test_a_short_list_is_searched_in_full_however_many_combinations_its_values_have():
    space = declare(launch_scale, scaled, space=[dict.fromkeys("ABCDEFGH", value) for value in range(9)]).space
    assert len(tk.autotune.search(space, lambda config: config["A"], budget=9).trials) == 9


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"space": [{"A": 1}, {"B": 1}]}, ValueError, "only some have A"),
        ({"space": [triton.Config({}, pre_hook=print)]}, ValueError, "pre_hook"),
        ({"space": {"B": (1, 2)}}, TypeError, "space must be"),
        ({"mutates": ["y"]}, ValueError, "mutates names 'y'"),
        ({"setup_context": print}, ValueError, "no backward="),
        ({"rtol": -1}, ValueError, "negative"),
        ({"name": "cat"}, ValueError, "already declares an op named cat"),
    ],
)
def test_a_wrong_declaration_is_named(fields, error, message):
    with pytest.raises(error, match=message):
        declare(launch_scale, scaled, **fields)


@pytest.mark.parametrize("name", ["stack", "my-op", "2x", "def", "name"])
def test_any_name_serves_and_leaves_the_built_in_entries_alone(name):
    scale = declare(launch_scale, scaled, name=name)
    with simulate() as simulation:
        assert torch.compile(scale, fullgraph=True, backend="aot_eager")(torch.ones(1), 2.0) == 2
    assert len(simulation.launches) == 1
    assert torch.ops.tkernels.stack([torch.ones(1)]).shape == (1, 1)


def test_declaring_again_replaces_the_entry_and_leaves_the_earlier_op_its_own():
    first, second = (declare(lambda config, out, x: None, lambda x, by=by: by * x, name="again") for by in (2, 3))
    assert torch.ops.tkernels.again(torch.ones(1)) == 3
    for function, expected in ((first, 2), (second, 3)):
        assert torch.compile(function, fullgraph=True, backend="aot_eager")(torch.ones(1)) == expected


def test_cpu_serves_auto_and_the_reference_stays_the_oracle():
    scale = declare(launch_scale, scaled, cpu=lambda x, factor: torch.full_like(x, 7))
    assert scale(torch.ones(1), 2.0) == 7
    assert scale(torch.ones(1, device="meta"), 2.0).is_meta
    assert scale(torch.ones(1, requires_grad=True), 2.0) == 2
    with tk.backend("torch"):
        assert scale(torch.ones(1), 2.0) == 2


def test_tolerances():
    def of(**fields):
        return declare(launch_scale, scaled, **fields).tolerances_for(torch.bfloat16)

    assert (of(), of(tolerance=0.5), of(rtol=0.5), of(tolerance=0.5, atol=0)) == (
        (1e-5, 1.6e-2),
        (0.5, 0.5),
        (0, 0.5),
        (0, 0.5),
    )
    assert of(meta=like_first, key=dict, inputs=list, bytes_moved=len, default={}) == of()
    assert of(tolerance=0) == (0, 0)


def test_an_op_whose_name_was_taken_is_not_pickled_as_the_other():
    first, second = (declare(launch_scale, scaled, name="scaled_twice") for _ in range(2))
    assert pickle.loads(pickle.dumps(second)) is second
    with pytest.raises(pickle.PicklingError, match="a later op has taken the name"):
        pickle.dumps(first)


def test_a_wrong_field_is_named():
    with pytest.raises(TypeError, match=r"^op\(\) .* 'space'"):
        tk.op(reference=abs)
    assert "space" in typing.get_type_hints(tk.op)
    assert typing.get_type_hints(tk.shapes.TensorMeta)["dtype"] is torch.dtype
