"""The errors that certificates allow for, measured on the default device against long doubles."""

import decimal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jaxprs import unmeasured
from reference import FURTHER, LOSSES, make_case

import jaxmc
from jaxmc._numerics import elementary, rounding
from jaxmc._numerics.interpreter import Interpreter
from jaxmc.loo import _result

POINTS = 100_000
WIDE = np.longdouble
each_precision = pytest.mark.parametrize("dtype", [np.float32, np.float64])


class Arguments:
    """Samples of each function's domain, dense where an implementation changes its formula."""

    def __init__(self, dtype):
        self.rng, self.info = np.random.default_rng(0), np.finfo(dtype)
        # The reciprocals of these are normal numbers too.
        self.least, self.most = 4 * float(self.info.tiny), 0.25 / float(self.info.tiny)

    def even(self, low, high):
        return self.rng.uniform(low, high, POINTS)

    def spread(self, low, high):
        return np.exp(self.even(np.log(low), np.log(high)))

    def near(self, *points):
        offsets = self.rng.choice([-1, 1], POINTS) * self.spread(float(self.info.eps) / 4, 0.1)
        return self.rng.choice(points, POINTS) * (1 + offsets)

    def small(self):
        return self.rng.choice([-1, 1], POINTS) * self.spread(self.least, 1)

    def positive(self):
        branches = self.near(0.5, 0.5**0.5, 1, 2**0.5, 2)
        return [np.r_[self.spread(self.least, self.most), self.even(0.5, 2), branches]]

    def exponents(self):
        limit, branches = np.log(self.most), self.near(-0.5, 0.5, *np.log(2) * np.r_[-6:7] / 2)
        return [np.r_[self.even(-limit, limit), self.even(-2, 2), self.small(), branches]]

    def above_minus_one(self):
        branches = self.near(1 - 2**0.5, 2**0.5 - 1, -1 / 3, -0.5)
        ends = self.spread(float(self.info.eps), 1) - 1, self.spread(1, self.most)
        return [np.r_[self.even(-0.999, 1), self.small(), branches, *ends]]

    def pairs(self):
        wide, close = (self.least, self.most), (0.25, 4)
        return [np.r_[self.spread(*wide), self.spread(*close)] for _ in range(2)]

    def powers(self):
        """Ratios to any order, and roots of their sums."""
        near_one = 1 - self.spread(float(self.info.eps), 1)
        bases = self.spread(self.least, 1), near_one, self.spread(1, 1e9)
        orders = self.even(0, 2), self.spread(1, 1 / float(self.info.eps)), self.even(0, 1)
        return [np.concatenate(bases), np.concatenate(orders)]


FUNCTIONS = {
    "divide": (jnp.divide, np.divide, Arguments.pairs),
    "sqrt": (jnp.sqrt, np.sqrt, Arguments.positive),
    "rsqrt": (jax.lax.rsqrt, lambda x: 1 / np.sqrt(x), Arguments.positive),
    "hypot": (jnp.hypot, np.hypot, Arguments.pairs),
    "power": (jnp.power, np.power, Arguments.powers),
    "exp": (jnp.exp, np.exp, Arguments.exponents),
    "expm1": (jnp.expm1, np.expm1, Arguments.exponents),
    "log": (jnp.log, np.log, Arguments.positive),
    "log2": (jnp.log2, np.log2, Arguments.positive),
    "log1p": (elementary.accurate_log1p, np.log1p, Arguments.above_minus_one),
    "softplus": (jax.nn.softplus, lambda x: np.logaddexp(0, x), Arguments.exponents),
}


@pytest.fixture(scope="module")
def long_doubles():
    if np.finfo(WIDE).nmant < 63:
        pytest.skip("this platform's long double is too short to be a reference")


def roundings(computed, exact):
    """The largest relative error in units of u. What underflows or overflows is left out."""
    computed = np.asarray(computed)
    info = np.finfo(computed.dtype)
    normal = (abs(exact) >= 2 * info.tiny) & (abs(exact) < info.max / 2)
    assert normal.mean() > 0.4
    return float(abs(computed[normal] / exact[normal] - 1).max() / (info.eps / 2))


@pytest.mark.rounding
@each_precision
@pytest.mark.parametrize("name", elementary.ROUNDINGS)
def test_a_function_is_within_its_stated_error(name, dtype, long_doubles):
    function, reference, sample = FUNCTIONS[name]
    arguments = [values.astype(dtype) for values in sample(Arguments(dtype))]
    rows = [values.reshape(1000, -1) for values in arguments]
    rows[-1] = rows[-1][:, :1]

    @jax.jit
    def compiled(arguments, rows, twins):
        """The compiler has other code for single numbers, a repeated operand and a reduction."""
        singly = jax.lax.map(lambda numbers: function(*numbers), [a[::8] for a in arguments])
        reduced = function(*twins).max(1)
        return function(*arguments), singly, function(*rows), reduced

    results = compiled(arguments, rows, [np.stack([a, a], 1) for a in arguments])
    with np.errstate(over="ignore"):
        exact, by_row = (reference(*(a.astype(WIDE) for a in each)) for each in (arguments, rows))
    errors = list(map(roundings, results, (exact, exact[::8], by_row, exact)))
    print(f"\n{name} in {dtype.__name__}: {np.max(errors):.2f}")
    # The reference is itself off by a few thousandths of a rounding.
    assert np.max(errors) <= elementary.ROUNDINGS[name] + 0.01


@each_precision
@pytest.mark.parametrize("name", elementary.ROUNDINGS)
def test_so_is_the_interpreters(name, dtype, long_doubles):
    function, reference, sample = FUNCTIONS[name]
    arguments = [values.astype(dtype) for values in sample(Arguments(dtype))]
    [found], _ = Interpreter(jax.make_jaxpr(function)(*arguments)).run(arguments, np.inf)
    with np.errstate(over="ignore"):
        exact = reference(*(a.astype(WIDE) for a in arguments))
    assert roundings(found, exact) <= elementary.ROUNDINGS[name] + 0.01


def test_the_reference_has_digits_to_spare(long_doubles):
    with decimal.localcontext(prec=40):
        for x in (-0.4142, 1e-9, 0.7, 700.0):
            exact = decimal.Decimal(x).exp(), (1 + decimal.Decimal(x)).ln()
            for wide, value in zip((np.exp(WIDE(x)), np.log1p(WIDE(x))), exact, strict=True):
                numerator, denominator = wide.as_integer_ratio()
                assert abs(numerator / value / denominator - 1) < 2**-53 / 100


@pytest.mark.rounding
@each_precision
def test_what_is_counted_rather_than_stated(dtype, long_doubles):
    arguments, unit = Arguments(dtype), WIDE(np.finfo(dtype).eps) / 2
    x = arguments.even(0.5, 2).astype(dtype)
    scales = np.ldexp(dtype(1), arguments.rng.integers(-100, 100, POINTS))
    counts = np.floor(arguments.spread(1, 2**24))
    halves = arguments.even(1.5, 30).astype(dtype)

    @jax.jit
    def compiled(x, scales, counts, halves):
        gammas = rounding.gamma(counts, dtype)
        return x / scales, x / scales[0], x**3, x**100, gammas, jax.lax.lgamma(halves)

    each, all_by_one, cubes, high, gammas, logs = compiled(x, scales, counts, halves)
    assert np.array_equal(each, x / scales)
    assert np.array_equal(all_by_one, x / scales[0])
    assert roundings(cubes, x.astype(WIDE) ** 3) <= 2
    assert roundings(high, x.astype(WIDE) ** 100) <= 99
    assert np.all(np.asarray(gammas) >= np.expm1(counts * np.log1p(unit)))
    # SciPy's is a double, which is good to a few of these units.
    exact = scipy.special.gammaln(halves.astype(float))
    error = (abs(np.asarray(logs) - exact) / np.maximum(abs(exact), 1)).max() / unit
    print(f"\nlgamma in {dtype.__name__}: {error:.2f}")
    assert error <= 64


@pytest.mark.rounding
@each_precision
def test_norms_are_within_their_count_of_roundings(dtype, long_doubles):
    rng = np.random.default_rng(0)
    values = (rng.random((2000, 50)) ** rng.choice([0.01, 1, 30], (2000, 1))).astype(dtype)
    for order in dtype([1, 1.01, 1.5, 3, 101]):
        exact = (values.astype(WIDE) ** order).sum(1) ** (1 / WIDE(order))
        norms = jax.jit(rounding.lp_norm)(values, order)
        assert roundings(norms, exact) <= rounding.row_roundings(50)


def test_log1p_keeps_its_ends_and_derivatives():
    x = np.array([-0.9, -0.414, -1 / 3, -1e-30, 0, 2])
    slope = jax.grad(elementary.accurate_log1p)
    first, second = jax.jit(jax.vmap(lambda x: (slope(x), jax.grad(slope)(x))))(x)
    np.testing.assert_allclose([first, second], [1 / (1 + x), -1 / (1 + x) ** 2], rtol=1e-14)
    ends = elementary.accurate_log1p(np.array([-2, -1, 0, np.inf]))
    np.testing.assert_array_equal(ends, [np.nan, -np.inf, 0, np.inf])


def test_an_unmeasured_function_is_noticed():
    def program(x):
        return jax.lax.cond(x > 0, jnp.log1p, jax.jit(jnp.tanh), elementary.accurate_log1p(x))

    assert unmeasured(jax.make_jaxpr(program)(1.0)) == {"log1p", "tanh"}
    assert not unmeasured(jax.make_jaxpr(elementary.accurate_log1p)(1.0))


@pytest.mark.parametrize("loss", [*LOSSES, *FURTHER, "composite"])
def test_the_bounds_of_a_loss_use_measured_functions(loss):
    problem = make_case(loss, norm_order=2.0 if loss == "lee_lin_wahba" else 1.5).problem()

    def bounds(params, dual):
        gap = None if loss == "composite" else jaxmc.duality_gap(problem, params, dual)
        held_out = _result._read_scores(problem, dual, dual[:, 0])
        return problem.certify(params, dual), gap, held_out

    assert not unmeasured(jax.make_jaxpr(bounds)(np.zeros((4, 4)), np.zeros((30, 4))))


def test_the_theorems_use_measured_functions():
    problem = make_case("max_ent", plain=True).problem()
    solution = jax.eval_shape(jaxmc.solve, problem)
    assert not unmeasured(jax.make_jaxpr(jaxmc.bounds.applicable)(problem, solution))
    risks = jax.make_jaxpr(jaxmc.bounds.applicable_risk)(problem, solution, jax.random.key(0))
    # The first has its own test above, and the second only draws the Gaussians.
    assert unmeasured(risks) <= {"lgamma", "erf_inv"}
