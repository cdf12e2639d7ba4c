"""The code that a collection's results are about, so that it is never resumed on other code."""

import hashlib
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import tkernels
from tkernels.bridge.op import Op
from tkernels.core.files.json_files import FileError
from tkernels.perf.collect.job import Job

# The packages that a call of an op runs through.
_PACKAGES = ("shapes", "core", "language", "bridge", "cpu", "ops")


def _digest(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()


def _digests(ops: Sequence[Op]) -> dict[str, str]:
    root = Path(tkernels.__file__).parent
    digests = {"tkernels": _digest(path for name in _PACKAGES for path in (root / name).rglob("*.py"))}
    for op in ops:
        if not op.is_built_in:  # Its identity reaches kernels in other files, and its own file has the declaration.
            file = getattr(sys.modules.get(op.declared_launcher.__module__), "__file__", None)
            digests[f"the op {op.name}"] = op.identity.whole + _digest([Path(file)] if file else [])
    return digests


def pin(job: Job, ops: Sequence[Op]) -> None:
    """Note the code in the job's folder, or raise if the results that are there came from other code."""
    if job.sources.exists():
        earlier = json.loads(job.sources.read_text(encoding="utf-8"))
    elif job.checks.exists():
        raise FileError(f"{job.out} does not say which code its results are from; start anew in another folder")
    else:
        earlier = {}
    now = _digests(ops)
    for name, digest in now.items():
        if earlier.get(name, digest) != digest:
            raise FileError(f"{name} has changed since the results in {job.out}; start anew in another folder")
    job.sources.write_text(json.dumps(earlier | now, indent=1), encoding="utf-8")
