"""An op's parameters, and the conversion between the ways to pass them.

Inside tkernels a call is *bound*: it is one tuple, with the defaults filled in and the keyword-only values last.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

_Parameter = inspect.Parameter
_MISSING = _Parameter.empty


class Parameters:
    """The parameters of a function, without its first `leading` ones. For a launcher those are `config` and `out`."""

    def __init__(self, function: Callable[..., Any], leading: int = 2) -> None:
        declared = list(inspect.signature(function).parameters.values())
        skipped = [each for each in declared[:leading] if each.kind <= _Parameter.POSITIONAL_OR_KEYWORD]
        self.signature = inspect.Signature(declared[len(skipped) :])
        own = [each for each in self.signature.parameters.values() if each.kind is not _Parameter.VAR_KEYWORD]
        self.names = [each.name for each in own]
        self.keyword_only = [each.name for each in own if each.kind is _Parameter.KEYWORD_ONLY]
        self.is_variadic = any(each.kind is _Parameter.VAR_POSITIONAL for each in own)
        self.positional_count = len(own) - len(self.keyword_only)
        self.defaults = {each.name: each.default for each in own if each.default is not _MISSING}
        # The fast path of `bind`: for each count of positional arguments, the defaults that complete the call.
        self._completions = {
            given: tuple([self.defaults[name] for name in self.names[given:]])
            for given in range(0 if self.is_variadic else self.positional_count + 1)
            if self.defaults.keys() >= set(self.names[given:])
        }

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The call as one tuple. It raises TypeError for a call that does not fit."""
        if not kwargs and len(args) in self._completions:
            return (*args, *self._completions[len(args)])
        if not self.is_variadic and len(args) <= self.positional_count:
            # `Signature.bind` takes as long as a launch, so it gets only the unusual and the wrong calls.
            rest = self.names[len(args) :]
            given = self.defaults | kwargs
            if all([name in given for name in rest]) and all([name in rest for name in kwargs]):  # noqa: C419
                return (*args, *[given[name] for name in rest])
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if unknown := bound.kwargs.keys() - self.keyword_only:
            raise TypeError(f"the launcher must name the parameter {min(unknown)}; **kwargs is not passed on")
        return (*bound.args, *bound.kwargs.values())

    def split(self, args: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """The inverse of `bind`: the positional arguments, and the keyword-only ones by name."""
        count = len(args) - len(self.keyword_only) if self.is_variadic else self.positional_count
        return args[:count], dict(zip(self.keyword_only, args[count:], strict=False))

    def names_for(self, args: Sequence[Any]) -> list[str]:
        """A name for each argument of a bound call. The items of `*xs` are named `xs_0`, `xs_1` and so on."""
        if not self.is_variadic:
            return self.names
        fixed, extra = self.positional_count - 1, len(args) - len(self.names) + 1
        return [*self.names[:fixed], *[f"{self.names[fixed]}_{at}" for at in range(extra)], *self.keyword_only]

    def by_position(self, function: Any, leading: int = 0, needs_all: bool = True) -> Any:
        """`function`, adapted to take its `leading` arguments and then a bound call, all by position.

        An author's function, such as the reference, may leave out a keyword-only parameter of the launcher.

        Args:
            needs_all: The function affects the result, so it must take any argument that is not at its default.
                Python then raises if it has no such parameter. Otherwise the argument is left out.
        """
        if function is None or not self.keyword_only:
            return function
        own = inspect.signature(function).parameters
        takes_any = any(each.kind is _Parameter.VAR_KEYWORD for each in own.values())

        count, names = leading + self.positional_count, self.keyword_only
        takes_all = not self.is_variadic and (takes_any or own.keys() >= set(names))

        def is_passed(name: str, value: Any) -> bool:
            return takes_any or name in own or (needs_all and value is not self.defaults.get(name, _MISSING))

        @wraps(function)
        def adapted(*args: Any, **kwargs: Any) -> Any:
            if takes_all:
                return function(*args[:count], **dict(zip(names, args[count:], strict=False)), **kwargs)
            positional, named = self.split(args[leading:])
            passed = {name: value for name, value in named.items() if is_passed(name, value)}
            return function(*args[:leading], *positional, **passed, **kwargs)

        return adapted
