"""The matrices of Winograd's F(m, 3), which gives m outputs of a 3-tap filter in m + 2 products."""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial

from metasched import Array

TAPS = 3

# Points near 1 in size keep the matrices well conditioned, and these are exact in binary.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
ERRORS = {2: 2e-6, 4: 1.5e-5}
"""What two-dimensional tiles add to the error in float32, relative to the output's typical size."""


@dataclass(frozen=True)
class Transforms:
    """outputs = result @ ((weight @ taps) * (data @ inputs))"""

    data: Array
    weight: Array
    result: Array

    @classmethod
    def of(cls, outputs: int) -> "Transforms":
        """Evaluate at the points and at infinity, multiply, and interpolate, all transposed."""
        points = np.array(_POINTS[outputs], float)
        others = [np.delete(points, n) for n in range(points.size)]
        data = [np.append(polynomial.polyfromroots(rest), 0) for rest in others]
        scales = [np.prod(point - rest) for point, rest in zip(points, others, strict=True)]

        def evaluation(terms: int) -> Array:
            return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

        return cls(
            data=np.array([*data, polynomial.polyfromroots(points)]),
            weight=evaluation(TAPS) / np.append(scales, 1)[:, None],
            result=evaluation(outputs).T,
        )
