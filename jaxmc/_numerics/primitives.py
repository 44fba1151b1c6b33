"""JAX's primitives in NumPy, as far as the solvers of dense rows use them.

A rule takes an equation and its parameters, and returns a function of the operands. It names every
parameter that it knows, so one that a later JAX adds makes it decline, and is never ignored.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from scipy.linalg import get_blas_funcs, get_lapack_funcs

Function = Callable[..., Any]


def require(condition: object) -> None:
    """Declines a use of a primitive that its rule does not cover."""
    if not condition:
        raise NotImplementedError


def unchanged(*operands: Any) -> Any:
    """What a rule returns if its results are its operands."""
    return operands


def is_tall(shape: Sequence[int]) -> bool:
    """Such a matrix is stored by columns, since NumPy is slow along a short axis."""
    return len(shape) == 2 and 1 < shape[1] <= 16 < shape[0]


def _result(equation: JaxprEqn) -> Any:
    return equation.outvars[0].aval


def _operand(equation: JaxprEqn, position: int = 0) -> Any:
    return equation.invars[position].aval


def _plain(function: Function) -> Function:
    return lambda equation: function


def _in_doubles(function: Function) -> Function:
    """NumPy's float32 functions are less accurate than certificates allow."""

    def rule(equation: JaxprEqn) -> Function:
        require((dtype := _result(equation).dtype).kind == "f")
        widened = functools.partial(np.asarray, dtype=np.float64)
        return lambda *operands: function(*map(widened, operands)).astype(dtype, copy=False)

    return rule


def _div(equation: JaxprEqn) -> Function:
    if _result(equation).dtype.kind == "f":
        return operator.truediv
    return lambda a, b: np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)


def _rem(equation: JaxprEqn) -> Function:
    require(_result(equation).dtype.kind != "f")
    return lambda a, b: np.where(b == 0, a, np.fmod(a, b))


def _shift_right_arithmetic(equation: JaxprEqn) -> Function:
    require(_result(equation).dtype.kind == "i")
    return np.right_shift


def _integer_pow(equation: JaxprEqn, y: int) -> Function:
    require(y)

    def product(x: Any) -> Any:
        return functools.reduce(operator.mul, [x] * abs(y))

    return product if y > 0 else lambda x: 1 / product(x)


def _round(equation: JaxprEqn, rounding_method: lax.RoundingMethod) -> Function:
    require(rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN)
    return np.rint


def _select_n(equation: JaxprEqn) -> Function:
    require(_operand(equation).dtype == bool and len(equation.invars) == 3)
    if not _operand(equation).shape:
        return lambda which, no, yes: yes if which else no
    return lambda which, no, yes: np.where(which, yes, no)


def _convert(equation: JaxprEqn, new_dtype: np.dtype, weak_type: bool) -> Function:
    # NumPy leaves open what becomes of a float that no integer holds.
    require(not (_operand(equation).dtype.kind == "f" and new_dtype.kind in "iu"))
    return unchanged if _operand(equation).dtype == new_dtype else lambda x: x.astype(new_dtype)


def _bitcast(equation: JaxprEqn, new_dtype: np.dtype) -> Function:
    require(new_dtype.itemsize == _operand(equation).dtype.itemsize)
    return lambda x: x.view(new_dtype)


def _reduction(function: np.ufunc) -> Function:
    def rule(equation: JaxprEqn, axes: Sequence[int]) -> Function:
        require(_operand(equation).size or function.identity is not None)
        return functools.partial(function.reduce, axis=tuple(axes), dtype=_result(equation).dtype)

    return rule


def _dot_general(
    equation: JaxprEqn, dimension_numbers: Any, precision: Any = None, **types: np.dtype
) -> Function:
    left, right, result = _operand(equation), _operand(equation, 1), _result(equation)
    require(set(types) <= {"preferred_element_type"} and left.dtype == right.dtype == result.dtype)
    (left_sum, right_sum), (left_batch, right_batch) = dimension_numbers

    def stacked(aval: Any, batch: Sequence[int], summed: Sequence[int]) -> Function:
        free = [axis for axis in range(aval.ndim) if axis not in (*batch, *summed)]
        shape = [math.prod(aval.shape[axis] for axis in axes) for axes in (batch, free, summed)]
        return lambda x: x.transpose([*batch, *free, *summed]).reshape(shape)

    rows, columns = stacked(left, left_batch, left_sum), stacked(right, right_batch, right_sum)
    return lambda a, b: (rows(a) @ columns(b).mT).reshape(result.shape)


def _each_matrix(function: Function, result: Any) -> Function:
    def mapped(*stacks: np.ndarray) -> np.ndarray:
        found = np.empty(result.shape, result.dtype)
        for at in np.ndindex(result.shape[:-2]):
            found[at] = function(*(stack[at] for stack in stacks))
        return found

    require(result.size)
    return mapped


def _cholesky(equation: JaxprEqn) -> Function:
    factorize = get_lapack_funcs("potrf", dtype=_result(equation).dtype)

    def factor(matrix: np.ndarray) -> Any:
        lower, failure = factorize(matrix, lower=True)
        return np.nan if failure else lower

    return _each_matrix(factor, _result(equation))


def _triangular_solve(
    equation: JaxprEqn,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Function:
    solve = get_blas_funcs("trsm", dtype=_result(equation).dtype)
    form = {"side": not left_side, "lower": lower, "trans_a": transpose_a, "diag": unit_diagonal}
    return _each_matrix(functools.partial(solve, 1.0, **form), _result(equation))


def _sort(equation: JaxprEqn, dimension: int, is_stable: bool, num_keys: int) -> Function:
    def sort(*operands: np.ndarray) -> list[np.ndarray]:
        order = np.lexsort(operands[:num_keys][::-1], dimension)
        return [np.take_along_axis(operand, order, dimension) for operand in operands]

    return sort


def _reshape(equation: JaxprEqn, new_sizes: Sequence[int]) -> Function:
    return lambda x: x.reshape(new_sizes)


def _broadcast(equation: JaxprEqn, shape: Sequence[int], broadcast_dimensions: Any) -> Function:
    sizes = dict(zip(broadcast_dimensions, _operand(equation).shape, strict=True))
    aligned = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    if aligned == tuple(shape):
        return _reshape(equation, aligned)
    dtype = _result(equation).dtype

    def broadcast(x: Any) -> np.ndarray:
        found = np.empty(shape, dtype, "F" if is_tall(shape) else "C")
        found[...] = x.reshape(aligned) if sizes else x
        return found

    return broadcast


def _along(axis: int, length: int, ndim: int) -> np.ndarray:
    """The indices of one axis among `ndim`."""
    return np.arange(length).reshape([length if at == axis else 1 for at in range(ndim)])


def _iota(equation: JaxprEqn, dtype: np.dtype, shape: Sequence[int], dimension: int) -> Function:
    return lambda: np.full(shape, _along(dimension, shape[dimension], len(shape)), dtype)


def _slice(equation: JaxprEqn, start_indices: Any, limit_indices: Any, strides: Any = ()) -> Any:
    steps = strides or [1] * len(start_indices)
    return operator.itemgetter(tuple(map(slice, start_indices, limit_indices, steps)))


def _dynamic_slice(equation: JaxprEqn, slice_sizes: Sequence[int]) -> Function:
    def window(start: Any, size: int, length: int) -> slice:
        first = min(max(int(start), 0), length - size)
        return slice(first, first + size)

    return lambda x, *starts: x[tuple(map(window, starts, slice_sizes, x.shape))]


def _pad(equation: JaxprEqn, padding_config: Any) -> Function:
    widths = np.array(padding_config)
    require(widths.size and (widths >= 0).all() and not widths[:, 2].any())
    return lambda x, value: np.pad(x, widths[:, :2], constant_values=value)


def _windows(shape: Any, sizes: Any, numbers: Any, pieces: Any) -> Function:
    """For a gather or scatter: from its indices to the position of each entry of `pieces` in an
    array of that shape, moved inside, and to whether its window was inside already."""
    window_axes, dropped, indexed, batched, batched_by = numbers
    ndim = pieces.ndim
    index_axes = [axis for axis in range(ndim) if axis not in window_axes]
    kept = [axis for axis in range(len(shape)) if axis not in (*dropped, *batched)]
    follows = dict(zip(kept, window_axes, strict=True))
    follows |= {axis: index_axes[by] for axis, by in zip(batched, batched_by, strict=True)}
    offsets = {axis: _along(at, pieces.shape[at], ndim) for axis, at in follows.items()}
    aligned = [1 if axis in window_axes else size for axis, size in enumerate(pieces.shape)]
    require(math.prod(shape) and indexed)

    def locate(indices: np.ndarray) -> tuple[tuple[Any, ...], Any]:
        positions, inside = dict(offsets), np.True_
        for column, axis in enumerate(indexed):
            start = indices[..., column].astype(np.int64).reshape(aligned)
            moved = np.minimum(np.maximum(start, 0), shape[axis] - sizes[axis])
            positions[axis], inside = moved + offsets.get(axis, 0), inside & (moved == start)
        return tuple(positions.get(axis, 0) for axis in range(len(shape))), inside

    return locate


def _taken_axis(equation: JaxprEqn, numbers: Any, sizes: Sequence[int]) -> int | None:
    """The axis along which a gather takes whole slices, as `np.take` does much sooner, if any."""
    shape, axis = _operand(equation).shape, numbers.start_index_map[0]
    after = range(axis + _operand(equation, 1).ndim - 1, _result(equation).ndim)
    plain = tuple(numbers) == ((*range(axis), *after), (axis,), (axis,), (), ())
    return axis if plain and tuple(sizes) == (*shape[:axis], 1, *shape[axis + 1 :]) else None


def _gather(
    equation: JaxprEqn,
    dimension_numbers: Any,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    unique_indices: bool,
    indices_are_sorted: bool,
    fill_value: Any = None,
) -> Function:
    result = _result(equation)
    locate = _windows(_operand(equation).shape, slice_sizes, dimension_numbers, result)
    if mode in (lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS):
        if (axis := _taken_axis(equation, dimension_numbers, slice_sizes)) is not None:
            return lambda x, indices: x.take(indices[..., 0], axis, mode="clip")
        return lambda x, indices: x[locate(indices)[0]]
    require(mode == lax.GatherScatterMode.FILL_OR_DROP)

    def gather(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        positions, inside = locate(indices)
        return np.where(inside, x[positions], result.dtype.type(fill_value))

    return gather


def _scatter(apply: Function) -> Function:
    def rule(
        equation: JaxprEqn,
        dimension_numbers: Any,
        mode: lax.GatherScatterMode,
        unique_indices: bool,
        indices_are_sorted: bool,
        update_consts: Any,
        update_jaxpr: Any = None,
    ) -> Function:
        # `.at[].apply` is a plain scatter with a function of its own.
        require(update_jaxpr is None or apply is not operator.setitem)
        shape, pieces = _operand(equation).shape, _operand(equation, 2)
        window_axes, dropped, _, batched, _ = dimension_numbers
        widths = (pieces.shape[axis] for axis in window_axes)
        sizes = [1 if axis in (*dropped, *batched) else next(widths) for axis in range(len(shape))]
        locate = _windows(shape, sizes, dimension_numbers, pieces)

        def scatter(x: np.ndarray, indices: np.ndarray, updates: Any) -> np.ndarray:
            positions, inside = locate(indices)
            inside |= mode == lax.GatherScatterMode.CLIP
            chosen, updates, *spread = np.broadcast_arrays(inside, updates, *positions)
            apply(x := x.copy(), tuple(each[chosen] for each in spread), updates[chosen])
            return x

        return scatter

    return rule


_OPERATORS = ("abs", "add", "eq", "ge", "gt", "le", "lt", "mul", "ne", "neg", "sub")
_PLAIN: dict[str, Function] = {name: getattr(operator, name) for name in _OPERATORS} | {
    "and": operator.and_,
    "is_finite": np.isfinite,
    "max": np.maximum,
    "min": np.minimum,
    "not": operator.invert,
    "optimization_barrier": unchanged,
    "or": operator.or_,
    "shift_left": np.left_shift,
    "sign": np.sign,
    "sqrt": np.sqrt,
    "square": np.square,
    "stop_gradient": unchanged,
}
RULES: dict[str, Function] = {name: _plain(function) for name, function in _PLAIN.items()} | {
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "cholesky": _cholesky,
    "concatenate": lambda _, dimension: lambda *parts: np.concatenate(parts, dimension),
    "convert_element_type": _convert,
    "div": _div,
    "dot_general": _dot_general,
    "dynamic_slice": _dynamic_slice,
    "exp": _in_doubles(np.exp),
    "expm1": _in_doubles(np.expm1),
    "gather": _gather,
    "integer_pow": _integer_pow,
    "iota": _iota,
    "log": _in_doubles(np.log),
    "log1p": _in_doubles(np.log1p),
    "log2": _in_doubles(np.log2),
    "pad": _pad,
    "pow": _in_doubles(np.power),
    "reduce_and": _reduction(np.bitwise_and),
    "reduce_max": _reduction(np.maximum),
    "reduce_min": _reduction(np.minimum),
    "reduce_or": _reduction(np.bitwise_or),
    "reduce_sum": _reduction(np.add),
    "rem": _rem,
    "reshape": _reshape,
    "round": _round,
    "rsqrt": _in_doubles(lambda x: 1 / np.sqrt(x)),
    "scatter": _scatter(operator.setitem),
    "scatter-add": _scatter(np.add.at),
    "select_n": _select_n,
    "shift_right_arithmetic": _shift_right_arithmetic,
    "slice": _slice,
    "sort": _sort,
    "squeeze": lambda equation, dimensions: _reshape(equation, _result(equation).shape),
    "transpose": lambda _, permutation: operator.methodcaller("transpose", permutation),
    "triangular_solve": _triangular_solve,
}
