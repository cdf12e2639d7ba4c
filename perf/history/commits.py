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


def in_commit_order(files: Iterable[Results], folders: Sequence[Path] = ()) -> list[Results]:
    """Sort runs, oldest first. git is asked in `folders`, in the current folder and in tkernels' own checkout.

    A commit that git does not know, as in a shallow clone, takes its place from the date of its first run.
    """
    by_date = sorted(files, key=date_of)
    hashes = {match["hash"] for each in by_date if (match := _COMMIT.fullmatch(each.commit or ""))}
    candidates = [_places_in(folder, hashes) for folder in (*folders, Path(), OWN_CHECKOUT)] if hashes else []
    places = max(candidates, key=len, default={})

    keys = []
    first_keys: dict[str, tuple[int, int]] = {}
    newest_place = -1
    for number, results in enumerate(by_date):
        commit = results.commit or ""
        place = places.get(commit.removesuffix("-dirty"), newest_place)
        newest_place = max(newest_place, place)
        # Two runs with uncommitted changes need not be of the same code.
        names_its_code = bool(commit) and not commit.endswith("-dirty")
        key = (place, -1 if commit in places else number)
        keys.append(first_keys.setdefault(commit, key) if names_its_code else key)
    return [by_date[number] for number in sorted(range(len(by_date)), key=keys.__getitem__)]


def _places_in(folder: Path, hashes: Collection[str]) -> dict[str, int]:
    """Number those of the commits that a repository has. An ancestor has a lower number than its descendants."""
    questions = "".join(f"{each}^{{commit}}\n" for each in hashes)
    answers = git_output(folder, "cat-file", "--batch-check=%(objectname)", stdin=questions).splitlines()
    # The answer for an unknown commit is the question, a space and a reason.
    full_hashes = {each: answer for each, answer in zip(hashes, answers, strict=False) if " " not in answer}
    if not full_hashes:
        return {}

    listed = git_output(
        folder, "rev-list", "--date-order", "--reverse", "--stdin", stdin="\n".join(full_hashes.values())
    )
    places = {full_hash: place for place, full_hash in enumerate(listed.split())}
    return {each: places[full_hash] for each, full_hash in full_hashes.items() if full_hash in places}
