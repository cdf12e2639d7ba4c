"""An op's entries in `torch.ops.tkernels`, by which a compiled or exported graph holds the op.

The *default* entry has the op's name, and a schema that follows the launcher's annotations. It is defined with the op,
so that a saved graph loads once the op is imported. A call that does not fit that schema gets an entry of its own when
it is first traced.
"""

import hashlib
import inspect
import re
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch

from tkernels.bridge import schemas
from tkernels.bridge.library import Differentiate, define
from tkernels.core.dispatch import Routes
from tkernels.core.private import torch_internals
from tkernels.core.spec import Spec

# The entries made for single calls. They are never removed, because compiled graphs may hold them.
_by_call = torch.library.Library("tkernels", "FRAGMENT")
# How often each name has been declared, and which declaration now has the default entry of that name.
_declarations: Counter[str] = Counter()
_owners: dict[str, "TorchEntries"] = {}
# Dynamo's graph can hold a string but not an op, so it holds the op's handle.
by_handle: WeakValueDictionary[str, Any] = WeakValueDictionary()


class TorchEntries:
    """The entries of one op."""

    def __init__(self, op: Spec, routes: Routes, differentiate: Differentiate) -> None:
        self._op, self._routes, self._differentiate = op, routes, differentiate
        self._name = re.sub(r"\W|^(?=\d)", "_", op.name, flags=re.ASCII)
        _declarations[self._name] += 1
        # Tells this declaration from earlier ones of its name.
        self.identity = f"{self._name}_{_declarations[self._name]}"
        # torch caches a compiled checkpoint on disk by its graph, which shows nothing of the op's `backward` or
        # reference. A handle that is new in each process keeps an edited op from getting the old code.
        self.handle = f"{self.identity}_{uuid.uuid4().hex}"
        by_handle[self.handle] = op
        self._signature: inspect.Signature | None = None
        self._overloads: dict[str, Any] = {}
        self._library: Any = None
        self.default: Any = None
        # For a `fusable` op, an overload that compilers replace with the reference.
        self.decomposed: Any = None

    def define_default(self) -> Any:
        """Define the default entry and return it, or None if the launcher's annotations give no valid schema.

        As with `torch.library.custom_op`, a new declaration takes the place of an earlier one.
        """
        if (earlier := _owners.pop(self._name, None)) is not None:
            earlier.default = earlier.decomposed = None
            torch_internals.unregister(earlier._library)
        signature = schemas.annotated_signature(self._op)
        schema = signature and schemas.schema_of(self._op, signature)
        if not schema or hasattr(torch.ops.tkernels, self._name):
            return None
        library, bind = torch.library.Library("tkernels", "FRAGMENT"), self._op.parameters.bind
        try:
            self.default = self._define(library, self._name + schema, bind)
        except RuntimeError:  # A name that torch's schema language reserves.
            return None
        self._library, self._signature, _owners[self._name] = library, signature, self
        if self._op.fusable:
            name, reference = f"{self._name}.decomposed", partial(_bound, self._routes.run_reference, bind)
            library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
            library.impl(name, reference, "CompositeImplicitAutograd")
            self.decomposed = getattr(torch.ops.tkernels, self._name).decomposed
        return self.default

    def _define(self, library: torch.library.Library, schema: str, bind: Callable[..., Any]) -> Any:
        op = self._op
        overload = define(
            library,
            schema,
            implementation=partial(_bound, lambda *args: self._routes.dispatch(args), bind),
            rule=partial(_bound, op.meta, bind),
            differentiate=self._differentiate,
            in_torch=partial(_bound, self._routes.run_reference, bind),
        )
        if (flops := op.flops) is not None:
            formula = partial(_bound, flops, lambda args, kwargs: _without_result(op, args, kwargs))
            torch_internals.count_flops_by(overload.overloadpacket, formula)
        return overload

    def caller_for(self, args: Sequence[Any], outputs: int | None) -> Callable[[], Any] | None:
        """A function that calls an entry with these arguments, or None if no schema can describe them.

        `outputs` is the length of the tuple that the op returns, or None if it returns one tensor.
        """
        if self.default is not None and self._signature is not None and schemas.fits(self._signature, args, outputs):
            positional, named = self._op.parameters.split(args)
            return _returning(outputs, partial(self.default, *positional, **named))
        signature = schemas.signature_of_call(self._op, args, outputs)
        schema = schemas.schema_of(self._op, signature)
        if schema is None or not schemas.fits(signature, args, outputs):
            return None
        if schema not in self._overloads:
            variant = hashlib.sha256(f"{self.identity}{schema}".encode()).hexdigest()[:8]
            self._overloads[schema] = self._define(_by_call, f"{self._name}_{variant}{schema}", lambda args, _: args)
        return _returning(outputs, partial(self._overloads[schema], *args))


def _returning(outputs: int | None, call: Callable[[], Any]) -> Callable[[], Any]:
    """A schema cannot return a tuple of one tensor, so that tuple is made here."""
    return (lambda: (call(),)) if outputs == 1 else call


def _bound(function: Callable[..., Any], bind: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with the bound form of the arguments that torch's dispatcher passes."""
    result = function(*bind(args, kwargs))
    return result[0] if isinstance(result, (tuple, list)) and len(result) == 1 else result  # A schema has no 1-tuple.


def _without_result(op: Spec, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
    """Bind the arguments of a FLOP formula, to which torch adds the result as `out_val`."""
    positional, named = op.parameters.split(args)
    return op.parameters.bind(positional, named | {name: kwargs[name] for name in kwargs if name != "out_val"})
