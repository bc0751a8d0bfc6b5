"""Writing an estimate with as many digits as its interval supports."""

import math

MOST_DIGITS = 6  # significant digits where no interval limits them


def with_interval(value: float, low: float, high: float) -> tuple[str, str, str]:
    """The three numbers as text, to the place of the second digit of the interval's width.

    The value keeps at least two digits of its own, and the ends are rounded outward.
    """
    width = high - low
    if not (math.isfinite(value) and 0 < width < math.inf):
        return f"{value:.{MOST_DIGITS}g}", f"{low:.{MOST_DIGITS}g}", f"{high:.{MOST_DIGITS}g}"
    place = max(_leading_place(width) - 1, _leading_place(max(abs(low), abs(high))) - 14, -300)
    unit = 10.0**place
    slack = 1e-6  # an end that is round already stays as it is
    rounded_low = math.floor(low / unit + slack) * unit
    rounded_high = math.ceil(high / unit - slack) * unit
    own_place = min(place, max(_leading_place(value) - 1, place - 2)) if value else place
    return _to_place(value, own_place), _to_place(rounded_low, place), _to_place(rounded_high, place)


def _leading_place(number: float) -> int:
    return math.floor(math.log10(abs(number))) if number else 0


def _to_place(number: float, place: int) -> str:
    """The number down to the digit worth 10 ** place; with an exponent if that is far from 1."""
    if -9 <= place <= 4:
        return f"{number:z.{max(-place, 0)}f}"
    return f"{number:.{max(_leading_place(number) - place, 0)}e}" if number else "0"
