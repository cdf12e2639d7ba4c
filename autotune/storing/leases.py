"""Who is working on a trial, and whether they still are."""

import os
import socket
import uuid
from pathlib import Path
from time import time
from typing import Any, Literal, TypeAlias

# A lease as a trial stores it.
Holder: TypeAlias = dict[str, Any]


def _socket_named(token: str) -> socket.socket:
    """Raises OSError if the name is taken. It is in Linux's abstract namespace, and nothing ever connects to it."""
    named = socket.socket(socket.AF_UNIX)
    try:
        named.bind(f"\0tkernels-{token}")
    except OSError:
        named.close()
        raise
    return named


class Lease:
    """Held from now until `release`, which other processes of this machine see at once, even with a full disk.

    The system releases it when its process dies. Other machines go by the time that it names.
    """

    def __init__(self) -> None:
        self._token = uuid.uuid4().hex
        self._socket = _socket_named(self._token)

    def holder(self, seconds: float) -> Holder:
        return {"host": socket.gethostname(), "pid": os.getpid(), "token": self._token, "until": time() + seconds}

    def release(self) -> None:
        self._socket.close()


def _is_alive(pid: int) -> bool:
    try:
        state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1]
    except (FileNotFoundError, ProcessLookupError):
        return False
    return state != b"Z"


def _is_taken(token: str) -> bool:
    try:
        _socket_named(token).close()
    except OSError:
        return True
    return False


def state_of(holder: Holder) -> Literal["held", "released", "lost"]:
    """A lease is lost if its process died or hung while it held it."""
    if holder["host"] == socket.gethostname() and not _is_taken(holder.get("token", "")):
        return "released" if _is_alive(holder["pid"]) else "lost"
    return "lost" if time() > holder["until"] else "held"
