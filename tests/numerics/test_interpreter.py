"""The interpreter against XLA, and the fits that it makes against exact arithmetic and cvxpy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from reference import ACCURACY, MAIN, RBF, exact, make_case, make_sparse_case

import jaxmc
from jaxmc._numerics import compile as compiling
from jaxmc._numerics import primitives
from jaxmc._numerics.interpreter import Exhausted, Interpreter

RNG = np.random.default_rng(0)
TALL, CUBE = RNG.normal(size=(20, 3)), RNG.normal(size=(3, 4, 4))
ODD = np.array([np.nan, -np.inf, -2.5, -0.5, 0, 0.5, 1.5, 3, np.inf])
WHOLE = np.array([-7, -3, -1, 0, 1, 2, 7, 31, 40], np.int32)
PLACES = np.array([[2, 0], [-1, 25], [-30, 2]])


def arithmetic(odd, whole):
    a, b, i, j = odd[:, None], odd, whole[:, None], whole
    pairs = lax.add, lax.sub, lax.mul, lax.div, lax.max, lax.min
    pairs += lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge
    singles = lax.abs, lax.neg, lax.sign, lax.sqrt, lax.rsqrt, lax.exp, lax.expm1, lax.log
    singles += lax.log1p, lax.square, lax.is_finite, jnp.round, jnp.log2, jax.nn.softplus
    whole_pairs = lax.rem, lax.bitwise_and, lax.bitwise_or, lax.shift_left
    whole_pairs += (lax.shift_right_arithmetic,)
    return (
        [f(a, b[None]) for f in pairs],
        [f(x, y) for f in (*pairs, *whole_pairs) for x, y in [(i, j[None]), (j[0], j[3])]],
        [f(x) for f in singles for x in (odd, odd[6], odd[6:7])],
        [abs(a) ** b, a**3, a**-2, ~whole, ~(odd > 0), jnp.where(a > b, a, 1), whole * odd],
        [jnp.where(odd[7] > 0, odd, 0), odd.astype(bool), odd.astype(np.float32)],
        lax.bitcast_convert_type(odd, np.dtype(f"int{8 * odd.dtype.itemsize}")),
        lax.optimization_barrier((lax.stop_gradient(odd), whole)),
    )


def shapes(tall, cube, odd, whole):
    def window(starts):
        return lax.dynamic_slice(tall, starts, (4, 2), allow_negative_indices=False)

    return (
        [f(x, axis) for f in (jnp.sum, jnp.max, jnp.min) for x in (tall, cube) for axis in (0, 1)],
        [odd.max(), lax.reduce_sum(whole, (0,)), (tall > 0).any(1), (tall > -1).all(1)],
        [tall.reshape(6, 10), cube.transpose(2, 0, 1), jnp.broadcast_to(tall[:, :1], (2, 20, 5))],
        [lax.slice(cube, (0, 1, 0), (3, 3, 4), (2, 1, 3)), cube[:1].squeeze(0), tall[:0].sum(0)],
        [lax.concatenate([tall, -tall], 1), lax.pad(tall, odd[2], [(1, 2, 0), (0, 1, 0)])],
        [window((whole[at], whole[at])) for at in range(len(whole))],
        [lax.broadcasted_iota(np.int32, (20, 3), 1), jnp.argsort(tall > 0, 0), jnp.sort(-odd)],
        lax.sort((tall.T > 0, tall.T, -tall.T), num_keys=2),
    )


def products(tall, cube):
    squares = jnp.einsum("bij,bkj->bik", cube, cube) + jnp.eye(4, dtype=cube.dtype)
    solve = functools.partial(lax.linalg.triangular_solve, squares, cube)
    return (
        [tall.T @ tall, tall @ tall[0], tall[0] @ tall[1], jnp.einsum("ib,bjk->kij", tall, cube)],
        [jnp.einsum("ibj,jbk->bik", cube.swapaxes(0, 1), cube.swapaxes(0, 1))],
        [lax.linalg.cholesky(each, symmetrize_input=False) for each in (squares, -squares[0])],
        [solve(left_side=True, lower=True), solve(transpose_a=True), solve(unit_diagonal=True)],
    )


def indexing(tall, cube, places):
    rows, columns = places[:, 0], places[:, 1]
    keys = [places, (rows, columns), (slice(None), places), (places, slice(1, 3))]
    return (
        [tall.at[key].get(mode=mode) for key in keys for mode in ("fill", "clip", None)],
        [tall.at[key].add(1.5, mode=mode) for key in keys for mode in ("drop", "clip")],
        [tall.at[rows].set(tall[:3]), tall.at[2, 1].set(7), tall.at[-1].add(tall[0])],
        [cube[:, places], cube[rows, :, columns], jnp.take_along_axis(tall[:3], places, 1)],
        jax.vmap(lambda row, at: row.at[at].add(row[:2]))(tall[:3], places),
        jax.vmap(lambda at: lax.dynamic_slice(tall, (at, at), (4, 2)))(rows),
    )


def loops(tall, cube):
    def turn(state):
        count, total = state
        inner = lax.while_loop(lambda k: k < count * abs(tall).max(), lambda k: k + 1, 0)
        return count + 1, jax.jit(jnp.add)(total, jnp.exp(tall) * inner)

    def fold(total, row):
        return total * cube[0, 0, 0] + row, total.sum()

    return (
        [lax.while_loop(lambda state, n=n: state[0] < n, turn, (0, tall)) for n in (0, 3)],
        [lax.scan(fold, tall[0], tall, reverse=reverse) for reverse in (False, True)],
    )


PROGRAMS = {
    arithmetic: (ODD, WHOLE),
    shapes: (TALL, CUBE, ODD, WHOLE),
    products: (TALL, CUBE),
    indexing: (TALL, CUBE, PLACES),
    loops: (TALL, CUBE),
}


def interpreted(function, *arguments, allowed=np.inf):
    return Interpreter(jax.make_jaxpr(function)(*arguments)).run(arguments, allowed)[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", PROGRAMS)
def test_the_results_are_those_of_xla(function, dtype):
    arguments = [a.astype(dtype) if a.dtype == float else a for a in PROGRAMS[function]]
    kept = [a.copy() for a in arguments]
    expected = jax.tree.leaves(jax.jit(function)(*arguments))
    close = {"rtol": 100 * np.finfo(dtype).eps, "atol": 100 * np.finfo(dtype).eps, "strict": True}
    for found, right in zip(interpreted(function, *arguments), expected, strict=True):
        np.testing.assert_allclose(found, np.asarray(right), **close)
    jax.tree.map(np.testing.assert_array_equal, arguments, kept)


def test_every_rule_is_compared():
    jaxprs = (jax.make_jaxpr(function)(*given).jaxpr for function, given in PROGRAMS.items())
    met = {each.primitive.name for jaxpr in jaxprs for each in compiling._equations(jaxpr)}
    # Only a later JAX has that primitive.
    assert set(primitives.RULES) - {"log2"} <= met


@pytest.mark.parametrize(
    "function",
    [
        jnp.tanh,
        lambda x: x.astype(int),
        lambda x: x.astype(jnp.bfloat16),
        lambda x: x.at[0].apply(jnp.exp),
        lambda x: lax.pad(x, 0.0, [(0, 0, 1)]),
        lambda x: lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO),
        lambda x: lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST),
        lambda x: jax.debug.print("{}", x),
        jax.vmap(lambda x: lax.while_loop(lambda y: y < 1, jnp.exp, x)),
    ],
)
def test_what_no_rule_covers_is_declined(function):
    with pytest.raises(NotImplementedError):
        Interpreter(jax.make_jaxpr(function)(ODD))


def test_an_endless_loop_is_stopped():
    with pytest.raises(Exhausted):
        interpreted(lambda x: lax.while_loop(lambda y: y, lambda y: y, x), np.True_, allowed=100)


VARIANTS = [(loss, {}) for loss in MAIN] + [
    ("max_ent", {"norm_order": 1.5}),
    ("max_ent", {"l1_ratio": 0.5}),
    ("max_hinge", {"kernel": RBF}),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("loss", "fields"), VARIANTS)
def test_a_first_fit_compiles_nothing_and_its_gap_is_true(
    fresh_process, compilations, loss, fields, dtype
):
    for C, steps in [(1.0, 1), (1.0, None), (30.0, None)]:
        case = make_case(loss, C, **fields)
        problem = case.problem(dtype)
        compilations.clear()
        solution = jaxmc.solve(problem, max_steps=steps)
        assert not compilations
        at_floor = dtype == np.float32 and solution.status == jaxmc.Status.ROUNDING_FLOOR
        assert solution.converged or steps or (at_floor and C > 1)
        value, best = case.primal(case.explicit(solution.params)), case.primal(exact(case))
        assert value - best <= solution.gap + ACCURACY * best
        assert solution.dual_value <= best + 4 * np.finfo(dtype).eps * value


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("loss", MAIN)
def test_the_allowance_covers_numpys_rounding(fresh_process, compilations, loss, dtype):
    """At the rounding floor, with many equal rows, whose errors do not average out."""
    case = make_case(loss, C=2.0, shape=(512, 5, 3), plain=True)
    x = np.tile(case.x[:8] + 3, (64, 1)).astype(np.float32).astype(float)
    case = case.but(x=x, y=np.tile(case.y[:8], 64))
    solution = jaxmc.solve(case.problem(dtype), tol=0.0, max_steps=60)
    assert not compilations
    params, dual = (np.asarray(a, np.longdouble) for a in (solution.params, solution.dual))
    if loss != "sum_hinge":
        dual /= np.maximum(dual.sum(1, keepdims=True), 1)
    assert case.gap(params, dual) <= solution.gap < 1e-3 * solution.primal_value


def test_fits_are_compiled_once_they_add_up(fresh_process, compilations, monkeypatch):
    problem = make_case("max_ent").problem(intercept="free")
    compilations.clear()
    first = jaxmc.solve(problem)
    [program] = (each for each in compiling._programs.values() if each.interpreted)
    monkeypatch.setattr(compiling, "_INTERPRETER_BUDGET", 2 * program.interpreted)
    interpreter = program.interpreter
    jax.tree.map(np.testing.assert_array_equal, first, jaxmc.solve(problem))
    assert program.interpreter is interpreter
    assert not compilations
    later = jaxmc.solve(problem)
    assert len(compilations) == 1
    assert jax.tree.map(jax.typeof, first) == jax.tree.map(jax.typeof, later)
    np.testing.assert_allclose(first.params, later.params, atol=1e-9)


def test_a_long_fit_starts_again_compiled(fresh_process, monkeypatch):
    monkeypatch.setattr(compiling, "_INTERPRETER_BUDGET", 2000)
    problem = make_case("max_hinge").problem()
    first = jaxmc.solve(problem)
    monkeypatch.setattr(compiling, "MODE", "quick")
    assert first.converged
    jax.tree.map(np.testing.assert_array_equal, first, jaxmc.solve(problem))


def test_a_fit_without_rules_is_compiled(fresh_process, compilations):
    case = make_sparse_case("max_hinge")
    solution = jaxmc.solve(case.problem())
    assert compilations
    assert solution.converged
    assert case.primal(solution.params) == pytest.approx(case.primal(exact(case)), rel=1e-6)
