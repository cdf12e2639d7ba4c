"""A loop's first use: interrupted, or with a damaged cache."""

import signal
import threading

import numba
import pytest

from tkernels.cpu import compiling
from tkernels.cpu.loading import load


def test_ctrl_c_ends_the_wait_but_not_the_loading():
    may_go_on, steps = threading.Event(), []

    def interrupted():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        steps.append(may_go_on.wait(60))

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            load(interrupted)
    finally:
        signal.signal(signal.SIGINT, before)
        may_go_on.set()
    assert load(steps.copy) == [True]


def test_an_error_in_loading_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        load(lambda: 1 / 0)


def doubled(number):
    return 2 * number


DAMAGES = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "a hole": lambda data: data[: len(data) // 8] + bytes(len(data) // 8) + data[2 * (len(data) // 8) :],
}


@pytest.mark.parametrize("suffix", ["nbi", "nbc", "sha256"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_cache_is_compiled_again_and_mended(damage, suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def is_from_cache():
        assert compiling.loop(numba.int64)(doubled)(21) == 42
        return bool(compiling._dispatchers[-1].stats.cache_hits)

    assert not is_from_cache()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(DAMAGES[damage](file.read_bytes()))
    assert [is_from_cache(), is_from_cache()] == [False, True]
