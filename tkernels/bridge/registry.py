"""The ops that this process has declared, and loading the user's modules that declare more."""

import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tkernels.bridge.op import Op
from tkernels.core.processes.environment import variable_set
from tkernels.core.tables import lookup

# By name.
registry: dict[str, Op] = {}


def reload_tables() -> None:
    """Read the tuning tables again at the next call."""
    lookup.forget()
    for declared in registry.values():
        declared.kernels.forget_plans()


def load_module(name: str) -> None:
    """Import a `.py` file or a dotted module name, as `python FILE` or `python -m NAME` would find it."""
    path = Path(name)
    is_file = path.suffix == ".py"
    if is_file and not path.is_file():
        raise ValueError(f"--module {name}: no such file")
    folder = str(path.resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        module = importlib.import_module(path.stem if is_file else name)
    except (Exception, SystemExit) as error:
        raise ValueError(f"--module {name} failed to import: {type(error).__name__}: {error}") from error
    if is_file and Path(module.__file__ or "").resolve() != path.resolve():
        raise ValueError(f"--module {name}: another module is already named {path.stem}; rename the file")


def built_in_ops() -> list[Op]:
    return [op for op in registry.values() if op.is_built_in]


def op_behind(function: object) -> Op | None:
    """The op that a public function such as `tkernels.stack` runs on. A user's op is its own public function."""
    if isinstance(function, Op):
        return function
    return next((op for op in registry.values() for public in op.functions if public.call is function), None)


def select_ops(names: Sequence[str] | None, modules: Sequence[str] | None = None) -> list[Op]:
    """The named ops; with no names, those that the modules declare; with neither, every declared op."""
    for module in modules or ():
        load_module(module)
    if not names:
        chosen = [op for op in registry.values() if not (modules and op.is_built_in)]
        if not chosen:
            raise ValueError(f"--module {', '.join(modules or ())} declares no op with @tkernels.op")
        return chosen
    selected = []
    for name in names:
        op = registry.get(name) or op_behind(vars(sys.modules["tkernels"]).get(name))
        if op is None:
            raise ValueError(f"there is no op named {name!r}; the ops are {', '.join(sorted(registry))}")
        selected.append(op)
    return list(dict.fromkeys(selected))


@contextmanager
def tables_in(folder: Path) -> Iterator[None]:
    """Read and write tuning tables in `folder` during the block, and not in the user's."""
    try:
        with variable_set("TKERNELS_TUNING_DIR", str(folder.resolve())):
            reload_tables()
            yield
    finally:
        reload_tables()
