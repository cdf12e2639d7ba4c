"""Rewrites a kernel's source into a Python function that behaves as the compiled kernel does.

Triton's interpreter rewrites the source too, but its result differs from the compiler's in three ways:

- It leaves Python's `range`, `min`, `max`, `and`, `or` and `not` as they are. The compiler has its own for tensors.
- It misses most of the places where a number becomes a tensor, which decides the type of the arithmetic that follows.
- It loses the variables that a kernel captured from an enclosing function.

`_Rewriter` replaces such constructs with calls of the helpers in `_HELPERS`, which run with the kernel.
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

from tkernels.testing.private.interpreter_internals import RETURNS_CONSTANTS, as_tensor, interpreted_form, scalar


class NotScalarError(ValueError):
    """A block of values was used as the condition of a branch or as the bound of a loop."""


def as_python(function: Callable[..., Any]) -> Callable[..., Any]:
    """The rewritten form of a kernel or device function. Use it inside `interpreter_internals.interpreted`."""
    code, names = _rewritten(function)

    # The rewritten code is compiled outside any enclosing function, so captured variables become its globals.
    variables = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has not been assigned yet.
            variables[name] = cell.cell_contents
    scope = _HELPERS | {name: interpreted_form(value) for name, value in variables.items()}

    program = FunctionType(code, scope, argdefs=function.__defaults__)
    program.__kwdefaults__ = function.__kwdefaults__
    return program


@cache
def _rewritten(function: Callable[..., Any]) -> tuple[CodeType, frozenset[str]]:
    """The rewritten code of a function, and all the names that it mentions."""
    lines, first_line = inspect.getsourcelines(function)
    tree = ast.parse(textwrap.dedent("".join(lines)))
    tree = ast.fix_missing_locations(_Rewriter().visit(tree))
    tree = ast.increment_lineno(tree, first_line - 1)  # A traceback then shows the kernel's own lines.

    module = compile(tree, function.__code__.co_filename, "exec")
    code = next(constant for constant in module.co_consts if isinstance(constant, CodeType))
    names = frozenset(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
    return code, names


# Rewriting the source

# A list that is local to each rewritten function. It collects the *forks*: the conditions that are known only at run
# time, and that decide which `return` is reached. After a fork, a returned number is no longer a constant.
_FORKS = ast.Name("__forks", ast.Load())


def _call(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(args), keywords=[])


def _assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _delayed(expression: ast.expr) -> ast.Lambda:
    """`lambda: expression`, for an operand that may not be evaluated at all."""
    no_parameters = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
    return ast.Lambda(no_parameters, expression)


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        # The names that were annotated as constexprs and await their assignment.
        self._constexprs: set[str] = set()

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list = []
        self.generic_visit(node)
        node.body.insert(0, _assign(_FORKS.id, ast.List([], ast.Load())))
        return node

    def visit_Assign(self, node: ast.Assign) -> list[ast.AST]:
        return self._followed_by_conversions(node, node.targets[0])

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.AST]:
        return self._followed_by_conversions(node, node.target)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.AST]:
        if "constexpr" in ast.unparse(node.annotation):
            self._constexprs.add(ast.unparse(node.target))
        if node.value is None:
            return [node]
        return self._followed_by_conversions(node, node.target)

    def _followed_by_conversions(self, assignment: ast.stmt, target: ast.expr) -> list[ast.AST]:
        """An assignment, and then `name = __assigned(name)` for each name that it sets, unless that is a constexpr."""
        names = [node.id for node in ast.walk(target) if isinstance(node, ast.Name) and type(node.ctx) is ast.Store]
        conversions = []
        for name in names:
            if name not in self._constexprs:
                conversion = _assign(name, _call("__assigned", ast.Name(name, ast.Load())))
                conversions.append(ast.copy_location(conversion, assignment))
        self._constexprs -= set(names)
        return [self.generic_visit(assignment), *conversions]

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.AST:
        return ast.NamedExpr(node.target, _call("__assigned", self.visit(node.value)))

    def visit_Return(self, node: ast.Return) -> ast.AST:
        if node.value is not None:
            node.value = _call("__returned", self.visit(node.value), _FORKS)
        return node

    def visit_If(self, node: ast.If | ast.While) -> ast.AST:
        has_return = any(isinstance(inner, ast.Return) for inner in ast.walk(node))
        self.generic_visit(node)
        node.test = _call("__holds", node.test, _FORKS) if has_return else _call("__holds", node.test)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        return self.visit_If(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        return _call("__chosen", node.test, _delayed(node.body), _delayed(node.orelse))

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        message = node.msg or ast.Constant(ast.unparse(node.test))
        statement = ast.Expr(_call("__asserted", self.visit(node.test), message))
        return ast.copy_location(statement, node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if len(node.ops) > 1:  # Python would join the parts of `a < b < c` with its own `and`.
            parts = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
            comparisons = [_delayed(ast.Compare(left, [op], [right])) for left, op, right in parts]
            return _call("__and", *comparisons)
        if isinstance(node.ops[0], (ast.Is, ast.IsNot)):  # `a is not b` becomes `__is(a, b) is not True`.
            return ast.Compare(_call("__is", node.left, *node.comparators), node.ops, [ast.Constant(True)])
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        operands = [_delayed(self.visit(value)) for value in node.values]
        return _call("__and" if isinstance(node.op, ast.And) else "__or", *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _call("__not", self.visit(node.operand))
        return self.generic_visit(node)


# The helpers that the rewritten source calls


def without_constexpr(value: Any) -> Any:
    """The value inside a `tl.constexpr`. Anything else is returned as it is."""
    return value.value if isinstance(value, tl.constexpr) else value


def _require_scalar(value: Any) -> Any:
    if isinstance(value, tl.tensor) and value.handle.data.size > 1:
        raise NotScalarError(f"a condition or a bound must be a scalar, not {value.type}")
    return value


def loop(*bounds: Any, **options: Any) -> Iterator[Any]:
    """`range` and `tl.range`. The counter is a tensor of the widest type among the bounds, and at least an int32."""
    # `tl.range` also takes its stop and its step by name. Its other options only steer the compiler.
    bounds = tuple(bound for bound in (*bounds[:3], options.get("arg2")) if bound is not None)
    if options.get("step") is not None:
        bounds = (0, *bounds, options["step"])[-3:]  # The 0 stays only if no start was given.

    dtypes = [as_tensor(_require_scalar(bound)).dtype for bound in bounds]
    widest = max([tl.int32, *dtypes], key=lambda dtype: dtype.primitive_bitwidth)
    return (scalar(counter, widest) for counter in range(*bounds))


def _holds(condition: Any, forks: list[Any] | None = None) -> bool:
    """The test of an `if` or a `while`. `forks` is given if the statement contains a `return`."""
    if isinstance(condition, tl.condition):
        condition = condition.condition
    _require_scalar(condition)
    if not isinstance(condition, tl.tensor):
        return bool(condition)
    if forks is not None:
        forks.append(condition)
    return bool(condition.to(tl.int1))


def _chosen(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`a if condition else b`. Its result is a tensor if the condition is one."""
    value = if_true() if _holds(condition) else if_false()
    return as_tensor(value) if isinstance(condition, tl.tensor) else value


def _returned(value: Any, forks: list[Any]) -> Any:
    return as_tensor(value) if forks or not RETURNS_CONSTANTS else value


def _asserted(condition: Any, message: Any) -> None:
    tl.device_assert(condition, message)


def _min_or_max(builtin: Callable[..., Any], triton_name: str, *values: Any) -> Any:
    if any(isinstance(value, tl.tensor) for value in values):
        return reduce(getattr(tl, triton_name), values)
    return builtin(*values)


def _and_or(*operands: Callable[[], Any], is_and: bool) -> Any:
    """`and` or `or`. Only a constant can end the evaluation early. Tensors are combined element by element."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    if not tensors:
        return value
    return reduce(tl.tensor.logical_and if is_and else tl.tensor.logical_or, tensors)


def _not(value: Any) -> Any:
    return value.__not__() if isinstance(value, tl.tensor) else not value


def _is(left: Any, right: Any) -> bool:
    return without_constexpr(left) is without_constexpr(right)


_HELPERS = {
    "range": loop,
    "min": partial(_min_or_max, min, "minimum"),
    "max": partial(_min_or_max, max, "maximum"),
    "__and": partial(_and_or, is_and=True),
    "__or": partial(_and_or, is_and=False),
    "__not": _not,
    "__is": _is,
    "__asserted": _asserted,
    "__assigned": as_tensor,
    "__chosen": _chosen,
    "__holds": _holds,
    "__returned": _returned,
}
