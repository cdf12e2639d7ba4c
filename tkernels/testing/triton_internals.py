"""Forwards to `testing/private/` the names that are used outside the test tools."""

from tkernels.testing.private.driver_internals import interpreting_refused
from tkernels.testing.private.launch_internals import launches_reported, launches_sent_to

__all__ = ["interpreting_refused", "launches_reported", "launches_sent_to"]
