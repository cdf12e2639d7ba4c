"""Writes api.md from the docstrings of the public names: `make docs`."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

PAGE = Path(__file__).parent / "reference" / "api.md"
MODULES = (
    "",
    "optim",
    "pyg",
    "distributed",
    "language",
    "autotune",
    "triton",
    "testing",
    "paddle",
    "onnx",
    "popart",
    "shapes",
)
HEAD = """# API reference

`import tkernels as tk`. This page lists every public name. `make docs` builds it from the docstrings, so edit those.
"""


def _signature(value: Any) -> str:
    if isinstance(value, type) and issubclass(value, (Exception, str)):
        return ""
    signature = inspect.signature(value)
    plain = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return str(inspect.Signature(plain))


def _prose(name: str, value: Any) -> str:
    """The docstring as Markdown: an `Args:` section becomes a list."""
    text = inspect.cleandoc(value.__doc__ or "")
    if not text and name.startswith("tk.shapes."):
        return f"The shape rule of `{name.replace('.shapes', '')}`."
    if not text or text.startswith(f"{name.rpartition('.')[2]}("):  # What a dataclass writes for itself.
        raise SystemExit(f"{name} is public, but has no docstring")
    text = re.sub(r"(?m)^(Args|Returns|Raises|Attributes):\n", r"*\1*\n\n", text)
    text = re.sub(r"(?m)^    (\*{0,2}\w+): ", r"- `\1`: ", text)
    return re.sub(r"(?m)^ {4,}", "  ", text)


def _entry(name: str, value: Any, level: str) -> Iterator[str]:
    value = getattr(value, "fn", value)  # Under `triton.jit`.
    yield f"{level} `{name}`\n\n`{name.rpartition('.')[2]}{_signature(value)}`\n\n{_prose(name, value)}\n"
    for method, function in vars(value).items() if isinstance(value, type) else ():
        if method[0] != "_" and isinstance(function, (classmethod, type(_entry))) and function.__doc__:
            yield from _entry(f"{name}.{method}", getattr(value, method), "####")


def _section(module: ModuleType) -> Iterator[str]:
    prefix = module.__name__.replace("tkernels", "tk", 1)
    yield f"## `{prefix}`\n\n{_prose(prefix, module)}\n"
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
    names = sorted(getattr(module, "__all__", [name for name in own if name[0] != "_"]), key=str.lower)
    for name in names:
        value = getattr(module, name)
        if callable(value):
            yield from _entry(f"{prefix}.{name}", value, "###")
    for name in names:
        if inspect.ismodule(inner := getattr(module, name)) and inner.__name__.removeprefix("tkernels.") not in MODULES:
            yield from _section(inner)


def reference() -> str:
    modules = [importlib.import_module(f"tkernels.{name}".rstrip(".")) for name in MODULES]
    return "\n".join([HEAD, *[part for module in modules for part in _section(module)]])


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
