"""From users' arrays to a validated `Problem`."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.typing import ArrayLike

from jaxmc import _inputs, _names
from jaxmc._dispatch import generic
from jaxmc._numerics import devices
from jaxmc._part import validated
from jaxmc.features._base import Features
from jaxmc.features._candidates import Candidates, as_lists, padded_costs
from jaxmc.features._dense import Dense
from jaxmc.features._joint import Joint
from jaxmc.features._make_gram import make_gram
from jaxmc.features._sparse import Sparse
from jaxmc.kernels import Kernel, as_kernel
from jaxmc.losses import Loss
from jaxmc.problems._labels import as_classes, text_labels
from jaxmc.problems.flat._problem import FlatProblem, require_pairing
from jaxmc.regularizers import BlockNorm, Regularizer
from jaxmc.regularizers._block_norm import has_beta_form

# From this share of non-zeros, a dense matrix takes little more room, and is much faster.
_DENSE_SHARE = 1 / 3


@generic
def make_problem(
    x: Any,
    y: Any,
    *,
    loss: Loss,
    lam: ArrayLike | None = None,
    C: ArrayLike | None = None,
    norm_order: ArrayLike | None = None,
    regularizer: Regularizer | None = None,
    kernel: Kernel | Callable[[Array, Array], ArrayLike] | None = None,
    weights: Any = None,
    mask: Any = None,
    cost: Any = None,
    class_cost: Any = None,
    num_classes: int | None = None,
    gram_budget: float = 2e9,
) -> FlatProblem:
    """The problem of minimising (1/n) Σ_i weights_i·loss(W·φ(x_i), y_i) + lam·R(W).

    Args:
        x: (n, d) features. A SciPy sparse matrix stays sparse, unless a third of its entries are
            not zero or there is a kernel. float32 data is solved in float32, and other data in
            float64 if JAX has it enabled. No intercept is added. Or `Candidates`, or a `Chain`.
        y: (n,) integer labels from 0, or text, whose sorted values become the classes; for
            `Candidates`, each list's chosen position; for a `Chain`, (n, T) padded label sequences.
        loss: an object such as `MaxHinge()` or `MaxEnt(scale, margin)`.
        lam: the strength of regularisation. Give it or `C`.
        C: 1/(lam·n), as in LIBLINEAR.
        norm_order: p, from 1 to 2, for R = ½‖W‖²_{2,p}: the norm that is taken of the lengths of
            the class blocks. By default 2.
        regularizer: another R in place of that, such as `jaxmc.regularizers.ElasticNet(0.5)`.
        kernel: one of `jaxmc.kernels`, or a positive semidefinite function of two rows. With
            `Precomputed()`, `x` is the (n, n) Gram matrix. By default φ(x) = x.
        weights: (n,) non-negative weights of the rows.
        mask: the candidates GEN(x), broadcast to (n, c). Each row's label must be one.
        cost: non-negative costs Δ, broadcast to (n, c); by default 1.
        class_cost: (c, c) costs, where row y is for examples with label y. Give it or `cost`.
        num_classes: c. By default the width of the mask or costs, or else the largest label + 1.
        gram_budget: the bytes that a kernel's Gram matrix may take. A larger one is not stored,
            but computed in blocks on every pass.

    Warns:
        UserWarning: if a class has no rows and `num_classes` was not given, or if pandas objects
            list the rows in different orders.

    Raises:
        ValueError: for a bad argument, naming it and its first bad row. The values of traced
            arguments are not checked.
    """
    if not isinstance(loss, Loss):
        raise ValueError(f"loss must be an object such as jaxmc.MaxHinge(), but got {loss!r}")
    if cost is not None and class_cost is not None:
        raise ValueError("give cost or class_cost, not both")

    regularizer, joint = chosen_regularizer(norm_order, regularizer), isinstance(x, Candidates)
    names = _names.column_names(x.features if joint else x)
    rows = _names.frames(x=x, mask=x.mask if joint else mask, cost=cost)
    _names.warn_of_row_order(**rows, y=y, weights=weights)
    if joint:
        _refuse_class_blocks(loss, regularizer, kernel=kernel, mask=mask, class_cost=class_cost)
        x, mask = as_lists(x)
        num_classes = _count_places(mask, num_classes)
        cost = None if cost is None else padded_costs(cost, mask)

    x = _matrix(x, kernel)
    if 0 in x.shape:
        raise ValueError(f"x has no {'features' if x.shape[0] else 'rows'}: its shape is {x.shape}")
    num_rows, dtype = len(mask) if joint else x.shape[0], x.dtype
    if class_labels := None if joint else text_labels(y, num_classes):
        y, num_classes = as_classes(y, class_labels), len(class_labels)
    y = _inputs.per_row(y, "y", num_rows)
    tables = {"mask": mask, "cost": cost, "class_cost": class_cost}
    tables = {
        name: _inputs.as_numbers(_names.by_class(table, name, class_labels), name)
        for name, table in tables.items()
        if table is not None
    }
    is_inferred, num_classes = num_classes is None, _count_classes(y, num_classes, tables)
    labels = _inputs.as_indices(y, "y", num_classes)
    shape = (num_rows, num_classes)
    if scipy.sparse.issparse(x):
        advice = "drop the empty columns of x, or use fewer classes"
        _inputs.require_memory("parameters", (x.shape[1], 1 if joint else num_classes), 6, advice)

    weights = (
        np.ones(num_rows) if weights is None else _inputs.per_row(weights, "weights", num_rows)
    )
    if mask is not None:
        mask = _inputs.as_mask(tables["mask"], shape, labels)
    if cost is not None:
        cost = _inputs.non_negative(_inputs.broadcast(tables["cost"], "cost", shape), "cost", dtype)
    if class_cost is not None:
        if (given := tables["class_cost"].shape) != (wanted := (num_classes, num_classes)):
            raise ValueError(f"class_cost must have shape {wanted}, but has shape {given}")
        cost = jnp.asarray(_inputs.non_negative(tables["class_cost"], "class_cost", dtype))[labels]

    weights = _inputs.non_negative(weights, "weights", dtype)
    lam, loss = _regularization(lam, C, num_rows, dtype), validated(loss, dtype)
    regularizer = validated(regularizer, dtype)
    require_pairing(regularizer, loss, kernel is not None)
    if loss.centered and mask is not None:
        raise ValueError(
            f"{type(loss).__name__} takes no mask: with one, a misclassified row can have zero "
            "loss. Every other loss takes a mask."
        )
    if is_inferred:
        warn_of_empty_classes(labels, num_classes)

    return FlatProblem(
        features=_joint(x, mask) if joint else _features(x, kernel, gram_budget),
        labels=jax.device_put(labels),
        weights=jax.device_put(weights),
        lam=jax.device_put(lam),
        loss=loss,
        mask=jax.device_put(mask),
        cost=jax.device_put(cost),
        num_classes=num_classes,
        regularizer=regularizer,
        feature_names=names,
        class_labels=class_labels,
    )


# An output of jit is a copy, so the matrix itself is put back afterwards.
_dense = jax.jit(lambda x: dataclasses.replace(Dense.of(x), x=x[:0]))
_dense_joint = jax.jit(Joint.of_dense)


def chosen_regularizer(norm_order: Any, regularizer: Any) -> Regularizer:
    """The one that these two arguments stand for, with its values not yet validated."""
    if regularizer is None:
        return BlockNorm(2.0 if norm_order is None else norm_order)
    if norm_order is not None:
        raise ValueError("give norm_order or regularizer, not both: norm_order p is BlockNorm(p)")
    if not isinstance(regularizer, Regularizer):
        raise ValueError(
            "regularizer must be an object such as jaxmc.regularizers.ElasticNet(0.5), but got "
            f"{regularizer!r}"
        )
    return regularizer


def is_euclidean(regularizer: Regularizer) -> bool:
    """Whether one that is not yet validated is known to be ½‖W‖²."""
    if not has_beta_form(regularizer):
        return False
    order = _inputs.as_scalar(regularizer.norm_order, "norm_order", float, positive=False)
    return not _inputs.is_traced(order) and order == 2


def _refuse_class_blocks(loss: Loss, regularizer: Regularizer, **options: Any) -> None:
    """Refuses what candidate lists cannot mean."""
    reason = "one weight vector scores all candidates, so there are no class blocks"
    if loss.centered:
        raise ValueError(
            f"{type(loss).__name__} cannot take candidate lists: {reason} to sum to zero. Every "
            "other loss can."
        )
    if regularizer.blockwise and not is_euclidean(regularizer):
        needed = "a regularizer that is not blockwise"
        needed = "norm_order 2, which cannot be traced" if has_beta_form(regularizer) else needed
        raise ValueError(f"candidate lists need {needed}: {reason} to take a norm over.")
    advice = {
        "kernel": "their joint features are explicit",
        "mask": "give it to Candidates(features, mask)",
        "class_cost": "a position in a list is no class, so give each candidate's in cost",
    }
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"candidate lists take no {name} here: {advice[name]}.")


def _count_places(mask: Any, given: int | None) -> int:
    length = mask.shape[1]
    if length < 2:
        raise ValueError("every list has one candidate, so there is nothing to choose")
    if given is not None and not (_inputs.is_integer(given) and given == length):
        raise ValueError(
            f"num_classes must be the lists' padded length {length}, but got {given!r}"
        )
    return length


def _joint(rows: Any, mask: Any) -> Joint:
    return Joint.of_sparse(rows, mask) if scipy.sparse.issparse(rows) else _dense_joint(rows, mask)


def _matrix(x: Any, kernel: Any, name: str = "x") -> Any:
    devices.warn_unless_ieee()
    if scipy.sparse.issparse(x):
        x = _inputs.as_compressed(x, name)
        if kernel is None and x.nnz < _DENSE_SHARE * x.shape[0] * x.shape[1]:
            return x
    return _inputs.as_matrix(x, name)


def _features(x: Any, kernel: Any, gram_budget: float) -> Features:
    if kernel is None:
        return Sparse.of(x) if scipy.sparse.issparse(x) else dataclasses.replace(_dense(x), x=x)
    if not isinstance(gram_budget, numbers.Real) or not float(gram_budget) >= 0:
        raise ValueError(f"gram_budget must be a number of bytes, but got {gram_budget!r}")
    return make_gram(as_kernel(kernel, x.dtype), x, gram_budget)


def _count_classes(y: Any, given: int | None, tables: dict[str, Any]) -> int:
    if given is not None:
        if not _inputs.is_integer(given) or given < 2:
            raise ValueError(f"num_classes must be an integer of at least 2, but got {given!r}")
        return int(given)
    for table in tables.values():
        if table.ndim and table.shape[-1] > 1:
            return int(table.shape[-1])
    if _inputs.is_traced(y):
        raise ValueError("num_classes is required when y is traced")
    with np.errstate(invalid="ignore"):
        _inputs.require((y >= 0) & (y % 1 == 0), "y", "integers from 0", y)
    count = int(y.max()) + 1
    if count < 2:
        raise ValueError("y holds class 0 alone: give num_classes, which must be at least 2")
    advice = f"y has the label {count - 1} in row {y.argmax()}; number the classes from 0"
    _inputs.require_memory("scores", (len(y), count), 4, advice)
    return count


def warn_of_empty_classes(labels: Any, num_classes: int) -> None:
    """For a number of classes that was inferred: labels from 1 are the usual cause."""
    if not _inputs.is_traced(labels) and (empty := np.setdiff1d(range(num_classes), labels)).size:
        listed = _names.some(empty.tolist())
        subject = f"class {listed} has" if len(empty) == 1 else f"classes {listed} have"
        _names.warn(
            f"y numbers {num_classes} classes from 0, and {subject} no rows but can be predicted. "
            "Number the classes without gaps, as "
            f"np.unique(y, return_inverse=True)[1] does, or give num_classes={num_classes}."
        )


def _regularization(lam: Any, C: Any, num_rows: int, dtype: np.dtype) -> Any:
    if (lam is None) == (C is None):
        raise ValueError("give exactly one of lam and C = 1/(lam·n)")
    if C is None:
        return _inputs.as_scalar(lam, "lam", dtype)
    C = _inputs.as_scalar(C, "C", dtype if _inputs.is_traced(C) else np.float64)
    return _inputs.as_scalar(1 / (C * num_rows), "lam = 1/(C·n)", dtype)
