"""The two ways to declare an op: `tkernels.op` for a user's, and `declare_built_in` for ours."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import ParamSpec, TypeAlias

from tkernels.bridge.op import Op
from tkernels.bridge.registry import registry
from tkernels.core.declaration import Declaration, Function

Fields = ParamSpec("Fields")
Decorator: TypeAlias = Callable[[Function], Op]


def _taking_fields_of(
    record: Callable[Fields, Declaration],
) -> Callable[[Callable[[Declaration], Decorator]], Callable[Fields, Decorator]]:
    """Turn a function of a record into a function of the record's fields, for callers, `help` and mypy alike."""

    def convert(function: Callable[[Declaration], Decorator]) -> Callable[Fields, Decorator]:
        signature = inspect.signature(record).replace(return_annotation=Decorator)

        def with_fields(*args: Fields.args, **kwargs: Fields.kwargs) -> Decorator:
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:  # Python's own message would name the record.
                raise TypeError(f"{function.__name__}() takes its fields by keyword: {error}") from None
            return function(record(*args, **kwargs))

        _summary, _, documented_fields = (record.__doc__ or "").partition("\n\n")
        with_fields.__name__ = with_fields.__qualname__ = function.__name__
        with_fields.__doc__ = f"{function.__doc__}\n\n{documented_fields}"
        with_fields.__annotations__ = {**record.__annotations__, "return": Decorator}
        vars(with_fields)["__signature__"] = signature
        return with_fields

    return convert


@_taking_fields_of(Declaration)
def op(declaration: Declaration) -> Decorator:
    """Declare an op around its launcher, `launcher(config, out, *args)`. The result is a function of `*args`."""

    def declare(launcher: Function) -> Op:
        declared = Op(launcher, declaration, is_built_in=False)
        _register(declared)
        declared.publish()
        return declared

    return declare


def declare_built_in(launcher: Function, declaration: Declaration) -> Op:
    """Declare one of tkernels' own ops.

    Then declare its public functions. `Op.publish` is for one that only passes its arguments on to the op, and
    `Op.serves` is for any other, such as a drop-in.

    A built-in op promises more than a user's, and `check` holds it to all of this:

    - It takes any strides, and its launcher depends on its arguments alone. So `strided` and `replay` are on.
    - It gives the reference's very bits, unless it declares a tolerance.
    - It is right in every config, so its tuned configs are never checked at run time.
    """
    promised = replace(declaration, strided=True, replay=True, tolerance=declaration.tolerance or 0.0)
    declared = Op(launcher, promised, is_built_in=True)
    _register(declared)
    return declared


def _register(declared: Op) -> None:
    """A module may declare its op again, as a reload does. So may a script that is also imported as a module."""
    if (earlier := registry.get(declared.name)) is not None:
        owner, module = earlier.declared_launcher.__module__, declared.declared_launcher.__module__
        is_same_script = "__main__" in (owner, module) and not earlier.is_built_in
        if owner != module and not is_same_script:
            raise ValueError(f"{owner} already declares an op named {declared.name}; pass another name=")
    registry[declared.name] = declared
