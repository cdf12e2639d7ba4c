"""Formats times, sizes, ratios and counts for people to read."""

import math


def significant(value: float) -> str:
    """Format a number to three significant digits, but keep every digit before the point."""
    rounded = float(f"{value:.3g}")
    if rounded == 0:
        return f"{value:,.0f}"
    decimals = max(2 - math.floor(math.log10(rounded)), 0)
    return f"{value:,.{decimals}f}"


def duration(us: float) -> str:
    # From 999.5 on, the figure would round to 1,000.
    if us < 999.5:
        return f"{significant(us)} us"
    return f"{significant(us / 1000)} ms"


def size(count: float) -> str:
    """Format a number of bytes. The units are powers of 1,000, as in bandwidths."""
    if count < 999.5:
        return f"{count:.0f} B"
    for unit in ("kB", "MB"):
        count /= 1000
        if count < 999.5:
            return f"{significant(count)} {unit}"
    return f"{significant(count / 1000)} GB"


def factor(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 99.995 else f"{ratio:,.0f}x"


def counted(count: int, singular: str, plural: str | None = None) -> str:
    """Format a count with its noun, such as "1 row" or "2 rows"."""
    if count == 1:
        return f"1 {singular}"
    return f"{count:,} {plural or singular + 's'}"
