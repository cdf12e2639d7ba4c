"""The labels, order and colours of the variants.

A *variant* is a name in `Row.timings`: a way to run tkernels, eager torch, or a peer. A *peer* is any rival other than
eager torch, such as pandas or `torch.compile`.
"""

from collections.abc import Iterable

from tkernels.perf.results import AUTO, DEFAULT, TORCH, TUNED, Row

# The page lists the variants in this order. Any other name is that of a peer.
_LABELS = {AUTO: "tkernels", TUNED: "Triton, tuned", DEFAULT: "Triton, default", TORCH: "torch eager"}

_COLOURS = {
    # These are CSS variables. The stylesheet gives each one a value for the light theme and another for the dark.
    AUTO: "--ours",
    TUNED: "--tuned",
    DEFAULT: "--default",
    TORCH: "--torch",
    # The usual peers have fixed colours.
    "paddle": "#e08a1e",
    "pandas": "#d6558d",
    "torch.compile": "#6a9a23",
}
_SPARE_COLOURS = ("#29a8d6", "#c2793a", "#d95757", "#a39a1f")


def variants_in(rows: Iterable[Row]) -> list[str]:
    """Return the variants that the rows timed: those of tkernels, then torch, then the peers by name."""
    names = {name for row in rows for name in row.timings}
    labelled = [name for name in _LABELS if name in names]
    peers = sorted(names - _LABELS.keys())
    return labelled + peers


def peers_in(rows: Iterable[Row]) -> list[str]:
    return [variant for variant in variants_in(rows) if variant not in _LABELS]


def label_of(variant: str, suffix: str = "") -> str:
    return _LABELS.get(variant, variant) + suffix


def colour_of(variant: str) -> str:
    """Return a colour that depends only on the name, so that a variant looks the same in every chart."""
    if variant in _COLOURS:
        return _COLOURS[variant]
    checksum = sum(ord(character) for character in variant)
    return _SPARE_COLOURS[checksum % len(_SPARE_COLOURS)]
