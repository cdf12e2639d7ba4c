"""Puts runs in the order of their commits, so that timing an old commit again, as in a bisect, changes no verdict."""

import re
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from pathlib import Path

from tkernels.perf.git import OWN_CHECKOUT, git_output
from tkernels.perf.results import Results

_COMMIT = re.compile(r"(?P<hash>[0-9a-f]{4,64})(-dirty)?")


def date_of(results: Results) -> datetime:
    return datetime.fromisoformat(results.date)


class CommitOrder:
    """What git knows of some runs' commits. It is asked in `folders`, the current folder and tkernels' own checkout."""

    def __init__(self, files: Iterable[Results], folders: Sequence[Path] = ()) -> None:
        hashes = {match["hash"] for each in files if (match := _COMMIT.fullmatch(each.commit or ""))}
        known = {folder: _full_hashes(folder, hashes) for folder in (*folders, Path(), OWN_CHECKOUT) if hashes}
        # An ancestor has a lower place than its descendants.
        self._places: dict[str, int] = {}
        self._on_other_branches: set[str] = set()
        folder = max(known, key=lambda folder: len(known[folder]), default=None)
        if folder is None or not known[folder]:
            return

        full_hashes = known[folder]
        places = {full_hash: place for place, full_hash in enumerate(_ancestors(folder, full_hashes.values()))}
        self._places = {each: places[full_hash] for each, full_hash in full_hashes.items()}
        line = set(_ancestors(folder, [_tip_of_current_line(folder, set(full_hashes.values()), places)]))
        self._on_other_branches = {each for each, full_hash in full_hashes.items() if full_hash not in line}

    def is_on_another_branch(self, results: Results) -> bool:
        return (results.commit or "").removesuffix("-dirty") in self._on_other_branches

    def sorted(self, files: Iterable[Results]) -> list[Results]:
        """Oldest first. A commit that git does not know, as in a shallow clone, is placed by its first run's date."""
        by_date = sorted(files, key=date_of)
        keys = []
        first_keys: dict[str, tuple[int, int]] = {}
        newest_place = -1
        for number, results in enumerate(by_date):
            commit = results.commit or ""
            place = self._places.get(commit.removesuffix("-dirty"), newest_place)
            newest_place = max(newest_place, place)
            # Two runs with uncommitted changes need not be of the same code.
            names_its_code = bool(commit) and not commit.endswith("-dirty")
            key = (place, -1 if commit in self._places else number)
            keys.append(first_keys.setdefault(commit, key) if names_its_code else key)
        return [by_date[number] for number in sorted(range(len(by_date)), key=keys.__getitem__)]


def _full_hashes(folder: Path, hashes: Collection[str]) -> dict[str, str]:
    """Those of the commits that a repository has."""
    questions = "".join(f"{each}^{{commit}}\n" for each in hashes)
    answers = git_output(folder, "cat-file", "--batch-check=%(objectname)", stdin=questions).splitlines()
    # The answer for an unknown commit is the question, a space and a reason.
    return {each: answer for each, answer in zip(hashes, answers, strict=False) if " " not in answer}


def _ancestors(folder: Path, commits: Iterable[str]) -> list[str]:
    """The commits and all their ancestors, oldest first."""
    return git_output(folder, "rev-list", "--date-order", "--reverse", "--stdin", stdin="\n".join(commits)).split()


def _tip_of_current_line(folder: Path, measured: set[str], places: dict[str, int]) -> str:
    """The newest measured commit that descends from the one that is checked out, or else from which that descends."""
    later = git_output(folder, "rev-list", "--ancestry-path", "--stdin", stdin="\n".join(["^HEAD", *measured])).split()
    candidates = measured.intersection(later) or measured.intersection(_ancestors(folder, ["HEAD"])) or measured
    return max(candidates, key=places.__getitem__)
