import dataclasses

import jax
import numpy as np
import pytest
import scipy.sparse
from chain_reference import make_words

import jaxmc
from jaxmc import bounds

WORDS = make_words()
FLAT = WORDS.tokens[WORDS.occupied]


def changed(array, index, value):
    array = np.array(array, float)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tokens": changed(WORDS.tokens, (2, 1, 3), np.inf)}, "sequence 2, position 1, column 3"),
        ({"tokens": changed(FLAT, (5, 1), np.nan)}, "tokens must be finite.* row 5, column 1"),
        (
            {"tokens": scipy.sparse.csr_array(changed(FLAT, (5, 1), np.nan))},
            "tokens must be finite",
        ),
        ({"tokens": FLAT[1:]}, "26 rows, but lengths sum to 27"),
        ({"tokens": FLAT[:, 0]}, "tokens must have shape"),
        ({"tokens": FLAT[:, :0]}, "not be empty"),
        ({"tokens": [[[1.0]], [[1.0], [2.0]]]}, "tokens must be a rectangular array"),
        ({"lengths": changed(WORDS.lengths, 3, 0)}, "from 1 to 4, but row 3 has 0"),
        ({"lengths": changed(WORDS.lengths, 3, 5)}, "from 1 to 4, but row 3 has 5"),
        ({"lengths": changed(WORDS.lengths, 3, 1.5)}, "lengths must be integers"),
        ({"lengths": WORDS.lengths[1:]}, "10 sequences, but lengths has 9"),
        ({"lengths": WORDS.occupied}, "one integer for each sequence"),
        ({"y": WORDS.y[:, :3]}, r"y must have shape \(10, 4\)"),
        ({"y": changed(WORDS.y, (2, 1), -1)}, "y must be integers.* row 2, column 1"),
        ({"num_classes": 2}, "y must be integers from 0 to 1"),
        ({"y": 0 * WORDS.y}, "class 0 alone"),
        ({"y": changed(WORDS.y, (0, 0), 10**6)}, "would need about"),
        ({"weights": -WORDS.weights}, "weights must be non-negative"),
        ({"weights": np.ones(27)}, "one entry for each of the 10 rows"),
        ({"lam": 1.0}, "exactly one of lam and C"),
        ({"loss": jaxmc.MaxEnt(scale=0.0)}, "scale must be positive"),
        ({"loss": "max_ent"}, "loss must be"),
        ({"loss": jaxmc.SumHinge()}, "MaxEnt or MaxHinge, not SumHinge"),
        ({"norm_order": 1.5}, "no class blocks"),
        ({"kernel": jaxmc.kernels.Linear()}, "no kernel"),
        ({"mask": True}, "no mask"),
        ({"cost": 2.0}, "no cost: .* number of its wrong labels"),
        ({"class_cost": np.ones((3, 3))}, "no class_cost"),
    ],
)
def test_bad_problems(change, cause):
    options = {"tokens": WORDS.tokens, "lengths": WORDS.lengths, "y": WORDS.y} | change
    chain = jaxmc.Chain(options.pop("tokens"), options.pop("lengths"))
    with pytest.raises(ValueError, match=cause):
        jaxmc.make_problem(chain, **{"loss": WORDS.loss, "C": 1.0} | options)


def test_flat_tokens_need_concrete_lengths():
    with pytest.raises(ValueError, match="lengths can be traced only"):
        jax.jit(WORDS.problem)(jaxmc.Chain(FLAT, WORDS.lengths))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda p, s: jaxmc.solve(p, jaxmc.solvers.Newton()), "default solver or .*Primal"),
        (lambda p, s: jaxmc.leave_one_out(p, solver=jaxmc.solvers.DualAscent()), "never listed"),
        (lambda p, s: jaxmc.solve(p, init=s.params), "must be a Solution"),
        (lambda p, s: jaxmc.solve(p, init=dataclasses.replace(s, params=FLAT)), "another problem"),
        (lambda p, s: jaxmc.make_model(p, dataclasses.replace(s, params=FLAT)), "has shape"),
        (lambda p, s: jaxmc.leave_one_out(p, rows=[10]), "rows must be integers from 0 to 9"),
        (lambda p, s: jaxmc.project_dual(p, s.dual), "no projection"),
        (lambda p, s: jaxmc.representer(p, s.dual), "no class blocks"),
        (lambda p, s: jaxmc.optimal_beta(p, s.params), "no class blocks"),
        (lambda p, s: jaxmc.partial_dual_objective(p, s.dual, [1.0]), "no class blocks"),
        (bounds.risk_by_block_norm, "no class blocks"),
        (lambda p, s: bounds.gaussian_complexity(p, jax.random.key(0)), "no class blocks"),
        (lambda p, s: bounds.loo_hinge_loss(WORDS.problem(loss=jaxmc.MaxHinge()), s), "unit costs"),
    ],
)
def test_what_has_no_meaning_is_refused(call, cause):
    problem = WORDS.problem()
    with pytest.raises(ValueError, match=cause):
        call(problem, jaxmc.solve(problem))


def test_no_risk_bound_applies():
    problem = WORDS.problem(weights=None)
    assert bounds.applicable_risk(problem, jaxmc.solve(problem), jax.random.key(0)) == {}


@pytest.mark.parametrize("loss", ["max_ent", "max_hinge"])
def test_awkward_values(loss):
    words = make_words(loss)
    for change in [
        {"tokens": 0 * words.tokens},
        {"y": 0 * words.y},
        {"weights": 0 * words.weights},
        {"tokens": 0 * words.tokens + words.tokens[0, 0]},
    ]:
        case = dataclasses.replace(words, **change)
        solution = jaxmc.solve(case.problem())
        assert solution.converged, change
        np.testing.assert_allclose(solution.primal_value, case.value(solution.params), atol=1e-12)
    huge = dataclasses.replace(words, tokens=1e200 * words.tokens)
    assert jaxmc.solve(huge.problem()).status == jaxmc.Status.NON_FINITE
    skewed = dataclasses.replace(words, tokens=words.tokens * [1e4, 1, 1, 1])
    solution = jaxmc.solve(skewed.problem(), max_steps=300)
    assert solution.converged or not words.loss.smooth
    assert skewed.value(solution.params) - skewed.value(skewed.optimum) <= solution.gap
