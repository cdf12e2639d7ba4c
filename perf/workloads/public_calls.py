"""Turns a call of an op into the call that a program makes, and pairs that with what it would call in plain torch.

A recording names ops, but programs call public functions. Those take other arguments, and have quicker ways for small
calls and for a CPU.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch

import tkernels as tk
from tkernels.bridge.op import Op
from tkernels.core.declaration import Function
from tkernels.ops.sampling.rules import FlatSample
from tkernels.perf.rivals import baselines
from tkernels.perf.workloads.pairings import PAIRINGS
from tkernels.testing.check.function_check import WayToCall, ways_to_call


class PublicCall(NamedTuple):
    function: Function
    baseline: Function
    args: Sequence[Any]


class _Captured(Exception):
    """Its arguments are a call's positional arguments and its keywords."""


def public_call(op: Op, op_args: Sequence[Any]) -> PublicCall:
    if not op.is_built_in:
        return PublicCall(op.apply, op.rival, op_args)

    ways = [way for way in ways_to_call(op) if way.callee is way.function.call]
    # The last of several ways to call one function is its plain one.
    paired = [way for way in reversed(ways) if way.callee in PAIRINGS]
    way = next((way for way in ways if way.is_drop_in), None) or next(iter(paired), ways[0])
    args, kwargs = _arguments_for(way, op_args)

    function = way.callee
    if way.function.like is not None:
        baseline = way.function.like
    elif function is tk.reindex:
        baseline = _reindex
    elif function in PAIRINGS:
        baseline = PAIRINGS[function].baseline
    else:  # torch has nothing like it, as for the samplers. So the rival is our function in plain torch.
        function = partial(_comparable_result, function)
        baseline = partial(_on_torch_backend, function)
    return PublicCall(partial(function, **kwargs), partial(baseline, **kwargs), args)


def _arguments_for(way: WayToCall, op_args: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    def capture(*args: Any, **kwargs: Any) -> NoReturn:
        raise _Captured(args, kwargs)

    try:
        WayToCall(way.op, way.function, callee=capture)(*op_args)
    except _Captured as captured:
        args, kwargs = captured.args
        return args, kwargs
    raise AssertionError(f"{way} was not called")


def _reindex(x: torch.Tensor, neighbors: Any, counts: Any, *, value_buffer: Any, index_buffer: Any) -> Any:
    buffers = [] if index_buffer is None else [index_buffer]
    return baselines.reindex(x, neighbors, counts[0] if len(counts) == 1 else torch.cat(counts), *buffers)


def _comparable_result(function: Function, *args: Any, **kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    if isinstance(result, (tk.Sample, FlatSample)):
        return [result.nodes, result.src, result.dst, result.edges]
    return result


def _on_torch_backend(function: Function, *args: Any, **kwargs: Any) -> Any:
    with tk.backend("torch"):
        return function(*args, **kwargs)
