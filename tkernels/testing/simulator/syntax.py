"""A kernel's source as a Python function that means what the compiler makes of it.

Python's `range`, `min`, `max`, `and`, `or` and `not` all differ from the compiler's on tensors, and Triton's own
rewriting leaves them as they are. It misses most of the places where a number becomes a tensor, which decides the type
of the arithmetic that follows, and it loses the variables of a factory that made the kernel.
"""

import ast
import inspect
import operator
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial, reduce
from types import CodeType, FunctionType
from typing import Any

import triton.language as tl

from tkernels.testing import triton_internals


class NotScalarError(ValueError):
    """A block of values decides a branch or a loop."""


def _scalar(value: Any) -> Any:
    if isinstance(value, tl.tensor) and value.handle.data.size > 1:
        raise NotScalarError(f"a condition or a bound must be a scalar, not {value.type}")
    return value


def _holds(condition: Any, forks: list[Any] | None = None) -> bool:
    """`forks` collects the conditions that only the running program knows, and that decide what a function returns."""
    condition = _scalar(condition.condition if isinstance(condition, tl.condition) else condition)
    if not isinstance(condition, tl.tensor):
        return bool(condition)
    if forks is not None:
        forks.append(condition)
    return bool(condition.to(tl.int1))


def _chosen(condition: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    value = first() if _holds(condition) else second()
    return triton_internals.as_tensor(value) if isinstance(condition, tl.tensor) else value


def _returned(value: Any, forks: list[Any]) -> Any:
    return triton_internals.as_tensor(value) if forks or not triton_internals.RETURNS_CONSTANTS else value


def loop(*bounds: Any, **options: Any) -> Iterator[Any]:
    """`range` and `tl.range`: the counter is a tensor of the widest type among the bounds."""
    bounds = tuple(bound for bound in (*bounds[:3], options.get("arg2")) if bound is not None)
    if options.get("step") is not None:
        bounds = (0, *bounds, options["step"])[-3:]
    dtypes = [triton_internals.as_tensor(_scalar(bound)).dtype for bound in bounds]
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
    "__asserted": lambda *args: tl.device_assert(*args),
    "__chosen": _chosen,
    "__holds": _holds,
    "__is": lambda *pair: operator.is_(*(each.value if isinstance(each, tl.constexpr) else each for each in pair)),
    "__logical": _logical,
    "__returned": _returned,
    "__not": lambda value: value.__not__() if isinstance(value, tl.tensor) else not value,
}


def _call(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(args), [])


def _delayed(expression: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), expression)


_FORKS = ast.Name("__forks", ast.Load())


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self.constexprs: set[str] = set()

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list = []
        self.generic_visit(node)
        node.body.insert(0, ast.Assign([ast.Name(_FORKS.id, ast.Store())], ast.List([], ast.Load())))
        return node

    def _with_tensors_made(self, node: ast.stmt, target: ast.expr) -> list[ast.AST]:
        names = [each.id for each in ast.walk(target) if isinstance(each, ast.Name) and type(each.ctx) is ast.Store]
        made = [
            ast.Assign([ast.Name(name, ast.Store())], _call("__assigned", ast.Name(name, ast.Load())))
            for name in names
            if name not in self.constexprs
        ]
        self.constexprs -= set(names)
        return [self.generic_visit(node), *(ast.copy_location(each, node) for each in made)]

    def visit_Assign(self, node: ast.Assign) -> list[ast.AST]:
        return self._with_tensors_made(node, node.targets[0])

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.AST]:
        return self._with_tensors_made(node, node.target)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.AST]:
        if "constexpr" in ast.unparse(node.annotation):
            self.constexprs.add(ast.unparse(node.target))
        return [node] if node.value is None else self._with_tensors_made(node, node.target)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.AST:
        return ast.NamedExpr(node.target, _call("__assigned", self.visit(node.value)))

    def visit_Return(self, node: ast.Return) -> ast.AST:
        node.value = node.value and _call("__returned", self.visit(node.value), _FORKS)
        return node

    def visit_If(self, node: ast.If | ast.While) -> ast.AST:
        forks = [_FORKS] if any(isinstance(each, ast.Return) for each in ast.walk(node)) else []
        self.generic_visit(node)
        node.test = _call("__holds", node.test, *forks)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        return self.visit_If(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        return _call("__chosen", node.test, _delayed(node.body), _delayed(node.orelse))

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        message = node.msg or ast.Constant(ast.unparse(node.test))
        return ast.copy_location(ast.Expr(_call("__asserted", self.visit(node.test), message)), node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        first = node.left
        if len(node.ops) > 1:  # Python would join these with its own `and`.
            pairs = zip([first, *node.comparators], node.ops, node.comparators, strict=False)
            links = [_delayed(ast.Compare(left, [op], [right])) for left, op, right in pairs]
            return _call("__logical", ast.Constant(True), *links)
        if isinstance(node.ops[0], (ast.Is, ast.IsNot)):
            return ast.Compare(_call("__is", first, *node.comparators), node.ops, [ast.Constant(True)])
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        operands = [_delayed(self.visit(each)) for each in node.values]
        return _call("__logical", ast.Constant(isinstance(node.op, ast.And)), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return _call("__not", self.visit(node.operand)) if isinstance(node.op, ast.Not) else self.generic_visit(node)


@cache
def _rewritten(function: Callable[..., Any]) -> tuple[CodeType, frozenset[str]]:
    lines, first_line = inspect.getsourcelines(function)
    tree = ast.parse(textwrap.dedent("".join(lines)))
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
