"""The command behind `make gpu`.

It exits 2 if the collection cannot start, and 1 if it found a problem or did not finish an essential stage.
"""

import signal
import sys

import torch

from tkernels.bridge.registry import select_ops
from tkernels.core.files.json_files import FileError
from tkernels.perf.collect import sources
from tkernels.perf.collect.job import Job, parse
from tkernels.perf.collect.supervisor import schedule
from tkernels.perf.collect.supervisor.collection import Collection
from tkernels.perf.reading import read_results
from tkernels.perf.results import Results


def main(argv: list[str]) -> int:
    job = parse(argv)
    try:
        _prepare_folder(job)
    except (ValueError, OSError) as error:
        print(f"tkernels: {error}", file=sys.stderr)
        return 2

    # Treat SIGTERM like Ctrl-C, so that the child processes are stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    collection = Collection(job, argv)
    schedule.collect(collection)

    lacks_essentials = any(stage in schedule.ESSENTIAL_STAGES for stage in collection.unfinished)
    return 1 if collection.problems or lacks_essentials else 0


def _prepare_folder(job: Job) -> None:
    """Raise if there is no GPU, or if the folder holds results from another machine or from other code."""
    ops = select_ops(job.op, job.module)
    if not job.is_shrunk and not torch.cuda.is_available():
        raise ValueError("there is no GPU here; to rehearse without one, run make gpu ARGS=--rehearse")

    here = Results.for_this_machine()
    for stage in ("default", "tuning", "matmul", "tuned"):
        path = job.results(stage)
        if not path.exists():
            continue
        earlier = read_results(path)
        if (earlier.device, earlier.versions) != (here.device, here.versions):
            raise FileError(f"{path} is from {earlier.device} with {earlier.versions}; resume it there, or start anew")

    job.out.mkdir(parents=True, exist_ok=True)
    sources.pin(job, ops)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
