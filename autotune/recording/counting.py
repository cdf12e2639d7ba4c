"""Writes one process's calls and launches into a ledger, and reads those of all the processes back."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from tkernels.autotune.recording.launches import LaunchRecorder
from tkernels.autotune.recording.shapes_file import Recording, Usage, merged
from tkernels.bridge.op import Op
from tkernels.bridge.override import observing
from tkernels.core.context import context_with, current_context, observers
from tkernels.core.inference import listed
from tkernels.core.keys import check_key
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.core.processes.ledger import Ledger, read_ledgers

if HAS_TRITON:
    from tkernels.core.private import compile_internals

# Weeks of training can move more bytes than a 64-bit count holds. So whole mebibytes and the rest are counted apart.
_MEBIBYTE = 2**20


@contextmanager
def counting(folder: Path) -> Iterator[None]:
    """Count the calls of this process, and of those forked from it, into `folder`."""
    ledger = Ledger(folder)
    launches = LaunchRecorder(ledger)

    def observe(op: Op, args: Sequence[Any]) -> None:
        # A call with bad arguments is not counted, and must go on to raise its own error.
        with suppress(Exception), context_with(is_nested=True):
            if not current_context().is_steered and _has_work_for_kernels(op, args):
                _count_call(ledger, op, args)
                launches.note_call(op, args)

    observers.append(observe)
    with closing(ledger):
        try:
            with observing(), compile_internals.launches_noted(launches.note_launch) if HAS_TRITON else nullcontext():
                yield
        finally:
            observers.remove(observe)


def read_counted(folder: Path) -> Recording:
    """Add up what all the processes have counted into `folder`."""
    parts = []
    for label, counts in read_ledgers(folder):
        if isinstance(label, Recording):
            parts.append(label)
        elif counts[0]:  # A process may have been killed between making the tally and counting its first call.
            op, key_text = label
            calls, mebibytes, odd_bytes = counts
            usage = Usage(op=op, key=json.loads(key_text), calls=calls, bytes_moved=mebibytes * _MEBIBYTE + odd_bytes)
            parts.append(Recording(shapes=[usage]))
    return merged(parts)


def _has_work_for_kernels(op: Op, args: Sequence[Any]) -> bool:
    outputs = [*listed(op.meta(*args)), *op.written_by(args)]
    if all(0 in output.shape for output in outputs):
        return False
    return op.unsupported is None or not op.unsupported(*args)


def _count_call(ledger: Ledger, op: Op, args: Sequence[Any]) -> None:
    key = op.key(*args)
    check_key(key)
    mebibytes, odd_bytes = divmod(int(op.bytes_moved(*args)), _MEBIBYTE)
    ledger.add((op.name, json.dumps(key)), 1, mebibytes, odd_bytes)
