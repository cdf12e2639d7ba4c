"""The first stage of `make gpu`, with the executor in the GPU's place where there is none."""

import re
from pathlib import Path

import pytest

from tkernels import ops
from tkernels.core.replay import Replay
from tkernels.perf.collect import kernel_checks
from tkernels.perf.collect.job import parse


def checks_of(*arguments):
    return kernel_checks.checks_of(parse(["--out=unused", "--rehearse", *arguments]), kernel_checks.UNWATCHED)


@pytest.mark.ecosystem
def test_the_examples_come_first_and_launch_and_replay_every_kernel(monkeypatch, request):
    replay, replayed, listeners = Replay.__call__, [], request.getfixturevalue("_listeners")

    def listening(*args):
        listeners.append(replayed)
        try:
            return replay(*args)
        finally:
            listeners.pop()

    monkeypatch.setattr(Replay, "__call__", listening)
    launched = []
    listeners.append(launched)
    request.addfinalizer(listeners.pop)
    for name, make_case in checks_of().items():
        if ", example " not in name:
            break
        outcome = kernel_checks.check(name, make_case, set())
        assert outcome.state == "passed", outcome.detail

    sources = "".join(path.read_text() for path in Path(ops.__file__).parent.rglob("*.py"))
    assert set(launched) == set(re.findall(r"(?m)^@kernel\ndef (\w+)", sources))
    # The launcher of `sparse_update` sorts with torch, and a launcher that calls a torch op is not replayed.
    assert set(launched) - set(replayed) == {"_join_kernel", "_update_kernel"}


def test_a_kernel_that_is_wrong_only_on_replay_fails(monkeypatch):
    replay = Replay.__call__
    monkeypatch.setattr(Replay, "__call__", lambda *args: [output.add_(1) for output in replay(*args)])
    outcome = kernel_checks.check(*next(iter(checks_of("--op=bucketize").items())), set())
    assert outcome.state == "failed"
    assert outcome.detail.startswith("the result differs")
