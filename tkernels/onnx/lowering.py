"""`lower_gather`, which builds an ONNX model of Paddle's `gather` in the way that Paddle2ONNX maps that op.

The `onnx` package is optional, so the functions here import it only when they are called.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch

from tkernels.core.version import __version__
from tkernels.shapes import TensorMeta, dialects, gathers, infermeta
from tkernels.shapes.sizes import as_int, require_index
from tkernels.shapes.tensor_meta import Shaped

if TYPE_CHECKING:
    import onnx

# The lowest opset that a model may use, depending on what it needs.
_GATHER_OPSET = 7
_GATHER_ND_OPSET = 11
_BFLOAT16_OPSET = 13

# The dtypes that Gather and GatherND take, each with its name in `onnx.TensorProto`.
_ELEMENT_TYPES = {
    torch.bool: "BOOL",
    torch.uint8: "UINT8",
    torch.uint16: "UINT16",
    torch.uint32: "UINT32",
    torch.uint64: "UINT64",
    torch.int8: "INT8",
    torch.int16: "INT16",
    torch.int32: "INT32",
    torch.int64: "INT64",
    torch.bfloat16: "BFLOAT16",
    torch.float16: "FLOAT16",
    torch.float32: "FLOAT",
    torch.float64: "DOUBLE",
    torch.complex64: "COMPLEX64",
    torch.complex128: "COMPLEX128",
}


class _Lowered(NamedTuple):
    """The nodes of a graph that computes `out` from `x` and `index`, and the shape and dtype of `out`."""

    nodes: list[onnx.NodeProto]
    output: TensorMeta


def lower_gather(
    x_meta: Shaped, index_meta: Shaped, axis: int | torch.Tensor | None, opset: int | None = None
) -> onnx.ModelProto:
    """An ONNX model of Paddle's `gather`, with the inputs `x` and `index` and the output `out`.

    A 0-D or 1-D index becomes a `Gather`, which needs opset 7. An index of higher rank needs opset 11. Along axis 0 it
    becomes a `GatherND`. Along any other axis it must have shape `[N, 1]`, and is flattened for a `Gather`. bfloat16
    needs opset 13.

    Args:
        x_meta: The shape and dtype of `x`, as a `TensorMeta` or a tensor.
        index_meta: The same for `index`.
        axis: An int or a tensor of one element. None means 0.
        opset: The model's opset. By default it is the lowest one that the model can use.
    """
    try:
        import onnx
    except ImportError as error:
        raise ImportError("lower_gather needs the onnx package: pip install 'tkernels[onnx]'") from error

    if isinstance(axis, TensorMeta):
        raise ValueError("axis must be a constant, but is known only at run time")
    axis = 0 if axis is None else dialects.axis_value(axis)
    axis = dialects.axis_of("x_meta", x_meta, axis)
    dialects.require_dtype("x_meta", x_meta, list(_ELEMENT_TYPES))
    require_index("index_meta", index_meta)
    opset = _choose_opset(x_meta, index_meta, opset)

    if index_meta.ndim > 1 and axis == 0:
        lowered = _as_gather_nd(x_meta, index_meta)
    else:
        lowered = _as_gather(x_meta, index_meta, axis)

    graph = onnx.helper.make_graph(
        lowered.nodes,
        name="gather",
        inputs=[_value_info("x", x_meta), _value_info("index", index_meta)],
        outputs=[_value_info("out", lowered.output)],
    )
    opset_imports = [onnx.helper.make_opsetid(domain="", version=opset)]
    return onnx.helper.make_model(
        graph,
        opset_imports=opset_imports,
        # By default onnx would write its newest IR version, which older runtimes refuse.
        ir_version=onnx.helper.find_min_ir_version_for(opset_imports),
        producer_name="tkernels",
        producer_version=__version__,
    )


def _choose_opset(x: Shaped, index: Shaped, requested: int | None) -> int:
    """The requested opset, after checking that it can be used, or else the lowest one that can."""
    from onnx import defs

    if x.dtype == torch.bfloat16:
        lowest = _BFLOAT16_OPSET
        cause = "bfloat16"
    else:
        lowest = _GATHER_ND_OPSET if index.ndim > 1 else _GATHER_OPSET
        cause = f"a {index.ndim}-D index"
    highest = defs.onnx_opset_version()

    opset = lowest if requested is None else as_int("opset", requested)
    if opset < lowest:
        raise ValueError(f"opset must be at least {lowest} for {cause}, but is {opset}")
    if opset > highest:
        raise ValueError(f"opset must be at most {highest} with the installed onnx, but is {opset}")
    return opset


def _as_gather(x: Shaped, index: Shaped, axis: int) -> _Lowered:
    from onnx import TensorProto, helper

    if index.ndim <= 1:
        nodes = [helper.make_node("Gather", ["x", "index"], ["out"], axis=axis)]
    elif dialects.is_column(index):
        # The index is flattened by Reshape and not by Squeeze, whose signature changes at opset 13.
        flat_shape = helper.make_tensor("flat", TensorProto.INT64, dims=[1], vals=[-1])
        nodes = [
            helper.make_node("Constant", [], ["flat"], value=flat_shape),
            helper.make_node("Reshape", ["index", "flat"], ["flat_index"]),
            helper.make_node("Gather", ["x", "flat_index"], ["out"], axis=axis),
        ]
    else:
        raise ValueError(
            f"axis must be 0 for an index of shape {list(index.shape)}, but is {axis}; only [N, 1] takes another"
        )
    return _Lowered(nodes, infermeta.gather(x, index, axis))


def _as_gather_nd(x: Shaped, index: Shaped) -> _Lowered:
    from onnx import TensorProto, helper

    output = gathers.gather_nd(x, index)
    if index.shape[-1] == 0:
        raise ValueError("GatherND takes no empty index tuples, but the last size of the index is 0")

    if index.dtype == torch.int64:
        nodes = [helper.make_node("GatherND", ["x", "index"], ["out"])]
    else:
        nodes = [
            helper.make_node("Cast", ["index"], ["index_int64"], to=TensorProto.INT64),
            helper.make_node("GatherND", ["x", "index_int64"], ["out"]),
        ]
    return _Lowered(nodes, output)


def _value_info(name: str, meta: Shaped) -> onnx.ValueInfoProto:
    """The description of one of the graph's inputs or outputs. Unknown and symbolic sizes are left open."""
    from onnx import TensorProto, helper

    element_type = TensorProto.DataType.Value(_ELEMENT_TYPES[meta.dtype])
    shape = [size if type(size) is int and size >= 0 else None for size in meta.shape]
    return helper.make_tensor_value_info(name, element_type, shape)
