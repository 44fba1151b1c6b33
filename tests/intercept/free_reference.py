"""Problems with a free intercept, and their solutions by methods that share no code with jaxmc."""

import warnings

import numpy as np
from reference import cvxpy_losses, make_case, make_sparse_case

ACCURACY = 1e-7


def free_case(loss, C=1.0, seed=0, *, shift=0.0, sparse=False, **fields):
    """With masks, costs, weights and equal rows. Class 3 is rare."""
    case = (make_sparse_case if sparse else make_case)(loss, C, seed, **fields)
    case.x[6], case.mask[5:20] = case.x[5], True
    case.weights[case.y == 3] = 0.125
    return case.but(x=(case.x + shift).astype(np.float32).astype(float))


def problem_of(case, dtype=np.float64):
    return case.problem(dtype, intercept="free")


def present(case):
    return np.bincount(case.y, case.weights, case.num_classes) > 0


def restricted(case):
    return case.but(mask=case.candidates & (present(case) | (case.one_hot > 0)))


def scores_of(case, params):
    params = np.asarray(params, np.longdouble)
    return case.x @ params[:-1] + np.where(present(case), params[-1], 0)


def objective(case, params):
    weights, ratio = np.asarray(params, np.longdouble)[:-1], case.l1_ratio or 0
    penalty = (1 - ratio) * (weights**2).sum() / 2 + ratio * abs(weights).sum()
    losses = restricted(case).losses(scores_of(case, params))
    return float(np.mean(case.weights * losses) + case.lam * penalty)


def optimum(case):
    """W and then b, which is 0 for a class without weight."""
    mean = case.x.mean(0)
    centred = restricted(case).but(x=case.x - mean)
    params = (_newton if case.loss.smooth and not case.l1_ratio else _cvxpy)(centred)
    return np.vstack([params[:-1], (params[-1] - mean @ params[:-1]) * present(case)])


def _newton(case):
    rows, classes, scale = np.pad(case.x, ((0, 0), (0, 1)), constant_values=1), 4, case.loss.scale
    penalized = np.repeat(np.arange(rows.shape[1]) < case.x.shape[1], classes) * 1.0
    params, costs = np.zeros((rows.shape[1], classes)), case.C * case.weights
    for _ in range(200):
        scores = rows @ params
        p = np.exp(scale * (case.violations(scores) - case.losses(scores)[:, None]))
        p += case.one_hot * (1 - p.sum(1, keepdims=True))
        gradient = penalized * params.ravel() + ((costs * rows.T) @ (p - case.one_hot)).ravel()
        blocks = scale * (p[:, :, None] * np.eye(classes) - p[:, :, None] * p[:, None])
        hessian = np.einsum("i,ia,ib,ijk->ajbk", costs, rows, rows, blocks, optimize=True)
        hessian = hessian.reshape(params.size, -1) + np.diag(penalized)
        step = np.linalg.lstsq(hessian, gradient, rcond=1e-13)[0].reshape(params.shape)
        while abs(step).max() > 1e-4 and objective(case, params - step) > objective(case, params):
            step /= 2
        params -= step
        if abs(step).max() < 1e-9:
            return params
    raise AssertionError("the reference did not converge")


def _cvxpy(case):
    import cvxpy as cp

    params, ratio = cp.Variable((case.x.shape[1] + 1, case.num_classes)), case.l1_ratio or 0
    scores = np.pad(case.x, ((0, 0), (0, 1)), constant_values=1) @ params
    penalty = (1 - ratio) * cp.sum_squares(params[:-1]) / 2 + ratio * cp.sum(cp.abs(params[:-1]))
    risk = case.C * case.weights @ cvxpy_losses(cp, case, scores)
    with warnings.catch_warnings(action="ignore"):
        tight = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), 1e-10)
        cp.Problem(cp.Minimize(penalty + risk), [cp.sum(params[-1]) == 0]).solve(
            "CLARABEL", **tight
        )
    return params.value


def assert_held_out(case, loo, groups=None, accuracy=ACCURACY):
    """Everything that a result claims holds of brute-force refits."""
    full, groups = optimum(case), np.arange(len(case.y)) if groups is None else groups
    for at, row in enumerate(loo.rows):
        smaller = case.but(weights=case.weights * (groups != groups[row]))
        params, seen = optimum(smaller), present(smaller)
        scores = np.where(seen, scores_of(smaller, params), -np.inf).astype(float)
        assert np.ptp((loo.scores[at] - scores[row])[seen]) <= loo.score_error[at] + accuracy
        distance = np.linalg.norm((params - full)[:-1])
        assert abs(loo.distance[at] - distance) <= loo.distance_error[at] + accuracy
        if loo.certified[at]:
            assert loo.prediction[at] == case.predictions(scores)[row]
        if seen[case.y[row]]:
            loss = restricted(smaller).losses(np.where(seen, scores, 0))[row]
            assert abs(loo.loss[at] - loss) <= loo.loss_error[at] + accuracy
        else:
            assert loo.loss_error[at] == np.inf
            assert loo.loss[at] == np.inf or not loo.certified[at]
