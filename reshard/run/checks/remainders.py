"""Tell whether remainders belong to some weights, which rounding cannot.

No one remainder says anything about its weight, but many do, whether training has moved the masters far or not:

- Far. The values that round to a power of two lie twice as thickly above it as below, so only a third of such weights'
  remainders are negative, and half of the others'.
- Not far. One step is more units in the last place of a small weight than of a large one, and weight decay alone
  takes equal mantissas equally far. So remainders go with their weights' exponents or mantissas.

The remainders of another parameter show neither.
"""

import math
from dataclasses import dataclass

import numpy as np

from reshard.dtypes import Values

_MANTISSAS = 128
_EXPONENTS = 16  # that are told apart, by their low bits
_QUARTERS = 4  # of the remainders, by their top bits: small and large positive, then large and small negative
_SIGMAS = 5
# With this much, the least that a true pair can show lies 12 standard deviations from chance.
_LEAST_VARIANCE = 350
_LEAST_LARGE = 1000


@dataclass(frozen=True)
class Dependence:
    """Of remainders on weights. Those of a share's bands add up."""

    shortfall: float  # of negative remainders at powers of two, below what chance would give
    variance: float  # of that, by chance
    chi_squared: float  # of the quarters against mantissas, and against exponents
    freedom: int  # the degrees of that
    large: int  # remainders in the outer quarters

    def __add__(self, other: "Dependence") -> "Dependence":
        return Dependence(
            self.shortfall + other.shortfall,
            self.variance + other.variance,
            self.chi_squared + other.chi_squared,
            self.freedom + other.freedom,
            self.large + other.large,
        )

    @property
    def is_absent(self) -> bool:
        """Whether these are enough values for a true pair to show some, and they show none."""
        if self.variance < _LEAST_VARIANCE or self.large < _LEAST_LARGE:
            return False
        at_powers = abs(self.shortfall) / math.sqrt(self.variance)
        elsewhere = (self.chi_squared - self.freedom) / math.sqrt(2 * self.freedom)
        return max(at_powers, elsewhere) < _SIGMAS


def dependence(weights: Values, remainders: Values) -> Dependence:
    """From the bits of bf16 weights, and of as many remainders."""
    cells = (weights & (_EXPONENTS * _MANTISSAS - 1)) * _QUARTERS + (remainders >> 14)
    counts = np.bincount(cells.ravel(), minlength=_EXPONENTS * _MANTISSAS * _QUARTERS)
    counts = counts.reshape(_EXPONENTS, _MANTISSAS, _QUARTERS)
    by_mantissa = counts.sum(0)
    by_quarter = by_mantissa.sum(0)
    negative = by_quarter[2:].sum() / weights.size
    powers = by_mantissa[0].sum()
    of_mantissas, mantissa_freedom = _chi_squared(by_mantissa)
    of_exponents, exponent_freedom = _chi_squared(counts.sum(1))
    return Dependence(
        shortfall=float(powers * negative - by_mantissa[0, 2:].sum()),
        variance=float(powers * (1 - powers / weights.size) * negative * (1 - negative)),
        chi_squared=of_mantissas + of_exponents,
        freedom=mantissa_freedom + exponent_freedom,
        large=int(by_quarter[1:3].sum()),
    )


def _chi_squared(table: Values) -> tuple[float, int]:
    """Pearson's statistic for the independence of a table's rows and columns, and its degrees of freedom."""
    table = table[table.any(1)][:, table.any(0)]
    expected = np.outer(table.sum(1), table.sum(0)) / table.sum()
    rows, columns = table.shape
    return float(((table - expected) ** 2 / expected).sum()), (rows - 1) * (columns - 1)
