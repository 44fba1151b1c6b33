"""Standard errors of a conditional logit, in NumPy and in the units of the raw features.

With ψ_ij = φ_ij − φ_iy, the coefficients β minimise

    Σ_i s_i·ln Σ_j exp(β·ψ_ij + b_ij) + ½ Σ_f penalty_f·β_f²,

which without the offsets b and the penalty is minus the log-likelihood.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

# A direction with a smaller share of the variation within lists is taken to have none, and a
# feature with a smaller squared part in such directions is taken to have no part.
_FLAT, _INVOLVED = 1e-11, 1e-8


class Errors(NamedTuple):
    """For each feature. A is the Hessian of the whole objective, and g_i list i's gradient."""

    classical: np.ndarray
    """√diag(A⁻¹), for weights that count repeats."""
    robust: np.ndarray
    """√diag(A⁻¹·Σ s_i² g_i g_iᵀ·A⁻¹), which needs no likelihood and takes sampling weights."""
    penalty_share: np.ndarray
    """The penalty's part of the precision, from 0 to 1: diag(A⁻¹)·penalty."""
    identified: np.ndarray
    """False where some change of this and other coefficients leaves every choice as likely."""


def standard_errors(
    x: Any,
    offsets: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    shares: np.ndarray,
    penalty: np.ndarray,
) -> Errors:
    """For the lines `x` of lists that start at `offsets`, with the softmax `shares` at β."""
    lengths = np.diff(offsets)
    # Differences are exactly zero for a feature that is constant within each list.
    psi = x - x[np.repeat(offsets[:-1] + y, lengths)]

    def spread(shares: np.ndarray) -> tuple[np.ndarray, Any]:
        """Σ s_i Cov_i(ψ), and each list's mean of ψ."""
        means = scipy.sparse.csr_array((shares, np.arange(len(shares)), offsets)) @ psi
        return _gram(psi, np.repeat(weights, lengths) * shares) - _gram(means, weights), means

    values, vectors, _ = _spectrum(spread(np.repeat(1 / lengths, lengths))[0])
    identified = (vectors[:, values < _FLAT] ** 2).sum(axis=1) < _INVOLVED

    information, gradients = spread(shares)
    values, vectors, units = _spectrum(information + np.diag(penalty))
    # A flat direction's eigenvalue may be lost in rounding. No identified feature has a part in it.
    root = vectors / np.sqrt(np.maximum(values, _FLAT / 100)) / units[:, None]
    inverse = root @ root.T
    robust = ((inverse @ _gram(gradients, weights**2)) * inverse).sum(axis=1)
    variance = np.diag(inverse)
    share = np.minimum(variance * penalty, 1)
    return Errors(np.sqrt(variance), np.sqrt(np.maximum(robust, 0)), share, identified)


def _gram(rows: Any, weights: np.ndarray) -> np.ndarray:
    """Σ weights_i·rows_i·rows_iᵀ, dense."""
    product = rows.T @ (scipy.sparse.diags_array(weights) @ rows)
    return product.toarray() if scipy.sparse.issparse(product) else product


def _spectrum(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Eigenvalues and eigenvectors in the units that make the diagonal 1, and those units."""
    diagonal = np.diag(matrix)
    units = np.sqrt(np.where(diagonal > 0, diagonal, 1))
    values, vectors = np.linalg.eigh(matrix / units / units[:, None])
    return values, vectors, units
