"""The Gaussian-complexity bounds of Lei et al., against quadrature and NumPy's random numbers."""

import jax
import numpy as np
import pytest
from reference import gram, make_case, mixed_norm
from scipy import integrate, special, stats

import jaxmc
from jaxmc import bounds
from jaxmc.bounds import _complexity, _sample, _spectrum
from jaxmc.features import _gram
from jaxmc.kernels import RBF, Linear

KEY = np.array([0, 7], np.uint32)
DRAWN = "risk_by_gaussian_complexity"
FORMS = ("direct", "as_proved", "lemma_b3")
# G·N/(Λ√(tr K)). At p = 1: for K of rank 1, for 20 equal eigenvalues, and the three forms.
# At p = 2: for K of rank 1, direct, and with Lemma B.3.
TABLE = {
    2: "1.13 1.08 1.41 2.00 8.0  1.25 1.41 8.0",
    10: "1.88 1.24 2.29 4.95 17.4  3.08 3.16 17.9",
    100: "2.75 1.40 3.14 9.55 29.5  9.98 10.0 56.6",
    1000: "3.44 1.53 3.81 14.2 41.0  31.6 31.6 179",
}


def as_solution(params, case):
    return jaxmc.Solution(params, np.zeros(case.one_hot.shape), 0.0, 0.0, 0.0, 0, 0)


def fitted(seed=0, **fields):
    """A masked case with costs, and a least-squares model of it."""
    case = make_case("max_hinge", seed=seed, **fields).but(weights=np.ones(30))
    design = case.x if case.kernel is None else gram(case.kernel, case.x, case.x) + np.eye(30)
    return case, as_solution(3 * np.linalg.lstsq(design, case.one_hot)[0], case)


def ramp_loss(case, weights):
    scores = case.phi @ weights
    margins = (scores * case.one_hot).sum(1) - np.where(case.rivals, scores, -np.inf).max(1)
    return np.clip(1 - margins, 0, 1).mean()


def confidence(delta, num_rows=30):
    return 3 * np.sqrt(np.log(2 / delta) / (2 * num_rows))


def per_radius(bound, term="gaussian_complexity"):
    return bound.terms[term] / bound.terms["radius"]


def moment(order):
    return stats.halfnorm.expect(lambda g: g**order) ** (1 / order)


def expected_maximum(distribution, count):
    return integrate.quad(lambda z: 1 - distribution.cdf(z) ** count, 0, 12)[0]


def exact_columns(c):
    """By the name of K and p."""
    return {
        ("rank 1", 1): expected_maximum(stats.halfnorm, c),
        ("level", 1): expected_maximum(stats.chi(20), c) / 20**0.5,
        ("rank 1", 2): 2**0.5 * special.poch(c / 2, 0.5),
    }


@pytest.mark.parametrize("c", TABLE)
def test_the_table_of_complexities(c):
    exact = list(exact_columns(c).values())
    at_1 = [getattr(_complexity, form)(c, np.inf) for form in FORMS]
    row = [*exact[:2], *at_1, exact[2], _complexity.direct(c, 2.0), _complexity.lemma_b3(c, 2.0)]
    printed = TABLE[c].split()
    digits = [len(entry.partition(".")[2]) for entry in printed]
    assert [f"{value:.{d}f}" for value, d in zip(row, digits, strict=True)] == printed


def test_the_draws_agree_with_the_table():
    c = 100
    draws, case = 601, make_case("max_hinge", shape=(20, 20, c), plain=True)
    inputs = {"rank 1": np.outer(np.arange(20.0), np.ones(20)), "level": 3 * np.eye(20)}
    for (name, order), exact in exact_columns(c).items():
        x, solution = inputs[name], as_solution(np.ones((20, c)), case)
        problem, unit = case.but(x=x, norm_order=order).problem(), np.linalg.norm(x) / 20
        found = bounds.applicable_risk(problem, solution, KEY, draws=draws)
        standard_error = np.linalg.norm(x, 2) / np.linalg.norm(x) / draws**0.5
        assert abs(per_radius(found[DRAWN], "estimate") / unit - exact) < 3 * standard_error
        assert all(exact <= per_radius(bound) / unit for bound in found.values())
        for form in FORMS:
            factor = getattr(_complexity, form)(c, np.inf if order == 1 else 2.0)
            assert per_radius(found[f"risk_by_block_norm_{form}"]) == pytest.approx(factor * unit)


@pytest.mark.parametrize("kernel", [None, RBF(0.5)])
def test_the_complexity_is_below_each_bound(kernel):
    for seed, order in enumerate([1, 1.01, 1.25, 1.5, 2]):
        case, solution = fitted(seed, norm_order=order, kernel=kernel)
        problem, dual_order = case.problem(), np.inf if order == 1 else order / (order - 1)
        gaussians = np.random.default_rng(seed).normal(size=(4000, 30, 4))
        exact = mixed_norm(case.phi.T @ gaussians, dual_order).mean() / 30
        eigenvalues = np.linalg.eigvalsh(case.phi.T @ case.phi)

        drawn = bounds.gaussian_complexity(problem, KEY, radius=2.0, delta=1e-3)
        largest = drawn.terms["largest_eigenvalue"]
        assert eigenvalues[-1] <= largest <= np.linalg.norm(eigenvalues) * (1 + 1e-9)
        allowance = 2 / 30 * np.sqrt(2 * largest * np.log(1e3) / 64)
        assert drawn.value == pytest.approx(drawn.terms["estimate"] + allowance)
        assert abs(drawn.terms["estimate"] - 2 * exact) <= allowance

        found = bounds.applicable_risk(problem, solution, KEY)
        assert exact <= per_radius(found[DRAWN])
        names = "block_norm_direct strong_convexity block_norm_as_proved block_norm_lemma_b3"
        chain = [exact, *(per_radius(found[f"risk_by_{name}"]) for name in names.split())]
        assert chain == sorted(chain)

        weights = case.explicit(solution.params)
        bound = bounds.risk_by_gaussian_complexity(problem, solution, KEY, radii=5.0, choices=2)
        slope = drawn.terms["estimate"] / 2 + np.sqrt(2 * largest * np.log(2 / 0.005) / 64) / 30
        ramp = ramp_loss(case, 5 * weights / mixed_norm(weights, order))
        right = ramp + 2 * np.sqrt(2 * np.pi) * 5 * slope + confidence(0.045 / 2)
        assert bound.value == pytest.approx(right)


def test_a_linear_kernel_in_small_blocks_equals_the_linear_model(monkeypatch):
    case, solution = fitted(norm_order=1.5)
    linear = bounds.risk_by_gaussian_complexity(case.problem(), solution, KEY, radii=5.0)
    monkeypatch.setattr(_sample, "_BATCH_ENTRIES", 1)
    monkeypatch.setattr(_sample, "_MIN_COLUMNS", 3)
    monkeypatch.setattr(_gram, "_BLOCK_ENTRIES", 30 * 8)
    problem = case.but(kernel=Linear()).problem(gram_budget=0)
    solution = as_solution(np.linalg.lstsq(case.x.T, solution.params)[0], case)
    kernel = bounds.risk_by_gaussian_complexity(problem, solution, KEY, radii=5.0)
    for term in ("ramp_loss", "estimate", "confidence"):
        assert kernel.terms[term] == pytest.approx(linear.terms[term], rel=1e-9)
    assert kernel.terms["estimate"] < kernel.terms["gaussian_complexity"]


def test_the_eigenvalue_bound_survives_float32():
    largest = jax.jit(_spectrum.largest_eigenvalue)
    for seed in range(20):
        row = np.random.default_rng(seed).normal(size=40).astype(np.float32)
        x = np.tile(row, (30, 1))  # Of rank 1, where the bound is attained.
        problem = jaxmc.make_problem(x, np.arange(30) % 4, loss=jaxmc.MaxHinge(), C=1.0)
        exact = np.linalg.norm(x.astype(float), 2) ** 2
        assert exact <= float(largest(problem.features)) <= exact * 1.0001


def test_the_union_bounds():
    case, solution = fitted(norm_order=1.5)
    problem, norm = case.problem(), mixed_norm(solution.params, 1.5)

    def right(radius, delta):
        # Theorem 7 for ½‖W‖², which is the best choice for 4 classes: μ = 1 and Λ′ = Λ²/2.
        middle = 4 / 30 * np.sqrt(np.pi * radius**2 / 2 * 4 * np.sum(case.x**2))
        return ramp_loss(case, solution.params * radius / norm) + middle + confidence(delta)

    def value(**options):
        return bounds.risk_by_strong_convexity(problem, solution, delta=0.1, **options).value

    assert value(radii=norm / 2) == pytest.approx(right(norm / 2, 0.1))
    assert value(radii=[4, 0.5, 2], choices=5) == pytest.approx(
        min(right(radius, 0.1 / 15) for radius in [4, 0.5, 2])
    )
    assert value() == pytest.approx(min(right(2.0**k, 0.1 / 32) for k in range(-16, 16)))
    for k, base in [(0, 9 * norm), (0, 1.01 * norm), (1, 0.99 * norm), (3, norm / 5)]:
        assert value(base_radius=base) == pytest.approx(right(base * 2**k, 0.1 / (k + 1) / (k + 2)))


def test_a_bound_says_something_only_on_enough_data():
    case, solution = fitted()
    for bound in bounds.applicable_risk(case.problem(), solution, KEY).values():
        assert (bound.kind, bound.error_bound, bound.vacuous) == ("risk", bound.value, True)
        assert bound.measured is bound.measured_interval is None
        assert all(np.ndim(term) == 0 for term in bound.terms.values())

    # The inputs are ±1, and one label in ten is flipped, so the model's risk is 0.1.
    rng = np.random.default_rng(0)
    side = rng.integers(2, size=20_000)
    x, y = 2.0 * side[:, None] - 1, side ^ (rng.random(len(side)) < 0.1)
    problem = jaxmc.make_problem(x, y, loss=jaxmc.MaxHinge(), C=1.0)
    model = jaxmc.Solution(np.array([[-1e-3, 1e-3]]), np.zeros((len(y), 2)), 0, 0, 0, 0, 0)
    values = [bounds.risk_by_block_norm(problem, model, form=form).value for form in FORMS]
    assert 0.1 < values[0] < 0.2 < values[1] < values[2] < 0.5


def test_useless_parameters_give_a_vacuous_bound():
    case, _ = fitted()
    for fill in (0.0, np.nan, np.inf, 1e300):
        solution = as_solution(np.full((4, 4), fill), case)
        bound = bounds.risk_by_gaussian_complexity(case.problem(), solution, KEY, base_radius=1.0)
        assert bound.vacuous


def test_errata():
    def lemma_b3(order):
        return (2 * order) ** (0.5 + 1 / order)

    assert moment(0.25) > 10 * lemma_b3(0.25)
    for order in (2, 3.5, 14):
        assert _complexity._norm_moment(1, order) == pytest.approx(moment(order))
        assert moment(order) < lemma_b3(order)
    # For two classes t = 2 ln c is below 2, and is raised to it.
    assert _complexity.as_proved(2, np.inf) == pytest.approx(2**0.5 * 2**0.5 * moment(2))
    # Theorem 7 uses the true modulus 1/(t - 1), where the proof of Corollary 8 has 1/t.
    assert _complexity.as_proved(10**4, 3.0) == pytest.approx(3**0.5 * 10 ** (4 / 3) * moment(3))
    assert _complexity.strongly_convex(10**4, 3.0) == pytest.approx(
        2**0.5 * 10 ** (4 / 3) * moment(3)
    )


def test_bounds_can_be_traced_and_mapped():
    case, solution = fitted(norm_order=1.25)

    def values(weights, order, delta):
        problem = case.but(weights=weights, norm_order=order).problem()
        found = bounds.applicable_risk(problem, solution, KEY, delta=delta)
        doubled = bounds.risk_by_block_norm(problem, solution, delta=delta, base_radius=1.0)
        return {name: per_radius(bound) + bound.value for name, bound in found.items()} | {
            "doubled": doubled.value
        }

    weights = np.ones((4, 30))
    weights[2, 0] = 2
    orders, deltas = np.array([1.25, 1, 1.5, 1.5]), np.array([0.05, 0.2, 0.05, 1.5])
    mapped = jax.device_get(jax.jit(jax.vmap(values))(weights, orders, deltas))
    for lane in (0, 1):
        for name, value in values(weights[lane], orders[lane], deltas[lane]).items():
            assert mapped[name][lane] == pytest.approx(value)
    assert not any(np.any(lanes[2:] < np.inf) for lanes in mapped.values())


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"delta": 1.0}, "delta must be above 0 and below 1"),
        ({"draws": 0}, "draws must be an integer from 1"),
        ({"key": 0}, "key must be one PRNG key"),
        ({"radii": [1.0, -1.0]}, "radii must be positive"),
        ({"radii": []}, "radii must be a number or a list"),
        ({"radii": 1.0, "base_radius": 1.0}, "not both"),
        ({"base_radius": 0.0}, "base_radius must be positive"),
        ({"choices": 0.5}, "choices must be a positive integer"),
    ],
)
def test_bad_arguments_are_named(options, reason):
    case, solution = fitted()
    with pytest.raises(ValueError, match=reason):
        bounds.risk_by_gaussian_complexity(case.problem(), solution, **{"key": KEY} | options)


def test_weights_and_unknown_forms_are_refused():
    case, solution = fitted()
    with pytest.raises(ValueError, match="form must be one of 'direct'"):
        bounds.risk_by_block_norm(case.problem(), solution, form="paper")
    weighted = case.without(3).problem()
    assert bounds.applicable_risk(weighted, solution, KEY) == {}
    with pytest.raises(ValueError, match="all weights to be 1"):
        bounds.risk_by_strong_convexity(weighted, solution)
