"""The public functions of an op: all that users can call to reach it. `check` runs every one of them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from tkernels.bridge import library
from tkernels.bridge.drop_ins import DropIn, named_like
from tkernels.core.declaration import Function
from tkernels.core.inference import listed
from tkernels.core.private import torch_internals

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_LIBRARY = torch.library.Library("tkernels", "FRAGMENT")


@dataclass(frozen=True)
class PublicFunction:
    """One way to reach an op. `Op.serves` explains the fields."""

    call: Function
    checked_as: Function | None = None
    # For a drop-in, the function of torch's that it stands in for.
    like: Function | None = None
    # Its overload in `torch.ops.tkernels`.
    entry: Function | None = None
    # The aten overloads that `enable()` overrides, each with the function that it then calls.
    aten: dict[str, Function] = field(default_factory=dict)


class TorchOp(NamedTuple):
    """A function's entry in `torch.ops.tkernels`, by which a graph can hold it whole."""

    schema: str
    # It gives the metas of the results, or fake tensors.
    rule: Function
    # Whether the function waits for the device, to learn the length of a result.
    waits: bool = False

    @property
    def parameter_names(self) -> list[str]:
        return re.findall(r" (\w+)(?:=\w+)?[,)]", self.schema.partition(" ->")[0])


def traced_as_torch_op(body: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function that tracers cannot follow. They see its `TorchOp` instead, which `Op.serves` must be given."""
    traced = _Traced()

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch_internals.lacks_data(args[0] if args else kwargs.get(traced.names[0])):
            return body(*args, **kwargs)
        # Where the function takes a tensor or a list, the schema takes only a list.
        in_order = [listed(arg) if name in traced.lists else arg for name, arg in zip(traced.names, args, strict=False)]
        by_name = {name: listed(arg) if name in traced.lists else arg for name, arg in kwargs.items()}
        return traced.entry(*in_order, **by_name)

    wrapper = named_like(body, call)
    _traced[wrapper] = body, traced
    return wrapper


class _Traced:
    """What `define_torch_op` tells the wrapper of `traced_as_torch_op`."""

    entry: Function
    names: list[str]
    lists: list[str]


_traced: dict[Function, tuple[Function, _Traced]] = {}


def define_torch_op(torch_op: TorchOp, function: Function, drop_in: DropIn | None) -> Function:
    """Define the entry of a function that is decorated with `drop_in` or with `traced_as_torch_op`, and return it."""
    names = torch_op.parameter_names

    def differentiate(args: Sequence[Any], compute: Callable[[], Any]) -> Any:
        result = compute()
        return result if drop_in is None else drop_in.with_gradient(result, (), dict(zip(names, args, strict=True)))

    body, traced = (function, None) if drop_in is not None else _traced[function]
    entry: Function = library.define(
        _LIBRARY,
        torch_op.schema,
        implementation=body,
        rule=torch_op.rule,
        differentiate=differentiate,
        in_torch=None if drop_in is None else drop_in.torch_function,
        waits=torch_op.waits,
    )
    if traced is not None:
        traced.entry, traced.names, traced.lists = entry, names, re.findall(r"Tensor\[\] (\w+)", torch_op.schema)
    return entry
