"""Checks and conversions of users' arguments. Values of tracers are not checked, shapes are."""

import numbers
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike


def is_traced(value: Any) -> bool:
    """Whether `value` is, or holds, a tracer."""
    if isinstance(value, list | tuple):
        return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    return isinstance(value, jax.core.Tracer)


def as_numbers(value: Any, name: str) -> Any:
    """A real NumPy array, or a tracer."""
    if is_traced(value):
        return jnp.asarray(value)
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(f"{name} must hold real numbers, but has dtype {array.dtype}")
    return array


def require(good: Any, name: str, rule: str, values: Any) -> None:
    """Raises a `ValueError` that names the first row in which `good` is false."""
    if is_traced(good) or np.all(good):
        return
    index = tuple(np.argwhere(~np.atleast_1d(good))[0])
    place = ", ".join(f"{axis} {i}" for axis, i in zip(("row", "column"), index, strict=False))
    found = f"{place} has" if np.ndim(good) else "got"
    raise ValueError(f"{name} must be {rule}, but {found} {np.atleast_1d(values)[index]}")


def as_floats(value: Any, name: str, dtype: DTypeLike) -> Any:
    """Casts to `dtype`, and checks that the result is finite."""
    array = as_numbers(value, name)
    if is_traced(array):
        return array.astype(dtype)
    with np.errstate(over="ignore"):
        cast = array.astype(dtype)
    require(np.isfinite(cast), name, f"finite in {np.dtype(dtype)}", array)
    return cast


def as_scalar(value: Any, name: str, dtype: DTypeLike, *, positive: bool = True) -> Any:
    """One finite number of the given dtype."""
    scalar = as_floats(value, name, dtype)
    if scalar.ndim:
        raise ValueError(f"{name} must be one number, but has shape {scalar.shape}")
    if positive:
        require(scalar >= np.finfo(scalar.dtype).tiny, name, "positive", value)
    return scalar


def as_count(value: Any, name: str) -> Any:
    """One non-negative int32; larger values are as good as the largest."""
    if is_traced(value):
        return jnp.asarray(value, jnp.int32)
    count = as_scalar(value, name, np.float64, positive=False)
    require((count >= 0) & (count % 1 == 0), name, "a non-negative integer", value)
    return np.int32(min(count, np.iinfo(np.int32).max))


def as_indices(value: Any, name: str, stop: int) -> Any:
    """Integers from 0 up to `stop`, which is excluded."""
    array = as_numbers(value, name)
    if not is_traced(array):
        with np.errstate(invalid="ignore"):
            good = (array >= 0) & (array < stop) & (array % 1 == 0)
        require(
            good, name, f"{'integers' if array.ndim else 'an integer'} from 0 to {stop - 1}", array
        )
    return array.astype(np.int32)


def is_integer(value: Any) -> bool:
    """Whether `value` is a concrete integer, of Python, NumPy or JAX."""
    if is_traced(value) or isinstance(value, bool):
        return False
    return isinstance(value, numbers.Integral) or (
        np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iu"
    )


def require_memory(what: str, shape: tuple[int, ...], copies: int, advice: str) -> None:
    """Refuses `copies` float64 arrays of this shape if they exceed the host's memory."""
    needed = 8 * copies * np.prod(shape, dtype=float)
    available = (
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if hasattr(os, "sysconf")
        else np.inf
    )
    if needed > available:
        raise ValueError(
            f"{what} of shape {shape} would need about {needed / 1e9:,.0f} GB, and this machine "
            f"has {available / 1e9:,.0f} GB: {advice}"
        )


def as_matrix(x: Any, name: str, dtype: DTypeLike | None = None) -> Array:
    """A finite dense (n, d) matrix. By default float32 and narrower floats become float32, and
    everything else the widest float that JAX has enabled."""
    if hasattr(x, "toarray"):
        require_memory(f"a dense copy of {name}", x.shape, 3, "use fewer rows or features")
        x = x.toarray()
    array = as_numbers(x, name)
    if array.ndim != 2:
        raise ValueError(f"{name} must have shape (rows, features), but has shape {array.shape}")
    if dtype is None:
        narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize <= 4
        dtype = np.float32 if narrow else np.float64
    return jnp.asarray(as_floats(array, name, jax.dtypes.canonicalize_dtype(dtype)))
