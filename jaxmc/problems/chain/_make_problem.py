"""From a `Chain` and its labels to a validated `ChainProblem`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxmc import _inputs, _names
from jaxmc.features._explicit import explicit
from jaxmc.features._make_features import as_rows, make_features
from jaxmc.losses import Loss, MaxEnt, MaxHinge
from jaxmc.problems._arguments import count_classes, is_euclidean, lam_of, warn_of_empty_classes
from jaxmc.problems.chain._chain import Chain, as_tokens
from jaxmc.problems.chain._layout import Layout
from jaxmc.problems.chain._problem import ChainProblem
from jaxmc.regularizers import Regularizer
from jaxmc.regularizers._block_norm import has_beta_form

_HAMMING = "the cost of a labelling is always the number of its wrong labels"
_REFUSED = {
    "kernel": "their emission and transition features are explicit",
    "intercept": "give each token a constant feature, which is penalised",
    "mask": "every labelling is a candidate in training. predict and probabilities take one",
    "cost": _HAMMING,
    "class_cost": _HAMMING,
}


def make_problem(
    x: Chain,
    y: Any,
    loss: Loss,
    regularizer: Regularizer,
    *,
    lam: Any,
    C: Any,
    weights: Any,
    num_classes: int | None,
    gram_budget: float,
    **refused: Any,
) -> ChainProblem:
    """`jaxmc.make_problem` for label sequences."""
    _refuse(loss, regularizer, **refused)
    _names.warn_of_row_order(tokens=x.tokens, y=y)
    _names.warn_of_row_order(lengths=x.lengths, weights=weights)
    rows, layout = as_tokens(x)
    rows = as_rows(rows, None, "tokens")
    y, layout = _padded_labels(_inputs.as_numbers(y, "y"), layout, np.ndim(x.tokens) == 3)
    is_inferred, num_classes = num_classes is None, count_classes(y, num_classes, {})
    labels = _inputs.as_indices(y, "y", num_classes)

    count, dtype = len(labels), rows.dtype
    weights = np.ones(count) if weights is None else _inputs.per_row(weights, "weights", count)
    weights = _inputs.non_negative(weights, "weights", dtype)
    xp = _inputs.namespace(labels, layout)
    if xp is jnp:
        # What could not be checked becomes NaN, which no certificate passes.
        valid = ((labels >= 0) & (labels < num_classes)).all(1)
        valid &= (layout.lengths >= 1) & (layout.lengths <= layout.padded_length)
        weights = jnp.where(valid, weights, jnp.nan)

    advice = f"there are {num_classes} labels; number them from 0, or use fewer"
    _inputs.require_memory("edge scores", (layout.grid.shape[1], *[num_classes] * 2), 4, advice)
    if scipy.sparse.issparse(rows):
        advice = "drop the empty columns of tokens, or use fewer labels"
        _inputs.require_memory("parameters", (rows.shape[1], num_classes), 24, advice)
    if is_inferred and xp is np:
        warn_of_empty_classes(labels[layout.occupied], num_classes)
    return ChainProblem(
        features=explicit(make_features(rows, None, gram_budget)),
        labels=jax.device_put(xp.where(layout.occupied, labels, -1)),
        weights=jax.device_put(weights),
        lam=jax.device_put(lam_of(lam, C, count, dtype)),
        loss=loss.validated(dtype),
        layout=jax.device_put(layout),
        num_classes=num_classes,
        feature_names=_names.column_names(x.tokens),
    )


def _refuse(loss: Any, regularizer: Any, **options: Any) -> None:
    if not isinstance(loss, Loss):
        raise ValueError(f"loss must be jaxmc.MaxEnt() or jaxmc.MaxHinge(), but got {loss!r}")
    if type(loss) not in (MaxEnt, MaxHinge):
        raise ValueError(
            f"label sequences take MaxEnt or MaxHinge, not {type(loss).__name__}: their labellings "
            "are never listed, and these are the losses that forward-backward and Viterbi compute"
        )
    if not has_beta_form(regularizer):
        raise ValueError(
            f"label sequences take no regularizer such as {type(regularizer).__name__}: their "
            "solvers and certificate are for ½‖W‖² alone"
        )
    if not is_euclidean(regularizer):
        raise ValueError(
            "label sequences need norm_order 2, which cannot be traced: one weight vector scores "
            "all labellings, so there are no class blocks to take a norm over"
        )
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"label sequences take no {name}: {_REFUSED[name]}")


def _padded_labels(y: Any, layout: Layout, padded: bool) -> tuple[Any, Layout]:
    """(n, T) labels that are 0 at the padding. Beside flat tokens, y may say what T is."""
    count, width = len(layout.lengths), layout.padded_length
    xp = _inputs.namespace(y, layout)
    if y.shape == (layout.num_tokens,) and not _inputs.is_traced(layout.lengths):
        y = y[np.minimum(layout.starts[:, None] + np.arange(width), len(y) - 1)]
    elif y.ndim == 2 and len(y) == count and y.shape[1] > width and not padded:
        layout = dataclasses.replace(layout, padded_length=y.shape[1])
    elif y.shape != (count, width):
        raise ValueError(
            f"y must have shape {count, width}, with a padded row for each sequence, or one entry "
            f"for each token if lengths is not traced, but has shape {y.shape}"
        )
    return xp.where(layout.occupied, y, 0), layout
