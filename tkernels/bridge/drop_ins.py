"""`@drop_in`: a function that users can write in place of one of torch's, with the same results and errors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

from tkernels.bridge.gradients import Gradient, joined_to_graph, needs_gradient
from tkernels.bridge.parsing import has_no_aliases, without_aliases
from tkernels.core.arguments import tensors_in
from tkernels.core.context import current_context, observers
from tkernels.core.declaration import CpuMinimum, Function
from tkernels.core.dispatch import serve_or_pass_to_torch, skips_kernels
from tkernels.core.parameters import Parameters
from tkernels.core.private.torch_internals import is_traced
from tkernels.core.routing import TRACED, TRIVIAL_BYTES, stop_if_explaining

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_is_compiling = torch.compiler.is_compiling


def drop_in(torch_function: Function) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Make a function a drop-in for `torch_function`. Pass the result to `Op.serves`, which completes it.

    The function's body calls `op.serve`. torch gets the calls that cannot gain from the op, without the body being
    run. It also gets each call for which the body raises, so that errors are torch's own.
    """

    def wrap(body: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        state = DropIn(torch_function, body, Parameters(body, leading=0))

        def call(*args: Any, **kwargs: Any) -> Any:
            if _is_compiling():  # Inductor fuses torch's own op with its neighbours, which beats any kernel of ours.
                if state.when_compiling is None:
                    return torch_function(*args, **kwargs)
                return state.when_compiling(*args, **without_aliases(kwargs))

            context = current_context()
            has_no_kernels = skips_kernels(context, args)
            if has_no_kernels and not (state.cpu_minimum and state.cpu_minimum.is_reached(args, kwargs)):
                return torch_function(*args, **kwargs) if kwargs else torch_function(*args)

            if is_traced():
                stop_if_explaining(state.op_name, TRACED)
                return torch_function(*args, **kwargs)

            # Most calls on a GPU are too small for the kernels. Unless a tool is watching, they skip the routing.
            is_ordinary = context.backend == "auto" and not (has_no_kernels or observers or context.is_steered)
            if is_ordinary and state.is_trivial(args, kwargs):
                return state.run_torch(*args, **kwargs)

            return serve_or_pass_to_torch(state.op_name, state.run_body, state.run_torch, args, kwargs)

        wrapper = named_like(body, call)
        drop_ins[wrapper] = state
        return wrapper

    return wrap


@dataclass(slots=True)
class DropIn:
    """What the wrapper of a drop-in works with. `Op.serves` sets the fields that have defaults, and explains them."""

    torch_function: Function
    body: Function
    parameters: Parameters
    op_name: str = ""
    cpu_minimum: CpuMinimum | None = None  # None if the op has no `cpu` function.
    gradient: Gradient | None = None
    bytes_moved: Callable[..., int] | None = None
    use_backward_kernel: Callable[[object], bool] | None = None
    when_compiling: Function | None = None

    def is_trivial(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        try:
            return self.bytes_moved is not None and 0 < self.bytes_moved(*args, **kwargs) < TRIVIAL_BYTES
        except (TypeError, AttributeError, IndexError, ValueError, RuntimeError):
            return False  # The call is wrong, and the usual path will say how.

    def run_body(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self.body(*args, **self._normalize_numpy_kwargs(kwargs)) if kwargs else self.body(*args)
        return self.with_gradient(result, args, kwargs)

    def run_torch(self, /, *args: Any, **kwargs: Any) -> Any:
        """torch's result. Its gradient is torch's too, unless the op's backward kernel is worth it."""
        if self.use_backward_kernel is None or not self._takes_backward_kernel(args, kwargs):
            return self.torch_function(*args, **kwargs)
        with torch.no_grad():
            result = self.torch_function(*args, **kwargs)
        return self.with_gradient(result, args, kwargs)

    def with_gradient(self, result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`result`, joined to autograd's graph if an argument needs that."""
        if self.gradient and (needs_gradient(args) or (kwargs and needs_gradient([*kwargs.values()]))):
            in_order = self.parameters.bind(args, self._normalize_numpy_kwargs(kwargs))
            return joined_to_graph(result, self.gradient, in_order)
        return result

    def _takes_backward_kernel(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        assert self.use_backward_kernel is not None
        given = (*args, *kwargs.values())
        if not any(map(self.use_backward_kernel, given)) or kwargs.get("out") is not None or kwargs.get("sparse"):
            return False
        return all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in tensors_in(given))

    def _normalize_numpy_kwargs(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """torch's functions in C also take NumPy's names, such as `axis` for `dim`. Those in Python do not."""
        if not kwargs or has_no_aliases(kwargs) or hasattr(self.torch_function, "__code__"):
            return kwargs
        return without_aliases(kwargs)


# By the function that users call.
drop_ins: dict[Function, DropIn] = {}


def named_like(body: Callable[Arguments, Result], wrapper: Any) -> Callable[Arguments, Result]:
    """`functools.wraps`, and a code object of the wrapper's own.

    Dynamo limits the recompiles of each code object, and a traceback shows the code's name.
    """
    wrapper.__code__ = wrapper.__code__.replace(co_name=body.__name__, co_qualname=body.__name__)
    return wraps(body)(wrapper)
