"""A lease tells other processes who is working on a trial, and whether they still are.

On its own machine, a lease is a socket that is bound to a random name in Linux's abstract namespace. Nothing ever
connects to it. The name is free again as soon as the process releases it or dies, and that takes no room on the disk.
Other machines cannot see the socket, and go by the time at which the lease expires.
"""

import os
import socket
import uuid
from pathlib import Path
from time import time
from typing import Any, Literal, TypeAlias

# A lease as a trial stores it in its attributes.
Holder: TypeAlias = dict[str, Any]


class Lease:
    """A lease that this process holds, from now until `release`."""

    def __init__(self) -> None:
        self._token = uuid.uuid4().hex
        self._socket = _bind_socket(self._token)

    def holder(self, seconds: float) -> Holder:
        """Describe the lease for others to read, with an expiry that is `seconds` from now."""
        return {"host": socket.gethostname(), "pid": os.getpid(), "token": self._token, "until": time() + seconds}

    def release(self) -> None:
        self._socket.close()


def state_of(holder: Holder) -> Literal["held", "released", "lost"]:
    """Find what has become of a lease. It is lost if its process died or hung while it held it."""
    is_on_this_machine = holder["host"] == socket.gethostname()
    if is_on_this_machine and not _is_bound(holder.get("token", "")):
        return "released" if _is_alive(holder["pid"]) else "lost"
    return "lost" if time() > holder["until"] else "held"


def _bind_socket(token: str) -> socket.socket:
    """Return a socket that is bound to the token's name. Raise OSError if the name is taken."""
    bound = socket.socket(socket.AF_UNIX)
    try:
        bound.bind(f"\0tkernels-{token}")
    except OSError:
        bound.close()
        raise
    return bound


def _is_bound(token: str) -> bool:
    try:
        _bind_socket(token).close()
    except OSError:
        return True
    return False


def _is_alive(pid: int) -> bool:
    try:
        status = Path(f"/proc/{pid}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return False
    # The state follows the program's name, which is in brackets. Z is a process that has died and awaits its parent.
    after_name = status.rpartition(b") ")[2]
    return not after_name.startswith(b"Z")
