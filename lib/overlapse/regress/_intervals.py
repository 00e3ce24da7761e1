"""90% intervals, from errors on rows that the model had not seen."""

import numpy as np

from overlapse.regress._curve import Array, Band
from overlapse.regress._piecewise import tail

LEVEL = 0.9
_ROWS_A_WINDOW = 120
_LEAST_WIDTH = 1e-3
_LEAST_DRIFT = 0.03


def band(sizes: Array, log_errors: Array) -> Band:
    """Conformal bounds in windows along the sizes, since small messages are the noisier."""
    count = len(sizes)
    if count < _ROWS_A_WINDOW / 3:  # Too few to tell the two sides apart.
        width = _quantile(np.abs(log_errors), LEVEL)
        # Of n errors, the largest bounds only n / (n + 1) of those to come.
        width *= max(1.0, LEVEL / (1 - LEVEL) / count) ** 0.5
        return Band([float(sizes[0])], [width], [width])
    windows = np.array_split(np.arange(count), max(1, count // _ROWS_A_WINDOW))
    by_size = {float(np.median(sizes[rows])): log_errors[rows] for rows in windows}
    side = (1 + LEVEL) / 2
    return Band(
        list(by_size),
        [_quantile(-errors, side) for errors in by_size.values()],
        [_quantile(errors, side) for errors in by_size.values()],
    )


def drift(sizes: Array, times: Array) -> float:
    """How far the curve strayed from its own continuation, when cut one and two octaves short."""
    found = []
    for cut in (sizes[-1] / 2, sizes[-1] / 4):
        seen = sizes <= cut
        if len(np.unique(sizes[seen])) >= 2:
            start, slope = tail(sizes[seen], times[seen])
            errors = np.log(times[~seen] / (start + slope * sizes[~seen]))
            octaves = np.log2(sizes[~seen] / sizes[seen][-1])
            found.append(float(np.median(np.abs(errors)) / np.sqrt(np.median(octaves))))
    return float(np.hypot(_LEAST_DRIFT, max(found, default=_LEAST_DRIFT)))


def _quantile(values: Array, level: float) -> float:
    return max(float(np.quantile(values, level, method="weibull")), _LEAST_WIDTH)
