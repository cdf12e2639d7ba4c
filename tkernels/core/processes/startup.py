"""Starting a piece of tkernels in every Python process that a program starts, with no change to the program."""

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
    """Each Python process that starts meanwhile enters `block(folder, **options)`, and stays in it until it ends.

    It does so as soon as it has imported all of `after`. `folder`, which this yields, is for what the processes have
    to report. `block` is a module's own function and `options` are JSON. Several of these may be nested.
    """
    with tempfile.TemporaryDirectory(prefix="tkernels-", ignore_cleanup_errors=True) as name:
        shutil.copyfile(Path(__file__).with_name("startup_hook.py"), Path(name, "sitecustomize.py"))
        order = {"module": block.__module__, "name": block.__name__, "after": after, "options": options}
        Path(name, "start.json").write_text(json.dumps(order), encoding="utf-8")
        with _first_on_python_path(name):
            yield Path(name)


@contextmanager
def _first_on_python_path(folder: str) -> Iterator[None]:
    def entries() -> list[str]:
        return os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []

    os.environ["PYTHONPATH"] = os.pathsep.join([folder, *entries()])
    try:
        yield
    finally:
        others = [entry for entry in entries() if entry != folder]
        os.environ["PYTHONPATH"] = os.pathsep.join(others)
        if not others:
            del os.environ["PYTHONPATH"]
