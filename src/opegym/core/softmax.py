"""Softmax, and the pieces that let compiled loops over 32-bit floats run at full speed."""

import numpy as np

from opegym.core.compute import Array, compiled

# Taylor coefficients of 2^r, highest first. For |r| <= 1/2 they are as accurate as a 32-bit float.
POWER_OF_TWO = tuple(np.float32(np.log(2) ** k / np.prod(np.arange(1, k + 1))) for k in range(6, -1, -1))
LOG2_E = np.float32(1 / np.log(2))
UNDERFLOW = np.float32(-88)  # exp32 is exactly 0 from here down


def exp32(x: np.float32) -> np.float32:
    """exp(x) for x <= 0, as 2^k 2^r with a whole k. Numba vectorizes this, and not its own exp."""
    power = (x if x > UNDERFLOW else UNDERFLOW) * LOG2_E
    k = np.floor(power + np.float32(0.5))
    r = power - k
    fraction = POWER_OF_TWO[0]
    for position in range(1, 7):
        fraction = fraction * r + POWER_OF_TWO[position]
    return fraction * np.int32((np.int32(k) + 127) << 23).view(np.float32)


def aligned32(size: int) -> Array:
    """Zeros that begin on a cache line. A vector that straddles two lines costs two loads."""
    buffer = np.zeros(size + 16, np.float32)
    skip = -np.int64(buffer.ctypes.data) % 64 // 4
    return buffer[skip : skip + size]


def softmax_in_place(logits: Array, top: Array) -> Array:
    """Turn each row of logits into probabilities. `top` has each row's largest logit, as a column."""
    if logits.dtype == np.float32 and logits.flags.c_contiguous and logits.shape[1] >= 256:
        _softmax32.native(logits, top.ravel())
        return logits
    logits -= top
    np.exp(logits, out=logits)
    logits *= 1 / logits.sum(axis=1, keepdims=True)
    return logits


@compiled(exp32, reorder=True)
def _softmax32(logits: Array, top: Array) -> None:
    for i in range(len(logits)):
        row = logits[i]
        largest = top[i]
        total = 0.0
        for start in range(0, len(row), 2048):  # short sums keep their accuracy in 32 bits
            part = row[start : start + 2048]
            subtotal = np.float32(0)
            for a in range(len(part)):
                part[a] = exp32(part[a] - largest)
                subtotal += part[a]
            total += float(subtotal)
        scale = np.float32(1 / total)
        for a in range(len(row)):
            row[a] *= scale
