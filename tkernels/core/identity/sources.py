"""The syntax tree of a function, without what cannot change its meaning: comments, layout, docstring and decorators."""

import ast
import copy
import dis
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import TypeAlias

_Definition: TypeAlias = ast.FunctionDef | ast.Lambda


class _File:
    """What is needed of one source file, parsed once."""

    def __init__(self, text: str) -> None:
        # By the line that a code object gives, which is that of the first decorator.
        self.definitions: dict[int, list[_Definition]] = {}
        self.reassigned_globals: set[str] = set()
        self.reassigned_enclosed: set[str] = set()
        module = ast.parse(text)
        for node in ast.walk(module):
            if isinstance(node, (ast.FunctionDef, ast.Lambda)):
                first = next(iter(getattr(node, "decorator_list", ())), node)
                self.definitions.setdefault(first.lineno, []).append(node)
            elif isinstance(node, ast.Global):
                self.reassigned_globals.update(node.names)
            elif isinstance(node, ast.Nonlocal):
                self.reassigned_enclosed.update(node.names)
        # What the module's own statements assign to each name.
        self.assigned: dict[str, list[ast.expr]] = {}
        for statement in module.body:
            if isinstance(statement, (ast.Assign, ast.AnnAssign)) and statement.value is not None:
                targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
                for name in (each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)):
                    self.assigned.setdefault(name, []).append(statement.value)


_parsed = lru_cache(maxsize=16)(_File)


def _file_of(function: FunctionType) -> _File:
    path = function.__code__.co_filename
    linecache.checkcache(path)
    try:
        return _parsed("".join(linecache.getlines(path, function.__globals__)))
    except SyntaxError:  # The file has been edited since it was imported.
        return _parsed("")


def _holds(node: _Definition, code: CodeType) -> bool:
    """Whether `code` was compiled from this node or from one inside it. A line may hold several lambdas."""
    if isinstance(node, ast.FunctionDef):
        return node.name == code.co_name
    start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
    places = [(line, column) for line, _, column, end_column in code.co_positions() if end_column]
    return code.co_name == "<lambda>" and all(start <= place <= end for place in places)


def _bare(node: _Definition) -> _Definition:
    if isinstance(node, ast.FunctionDef):
        node = copy.copy(node)
        node.decorator_list = []
        node.body = node.body[ast.get_docstring(node) is not None :]
    return node


def tree_of(function: FunctionType) -> ast.AST | None:
    """None if the function has no file, as when it was typed at a prompt."""
    code = function.__code__
    holders = [node for node in _file_of(function).definitions.get(code.co_firstlineno, ()) if _holds(node, code)]
    return _bare(holders[-1]) if holders else None


def tree_of_source(source: str) -> ast.AST:
    (definition,) = ast.parse(source).body
    assert isinstance(definition, ast.FunctionDef)
    return _bare(definition)


def reassigned_names(function: FunctionType) -> set[str]:
    """The global and enclosing variables that functions of this function's file assign to."""
    file, enclosed = _file_of(function), set(function.__code__.co_freevars)
    return (file.reassigned_globals - enclosed) | (file.reassigned_enclosed & enclosed)


def assigned_text(function: FunctionType, name: str) -> list[str]:
    """The expressions that a function's module assigns to one of its globals."""
    return [*map(ast.unparse, _file_of(function).assigned.get(name, ()))]


def global_names(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from global_names(constant)
