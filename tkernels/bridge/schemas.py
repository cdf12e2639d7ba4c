"""The schema that torch's dispatcher needs, from a launcher's annotations or from the values of one call."""

import inspect
from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Any, Optional, Union, get_args, get_origin

import torch
from torch.types import Number

from tkernels.core.spec import Spec

Tensor = torch.Tensor
_Parameter = inspect.Parameter
# bool comes before int, of which it is a kind.
_KINDS: dict[Any, tuple[type, ...]] = {
    Tensor: (Tensor,),
    bool: (bool, torch.SymBool),
    int: (int, torch.SymInt),
    float: (float, torch.SymFloat),
    str: (str,),
    torch.dtype: (torch.dtype,),
    torch.device: (torch.device,),
    NoneType: (NoneType,),
}
_OPTIONAL_TENSOR = Optional[Tensor]  # noqa: UP045


def _kind_of(value: Any) -> Any:
    return next((kind for kind, types in _KINDS.items() if isinstance(value, types)), object)


def _hint_for(value: Any) -> Any:
    """The annotation that a parameter needs, to take this value."""
    if isinstance(value, (list, tuple)):
        hints = set(map(_hint_for, value)) or {int}
        mixed = _OPTIONAL_TENSOR if _OPTIONAL_TENSOR in hints else Number
        item = hints.pop() if len(hints) == 1 else mixed
        return Sequence[item]  # type: ignore[valid-type]
    return _OPTIONAL_TENSOR if value is None else _kind_of(value)


def _accepts(hint: Any, value: Any) -> bool:
    if get_origin(hint) in (Union, UnionType):
        return any(_accepts(option, value) for option in get_args(hint))
    if get_origin(hint) in (list, Sequence):
        return isinstance(value, (list, tuple)) and all(_accepts(get_args(hint)[0], item) for item in value)
    kind = _kind_of(value)
    return kind is hint or (kind, hint) == (int, float)


def _returns(count: int | None) -> Any:
    """The annotation of a result: a tuple of `count` tensors, or one tensor if `count` is None."""
    if count is None:
        return Tensor
    return tuple[(Tensor,) * count] if count else None  # type: ignore[misc]


def annotated_signature(op: Spec) -> inspect.Signature | None:
    """The op's signature with every annotation filled in, or None if it takes `*args`.

    A parameter with no annotation has the type of its default, or is a tensor. The result is one tensor unless `out` is
    annotated otherwise.
    """
    if op.parameters.is_variadic:
        return None
    try:
        declared = list(inspect.signature(op.launcher, eval_str=True).parameters.values())
    except NameError:  # An annotation names a local of the function that made the launcher.
        declared = list(inspect.signature(op.launcher).parameters.values())

    def annotated(parameter: inspect.Parameter) -> inspect.Parameter:
        if parameter.annotation is not _Parameter.empty:
            return parameter
        hint = Tensor if parameter.default is _Parameter.empty else _hint_for(parameter.default)
        return parameter.replace(annotation=Number if hint in (int, float) else hint)

    out = declared[1].annotation
    if get_origin(out) is tuple:
        returns = _returns(len(get_args(out)))
    else:
        returns = None if out is None or (op.mutated and out is _Parameter.empty) else Tensor
    own = [annotated(parameter) for parameter in declared if parameter.name in op.parameters.names]
    return inspect.Signature(own, return_annotation=returns)


def signature_of_call(op: Spec, args: Sequence[Any], outputs: int | None) -> inspect.Signature:
    parameters = [
        _Parameter(name, _Parameter.POSITIONAL_OR_KEYWORD, annotation=_hint_for(arg))
        for name, arg in zip(op.parameters.names_for(args), args, strict=True)
    ]
    return inspect.Signature(parameters, return_annotation=_returns(outputs))


def fits(signature: inspect.Signature, args: Sequence[Any], outputs: int | None) -> bool:
    hints = [parameter.annotation for parameter in signature.parameters.values()]
    return signature.return_annotation == _returns(outputs) and all(map(_accepts, hints, args))


def schema_of(op: Spec, signature: inspect.Signature) -> str | None:
    """The schema for this signature, or None if torch's dispatcher has no type for one of the parameters."""

    def prototype() -> None: ...

    prototype.__signature__ = signature  # type: ignore[attr-defined]
    written = [list(signature.parameters.values())[at] for at in op.mutated]
    try:
        return torch.library.infer_schema(prototype, mutates_args=[parameter.name for parameter in written])
    except (ValueError, TypeError):
        return None
