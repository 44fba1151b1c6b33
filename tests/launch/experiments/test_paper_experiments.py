"""The experiments on the papers' claims, against scikit-learn, SciPy and values found by hand."""

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import scipy.stats
from launch.runs import (
    OUT,
    Y,
    column,
    iris_table,
    logistic_regression,
    results,
    standardised,
    write_table,
)
from sklearn.svm import LinearSVC

X = standardised()
REACH = 2 * (X**2).sum(axis=1).max()


def max_ent(params, scale=1, margin=0):
    violations = X @ params - (X @ params)[np.arange(150), Y, None] + margin * (1 - np.eye(3)[Y])
    return scipy.special.logsumexp(scale * violations, axis=1).mean() / scale


def hinge(params):
    return (X @ params - (X @ params)[np.arange(150), Y, None] + 1 - np.eye(3)[Y]).max(1).mean()


def crammer_singer(C, weights=None):
    peer = LinearSVC(multi_class="crammer_singer", C=C, fit_intercept=False, tol=1e-9)
    return peer.set_params(max_iter=10**6, random_state=0).fit(X, Y, weights).coef_.T


def test_expected_risk_has_both_sides_of_theorem_3_1(launch):
    launch("--config.experiment=expected_risk --config.model.lam=0.1 --config.solver.tol=1e-12")
    found, counts = (
        results()["expected_risk"],
        np.random.default_rng(0).multinomial(100, [1 / 150] * 150),
    )
    trained = logistic_regression(X, Y, counts, C=0.1).coef_.T
    best = logistic_regression(X, Y, C=0.1 * 101 / 150).coef_.T
    objective = max_ent(best) + 0.1 * 100 / (2 * 101) * (best**2).sum()
    assert found["risk"] == pytest.approx(max_ent(trained))
    assert found["error"] == pytest.approx(np.mean((X @ trained).argmax(1) != Y))
    assert found["objective"] == pytest.approx(objective)
    assert found["bound"] == pytest.approx(objective + REACH / 10 * (1 - np.exp(-objective)))
    assert column("fit", str, "fits.csv").tolist() == ["full", "distribution"]


def test_expected_risk_has_theorem_2_1_and_on_separable_rows_its_corollary(launch):
    flags = "--config.experiment=expected_risk --config.model.loss=max_hinge --overwrite "
    flags += "--config.solver.tol=1e-10 --config.expected_risk.draws=49 "
    launch(flags + "--config.model.C=0.3")
    found, best = results()["expected_risk"], crammer_singer(0.1)
    objective = hinge(best) + (best**2).sum() / (2 * 0.3 * 50)
    assert found["bound"] == pytest.approx(2 * 0.3 * REACH * objective, rel=1e-5)
    assert "separable_bound" not in found
    # Three orthonormal inputs: the least separator is I - 1/3, of squared norm 2.
    write_table("e.csv", dict(zip("abcde", np.eye(5)[Y].T, strict=True)) | {"y": Y})
    plain = "--config.data.scale=none --config.data.intercept=false"
    launch(f"{flags} {plain} --config.data.train=e.csv --config.model.C=10")
    assert results()["expected_risk"]["separable_bound"] == pytest.approx(2 * 2 / 50, rel=1e-4)


def test_hinge_limit_agrees_with_independent_solutions(launch):
    flags = "--config.experiment=hinge_limit --config.model.margin=1 --config.model.scale=8 "
    launch(flags + "--config.solver.tol=1e-10")
    found, limit = results()["hinge_limit"], crammer_singer(1)

    def objective(flat):
        return max_ent(flat.reshape(5, 3), scale=8, margin=1) + flat @ flat / 300

    best = scipy.optimize.minimize(objective, limit.ravel(), jac="3-point", tol=1e-10)
    optimum, params = hinge(limit) + (limit**2).sum() / 300, best.x.reshape(5, 3)
    assert found["excess"] == pytest.approx(best.fun - optimum, rel=1e-4)
    hinge_excess = hinge(params) + (params**2).sum() / 300 - optimum
    assert found["hinge_excess"] == pytest.approx(hinge_excess, rel=1e-3)
    assert found["distance"] == pytest.approx(np.linalg.norm(params - limit), abs=1e-3)
    assert found["excess"] < found["excess_bound"] == pytest.approx(np.log(3) / 8)
    assert (
        found["distance"] < found["distance_bound"] == pytest.approx((150 * np.log(3) / 8) ** 0.5)
    )
    warning = launch(flags + "--config.solver.max_steps=1 --overwrite", status=3).err
    assert "the max_hinge fit did not converge" in warning


@pytest.mark.parametrize(
    ("loss", "lead", "spread", "proved"),
    [
        ("sum_hinge", 0, 1, 0),
        ("max_hinge", 0, 0, 0),
        ("max_ent", np.log(40 / 35), np.log(40 / 25), 1),
        ("lee_lin_wahba", 1.5, 1.5, 1),
    ],
)
def test_consistency_finds_the_population_minimisers(launch, loss, lead, spread, proved):
    cases = f"--config.sweep.loss=[{{name='one',model.loss='{loss}'}}]"
    flags = f"{cases} --config.synthetic.probabilities=0.4,0.25,0.35"
    launch(flags, start="--config consistency --workdir out")
    assert column("consistency.lead", table="sweep.csv") == pytest.approx(lead, abs=1e-3)
    assert column("consistency.spread", table="sweep.csv") == pytest.approx(spread, abs=1e-3)
    assert column("consistency.proved_share", table="sweep.csv") == proved


def test_complexity_agrees_with_draws_in_numpy(launch):
    launch("--config.experiment=complexity --config.model.norm_order=1.5")
    found = results()["complexity"]
    lengths = np.linalg.norm(np.random.default_rng(0).normal(size=(2000, 3, 150)) @ X, axis=-1)
    draws = np.linalg.norm(lengths, 3, axis=-1) / np.linalg.norm(X)
    assert found["estimate"] == pytest.approx(draws.mean(), abs=3 * draws.std() / 64**0.5)
    assert found["unit"] == pytest.approx(np.linalg.norm(X) / 150)
    moments = [
        (3 * scipy.stats.chi(1).expect(lambda g, t=t: g**t)) ** (1 / t) for t in (2.5, 2.75, 3)
    ]
    assert found["direct"] == pytest.approx(min(moments), rel=1e-3)
    assert draws.mean() < found["direct"] < found["theorem_7"] < found["as_proved"]
    assert draws.mean() < found["monte_carlo"]


def test_a_sweep_has_a_line_for_each_fit_of_a_selection(launch):
    flags = "--config.experiment=select --config.select.folds=3 --config.select.C=0.1,1 "
    launch(flags + "--config.sweep.select.refine=true,false --config.solver.tol=1e-2")
    point, fold, C = (column(name, str, "fits.csv") for name in ("point", "fold", "C"))
    assert (point.tolist(), fold.tolist()) == (["0"] * 7 + ["1"] * 7, [*"012012", ""] * 2)
    values, gaps, steps = (column(n, table="fits.csv") for n in ("primal_value", "gap", "steps"))
    assert steps[7:].sum() < steps[:7].sum()
    held = column("fold", folder=OUT / "points" / "0") == 1
    raw = np.array(list(iris_table().values())).T[~held]
    x = np.column_stack([(raw - raw.mean(0)) / raw.std(0), np.ones(100)])
    peer = logistic_regression(x, Y[~held], C=1)
    optimum = (
        (peer.coef_**2).sum() / 2 - peer.predict_log_proba(x)[range(100), Y[~held]].sum()
    ) / 150
    for line in np.flatnonzero((fold == "1") & (C == "1.0")):
        assert -1e-12 <= values[line] - optimum <= gaps[line] + 1e-12


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("experiment=expected_risk model.loss=lee_lin_wahba", "need model.loss to be one of"),
        ("experiment=expected_risk model.norm_order=1.5", "take no model.norm_order"),
        ("experiment=hinge_limit", "with margin = 1"),
        ("experiment=hinge_limit model.margin=1 model.norm_order=1", "need not be unique"),
        ("experiment=complexity model.class_weight={0=2}", "rows without weights"),
        ("experiment=consistency data.train=s.csv data.sequence=word", "is for rows, and data"),
    ],
)
def test_what_a_theorem_does_not_cover_is_refused(launch, flags, message):
    write_table("s.csv", iris_table(word=np.arange(150) // 5, label=Y))
    assert message in launch(" ".join(f"--config.{f}" for f in flags.split()), status=2).err
