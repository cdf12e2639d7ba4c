"""The process in which pyg-lib runs."""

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
    def __init__(self, process: subprocess.Popen[bytes], errors: IO[bytes], python: Path) -> None:
        self._process, self._errors, self._python = process, errors, python
        self.versions: str = self._answer()

    def _answer(self) -> Any:
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            return json.loads(line)
        status = self._process.wait()
        self._errors.seek(0)
        *_, cause = [f"exit status {status}", *self._errors.read().decode(errors="replace").strip().splitlines()]
        raise RuntimeError(f"pyg-lib did not run in {self._python}: {cause}")

    def _ask(self, request: object) -> Any:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # The missing answer has the cause.
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
        return self._answer()

    def prepare(self, job: turns.Job) -> None:
        with tempfile.TemporaryDirectory() as folder:
            torch.save(job, path := Path(folder, "job.pt"))
            self._ask(str(path))

    def take_turn(self, turn: int, warms_up: bool) -> list[Any]:
        return list(self._ask([turn, warms_up]))


@contextmanager
def started(python: Path) -> Iterator[PygLib]:
    # Isolated, so that our PYTHONPATH does not reach it.
    command, pipe = [str(python), "-I", turns.__file__], subprocess.PIPE
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=errors) as process,
    ):
        try:
            yield PygLib(process, errors, python)
        finally:
            process.kill()
