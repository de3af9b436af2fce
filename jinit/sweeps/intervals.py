"""Means over seeds, with 95% confidence intervals."""

import numpy as np


def interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the first axis, and the half-width of Student's interval (0 for one value).

    >>> mean, half = jinit.interval(np.array([1.0, 2.0, 3.0]))
    >>> float(mean), round(float(half), 2)
    (2.0, 2.48)
    """
    from scipy.special import stdtrit  # It would add a tenth of a second to `import jinit`.

    count, mean = len(values), values.mean(0)
    if count < 2:
        return mean, np.zeros_like(mean)
    return mean, stdtrit(count - 1, 0.975) * values.std(0, ddof=1) / count**0.5


def format_interval(values: np.ndarray, spec: str = ".3g", missing: str = "-") -> str:
    """`mean ± half-width` of the finite values, with their number if some are not finite.

    >>> jinit.format_interval(np.array([1.0, 2.0, 3.0, np.inf]))
    '2 ± 2.48 (3 of 4)'
    """
    finite = values[np.isfinite(values)]
    if not finite.size:
        return missing
    mean, half = interval(finite)
    text = f"{mean:{spec}} ± {half:{spec}}" if finite.size > 1 else f"{mean:{spec}}"
    return text if finite.size == values.size else f"{text} ({finite.size} of {values.size})"
