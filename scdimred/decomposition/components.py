"""Principal axes, and the rules that make every solver give the same ones."""

from dataclasses import dataclass

import numpy as np

from ..errors import InputError


@dataclass(frozen=True)
class Components:
    center: np.ndarray  # subtracted before projecting; zeros for a truncated SVD
    axes: np.ndarray  # genes × components
    eigenvalues: np.ndarray  # of Σ (x − center)(x − center)ᵀ / (n − 1)
    mean: np.ndarray
    gene_spread: np.ndarray  # the diagonal of that matrix
    n_cells: int
    residual: float = 0.0  # largest ‖Cv − λv‖ / λ, for an iterative solver
    passes: int = 1

    def _drift(self) -> np.ndarray:
        return (self.mean - self.center) * np.sqrt(self.n_cells / (self.n_cells - 1))

    @property
    def variance(self) -> np.ndarray:
        """The variance of the cells along each axis."""
        return self.eigenvalues - (self._drift() @ self.axes) ** 2

    @property
    def variance_ratio(self) -> np.ndarray:
        return self.variance / (self.gene_spread - self._drift() ** 2).sum()

    @property
    def reconstruction_error(self) -> float:
        """‖X − X̂‖² / ‖X − center‖²."""
        return max(1 - float(self.eigenvalues.sum() / self.gene_spread.sum()), 0.0)

    def rank(self, precision: float) -> int:
        """Return how many of the leading axes have more variance than rounding noise."""
        noise = 8 * precision * (self.gene_spread @ self.axes**2) + 1e-13 * self.eigenvalues[0]
        return int(np.cumprod(self.eigenvalues > noise).sum())


def fix_signs(axes: np.ndarray) -> np.ndarray:
    """Make each axis's largest loading positive; the first, where several are equal but for rounding."""
    size = np.abs(axes)
    leading = (size >= size.max(axis=0) * (1 - 1e-5)).argmax(axis=0)
    return axes * np.sign(axes[leading, np.arange(axes.shape[1])])


def too_many(asked: int, limit: int, reason: str) -> InputError:
    remedy = f"Ask for at most {limit}." if limit else "Check that the cells differ in the genes used."
    return InputError(f"n_comps={asked} is more than the limit of {limit} for {reason}. {remedy}")
