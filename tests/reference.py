"""Small problems, and their solutions by methods that share no code with jaxmc."""

import dataclasses
import warnings

import numpy as np
from scipy.special import logsumexp, xlogy

import jaxmc

LOSSES = {
    "sum_hinge": jaxmc.SumHinge(),
    "max_hinge": jaxmc.MaxHinge(),
    "max_ent": jaxmc.MaxEnt(),
    "large_margin": jaxmc.MaxEnt(scale=3.0, margin=0.7),
}
MAIN = ("sum_hinge", "max_hinge", "large_margin")


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    loss: object
    x: np.ndarray
    y: np.ndarray
    C: float
    weights: np.ndarray
    mask: np.ndarray | None
    cost: np.ndarray | None
    num_classes: int

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def problem(self, dtype=np.float64):
        return jaxmc.make_problem(
            self.x.astype(dtype),
            self.y,
            loss=self.loss,
            C=self.C,
            weights=self.weights,
            mask=self.mask,
            cost=self.cost,
            num_classes=self.num_classes,
        )

    def without(self, k):
        return self.but(weights=np.where(np.arange(len(self.y)) == k, 0, self.weights))

    @property
    def lam(self):
        return 1 / (self.C * len(self.y))

    @property
    def one_hot(self):
        return np.eye(self.num_classes)[self.y]

    @property
    def candidates(self):
        return np.ones(self.one_hot.shape, bool) if self.mask is None else self.mask

    @property
    def rivals(self):
        return self.candidates & (self.one_hot == 0)

    @property
    def margins(self):
        cost = np.ones(self.one_hot.shape) if self.cost is None else self.cost
        return cost * getattr(self.loss, "margin", 1.0)

    def violations(self, scores):
        own = (scores * self.one_hot).sum(1, keepdims=True)
        return np.where(self.rivals, self.margins + scores - own, -np.inf)

    def hinges(self, scores):
        return self.violations(scores).max(1).clip(0)

    def losses(self, scores):
        if self.loss.name == "max_hinge":
            return self.hinges(scores)
        v = self.violations(scores)
        if self.loss.name == "sum_hinge":
            return v.clip(0).sum(1)
        return logsumexp(np.pad(self.loss.scale * v, ((0, 0), (0, 1))), 1) / self.loss.scale

    def primal(self, params):
        return float(self.extended_primal(params))

    def gap(self, params, dual):
        return float(self.extended_primal(params) - self.extended_dual(dual))

    def extended_primal(self, params):
        params = np.asarray(params, np.longdouble)
        return np.mean(self.weights * self.losses(self.x @ params)) + self.lam / 2 * np.sum(
            params**2
        )

    def dual_params(self, dual):
        alpha = self.one_hot * dual.sum(1, keepdims=True) - dual
        return self.x.T @ (self.C * self.weights[:, None] * alpha)

    def extended_dual(self, dual):
        dual = np.asarray(dual, np.longdouble)
        terms = (dual * self.margins).sum(1)
        if self.loss.name == "max_ent":
            full = np.column_stack([dual, (1 - dual.sum(1)).clip(0)]).astype(float)
            terms -= xlogy(full, full).sum(1) / self.loss.scale
        return np.mean(self.weights * terms) - self.lam / 2 * np.sum(self.dual_params(dual) ** 2)

    def predictions(self, scores):
        return np.where(self.candidates, scores, -np.inf).argmax(1)


def make_case(loss, C=1.0, seed=0, *, shape=(30, 4, 4), plain=False, spread=1.0):
    """Gaussian classes; unless `plain`, with masks, costs and weights, some of them zero.

    Every number is a float32, so that both precisions solve the same problem.
    """
    rng = np.random.default_rng(seed)
    n, d, c = shape
    y = rng.permutation(np.arange(n) % c)
    x = (rng.normal(size=(c, d))[y] + spread * rng.normal(size=(n, d))) / np.sqrt(d)
    weights, mask, cost = np.ones(n), None, None
    if not plain:
        weights = rng.choice([0, 0.5, 1, 1, 1, 2.5], n)
        mask = rng.random((n, c)) < 0.8
        mask[0] = False
        mask[np.arange(n), y] = True
        cost = rng.choice([0.25, 0.5, 1, 1.5, 2], (n, c))
    loss = LOSSES[loss] if isinstance(loss, str) else loss
    return Case(loss, x.astype(np.float32).astype(float), y, C, weights, mask, cost, c)


def cvxpy_solver(case):
    """A function from weights to the optimal parameters."""
    import cvxpy as cp

    n, c = case.one_hot.shape
    params, weights = cp.Variable((case.x.shape[1], c)), cp.Parameter(n, nonneg=True)
    scores = case.x @ params
    own = cp.sum(cp.multiply(scores, case.one_hot), axis=1, keepdims=True)
    v = case.margins + scores - own @ np.ones((1, c))
    if case.loss.name == "max_ent":
        rows = [cp.hstack([0, *v[i, np.flatnonzero(case.rivals[i])]]) for i in range(n)]
        losses = (
            cp.hstack([cp.log_sum_exp(case.loss.scale * row) for row in rows]) / case.loss.scale
        )
    else:
        hinges = cp.pos(cp.multiply(case.rivals, v))
        losses = (cp.sum if case.loss.name == "sum_hinge" else cp.max)(hinges, axis=1)
    program = cp.Problem(cp.Minimize(cp.sum_squares(params) / 2 + case.C * (weights @ losses)))

    def solve(values):
        weights.value = values
        tight = 1e-10 if case.loss.name == "max_ent" else 1e-13
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It reports "inaccurate" at 1e-12.
            program.solve(cp.CLARABEL, tol_gap_abs=tight, tol_gap_rel=tight, tol_feas=tight)
        return params.value

    return solve


def newton(case):
    """The optimal parameters of a maximum entropy case, to rounding error."""
    d, c = case.x.shape[1], case.num_classes
    params, scale = np.zeros((d, c)), case.loss.scale
    for _ in range(200):
        v = case.violations(case.x @ params)
        dual = np.exp(scale * (v - case.losses(case.x @ params)[:, None]))
        gradient = params - case.dual_params(dual)
        p = dual + case.one_hot * (1 - dual.sum(1, keepdims=True))
        blocks = scale * (p[:, :, None] * np.eye(c) - p[:, :, None] * p[:, None])
        outer = case.C * case.weights[:, None, None] * case.x[:, :, None] * case.x[:, None]
        hessian = np.tensordot(outer, blocks, (0, 0)).swapaxes(1, 2).reshape(d * c, -1)
        step = np.linalg.solve(hessian + np.eye(d * c), gradient.ravel()).reshape(d, c)
        while np.abs(step).max() > 1e-4 and case.primal(params - step) > case.primal(params):
            step /= 2
        params -= step
        if np.abs(step).max() < 1e-10:
            return params
    raise AssertionError("the reference did not converge")


def exact_solver(case):
    """A function from weights to parameters that are right to `ACCURACY`."""
    if case.loss.name == "max_ent":
        return lambda weights: newton(case.but(weights=weights))
    return cvxpy_solver(case)


ACCURACY = 1e-7


def exact(case):
    return exact_solver(case)(case.weights)


def brute_force(case, rows=None):
    """W, each W^k, and each row's held-out scores."""
    solve = exact_solver(case)
    rows = np.arange(len(case.y)) if rows is None else rows
    removed = np.stack([solve(case.without(k).weights) for k in rows])
    return solve(case.weights), removed, np.einsum("kd,kdc->kc", case.x[rows], removed)


def spread(scores):
    """The largest difference within each row."""
    return np.ptp(np.asarray(scores), axis=-1)


def assert_true(case, loo, truth):
    """Everything that a leave-one-out result claims holds of the brute-force refits."""
    full, removed, scores = truth
    rows = loo.rows
    assert np.all(spread(loo.scores - scores) <= loo.score_error + ACCURACY)
    distance = np.linalg.norm(removed - full, axis=(1, 2))
    assert np.all(np.abs(loo.distance - distance) <= loo.distance_error + ACCURACY)

    everywhere = np.zeros(case.one_hot.shape)
    everywhere[rows] = scores
    assert np.all(np.abs(loo.loss - case.losses(everywhere)[rows]) <= loo.loss_error + ACCURACY)
    own = everywhere[rows, case.y[rows]]
    margin = own - np.where(case.rivals, everywhere, -np.inf).max(1)[rows]
    assert np.all(np.isclose(loo.margin, margin, rtol=0, atol=loo.score_error + ACCURACY))
    prediction = case.predictions(everywhere)[rows]
    assert np.array_equal(loo.prediction[loo.certified], prediction[loo.certified])
    error = np.average(prediction != case.y[rows], weights=case.weights[rows])
    assert loo.error_interval[0] - 1e-12 <= error <= loo.error_interval[1] + 1e-12
