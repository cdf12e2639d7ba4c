"""`op.function`: the one way to give an op a function that users call."""

import re
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

from tkernels.bridge import library
from tkernels.bridge.gradients import Gradient, joined_to_graph, needs_gradient
from tkernels.bridge.parsing import has_no_aliases, without_aliases
from tkernels.core.arguments import tensors_in
from tkernels.core.context import current_context, observers
from tkernels.core.declaration import Function
from tkernels.core.dispatch import served_or_torch, skips_kernels, stop_if_explaining
from tkernels.core.inference import listed
from tkernels.core.op import Op, PublicFunction
from tkernels.core.parameters import Parameters
from tkernels.core.private import torch_internals
from tkernels.core.routing import TRACED, TRIVIAL_BYTES

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_is_compiling, _Tensor = torch.compiler.is_compiling, torch.Tensor
_functions = torch.library.Library("tkernels", "FRAGMENT")


def function(
    op: Op,
    *,
    like: Function | None = None,
    aten: Sequence[str] = (),
    schema: str | None = None,
    rule: Function | None = None,
    waits: bool = False,
    backward: Function | None = None,
    setup_context: Function | None = None,
    checked_as: Function | None = None,
    bytes_moved: Callable[..., int] | None = None,
    trains_here: Callable[[object], bool] | None = None,
    when_compiling: Function | None = None,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Declare a function that this op serves. With no options, its body is all that there is to it.

    Args:
        like: torch's function, for which this one is a drop-in. The body calls `op.serve`. Whatever it declines or
            refuses goes to `like`, so errors are torch's.
        aten: The overloads for which `enable()` calls the body, below autograd.
        schema: Of its entry in `torch.ops.tkernels`. Tracers see that entry, or `like` if there is one.
        rule: The entry's shape rule, or its fake kernel.
        waits: Whether it waits for the device, to learn the length of a result.
        backward: With `setup_context`, its gradient. A drop-in must save what `like` saves, in the same order.
        checked_as: `(function, *op_args)` calls the function so that it gives the op's result, for `check`; or
            judges the function itself, and returns None. By default the function gets the op's arguments.
        bytes_moved: Of a call. Most calls on a GPU are too small for the kernels, and this spares them the routing.
        trains_here: Whether an argument should get `backward` even if `like` computes the result.
        when_compiling: Stands in for a `like` that Dynamo cannot follow.
    """

    def declare(body: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        parameters, gradient = Parameters(body, leading=0), backward and Gradient(backward, setup_context)

        def trained(result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            if gradient and (needs_gradient(args) or (kwargs and needs_gradient([*kwargs.values()]))):
                return joined_to_graph(result, gradient, parameters.bind(args, _in_our_words(like, kwargs)))
            return result

        call: Any = body
        if like is not None:
            passed_on = like if trains_here is None else _with_our_backward(like, trained, trains_here)
            call = _drop_in(op, body, trained, like, passed_on, bytes_moved, when_compiling)
        entry = None
        if schema is not None and rule is not None:
            names = re.findall(r" (\w+)(?:=\w+)?[,)]", schema.partition(" ->")[0])

            def differentiate(args: Sequence[Any], compute: Callable[[], Any]) -> Any:
                return trained(compute(), (), dict(zip(names, args, strict=True)))

            entry = library.define(_functions, schema, call, rule, differentiate, like, waits=waits)
            call = call if like else _entry_when_traced(body, entry, names, re.findall(r"Tensor\[\] (\w+)", schema))
        if call is not body:  # Dynamo limits the recompiles of each code object, and a traceback should name this one.
            call.__code__ = call.__code__.replace(co_name=body.__name__, co_qualname=body.__name__)
            call = wraps(body)(call)
        op.functions.append(PublicFunction(call, checked_as, like, entry, dict.fromkeys(aten, body)))
        return call  # type: ignore[no-any-return]

    return declare


def _in_our_words(like: Function | None, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Only torch's functions in C take numpy's names, such as `axis`. A wrong use of one is judged by `like`."""
    if not kwargs or has_no_aliases(kwargs) or getattr(like, "__code__", None):
        return kwargs
    return without_aliases(kwargs)


def _holds(question: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return question(*args, **kwargs)
    except (TypeError, AttributeError, IndexError, ValueError, RuntimeError):  # Routing will tell what is wrong.
        return False


def _drop_in(
    op: Op,
    body: Function,
    trained: Function,
    like: Function,
    passed_on: Function,
    bytes_moved: Callable[..., int] | None,
    when_compiling: Function | None,
) -> Function:
    input_at, fewest = op.small_on_cpu or (0, 0)

    def serve(*args: Any, **kwargs: Any) -> Any:
        return trained(body(*args, **_in_our_words(like, kwargs)) if kwargs else body(*args), args, kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        if _is_compiling():  # Inductor fuses torch's own op with its neighbours, which beats any kernel of ours.
            return like(*args, **kwargs) if when_compiling is None else when_compiling(*args, **without_aliases(kwargs))
        context = current_context()
        if skips_kernels(context, args):  # All inline: one more Python call would cost a small call a tenth.
            if op.cpu is None:
                return like(*args, **kwargs) if kwargs else like(*args)
            input = args[input_at] if len(args) > input_at else kwargs.get("input")
            size = input.numel() if isinstance(input, _Tensor) else 1
            if type(size) is not int or size < fewest:  # A tracer's size is symbolic.
                return like(*args, **kwargs) if kwargs else like(*args)
        if torch_internals.is_traced():
            stop_if_explaining(op.name, TRACED)
            return like(*args, **kwargs)
        if bytes_moved and context.backend == "auto" and not (observers or context.is_steered):  # noqa: SIM102
            if not skips_kernels(context, args) and 0 < _holds(bytes_moved, args, kwargs) < TRIVIAL_BYTES:
                return passed_on(*args, **kwargs)
        return served_or_torch(op.name, serve, passed_on, args, kwargs)

    return call


def _with_our_backward(like: Function, trained: Function, trains_here: Callable[[object], bool]) -> Function:
    def passed_on(*args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        if not any(map(trains_here, given)) or kwargs.get("out") is not None or kwargs.get("sparse"):
            return like(*args, **kwargs)
        if any(type(each) not in (torch.Tensor, torch.nn.Parameter) for each in tensors_in(given)):
            return like(*args, **kwargs)
        with torch.no_grad():
            result = like(*args, **kwargs)
        return trained(result, args, kwargs)

    return passed_on


def _entry_when_traced(body: Function, entry: Any, names: list[str], lists: list[str]) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch_internals.lacks_data(args[0] if args else kwargs.get(names[0])):
            return body(*args, **kwargs)
        in_order = [listed(arg) if name in lists else arg for name, arg in zip(names, args, strict=False)]
        return entry(*in_order, **{name: listed(arg) if name in lists else arg for name, arg in kwargs.items()})

    return call
