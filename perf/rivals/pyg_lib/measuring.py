"""The comparison's rows, measured in turns."""

from collections.abc import Iterator
from pathlib import Path

import torch

from tkernels.core.measuring.timers import Samples
from tkernels.perf.demo.graphs import Dataset
from tkernels.perf.results import AUTO, Results, Row, Timing
from tkernels.perf.rivals.pyg_lib import contests
from tkernels.perf.rivals.pyg_lib.peer import PygLib, started
from tkernels.perf.rivals.pyg_lib.turns import take_turn

PEER = "pyg-lib"
_QUICK_SCALE = 1 / 256
# The two sides draw differently, so their samples have the same size only on average.
_SIZE_TOLERANCE = 0.1


def measure(contest: contests.Contest, peer: PygLib) -> Row:
    row = Row(name=contest.name, op=contest.op, shapes=contest.shapes, route="cpu")
    peer.prepare(contest.job)
    turns = [
        (take_turn(contest.ours, turn, contest.warms_up), peer.take_turn(turn, contest.warms_up))
        for turn in range(contest.rounds)
    ]
    # For each side: its times, its exact counts and its sizes.
    ours, theirs = ([*map(list, zip(*side, strict=True))] for side in zip(*turns, strict=True))
    if ours[1] != theirs[1] or abs(sum(ours[2]) - sum(theirs[2])) > _SIZE_TOLERANCE * sum(theirs[2]):
        row.failure = f"the two sides did not do the same work: we counted {turns[0][0][1:]}, {PEER} {turns[0][1][1:]}"
    else:
        row.timings = {name: Timing.of(Samples(side[0], side[0])) for name, side in ((AUTO, ours), (PEER, theirs))}
    return row


def rows(results: Results, python: Path, graph: Dataset | None, quick: bool, only: str) -> Iterator[Row]:
    """On the graph if there is one, else on generated graphs. It notes the method in `results`."""
    kinds = [kind for kind in contests.KINDS if only in kind]
    if not kinds:
        raise ValueError(f"with --pyg-lib, --only takes one of {', '.join(contests.KINDS)}, not {only!r}")
    torch.set_num_threads(1)
    scale = _QUICK_SCALE if quick and graph is None else 1.0
    chosen = contests.on_generated_graphs(scale, kinds) if graph is None else contests.on_a_file(graph, kinds)
    with started(python) as peer:
        results.notes.append(f"Medians of CPU time on one thread, in turns with {peer.versions}.")
        for contest in chosen:
            row = measure(contest, peer)
            row.scale = scale
            yield row
