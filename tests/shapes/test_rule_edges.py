import dataclasses
import inspect
import pickle

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import tkernels as tk
from tkernels import shapes
from tkernels.shapes import TensorMeta, infermeta


def floats(*shape):
    return TensorMeta(shape, torch.float32)


def ids(*shape):
    return TensorMeta(shape, torch.int64)


def test_a_meta_is_a_frozen_value():
    meta = TensorMeta([np.int64(2), -1], torch.int8, "NHWC", [[0, np.int32(2)]])
    assert (meta.shape, meta.layout, meta.lod) == ((2, -1), "NHWC", ((0, 2),))
    assert type(meta.shape[0]) is int
    assert {meta, pickle.loads(pickle.dumps(meta))} == {TensorMeta((2, -1), torch.int8, "NHWC", ((0, 2),))}
    assert dataclasses.replace(meta, shape=[7]).shape == (7,)
    with pytest.raises(dataclasses.FrozenInstanceError):
        meta.shape = ()


@pytest.mark.parametrize(
    ("strides", "layout"),
    [((60, 20, 5, 1), "NCHW"), ((60, 1, 15, 3), "NHWC"), ((120, 1, 30, 6), "NHWC"), ((20, 0, 5, 1), "NCHW")],
)
def test_layout_comes_from_strides(strides, layout):
    tensor = torch.zeros(240).as_strided((2, 3, 4, 5), strides)
    assert TensorMeta.from_tensor(tensor) == TensorMeta((2, 3, 4, 5), torch.float32, layout)


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (lambda: shapes.cat([floats(-1), floats(3, 4)], 1), (3, 4)),
        (lambda: shapes.cat([floats(-1), floats(3)]), (-1,)),
        (lambda: shapes.cat([floats(-1, 2), floats(0, 3)], 1), (0, 5)),
        (lambda: shapes.stack([floats(-1, 2), floats(3, -1)], 1), (3, 2, 2)),
        (lambda: shapes.take_along_dim(floats(-1, 1, -1, 9), ids(1, -1, 5, 2), 3), (-1, -1, 5, 2)),
        (lambda: shapes.gather_nd(floats(4, -1, 7), ids(-1, 3, 1), 1), (4, 3, 7)),
        (lambda: shapes.gather_cat([floats(9, 2), floats(-1, 3)], [ids(-1), ids(6)]), (6, 5)),
        (lambda: shapes.searchsorted(floats(3, -1), floats(-1, 8), sorter=ids(-1, 5)), (3, 8)),
        (lambda: shapes.bucketize(2.5, floats(-1)), ()),
        (lambda: infermeta.gather(floats(3, 4), ids(5, 1), ids(1)), (-1, -1)),
        (lambda: infermeta.gather(floats(3, 4), ids(), ids()), (-1,)),
        (lambda: infermeta.flatten(floats(2**31, 2**31), 0, 1), (2**62,)),
    ],
)
def test_known_sizes_are_kept_and_filled_in(call, shape):
    assert call().shape == shape


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: floats(2, -2), ValueError, "shape must hold sizes"),
        (lambda: floats(2.0), ValueError, "shape must hold sizes"),
        (lambda: floats(None), ValueError, "-1 for an unknown one"),
        (lambda: TensorMeta((), "float32"), TypeError, "torch.dtype"),
        (lambda: TensorMeta((), torch.int8, "HWC"), ValueError, "Layout"),
        (lambda: TensorMeta((2,), torch.int8, lod=[0, 2]), TypeError, "for each level"),
        (lambda: shapes.cat(floats(2)), TypeError, "list or tuple"),
        (lambda: shapes.cat([floats(2), None]), TypeError, r"tensors\[1\]"),
        (lambda: shapes.cat([floats(2)], 0.0), TypeError, "dim must be an int"),
        (lambda: shapes.cat([floats(1, -1), floats(1, 2), floats(1, 3)]), RuntimeError, r"\(1, 2\) and \(1, 3\)"),
        (lambda: shapes.stack([floats(2), floats(3)]), RuntimeError, r"\(2,\) and \(3,\)"),
        (lambda: shapes.gather_nd(floats(2, 3), ids(4, -1)), ValueError, "must be known"),
        (lambda: shapes.gather_nd(floats(2, 3), ids(2, 1), -1), ValueError, "batch_dims"),
        (lambda: shapes.gather_cat([floats(2, 3)] * 2, [ids(1), floats(1)]), TypeError, r"indices\[1\]"),
        (lambda: shapes.gather_cat([floats(2, 3)] * 2, [ids(1), ids(2)]), ValueError, "one length"),
        (lambda: shapes.searchsorted(floats(3), floats(2), sorter=ids(4)), RuntimeError, "sorter"),
        (lambda: shapes.searchsorted(floats(3), floats(2), right=True, side="left"), RuntimeError, "side"),
        (lambda: shapes.bucketize(floats(), floats(2**31 - 1), out_int32=True), RuntimeError, "out_int32"),
        (lambda: shapes.bucketize_columns(floats(4, 2), [floats(3)]), ValueError, "2 columns"),
        (lambda: shapes.factorize(ids(2**31 - 1)), ValueError, "at most"),
        (lambda: shapes.reindex(ids(2), ids(2**31 - 3), ids(2)), ValueError, "at most"),
        (lambda: shapes.reindex(ids(2), ids(5), ids(3)), ValueError, "one entry for each"),
        (lambda: shapes.reindex(ids(2), ids(0), ids(0)), ValueError, "one entry for each"),
        (lambda: shapes.reindex(ids(0), ids(0), ids(2)), ValueError, "one entry for each"),
        (lambda: shapes.reindex(ids(-1), ids(5), [ids(2), ids(3)]), ValueError, "one entry for each"),
        (lambda: shapes.reindex(ids(2), [ids(5)] * 3, [ids(2)] * 2), ValueError, "3 edge types"),
        (lambda: infermeta.concat([floats(2)], ids(2)), ValueError, "one value"),
        (lambda: infermeta.concat([floats(2), floats(2, 2)], ids(1)), ValueError, "one rank"),
        (lambda: infermeta.gather(floats(2), ids(2), floats(1)), TypeError, "axis"),
    ],
)
def test_refusals_name_the_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


def test_limits_put_no_guard_on_a_dynamic_size():
    mode = FakeTensorMode(shape_env=ShapeEnv())
    x, neighbors = (mode.from_tensor(torch.zeros(size, dtype=torch.int64)) for size in (3, 7))
    before = len(mode.shape_env.guards)
    shapes.reindex_padded(x, neighbors, x)
    shapes.factorize(x)
    shapes.bucketize(x, neighbors, out_int32=True)
    assert mode.shape_env.guards[before:] == []


def test_backed_sizes_that_disagree_raise_the_usual_exception():
    mode = FakeTensorMode(shape_env=ShapeEnv())
    with pytest.raises(ValueError, match="outside dim 0"):
        infermeta.concat([mode.from_tensor(torch.zeros(2, size)) for size in (3, 4)], 0)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("unbacked_dim", range(4))
def test_cat_keeps_the_layout_of_a_tensor_with_an_unbacked_size(memory_format, unbacked_dim):
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        shape = [2, 3, 4, 5]
        shape[unbacked_dim] = mode.shape_env.create_unbacked_symint()
        tensor = torch.empty(shape, memory_format=memory_format)
        assert shapes.cat([tensor, tensor], 1).memory_format == memory_format


def test_cat_asserts_at_run_time_that_an_unbacked_vector_among_matrices_is_empty():
    env = ShapeEnv()
    length = env.create_unbacked_symint()
    assert shapes.cat([floats(length), floats(3, 4)], 1).shape == (3, 4)
    [runtime_assert] = [each for asserts in env.deferred_runtime_asserts.values() for each in asserts]
    assert str(runtime_assert.expr) == "Eq(u0, 0)"


@pytest.mark.parametrize("name", [name for name in shapes.__all__ if callable(getattr(tk, name, None))])
def test_a_rule_takes_the_options_of_its_op(name):
    def parameters(function):
        listed = inspect.signature(function).parameters.values()
        return {each.name: (each.kind == each.KEYWORD_ONLY or at, each.default) for at, each in enumerate(listed)}

    assert parameters(getattr(shapes, name)) == parameters(getattr(tk, name))


def test_a_rule_checks_its_options():
    assert shapes.embedding(ids(8), floats(9, 4), padding_idx=-9, sparse=True) == floats(8, 4)
    with pytest.raises(AssertionError, match="padding_idx must be within 9 rows"):
        shapes.embedding(ids(8), floats(9, 4), padding_idx=9)
    assert shapes.gather(floats(9), 0, ids(3), sparse_grad=True, out=floats(0)) == floats(3)
    with pytest.raises(RuntimeError, match=r"out must be torch\.float32"):
        shapes.gather(floats(9), 0, ids(3), out=ids(3))
    assert shapes.cat([ids(2), ids(3)], out=floats(0)) == floats(5)
    with pytest.raises(TypeError, match="cannot be cast"):
        shapes.cat([floats(2)], out=ids(0))


def test_a_meta_counts_its_elements_and_bytes():
    metas = [floats(3, 5), ids(), floats(0, 4), floats(-1, 4), floats(-1, -1)]
    assert [(meta.numel(), meta.nbytes) for meta in metas] == [(15, 60), (1, 8), (0, 0), (-1, -1), (-1, -1)]


@pytest.mark.parametrize("fanouts", [[], [2], [3, 2], [2, 0, -1]])
def test_the_largest_sample_is_that_of_a_tree(fanouts):
    children = torch.arange(2, 80)
    forest, seeds = tk.Graph(torch.stack([children, (children - 2) // 3]), 80), torch.tensor([0, 1])
    sample = tk.sample_neighbors(forest, seeds, fanouts, random_seed=0, disjoint=True)
    for name, bound in shapes.largest_sample(seeds, fanouts, disjoint=True)._asdict().items():
        assert bound == TensorMeta.from_tensor(getattr(sample, name))


@pytest.mark.parametrize(("seeds", "fanouts"), [(4, [2, -1, 3]), (-1, [2])])
def test_a_sample_with_no_bound_is_unknown(seeds, fanouts):
    assert shapes.largest_sample(ids(seeds), fanouts) == (*[ids(-1)] * 4, None)
