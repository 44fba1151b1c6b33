"""The check of a kernel. It is tried on given rows, since it need not be defined on others."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._inputs import is_traced
from jaxmc._numerics.rounding import gamma, underflow
from jaxmc.checks._trial import Trial, fail, require_whole, run, traced
from jaxmc.kernels import Kernel, Precomputed

_ROWS = 64


def check_kernel(kernel: Kernel, x: Any) -> Array | None:
    """As `run`, on some of the rows `x`."""
    require_whole(kernel, Kernel)
    if isinstance(kernel.base, Precomputed):
        raise fail(
            kernel.base, "matrix", "is given, not computed: fit it with Precomputed() itself"
        )
    x = (x if is_traced(x) else np.asarray(x))[np.linspace(0, len(x) - 1, _ROWS).astype(int)]
    if is_traced([kernel, x]) or jax.default_backend() == "tpu":
        return run(_trials, kernel, x)
    with jax.enable_x64(True):
        return run(_trials_in_both_precisions, kernel, x)


def _evaluate(kernel: Kernel, x: Array) -> tuple[Array, Array, Array]:
    """The matrix, its diagonal and the errors."""
    table, rows = (jax.ShapeDtypeStruct(shape, x.dtype) for shape in ((len(x),) * 2, (len(x),)))
    return (
        traced(kernel, "matrix", table, lambda: kernel.matrix(x, x)),
        traced(kernel, "diagonal", rows, lambda: kernel.diagonal(x)),
        traced(kernel, "errors", rows, lambda: kernel.errors(x)),
    )


def _allowed(errors: Array, diagonal: Array, x: Array) -> Array:
    """The error that a Gram matrix allows in each entry."""
    floor = underflow(8 * x.shape[1], x.dtype) / float(jnp.finfo(x.dtype).eps)
    norms, errors = jnp.sqrt(diagonal + floor), errors + gamma(0.65, x.dtype)
    return (errors[:, None] + errors) * norms[:, None] * norms


def _pairs(x: Array, **values: Array) -> dict[str, Array]:
    shape = (len(x), *x.shape)
    return {"x": jnp.broadcast_to(x[:, None], shape), "z": jnp.broadcast_to(x, shape)} | values


@jax.jit
def _trials(kernel: Kernel, x: Array) -> list[Trial]:
    matrix, diagonal, errors = _evaluate(kernel, x)
    allowed, some = _allowed(errors, diagonal, x), np.arange(len(x))[::-3]
    part = traced(kernel, "matrix", matrix[some], lambda: kernel.matrix(x[some], x))
    again = matrix.at[some].set(part)
    scales = jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
    values, vectors = jnp.linalg.eigh(matrix * scales * scales[:, None])
    slack = (allowed * scales * scales[:, None]).sum(1).max() + gamma(4 * len(x), x.dtype) * values[
        -1
    ]
    both = _pairs(x, **{"K(x, z)": matrix, "allowed error": allowed})
    return [
        Trial(
            "errors",
            "must be finite and non-negative",
            jnp.isfinite(errors) & (errors >= 0),
            {"row": x, "ε": errors},
        ),
        Trial(
            "matrix",
            "must not be negative between a row and itself",
            diagonal >= 0,
            {"x": x, "K(x, x)": diagonal},
        ),
        Trial(
            "diagonal",
            "must be that of matrix, to within errors",
            abs(jnp.diagonal(matrix) - diagonal) <= 2 * jnp.diagonal(allowed),
            {"x": x, "diagonal": diagonal, "matrix": jnp.diagonal(matrix)},
        ),
        Trial(
            "matrix",
            "must be symmetric, to within errors",
            abs(matrix - matrix.T) <= 2 * allowed,
            both | {"K(z, x)": matrix.T},
        ),
        Trial(
            "matrix",
            "must depend on each pair of rows alone, to within errors",
            abs(matrix - again) <= 2 * allowed,
            both | {"K(x, z) among other rows": again},
        ),
        Trial(
            "matrix",
            "must be positive semidefinite",
            values[0] >= -slack,
            {"rows": x, "u": vectors[:, 0] * scales, "u·K·u": values[0]},
        ),
    ]


@jax.jit
def _trials_in_both_precisions(kernel: Kernel, x: Array) -> list[Trial]:
    """Float64 measures the error of float32. A float64 problem is given the benefit of any
    difference between the two bounds."""
    cast = functools.partial(jax.tree.map, tree=(kernel, x))
    narrow = cast(lambda leaf: leaf.astype(np.float32) if leaf.dtype.kind == "f" else leaf)
    wide = jax.tree.map(
        # Unlike a cast there and back, this is never optimised away.
        lambda leaf: (
            jax.lax.reduce_precision(leaf.astype(float), 8, 23) if leaf.dtype.kind == "f" else leaf
        ),
        (kernel, x),
    )
    (rounded, _, errors), (exact, diagonal, wide_errors) = _evaluate(*narrow), _evaluate(*wide)
    if x.dtype == np.float64:
        errors = jnp.maximum(errors, 2.0**29 * wide_errors)
    allowed = _allowed(errors, diagonal, narrow[1])
    measured = Trial(
        "errors",
        "must bound the rounding of matrix",
        ~(jnp.isfinite(rounded) & (abs(rounded - exact) > allowed)),
        _pairs(x, **{"float32": rounded, "float64": exact, "allowed error": allowed}),
    )
    return [*_trials(kernel, x), measured]
