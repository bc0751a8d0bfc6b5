import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opegym.core.digits import with_interval


@pytest.mark.parametrize(
    ("numbers", "text"),
    [
        ((0.793412, 0.78512, 0.80177), ("0.793", "0.785", "0.802")),
        ((-771.234, -1922.4, -46.2), ("-771", "-2000", "0")),
        ((0.0031234, 0.0, 1.0), ("0.003", "0.0", "1.0")),
        ((1000000.123, 1000000.05, 1000000.25), ("1000000.12", "1000000.05", "1000000.25")),
        ((3.21e20, 1.0e20, 5.55e20), ("3.2e+20", "1.0e+20", "5.6e+20")),
        ((0.123456789, -math.inf, math.inf), ("0.123457", "-inf", "inf")),
        ((math.nan, math.nan, math.nan), ("nan", "nan", "nan")),
    ],
)
def test_digits_follow_the_interval(numbers, text):
    assert with_interval(*numbers) == text


@given(st.floats(-1e6, 1e6), st.floats(1e-6, 1e6), st.integers(-40, 40))
def test_the_written_interval_holds_the_true_one_and_is_hardly_wider(value, reach, exponent):
    value, reach = value * 10.0**exponent, reach * 10.0**exponent
    shown, low, high = map(float, with_interval(value, value - reach, value + reach))
    assert low <= value - 0.99 * reach and value + 0.99 * reach <= high
    assert high - low <= 2.5 * reach and abs(shown - value) <= 0.11 * reach
