"""The public functions of a model, each of which chooses between rows and sequences."""

from typing import Any

import jax
import numpy as np

from jaxmc.models import _chain, _flat
from jaxmc.models._model import Model
from jaxmc.problems import Chain, ChainProblem, Problem
from jaxmc.solvers import Solution


def make_model(problem: Problem, solution: Solution) -> Model:
    """Keeps what `scores`, `predict` and `probabilities` need from a fit.

    Of a kernel problem that is the support vectors, or all rows if the solution is traced.

    >>> import jaxmc
    >>> problem = jaxmc.make_problem([[1, 0], [0, 1]], [0, 1], loss=jaxmc.MaxEnt(), C=1.0)
    >>> model = jaxmc.make_model(problem, jaxmc.solve(problem))
    >>> jaxmc.predict(model, [[0, 2], [3, 1]]).tolist()
    [1, 0]
    """
    kind: Any = _chain if isinstance(problem, ChainProblem) else _flat
    return kind.make_model(problem, solution)


def scores(model: Model, x: Any) -> jax.Array:
    """The score of each class, in the precision of the model.

    Args:
        model: from `make_model` or `load`.
        x: (n, d) raw features, dense or SciPy sparse, or one row of shape (d,). For a precomputed
            kernel, each row holds the kernel's values against all training rows. A model of
            candidate lists takes `Candidates`, and one of label sequences a `Chain`, of any length.
            A data frame's columns are matched by name, if the model has names.

    Returns:
        (n, c), or (c,) for one row. For lists (n, k), with -inf at the padding. For sequences
        the (n, T, c) emission scores, with 0 at the padding.
    """
    return _in_jax(_kind(model, x).scores(model, x))


def predict(model: Model, x: Any, mask: Any = None) -> jax.Array:
    """The index of each row's best-scoring class; the lowest index in a tie.

    `mask` broadcasts against the scores and is True for the classes that may be predicted.
    For a `Chain`: the (n, T) best labellings, with -1 at the padding.
    """
    return _in_jax(_kind(model, x).predict(model, x, mask))


def predict_labels(model: Model, x: Any, mask: Any = None) -> Any:
    """`predict` in the model's `labels`, if it has any, as a NumPy array. It cannot be traced.

    For a `Chain` with labels, the padding is None.
    """
    classes = np.asarray(_kind(model, x).predict(model, x, mask))
    if model.labels is None:
        return classes
    return np.array([*model.labels, None] if classes.ndim == 2 else model.labels)[classes]


def probabilities(model: Model, x: Any, mask: Any = None) -> jax.Array:
    """Class probabilities of a maximum-entropy model; 0 where `mask` is False.

    With π = softmax(scale·scores), the minimiser of the expected loss has

        Pr(j) ∝ π_j·(1 − (1 − exp(−scale·margin))·π_j),

    which is π only at margin 0. For a `Chain`: the (n, T, c) marginals, at margin 0 alone.

    Raises:
        ValueError: for another loss, or for costs other than 1 with a margin other than 0.
    """
    return _in_jax(_kind(model, x).probabilities(model, x, mask))


def _kind(model: Model, x: Any) -> Any:
    return _chain if isinstance(model, _chain.ChainModel) or isinstance(x, Chain) else _flat


def _in_jax(result: Any) -> jax.Array:
    if isinstance(result, jax.Array):
        return result
    device, *others = jax.devices()
    if others or device.platform != "cpu":
        return jax.device_put(result)
    # This takes a third of the time. It ties the array to its device, but there is no other.
    sharding = jax.sharding.make_single_device_sharding(device)
    with jax.transfer_guard_host_to_device("allow"):
        return jax.make_array_from_callback(result.shape, sharding, lambda _: result)
