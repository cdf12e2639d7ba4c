"""The check of a borrowed config: on the call's own arguments, it must give what its witnesses give."""

from collections.abc import Sequence
from typing import NamedTuple

from tkernels.core import keys
from tkernels.core.devices import Device
from tkernels.core.measuring.agreement import Evidence
from tkernels.core.space import Config
from tkernels.core.tables.table_files import Facts
from tkernels.triton.calls import Call
from tkernels.triton.comparing.results import Result
from tkernels.triton.comparing.witnesses import witnesses_of
from tkernels.triton.trials.launches import CannotTry, ConfigFailed, Trials, trials_of


class Refused(Exception):
    """A config may not serve this call. The message says why."""


class Passed(NamedTuple):
    """How much a check shows, and for which calls."""

    evidence: Evidence
    facts: Facts


def check(call: Call, device: Device | None, config: Config, agreed: Sequence[Config]) -> Passed | None:
    """None if the config does not compile for this call. Raises `Refused` if it does not pass.

    `agreed` holds the legal configs that agreed with it in tuning.
    """
    listed = call.legal
    try:
        with trials_of(call) as trials:
            while True:
                witnesses = witnesses_of(call, config, agreed, listed)
                try:
                    return Passed(_compare(trials, device, config, witnesses), trials.facts(config))
                except ConfigFailed as failure:
                    if not failure.is_compile_error:
                        raise Refused(f"{keys.describe(failure.config)} failed in a check: {failure}") from None
                    if failure.config == config:
                        return None
                    agreed, listed = ([each for each in pool if each != failure.config] for pool in (agreed, listed))
    except CannotTry as error:
        raise Refused(f"a borrowed config cannot be checked: {error}") from None


def _compare(trials: Trials, device: Device | None, config: Config, witnesses: Sequence[Config]) -> Evidence:
    if not witnesses:  # No other tiling compiles, so Triton would take this one too.
        return Evidence.FULL
    accesses = [trials.prepare(each) for each in (config, *witnesses)]
    if any(each.writes_through_addresses for each in accesses):
        raise Refused("it writes through addresses, so a borrowed config cannot be checked")
    if device is not None and not device.runs_kernels and accesses[0].is_compiled:  # Nothing has a result here.
        return Evidence.FULL
    result = Result(trials, config)
    for witness in witnesses:
        if (name := result.difference(witness)) is not None:
            raise Refused(f"the borrowed {keys.describe(config)} and {keys.describe(witness)} differ in {name}")
    trials.restore()
    with trials.blaming(config):
        return result.evidence()
