import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import hypothesis
import pytest
import torch

# No test, and no process that one starts, may read or write the user's own tables.
_tables = tempfile.TemporaryDirectory()
os.environ["TKERNELS_TUNING_DIR"] = _tables.name
_importable = [*map(str, Path(__file__).parents[:2]), os.getenv("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _importable))

import tkernels as tk  # noqa: E402
from tkernels.bridge.registry import registry, reload_tables  # noqa: E402
from tkernels.testing import execute  # noqa: E402
from tkernels.testing.private import launch_internals  # noqa: E402

HAS_GPU = torch.cuda.is_available()
SHARED = Path(__file__).parents[2] / "shared"

torch.set_num_threads(1)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "device" in item.fixturenames or item.get_closest_marker("gpu"):
            item.add_marker("on_device")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def device():
    """Where the kernels' tensors live: the GPU if there is one, else the CPU, under the executor."""
    return torch.device("cuda" if HAS_GPU else "cpu")


@pytest.fixture(scope="session", autouse=True)
def _listeners():
    """Lists that get the name of each compiled kernel that is launched. Launchers are cached, so it must come first."""
    listeners = []

    def report(name):
        for names in listeners:
            names.append(name)

    with launch_internals.launches_reported(report):
        yield listeners


@pytest.fixture(scope="session")
def kernels(_listeners):
    """`with kernels(seed) as launched:` runs the block's compiled kernels, on the GPU or else in the executor.

    `launched` lists the names of the kernels that ran. Unless `must_launch=False`, none at all fails the test.
    """

    @contextlib.contextmanager
    def running(seed=0, must_launch=True):
        _listeners.append(launched := [])
        try:
            with tk.backend("triton") if HAS_GPU else execute(seed=seed):
                yield launched
        finally:
            _listeners.pop()
        assert launched or not must_launch, "no kernel was launched"

    return running


@pytest.fixture(params=["kernels", "auto", "torch"])
def route(request, device, kernels):
    """A block's route, and the device of its tensors as `route.device`."""

    def enter(must_launch=True):
        if request.param == "kernels":
            return kernels(must_launch=must_launch)
        return tk.backend("torch") if request.param == "torch" else contextlib.nullcontext()

    enter.name, enter.device = request.param, device if request.param == "kernels" else torch.device("cpu")
    return enter


@pytest.fixture(scope="session")
def torchrun():
    """Runs a script on two CPU ranks over loopback, and returns what it printed."""

    def run(*args):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        command = [*launcher, "--nproc-per-node=2", *map(str, args)]
        finished = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        assert finished.returncode == 0, finished.stdout + finished.stderr
        return finished.stdout

    return run


@pytest.fixture
def own_ops():
    """Forgets the ops that a test declares, since other tests go through every declared op."""
    before = dict(registry)
    torch.compiler.reset()
    yield
    registry.clear()
    registry.update(before)


@pytest.fixture
def tuning_dir(tmp_path, monkeypatch):
    """An empty folder that tables are written to and read from."""
    monkeypatch.setenv("TKERNELS_TUNING_DIR", str(tmp_path / "tables"))
    reload_tables()
    yield tmp_path / "tables"
    reload_tables()


@pytest.fixture(scope="session")
def shared_file():
    """The path of a file of public data, which lies beside the checkout or not at all."""

    def find(name):
        if not (SHARED / name).exists():
            pytest.skip(f"the public data file ../shared/{name} is absent")
        return SHARED / name

    return find
