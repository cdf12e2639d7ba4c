"""The check of a borrowed config: on the call's own arguments, it must give the same result as its witnesses."""

from collections.abc import Sequence
from typing import NamedTuple

from tkernels.core import keys
from tkernels.core.devices import Device
from tkernels.core.measuring.agreement import Evidence
from tkernels.core.space import Config
from tkernels.core.tables.table_files import Facts
from tkernels.triton.calls import KernelCall
from tkernels.triton.comparing.results import ConfigResult
from tkernels.triton.comparing.witnesses import witnesses_of
from tkernels.triton.trials.launches import CannotTry, ConfigFailed, Trials, trials_of


class Refused(Exception):
    """A config must not serve this call. The message says why."""


class PassedCheck(NamedTuple):
    """How much a check has shown, and the facts of the call on which it ran."""

    evidence: Evidence
    facts: Facts


def check(
    call: KernelCall, device: Device | None, config: Config, agreed: Sequence[Config], fork_timeout: float | None
) -> PassedCheck | None:
    """Compare a config with its witnesses. `agreed` holds the legal configs that agreed with it in tuning.

    Returns None if the config does not compile for this call. Raises `Refused` if the check fails or cannot run.
    """
    legal = call.legal
    try:
        with trials_of(call, fork_timeout) as trials:
            while True:
                witnesses = witnesses_of(call, config, agreed, legal)
                try:
                    evidence = _compare(trials, device, config, witnesses)
                    return PassedCheck(evidence, trials.facts(config))
                except ConfigFailed as failure:
                    if not failure.is_compile_error:
                        raise Refused(f"{keys.describe(failure.config)} failed in a check: {failure}") from None
                    if failure.config == config:
                        return None
                    # A witness does not compile, so pick the witnesses again without it.
                    agreed = [other for other in agreed if other != failure.config]
                    legal = [other for other in legal if other != failure.config]
    except CannotTry as error:
        raise Refused(f"a borrowed config cannot be checked: {error}") from None


def _compare(trials: Trials, device: Device | None, config: Config, witnesses: Sequence[Config]) -> Evidence:
    if not witnesses:  # No other tiling compiles, so Triton would take this one too.
        return Evidence.FULL

    trials.compiles.expect(witnesses)
    accesses = [trials.prepare(each) for each in (config, *witnesses)]
    if any(each.writes_through_addresses for each in accesses):
        raise Refused("it writes through addresses, so a borrowed config cannot be checked")
    if device is not None and not device.runs_kernels and accesses[0].is_compiled:
        return Evidence.FULL  # This stand-in compiles kernels but does not run them, so there are no results.

    result = ConfigResult(trials, config)
    for witness in witnesses:
        output = result.differing_output(witness)
        if output is not None:
            raise Refused(f"the borrowed {keys.describe(config)} and {keys.describe(witness)} differ in {output}")

    trials.restore()
    with trials.blaming(config):
        return result.evidence()
