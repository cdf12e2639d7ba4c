"""Records digests of the code that a collection measures, so that it is never resumed on other code."""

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
    """Return a digest of tkernels and one of each user's op, under the names that an error message uses."""
    root = Path(tkernels.__file__).parent
    own_files: list[Path] = []
    for package in _PACKAGES:
        own_files += (root / package).rglob("*.py")
    digests = {"tkernels": _digest(own_files)}

    for op in ops:
        if op.is_built_in:
            continue
        # The op's identity covers its kernels, even those in other files. Its own file covers its declaration.
        module = sys.modules.get(op.declared_launcher.__module__)
        file = getattr(module, "__file__", None)
        digests[f"the op {op.name}"] = op.identity.whole + _digest([Path(file)] if file else [])
    return digests


def pin(job: Job, ops: Sequence[Op]) -> None:
    """Write the digests to the job's folder, or raise if the results that are there came from other code."""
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
