"""A kernel's source as a Python function that means what the compiler makes of it.

Python's `range`, `min`, `max`, `and`, `or` and `not` all differ from the compiler's on tensors, and Triton's own
rewriting leaves them as they are. It also loses the variables of a factory that made the kernel.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial, reduce
from types import CodeType, FunctionType
from typing import Any

import triton.language as tl

from tkernels.testing import triton_internals


def loop(*bounds: Any, **options: Any) -> Iterator[Any]:
    """`range` and `tl.range`: the counter is a tensor of the widest type among the bounds."""
    bounds = tuple(bound for bound in (*bounds[:3], options.get("arg2")) if bound is not None)
    if options.get("step") is not None:
        bounds = (0, *bounds, options["step"])[-3:]
    dtypes = [triton_internals.as_tensor(bound).dtype for bound in bounds]
    dtype = max([tl.int32, *dtypes], key=lambda dtype: dtype.primitive_bitwidth)
    return (triton_internals.scalar(counter, dtype) for counter in range(*bounds))


def _extreme(of_numbers: Callable[..., Any], of_tensors: str, *values: Any) -> Any:
    has_tensor = any(isinstance(value, tl.tensor) for value in values)
    return reduce(getattr(tl, of_tensors), values) if has_tensor else of_numbers(*values)


def _logical(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """Only a constant ends the evaluation early."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    return reduce(tl.tensor.logical_and if is_and else tl.tensor.logical_or, tensors) if tensors else value


_BUILTINS = {
    "range": loop,
    "min": partial(_extreme, min, "minimum"),
    "max": partial(_extreme, max, "maximum"),
    "__assigned": triton_internals.as_tensor,
    "__logical": _logical,
    "__not": lambda value: value.__not__() if isinstance(value, tl.tensor) else not value,
}


def _call(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(args), [])


class _Rewriter(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        node.value = _call("__assigned", self.visit(node.value))
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        operands = [ast.Lambda(ast.arguments([], [], None, [], [], None, []), self.visit(each)) for each in node.values]
        return _call("__logical", ast.Constant(isinstance(node.op, ast.And)), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return _call("__not", self.visit(node.operand)) if isinstance(node.op, ast.Not) else self.generic_visit(node)


@cache
def _rewritten(function: Callable[..., Any]) -> tuple[CodeType, frozenset[str]]:
    lines, first_line = inspect.getsourcelines(function)
    tree: Any = ast.parse(textwrap.dedent("".join(lines)))
    tree.body[0].decorator_list = []
    tree = ast.increment_lineno(ast.fix_missing_locations(_Rewriter().visit(tree)), first_line - 1)
    module = compile(tree, function.__code__.co_filename, "exec")
    names = frozenset(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
    return next(constant for constant in module.co_consts if isinstance(constant, CodeType)), names


def as_python(function: Callable[..., Any]) -> Callable[..., Any]:
    """For use inside `triton_internals.interpreted`."""
    code, names = _rewritten(function)
    known = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            known[name] = cell.cell_contents
    scope = _BUILTINS | {name: triton_internals.interpreted_form(value) for name, value in known.items()}
    program = FunctionType(code, scope, argdefs=function.__defaults__)
    program.__kwdefaults__ = function.__kwdefaults__
    return program
