"""Regularisers written as a user would write them, sound and faulty."""

import dataclasses
import runpy
from pathlib import Path

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import RBF, assert_true, brute_force, make_case

import jaxmc
from jaxmc.problems.flat import _problem
from jaxmc.regularizers import BlockNorm, ElasticNet, Regularizer

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_regularizer.py"))
GroupLasso, shorten = EXAMPLE["GroupLasso"], EXAMPLE["shorten"]
part = dataclasses.dataclass(frozen=True)


@part
class ClassLasso(Regularizer):
    """The sum of the lengths of the classes' weights."""

    blockwise, modulus = True, 0.0

    def value(self, params):
        return jnp.linalg.norm(params, axis=0).sum()

    def conjugate(self, vector):
        return jnp.where(self.gauge(vector, 0) <= 1, 0, jnp.inf).astype(vector.dtype)

    def primal(self, vector):
        return 0 * vector

    def prox(self, point, step):
        return shorten(point.T, step).T

    def gauge(self, vector, error):
        return jnp.linalg.norm(vector, axis=0).max() + error


@part
class WideLasso(ClassLasso):
    """Its conjugate and its gauge agree on a dual ball that is too large."""

    def gauge(self, vector, error):
        return super().gauge(vector, error) / 1.001


@part
class FarHuber(Regularizer):
    """Its modulus holds only up to 10⁴."""

    modulus = 1.0

    def value(self, params):
        inner = jnp.clip(params, -1e4, 1e4)
        return (inner * (params - inner / 2)).sum()

    def conjugate(self, vector):
        return (vector**2).sum() / 2

    def primal(self, vector):
        return vector

    def prox(self, point, step):
        return point / (1 + step)


@part
class Blocks(BlockNorm):
    """Known only by its methods."""


@part
class Faulty(ElasticNet):
    """Sound while each of these is 1, so that all faults share a compilation."""

    on_conjugate: float = 1.0
    on_primal: float = 1.0
    on_prox: float = 1.0
    on_modulus: float = 1.0
    on_gauge: float = 1.0
    on_gap: float = 1.0
    order: float = 2.0

    @property
    def sound(self):
        return ElasticNet(self.l1_ratio)

    @property
    def modulus(self):
        return self.on_modulus * self.sound.modulus

    @property
    def norm_order(self):
        return self.order

    def value(self, params):
        return self.sound.value(params)

    def conjugate(self, vector):
        return self.on_conjugate * self.sound.conjugate(vector)

    def primal(self, vector):
        return self.on_primal * self.sound.primal(vector)

    def prox(self, point, step):
        return self.sound.prox(point, self.on_prox * step)

    def gauge(self, vector, error):
        return self.sound.gauge(vector, self.on_gauge * error)

    def gap_bound(self, params, vector):
        return self.on_gap * self.sound.gap_bound(params, vector)


def test_the_example_agrees_with_scipy(capsys):
    EXAMPLE["main"]()
    assert "features are kept" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_ours_pass_the_check(dtype):
    for ratio in 0, 0.3, 0.999, 1:
        jaxmc.check(ElasticNet(ratio), dtype=dtype)
    for order in 1, 1.01, 1.5, 2:
        jaxmc.check(BlockNorm(order), dtype=dtype)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"on_conjugate": 0.999}, "conjugate must be at least"),
        ({"on_conjugate": 1.001}, "conjugate must equal"),
        ({"on_primal": 1.01}, "primal must give"),
        ({"on_prox": 1.2}, "prox must minimise"),
        ({"on_modulus": 1.01}, "modulus must be at most"),
        ({"order": 1.9}, "modulus must be at most"),
        ({"order": 3}, "norm_order must be from 1 to 2"),
        ({"on_gauge": 0.5}, "gauge must give"),
        ({"on_gap": 0.99}, "gap_bound must be at least"),
    ],
)
def test_make_problem_refuses_a_fault(fault, message):
    case = make_case("large_margin")
    case.problem(regularizer=Faulty())
    with pytest.raises(ValueError, match=f"Faulty.{message}"):
        case.problem(regularizer=Faulty(**fault))


def test_false_flags_and_a_missing_gauge_are_refused():
    for base, members, message in [
        (GroupLasso, {"blockwise": True}, "blockwise must be False"),
        (GroupLasso, {"entrywise": True}, "entrywise must be traceable"),
        (GroupLasso, {"modulus": 0.0}, "gauge is missing"),
        (GroupLasso, {"norm": lambda self, lengths: 0.0}, "norm is the same for every"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxmc.check(type("Wrong", (base,), members)(1.0))


def test_a_modulus_that_fails_far_out_is_refused():
    with pytest.raises(ValueError, match="modulus must be at most"):
        jaxmc.check(FarHuber())


def test_too_large_a_dual_ball_proves_nothing_of_zero_parameters(monkeypatch):
    with pytest.raises(ValueError, match="conjugate must be at least"):
        jaxmc.check(WideLasso())
    monkeypatch.setattr(_problem, "check_regularizer", lambda *_: None)
    case = make_case("sum_hinge")
    dual = 1.0 * case.rivals
    case = case.but(C=1.0005 / np.linalg.norm(case.dual_params(dual), axis=0).max())
    problem = case.problem(regularizer=WideLasso())
    assert jaxmc.duality_gap(problem, np.zeros((4, 4)), dual) == np.inf


def test_a_traced_fault_gets_an_infinite_gap():
    case = make_case("large_margin")

    def gap(factor):
        problem = case.problem(regularizer=Faulty(on_modulus=factor))
        return jaxmc.duality_gap(problem, np.zeros((4, 4)), np.zeros((30, 4)))

    assert np.isinf(jax.jit(jax.vmap(gap))(np.array([1.0, 2.0]))).tolist() == [False, True]


def test_the_certificate_notices_what_a_check_missed(monkeypatch):
    monkeypatch.setattr(_problem, "check_regularizer", lambda *_: None)
    for fault in {"on_conjugate": 0.999}, {"on_gap": 0.5}:
        solution = jaxmc.solve(make_case("large_margin").problem(regularizer=Faulty(**fault)))
        assert solution.status == jaxmc.Status.NOT_CONVEX
        assert solution.gap == np.inf


@pytest.mark.parametrize(
    ("regularizer", "kernel", "penalty"),
    [
        (GroupLasso(2.0), None, lambda w: cp.sum_squares(w) / 2 + 2 * cp.sum(cp.norm(w, axis=1))),
        (ClassLasso(), RBF, lambda w: cp.sum(cp.norm(w, axis=0))),
    ],
)
def test_a_hinge_reaches_cvxpys_optimum(regularizer, kernel, penalty):
    for C in 0.3, 30:
        case = make_case("max_hinge", C, plain=True, kernel=kernel)
        solution = jaxmc.solve(case.problem(regularizer=regularizer))
        params = cp.Variable((case.phi.shape[1], 4))
        scores = case.phi @ params
        losses = cp.sum(cp.max(scores + case.rivals, axis=1)) - cp.sum(
            cp.multiply(scores, case.one_hot)
        )
        objective = (losses + penalty(params) / C) / 30
        optimum = cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL)
        params.value = case.explicit(solution.params)
        assert solution.converged
        assert solution.primal_value == pytest.approx(objective.value, rel=1e-9)
        assert solution.dual_value - 1e-7 <= optimum <= solution.primal_value + 1e-7


def test_leave_one_out_with_a_kernel_and_a_modulus_in_another_norm():
    case = make_case("large_margin", norm_order=1.5, kernel=RBF)
    rows = np.arange(4)
    loo = jaxmc.leave_one_out(case.problem(regularizer=Blocks(1.5)), rows=rows)
    assert_true(case, loo, brute_force(case, rows))
    assert loo.score_error.max() <= 1e-2
