"""Models from `lower_gather` and from `torch.onnx.export`, checked by onnx and run by onnxruntime."""

import io

import pytest
import torch

import tkernels as tk
from tkernels.shapes import TensorMeta

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

X = torch.arange(60.0).view(3, 4, 5)

torchscript = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::UserWarning"
)


def run_model(model, *inputs):
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    feed = {spec.name: tensor.numpy() for spec, tensor in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(output) for output in session.run(None, feed)]


def operators(model):
    return [node.op_type for node in model.graph.node]


def meta(tensor):
    return TensorMeta.from_tensor(tensor)


@pytest.mark.parametrize("asked", [None, 13, 21])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("index", "axis", "opset", "operator"),
    [
        ([2, 0, -1], 0, 7, "Gather"),
        ([3, 3], -1, 7, "Gather"),
        ([], 1, 7, "Gather"),
        (2, 1, 7, "Gather"),
        ([[2], [-3]], None, 11, "GatherND"),
        ([[2, 3], [0, -1]], -3, 11, "GatherND"),
        ([[[2, 3, 4]]], 0, 11, "GatherND"),
        ([[3], [0]], 1, 11, "Gather"),
        ([[4]], torch.tensor([-1]), 11, "Gather"),
    ],
)
def test_lowered_gather_gives_our_result(index, axis, opset, operator, dtype, asked):
    index = torch.tensor(index, dtype=dtype)
    model = tk.onnx.lower_gather(meta(X), meta(index), axis, asked)
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", asked or opset)]
    assert operators(model)[-1] == operator
    assert ("Cast" in operators(model)) == (operator == "GatherND" and dtype == torch.int32)
    is_tuples = index.ndim > 1 and index.shape[1:] != (1,)
    expected = tk.paddle.gather_nd(X, index) if is_tuples else tk.paddle.gather(X, index, axis)
    torch.testing.assert_close(run_model(model, X, index), [expected], rtol=0, atol=0)


@pytest.mark.parametrize("picks", [0, 1, 6])
@pytest.mark.parametrize("axis", [0, 1])
def test_unknown_sizes_stay_open(picks, axis):
    model = tk.onnx.lower_gather(TensorMeta((-1, -1, 5), X.dtype), TensorMeta((-1, 1), torch.int64), axis)
    assert [dim.dim_value or None for dim in model.graph.output[0].type.tensor_type.shape.dim] == [None, None, 5]
    index = torch.arange(picks).view(picks, 1) % 3
    assert torch.equal(*run_model(model, X, index), tk.paddle.gather(X, index, axis))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.uint32, torch.int64, torch.half, torch.double])
def test_lowered_gather_keeps_the_dtype(dtype):
    x, index = X.to(dtype), torch.tensor([[1, 2]])
    [output] = run_model(tk.onnx.lower_gather(meta(x), meta(index), 0), x, index)
    assert (output.dtype, output.tolist()) == (dtype, [x[1, 2].tolist()])


def test_bfloat16_raises_the_lowest_opset():
    model = tk.onnx.lower_gather(meta(X.bfloat16()), TensorMeta((2,), torch.int64), 0)
    onnx.checker.check_model(model, full_check=True)
    assert model.opset_import[0].version == 13


@pytest.mark.parametrize(
    ("index_shape", "axis", "opset", "error", "cause"),
    [
        ((2,), TensorMeta((1,), torch.int64), None, ValueError, "constant"),
        ((2,), 3, None, IndexError, "axis"),
        ((2,), 0, 6, ValueError, "at least 7"),
        ((2,), 0, 999, ValueError, "at most"),
        ((2, 1), 0, 10, ValueError, "at least 11"),
        ((2, 1), 1, 10, ValueError, "at least 11"),
        ((2, 2), 1, None, ValueError, "axis must be 0"),
        ((2, 1, 1), -1, None, ValueError, "axis must be 0"),
        ((2, -1), 0, None, ValueError, "must be known"),
        ((2, 4), 0, None, ValueError, "too long"),
        ((2, 0), 0, None, ValueError, "empty index tuples"),
    ],
)
def test_lower_gather_refusals(index_shape, axis, opset, error, cause):
    with pytest.raises(error, match=cause):
        tk.onnx.lower_gather(meta(X), TensorMeta(index_shape, torch.int64), axis, opset)


class GathersAndConcats(torch.nn.Module):
    def forward(self, x, index):
        wrapped, table = index - 2, x.flatten(1)
        pairs = torch.stack([wrapped, index], 1)
        spread = index.view(1, -1, 1)
        return (
            tk.cat([x, x], 1),
            tk.stack([x, x], 2),
            tk.index_select(x, 1, index),
            tk.gather(x, 1, spread),
            tk.embedding(index, table),
            tk.gather_nd(x, pairs),
            tk.gather_cat([table, x[:, 0]], [index, index]),
            tk.paddle.gather(x, wrapped[:, None].int(), -1),
            tk.paddle.gather(x, wrapped[0]),
            tk.paddle.gather_nd(x, pairs.int()),
            tk.paddle.concat([x, x], -1),
            tk.onnx.gather(x, pairs, 1),
            tk.onnx.gather_nd(x, x[:, :2, :1].long() % 4 - 2, 1),
            tk.onnx.concat([x, x], 0),
        )


def assert_exported_module_agrees(model):
    assert {node.domain for node in model.graph.node} == {""}
    assert not model.functions
    assert {"Gather", "GatherElements", "Concat"} <= set(operators(model))
    for args in ((X, torch.tensor([2, 0])), (torch.cat([X, X + 1]), torch.tensor([0, 1, 3, 3, 2]))):
        torch.testing.assert_close(run_model(model, *args), list(GathersAndConcats()(*args)), rtol=0, atol=0)


@torchscript
def test_an_exported_index_wraps_only_once():
    class Gather(torch.nn.Module):
        def forward(self, x, index):
            return tk.onnx.gather(x, index)

    file = io.BytesIO()
    torch.onnx.export(Gather(), (X, torch.tensor([0])), file, dynamo=False)
    model = onnx.load_from_string(file.getvalue())
    assert torch.equal(*run_model(model, X, torch.tensor([-3])), X[:1])
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument, match="out of data bounds"):
        run_model(model, X, torch.tensor([-4]))


def test_export_gives_standard_nodes_for_any_batch_size():
    dynamic = ({0: torch.export.Dim("rows")}, {0: torch.export.Dim("picks")})
    program = torch.onnx.export(
        GathersAndConcats().eval(), (X, torch.tensor([1, 0])), dynamic_shapes=dynamic, verbose=False
    )
    assert_exported_module_agrees(program.model_proto)


@torchscript
def test_the_torchscript_exporter_does_too():
    file = io.BytesIO()
    names = {"input_names": ["x", "index"], "dynamic_axes": {"x": [0], "index": [0]}}
    torch.onnx.export(GathersAndConcats(), (X, torch.tensor([1, 0])), file, dynamo=False, **names)
    assert_exported_module_agrees(onnx.load_from_string(file.getvalue()))


class Pooled(torch.nn.Module):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce

    def forward(self, x, index, offsets):
        both = tk.gather_cat([x, x + 1], [index, index], offsets=[offsets, offsets], reduce=self.reduce)
        return tk.gather_reduce(x, index, offsets, self.reduce), both


@torchscript
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_pooled_gathers_export_for_any_bags(reduce, dynamo):
    module, table, file = Pooled(reduce).eval(), torch.arange(20.0).view(5, 4) - 9, io.BytesIO()
    args = (table, torch.tensor([4, 0, 0, 1, 3, 2]), torch.tensor([0, 3, 3, 6]))
    if dynamo:
        dynamic = (None, {0: torch.export.Dim.DYNAMIC}, {0: torch.export.Dim.DYNAMIC})
        model = torch.onnx.export(module, args, dynamic_shapes=dynamic, verbose=False).model_proto
    else:
        names = {"input_names": ["x", "index", "offsets"], "dynamic_axes": {"index": [0], "offsets": [0]}}
        torch.onnx.export(module, args, file, dynamo=False, **names)
        model = onnx.load_from_string(file.getvalue())
    # The second has empty bags at both ends, and indices in no bag.
    for each in (args, (table, torch.tensor([1, 4, 2, 2, 0, 3, 1, 1]), torch.tensor([1, 1, 2, 6, 7, 7]))):
        torch.testing.assert_close(run_model(model, *each), list(module(*each)))
