"""jaxmc's models behind scikit-learn's interface."""

import dataclasses
import warnings
from typing import Any, Self

import jax
import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxmc import _inputs, kernels, solvers
from jaxmc.data.scaling import fit_gamma, fit_scaling
from jaxmc.features._gram import Gram
from jaxmc.loo import LeaveOneOut, leave_one_out
from jaxmc.loo._refit import require_convexity, require_uniqueness
from jaxmc.losses import MaxEnt
from jaxmc.models._model import Model, _is_cost_sensitive
from jaxmc.models._support import Support
from jaxmc.problems import FlatProblem
from jaxmc.problems._make_problem import make_problem
from jaxmc.selection._leave_one_out import UNDECIDED
from jaxmc.selection._path import shortfall
from jaxmc.selection._training import is_precomputed, with_intercept
from jaxmc.selection._weights import checked_weights, with_class_weight
from jaxmc.sklearn import _padding, _parameters
from jaxmc.solvers._solve import solve


class Classifier(ClassifierMixin, BaseEstimator):
    """A multi-class SVM or maximum-entropy model, fitted in float64 to a certified optimum.

    It minimises ½‖W‖²_{2,p} + C·Σ_i weight_i·loss_i.

    Args:
        loss: the name of a function in `jaxmc.losses`, or an object such as `MaxEnt(margin=1.0)`.
        C: as in `LinearSVC` and `LogisticRegression`.
        norm_order: p, from 1 to 2.
        kernel: None for a linear model; "linear", "rbf", "polynomial" or "precomputed"; an object
            of `jaxmc.kernels`; or a function of two rows.
        fit_intercept: adds a constant feature of 1, which is regularised like the others.
        gamma: for a kernel given by name; "scale" is 1/(features·variance of all entries).
        degree: of "polynomial".
        coef0: of "polynomial".
        class_weight: "balanced", or a dictionary from labels to factors of the rows' weights.
        class_cost: the (c, c) costs of `make_problem`, in the order of `classes_`.
        solver: from `jaxmc.solvers`; by default the fastest.
        tol: the relative duality gap at which to stop.
        max_iter: the cap on the solver's steps; by default its own.
        loo: "predictions" or "scores" makes `fit` compute `loo_` with that need.

    Attributes:
        classes_: the sorted labels.
        solution_: the `Solution`, whose `gap` bounds how far its objective is from the least.
        loo_: the `LeaveOneOut` result, in indices of `classes_`; None unless `loo` is set.
        model_: the model, for `jaxmc.save`.
        n_iter_: the solver's steps.
    """

    def __init__(
        self,
        loss: Any = "max_hinge",
        C: float = 1.0,
        norm_order: float = 2.0,
        kernel: Any = None,
        fit_intercept: bool = True,
        *,
        gamma: float | str = "scale",
        degree: int = 3,
        coef0: float = 1.0,
        class_weight: Any = None,
        class_cost: Any = None,
        solver: solvers.Solver | None = None,
        tol: float = 1e-6,
        max_iter: int | None = None,
        loo: str | None = None,
    ) -> None:
        self.loss = loss
        self.C = C
        self.norm_order = norm_order
        self.kernel = kernel
        self.fit_intercept = fit_intercept
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.class_weight = class_weight
        self.class_cost = class_cost
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.loo = loo

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fits to an array, a data frame or a sparse matrix. A weight counts as copies of a row.

        Warns:
            ConvergenceWarning: if the fit, or a row of `loo_`, did not meet its tolerance.
        """
        self._check_parameters()
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=np.float64)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y must hold at least 2 classes, but has one class: {classes[0]}")
        weights = checked_weights(sample_weight, "sample_weight", len(labels))
        # The switch is for this thread and this block alone.
        with jax.enable_x64(True):
            problem = self._problem(X, labels, weights, classes)
            solution = solve(problem, self.solver, tol=self.tol, max_steps=self.max_iter)
            require_convexity(solution.status != int(solvers.Status.NOT_CONVEX))
            if cause := shortfall(solution):
                gap = float(solution.gap / solution.primal_value)
                _warn(f"The fit stopped at a relative gap of {gap:.2g}. {cause}")
            width = X.shape[0] if self.kernel is not None else X.shape[1] + self.fit_intercept
            self.loo_ = self._leave_one_out(problem, solution, len(labels), width)
            self.solution_ = _padding.unpadded(solution, len(labels), width)
            self.classes_, self.n_iter_ = classes, int(solution.steps)
            self.model_ = self._model(problem, X)
        return self

    def _check_parameters(self) -> None:
        """Those that jaxmc would not check, or would call by another name."""
        if not isinstance(self.fit_intercept, bool | np.bool_):
            raise ValueError(f"fit_intercept must be True or False, but got {self.fit_intercept!r}")
        if self.loo not in (None, "predictions", "scores"):
            raise ValueError(f'loo must be None, "predictions" or "scores", but got {self.loo!r}')
        if self.max_iter is not None:
            _inputs.as_count(self.max_iter, "max_iter")

    def _problem(
        self, X: Any, labels: np.ndarray, weights: np.ndarray, classes: Any
    ) -> FlatProblem:
        kernel = _parameters.make_kernel(self.kernel, self.gamma, self.degree, self.coef0)
        if is_precomputed(kernel) and X.shape[0] != X.shape[1]:
            raise ValueError(f"a precomputed kernel needs a square X, but it has shape {X.shape}")
        kernel = fit_gamma(kernel, X, weights)
        if self.fit_intercept and kernel is None:
            X = fit_scaling(X, "none", intercept=True)(X)
        elif self.fit_intercept:
            kernel = with_intercept(kernel)
        factors = _parameters.by_index(self.class_weight, classes)
        # An optax optimiser may move a kernel's coefficients on padded rows, which are dropped.
        exact = kernel is not None and isinstance(self.solver, solvers.Primal)
        problem = (make_problem if exact else _padding.padded_problem)(
            X,
            labels,
            weights=with_class_weight(factors, labels, weights, len(classes)),
            num_classes=len(classes),
            kernel=kernel,
            loss=_parameters.make_loss(self.loss),
            C=self.C,
            norm_order=self.norm_order,
            class_cost=self.class_cost,
        )
        if self.loo is not None:
            require_uniqueness(problem)
        return problem

    def _leave_one_out(
        self, problem: FlatProblem, solution: solvers.Solution, num_rows: int, width: int
    ) -> LeaveOneOut | None:
        if self.loo is None:
            return None
        options: dict[str, Any] = {
            "need": self.loo,
            "solver": self.solver,
            "max_steps": self.max_iter,
        }
        loo = leave_one_out(problem, solution, rows=np.arange(num_rows), **options)
        if left := np.count_nonzero(~loo.converged):
            _warn(f"Leave-one-out left {left} rows unconverged: {UNDECIDED}", depth=1)
        return dataclasses.replace(loo, solution=_padding.unpadded(loo.solution, num_rows, width))

    def _model(self, problem: FlatProblem, X: Any) -> Model:
        """In NumPy, since unpickling would round JAX's arrays to float32 where x64 is off."""
        params, scaling, support = np.asarray(self.solution_.params), None, None
        if isinstance(problem.features, Gram):
            kept, vectors = np.flatnonzero(params.any(1)).astype(np.int32), None
            if problem.features.x is not None:
                vectors = X[kept].toarray() if scipy.sparse.issparse(X) else X[kept]
            support = Support(jax.device_get(problem.features.kernel), kept, vectors, X.shape[1])
            params = params[kept]
        elif self.fit_intercept:
            scaling = fit_scaling(X, "none", intercept=True)
        names = getattr(self, "feature_names_in_", None)
        return Model(
            params,
            jax.device_get(problem.loss),
            cost_sensitive=_is_cost_sensitive(problem),
            scaling=scaling,
            labels=tuple(self.classes_.tolist()),
            support=support,
            feature_names=None if names is None else tuple(names),
        )

    @property
    def coef_(self) -> np.ndarray:
        """(classes, features), or for two classes (1, features). Only without a kernel."""
        return self._linear_params()[: self.n_features_in_].T

    @property
    def intercept_(self) -> np.ndarray:
        """(classes,), or for two classes (1,). Only without a kernel."""
        return self._linear_params()[self.n_features_in_ :].sum(0)

    def _linear_params(self) -> np.ndarray:
        check_is_fitted(self, "model_")
        if self.model_.support is not None:
            raise AttributeError("coef_ and intercept_ exist only with kernel=None")
        params = np.asarray(self.model_.params)
        return np.diff(params) if len(self.classes_) == 2 else params

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "model_")
        X = validate_data(self, X, accept_sparse="csr", dtype=np.float64, reset=False)
        params, support = np.asarray(self.model_.params), self.model_.support
        if support is None:
            return X @ params[: X.shape[1]] + params[X.shape[1] :].sum(0)
        with jax.enable_x64(True):
            return _padding.padded_kernel_scores(support, params, X)

    def decision_function(self, X: Any) -> np.ndarray:
        """The (rows, classes) scores, or for two classes the second's lead over the first."""
        scores = self._scores(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        """The label of each row's best score."""
        best = self._scores(X).argmax(1)
        return self.classes_[best]

    def _has_probabilities(self) -> bool:
        loss = MaxEnt() if isinstance(self.loss, str) and self.loss == MaxEnt.name else self.loss
        if hasattr(self, "model_"):
            valid = isinstance(self.model_.loss, MaxEnt) and not self.model_.cost_sensitive
        else:
            valid = isinstance(loss, MaxEnt) and (self.class_cost is None or not loss.margin)
        if not valid:
            raise AttributeError('probabilities need loss="max_ent", and no margin beside costs')
        return True

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """The (rows, classes) probabilities of `jaxmc.probabilities`. Only for maxent."""
        scores = self._scores(X)
        with jax.enable_x64(True):
            return _padding.padded_probabilities(self.model_.loss, scores)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        named = isinstance(self.kernel, str) and self.kernel == kernels.Precomputed.name
        tags.input_tags.pairwise = named or is_precomputed(self.kernel)
        tags.input_tags.sparse = True
        return tags


def _warn(message: str, depth: int = 0) -> None:
    warnings.warn(
        message.replace("max_steps", "max_iter"), ConvergenceWarning, stacklevel=3 + depth
    )
