"""Starts the process in which pyg-lib runs, and talks to it. The other end is the script `turns.py`."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch

from tkernels.perf.rivals.pyg_lib import turns


class PygLib:
    """The connection to pyg-lib's process. Each request and each answer is one line of JSON."""

    def __init__(self, process: subprocess.Popen[bytes], errors: IO[bytes], python: Path) -> None:
        self._process = process
        self._errors = errors
        self._python = python
        # The script begins by naming its versions of pyg-lib and torch.
        self.versions: str = self._read_answer()

    def prepare(self, job: turns.ContestJob) -> None:
        """Hand over the inputs of the next contest."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "job.pt")
            torch.save(job, path)
            self._ask(str(path))

    def take_turn(self, turn: int, warms_up: bool) -> turns.Turn:
        return turns.Turn(*self._ask([turn, warms_up]))

    def _ask(self, request: object) -> Any:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # If the process has died, `_read_answer` reports why.
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
        return self._read_answer()

    def _read_answer(self) -> Any:
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        if line:
            return json.loads(line)

        status = self._process.wait()
        self._errors.seek(0)
        error_lines = self._errors.read().decode(errors="replace").strip().splitlines()
        cause = error_lines[-1] if error_lines else f"exit status {status}"
        raise RuntimeError(f"pyg-lib did not run in {self._python}: {cause}")


@contextmanager
def started(python: Path) -> Iterator[PygLib]:
    """Run pyg-lib's side in the interpreter `python` until the block ends."""
    # -I isolates the interpreter, so that our PYTHONPATH does not reach it.
    command = [str(python), "-I", turns.__file__]
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors) as process,
    ):
        try:
            yield PygLib(process, errors, python)
        finally:
            process.kill()
