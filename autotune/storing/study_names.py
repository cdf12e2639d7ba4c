"""How a study is described and named in the storage. A later run finds a study by its name, so neither may change."""

import hashlib
import json
from typing import Any

from tkernels.autotune.storing.catalogue import About
from tkernels.core import keys
from tkernels.core.space import ABSENT, Config, Space

# The readable part of a name is cut here, because a database limits the length of the whole.
_LONGEST_TITLE = 400


def study_name(about: About) -> str:
    """A readable title, followed by a hash of all that the study is about."""
    key = keys.describe(dict(sorted(about["key"].items())))
    title = f"{about['op']} {key}, {about['kind']} for {about['device']}"
    digest = hashlib.sha256(json.dumps(about, sort_keys=True).encode()).hexdigest()[:12]
    return f"{title[:_LONGEST_TITLE]} ({digest})"


def describe_space(space: Space) -> dict[str, Any]:
    """The fields that describe a space in a study's `About`."""
    choices = []
    for name, values in space.choices.items():
        choices.append([name, [value for value in values if value is not ABSENT]])

    description: dict[str, Any] = {"choices": choices}
    if space.listed:
        # This is one string, which is quick to copy. Optuna copies the attributes of every study in order to find one.
        description["listed"] = json.dumps(space.listed)
    return description


def configs_outside(about: About, configs: list[Config]) -> list[Config]:
    """Return those of the configs that a study's space did not have."""
    if "listed" in about:
        listed = {frozenset(config.items()) for config in json.loads(about["listed"])}
        return [config for config in configs if frozenset(config.items()) not in listed]

    choices = dict(about["choices"])
    return [config for config in configs if any(value not in choices.get(name, ()) for name, value in config.items())]
