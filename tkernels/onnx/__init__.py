"""ONNX's forms of the ops, on torch tensors, and Paddle's gather as an ONNX model."""

from tkernels import pickling
from tkernels.onnx.lowering import lower_gather
from tkernels.onnx.operators import concat, gather, gather_elements, gather_nd

__all__ = ["concat", "gather", "gather_elements", "gather_nd", "lower_gather"]

pickling.publish(__name__)
