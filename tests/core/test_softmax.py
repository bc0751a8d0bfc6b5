import numpy as np
import pytest
from scipy.special import softmax

from opegym.core.softmax import softmax_in_place


@pytest.mark.parametrize("width", [5, 5000])
def test_softmax_in_32_bits_is_as_accurate_as_they_allow(width):
    logits = (np.random.default_rng(0).normal(size=(3, width)) * [[1], [5], [100]]).astype(np.float32)
    logits[:, 2] = -np.inf
    logits -= logits.max(axis=1, keepdims=True)
    p = softmax_in_place(logits + np.float32(0), np.zeros((3, 1), np.float32))
    assert p == pytest.approx(softmax(logits.astype(float), axis=1), rel=1e-5, abs=1e-37)
    assert not p[:, 2].any()
