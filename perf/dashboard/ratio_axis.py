"""The axis of the speed-up bars. The templates draw those bars in plain HTML, without Plotly."""

import math
from collections.abc import Iterable

_MAX_TICKS = 7


class RatioAxis:
    """A logarithmic axis on which bars start at 1, so that half the speed and twice the speed give equally long bars.

    It covers all of the given ratios, and at least the range from 0.5 to 2.
    """

    def __init__(self, ratios: Iterable[float]) -> None:
        exponents = [math.log2(ratio) for ratio in ratios]
        self._lowest_exponent = min([-1, *exponents])
        self._highest_exponent = max([1, *exponents])

    def percent(self, ratio: float) -> float:
        """Return the position of a ratio, from 0 at the left end of the axis to 100 at the right."""
        offset = math.log2(ratio) - self._lowest_exponent
        width = self._highest_exponent - self._lowest_exponent
        return round(100 * offset / width, 2)

    @property
    def ticks(self) -> list[float]:
        """Evenly spaced powers of two, which always include 1."""
        exponents = range(math.ceil(self._lowest_exponent), math.floor(self._highest_exponent) + 1)
        step = math.ceil(len(exponents) / _MAX_TICKS)
        return [2.0**exponent for exponent in exponents if exponent % step == 0]
