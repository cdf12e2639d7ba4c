"""ONNX's versions of the ops, which take torch tensors, and `lower_gather`, which builds an ONNX model of a gather."""

from tkernels import pickling
from tkernels.onnx.lowering import lower_gather
from tkernels.onnx.operators import concat, gather, gather_elements, gather_nd

__all__ = ["concat", "gather", "gather_elements", "gather_nd", "lower_gather"]

pickling.publish(__name__)
