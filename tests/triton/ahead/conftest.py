import contextlib
import importlib
import shutil
import sys
from pathlib import Path

import pytest
import triton
from typer.testing import CliRunner

import tkernels as tk
from tkernels.cli import build_app
from tkernels.core.private import compile_internals
from tkernels.testing import standin


class Project:
    """A folder with a copy of service.py, and an empty Triton cache."""

    def __init__(self, folder):
        self.source = folder / "service.py"
        self.shapes = folder / "shapes.json"
        self.cache = folder / "cache"

    def load(self):
        """Import the service afresh, as a new process would."""
        sys.modules.pop("service", None)
        importlib.invalidate_caches()
        return importlib.import_module("service")

    def edit(self, old, new):
        source = self.source.read_text()
        assert old in source
        self.source.write_text(source.replace(old, new))

    @contextlib.contextmanager
    def recording(self):
        """Nothing is compiled meanwhile."""
        with standin(), compile_internals.compiles_put_off(lambda *job: None), tk.autotune.record(self.shapes):
            yield self.load()

    def compile(self, *options, target="sm_90"):
        sys.modules.pop("service", None)
        command = ["compile", "--shapes", str(self.shapes), "--target", target, *options]
        return CliRunner().invoke(build_app(), command, catch_exceptions=False)

    def count_compiled(self, kernel):
        return len(list(self.cache.glob(f"*/__grp__{kernel}.json")))

    @contextlib.contextmanager
    def compiles(self, target="sm_90", model=None):
        """Yields the service on a stand-in GPU, and a list of the kernels that it has to compile."""
        names = []
        with standin(target, model=model), compile_internals.misses_watched(lambda src, _: names.append(src.name)):
            yield self.load(), names


@pytest.fixture
def project(tmp_path, monkeypatch, tuning_dir):
    shutil.copy(Path(__file__).with_name("service.py"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # An edit within the same second must be seen.
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    assert triton.knobs.cache.dir == str(tmp_path / "cache")
    yield Project(tmp_path)
    sys.modules.pop("service", None)
