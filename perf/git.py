"""Asks git which commit a run measures."""

import os
import subprocess
from pathlib import Path

OWN_CHECKOUT = Path(__file__).resolve().parents[1]


def git_output(folder: Path, *arguments: str, stdin: str = "") -> str:
    """What git prints in a folder. That is nothing if git is not installed, or the folder is in no repository."""
    try:
        finished = subprocess.run(["git", "-C", folder, *arguments], input=stdin, capture_output=True, text=True)
    except FileNotFoundError:
        return ""
    return finished.stdout


def measured_commit(*, of_users_code: bool) -> str | None:
    """The commit of the current folder, or of tkernels' own checkout. With no git history, TKERNELS_COMMIT gives it."""
    folder = Path() if of_users_code else OWN_CHECKOUT
    described = ""
    if of_users_code or (OWN_CHECKOUT / ".git").exists():  # An installed tkernels may lie inside another repository.
        described = git_output(folder, "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*")
    return described.strip() or os.environ.get("TKERNELS_COMMIT")
