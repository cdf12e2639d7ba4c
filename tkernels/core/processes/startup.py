"""Starts a piece of tkernels in every Python process of a command, with no change to the command's code.

Python imports `sitecustomize` when it starts. This module puts a folder first on PYTHONPATH that holds a copy of
`startup_hook.py` under that name, and a `start.json` that tells the hook what to start.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path


@contextmanager
def in_new_processes(
    block: Callable[..., AbstractContextManager[object]], *, after: Sequence[str] = ("torch",), **options: object
) -> Iterator[Path]:
    """Make each Python process that starts meanwhile enter `block(folder, **options)`, and stay in it until it ends.

    Yields `folder`, a temporary folder into which the processes report with a `ledger.Ledger`. Calls may be nested,
    and each has its own folder.

    Args:
        block: A context manager that is defined at the top level of a module.
        after: A process enters the block as soon as it has imported all of these modules.
        options: Values that JSON can hold.
    """
    with tempfile.TemporaryDirectory(prefix="tkernels-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        shutil.copyfile(Path(__file__).with_name("startup_hook.py"), folder / "sitecustomize.py")
        request = {"module": block.__module__, "name": block.__name__, "after": after, "options": options}
        (folder / "start.json").write_text(json.dumps(request), encoding="utf-8")

        with _first_on_python_path(name):
            yield folder


@contextmanager
def _first_on_python_path(folder: str) -> Iterator[None]:
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, *_python_path()])
    try:
        yield
    finally:
        # Remove only this folder, since the block may have made changes of its own to the variable.
        others = [entry for entry in _python_path() if entry != folder]
        if others:
            os.environ["PYTHONPATH"] = os.pathsep.join(others)
        else:
            os.environ.pop("PYTHONPATH", None)


def _python_path() -> list[str]:
    value = os.environ.get("PYTHONPATH")
    return value.split(os.pathsep) if value else []
