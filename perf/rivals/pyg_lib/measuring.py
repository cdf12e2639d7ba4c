"""Measures the contests against pyg-lib. The two sides take turns, so that a load on the machine slows both alike."""

from collections.abc import Collection, Iterator, Sequence

import torch

from tkernels.perf.demo.graphs import Dataset
from tkernels.perf.results import AUTO, Row, Timing
from tkernels.perf.rivals.pyg_lib import contests
from tkernels.perf.rivals.pyg_lib.peer import PygLib
from tkernels.perf.rivals.pyg_lib.turns import Turn, take_turn

PEER = "pyg-lib"
_QUICK_SCALE = 1 / 256
# The two sides draw differently, so their samples have the same size only on average.
_SIZE_TOLERANCE = 0.1


def kinds_matching(only: str) -> list[str]:
    """Return the kinds of contest that the option `--only` selects."""
    kinds = [kind for kind in contests.KINDS if only in kind]
    if not kinds:
        raise ValueError(f"with --pyg-lib, --only takes one of {', '.join(contests.KINDS)}, not {only!r}")
    return kinds


def rows(peer: PygLib, graph: Dataset | None, kinds: Collection[str], *, quick: bool) -> Iterator[Row]:
    """Measure the contests on `graph`, or on generated graphs if it is None. `quick` shrinks only generated ones."""
    torch.set_num_threads(1)
    scale = _QUICK_SCALE if quick and graph is None else 1.0
    chosen = contests.on_generated_graphs(scale, kinds) if graph is None else contests.on_a_file(graph, kinds)
    for contest in chosen:
        row = measure(contest, peer)
        row.scale = scale
        yield row


def measure(contest: contests.Contest, peer: PygLib) -> Row:
    """Time one contest. The row fails, and has no times, unless both sides did the same work."""
    peer.prepare(contest.job)
    ours, theirs = [], []
    for turn in range(contest.rounds):
        ours.append(take_turn(contest.ours, turn, contest.warms_up))
        theirs.append(peer.take_turn(turn, contest.warms_up))

    row = Row(name=contest.name, op=contest.op, shapes=contest.shapes, route="cpu")
    if _is_same_work(ours, theirs):
        row.timings[AUTO] = Timing.on_host([turn.cpu_us for turn in ours])
        row.timings[PEER] = Timing.on_host([turn.cpu_us for turn in theirs])
    else:
        row.failure = f"the two sides did not do the same work: we counted {ours[0].counts}, {PEER} {theirs[0].counts}"
    return row


def _is_same_work(ours: Sequence[Turn], theirs: Sequence[Turn]) -> bool:
    if [turn.exact_count for turn in ours] != [turn.exact_count for turn in theirs]:
        return False
    our_size = sum(turn.size for turn in ours)
    their_size = sum(turn.size for turn in theirs)
    return abs(our_size - their_size) <= _SIZE_TOLERANCE * their_size
