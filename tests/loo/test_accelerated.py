"""The paths of an accelerator, forced on whatever device is here: their results at a small size,
and their choices at full size, from shapes alone."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import scipy.sparse
from jaxprs import equations
from reference import RBF, assert_true, brute_force, make_case, make_sparse_case

import jaxmc
from jaxmc._numerics import devices
from jaxmc.features import _compressed
from jaxmc.features._dense import Dense
from jaxmc.features._sparse import Sparse
from jaxmc.hessians import _dense
from jaxmc.loo import _lanes, _settling
from jaxmc.loo._questions import Questions
from jaxmc.loo._stages._base import Options, Run
from jaxmc.loo._stages.hinge import _batched_refit
from jaxmc.loo._stages.max_ent import _newton_screen
from jaxmc.problems import _promotion

# What JAX takes of an 80 GB card by default.
CARD = int(0.75 * 80e9)
BANKING, LARGE = (10_003, 384, 77), (50_000, 768, 100)


@pytest.fixture(autouse=True)
def pretend(monkeypatch):
    def with_memory(memory):
        monkeypatch.setattr(devices, "describe", lambda _=None: devices.Device(True, memory))

    with_memory(CARD)
    return with_memory


@pytest.fixture
def batched_alone(skip_stages):
    skip_stages("dual_screen", "pivoting", "class_refit", "refit")


def with_duplicates(loss, C, **fields):
    case = make_case(loss, C, **fields)
    return case.but(x=case.x[np.r_[:25, :5]])


def assert_batched(case, **options):
    loo = jaxmc.leave_one_out(case.problem(), **options)
    assert_true(case, loo, brute_force(case))
    assert np.sum(loo.stage == "batched_refit") > 10
    return loo


@pytest.mark.usefixtures("batched_alone")
@pytest.mark.parametrize("loss", ["sum_hinge", "max_hinge"])
@pytest.mark.parametrize("C", [0.05, 1.0, 10.0])
@pytest.mark.exhaustive_for(loss="sum_hinge")
def test_batched_refits_certify_scores(loss, C):
    assert np.mean(assert_batched(with_duplicates(loss, C)).score_error <= 1e-2) >= 0.9


@pytest.mark.usefixtures("batched_alone")
def test_batched_refits_find_the_entries_of_sparse_rows_that_move(monkeypatch):
    monkeypatch.setattr(_promotion, "_DENSE_ADVANTAGE", 0)
    monkeypatch.setattr(_batched_refit, "block_sizes", lambda *_: [20, 20])
    assert np.mean(assert_batched(make_sparse_case("max_hinge")).score_error <= 1e-2) >= 0.9


@pytest.mark.usefixtures("batched_alone", "x64_off")
@pytest.mark.filterwarnings("ignore:.*not certified")
def test_batched_refits_of_a_kernel_in_float32():
    case = with_duplicates("sum_hinge", 1.0, kernel=RBF)
    loo = jaxmc.leave_one_out(case.problem(np.float32), score_tol=0.05)
    assert_true(case, loo, brute_force(case))
    assert np.sum(loo.stage == "batched_refit") > 10
    assert np.mean(loo.score_error <= 0.05) >= 0.9


@pytest.mark.usefixtures("batched_alone")
def test_bounds_hold_after_a_rough_fit_and_one_round():
    assert_batched(with_duplicates("max_hinge", 1.0), max_steps=1)


def test_hinge_estimates_stay_on_the_device(monkeypatch):
    monkeypatch.setattr("jaxmc.loo._stages.hinge._class_refit.Origin", None)
    case = with_duplicates("max_hinge", 1.0)
    loo, truth = jaxmc.leave_one_out(case.problem(), need="estimates"), brute_force(case)
    assert_true(case, loo, truth)
    assert np.sum(loo.stage == "class_estimate") > 10
    assert np.median(np.ptp(loo.scores - truth[2], axis=1)) < 0.02


def test_a_large_hessian_of_sparse_rows_is_inverted(monkeypatch):
    """Here none counts as small. Only dense rows have these stages."""
    monkeypatch.setattr(_dense, "can_store", lambda _: False)
    case = make_sparse_case("max_ent", 3.0)
    loo = jaxmc.leave_one_out(case.problem())
    assert_true(case, loo, brute_force(case))
    assert np.all(loo.score_error <= 1e-2)
    assert {"quasi_newton"} <= set(loo.stage) <= {"zero_dual", "newton_screen", "quasi_newton"}


def test_maxent_on_rows_that_stay_sparse(monkeypatch, skip_stages):
    """With an accelerator's products. No other test has this shape, so none shares a trace."""

    def gathered(term, transposed):
        return functools.partial(_compressed._in_chunks, term, transposed, None)

    monkeypatch.setattr(_compressed, "_one_by_one", gathered)
    monkeypatch.setattr(_promotion, "_DENSE_ADVANTAGE", 0)
    skip_stages("refit")
    case = make_sparse_case("max_ent", 3.0)
    case = case.but(x=np.pad(case.x, ((0, 0), (0, 5))))
    loo = jaxmc.leave_one_out(case.problem())
    assert_true(case, loo, brute_force(case))
    assert np.sum(loo.stage == "block_refit") > 10
    assert np.all(loo.score_error <= 1e-2)


@pytest.mark.parametrize(
    ("density", "device", "storage"),
    [
        (0.02, (True, CARD), Dense),
        (0.002, (True, CARD), Sparse),
        (0.02, (True, 2**24), Sparse),
        (0.02, (False,), Sparse),
    ],
)
def test_sparse_rows_become_dense_where_that_fits_and_pays(monkeypatch, density, device, storage):
    monkeypatch.setattr(devices, "describe", lambda _=None: devices.Device(*device))
    x = scipy.sparse.random_array((40, 4000), density=density, rng=0)
    problem = jaxmc.make_problem(x, np.arange(40) % 4, loss=jaxmc.losses.MaxEnt(), C=1.0)
    features = _promotion.densified(problem).features
    assert isinstance(features, storage)
    assert storage is Sparse or np.array_equal(features.x, x.toarray())


def test_lanes_allow_for_what_sparse_products_gather():
    x = scipy.sparse.random_array((4000, 20_000), density=0.002, rng=0)
    problem = jaxmc.make_problem(x, np.arange(4000) % 128, loss=jaxmc.losses.MaxEnt(), C=1.0)
    assert _lanes.count_lanes(problem, 1) == 8  # Of 2**24 numbers, in a thirty-second of the card.


@pytest.mark.parametrize("transposed", [False, True])
def test_a_few_long_sparse_rows_are_gathered_in_short_chunks(transposed):
    x = scipy.sparse.random_array((9, 2000), density=0.3, format="csr", rng=0)
    rows = np.array([7, 2])
    matrix = jax.device_get(_compressed.Compressed.of(x)).take(rows)
    assert _compressed.chunk_entries(matrix, 3) < x[rows].nnz
    exact = x[rows].T if transposed else x[rows]
    right = np.random.default_rng(0).normal(size=(exact.shape[1], 3))
    gathered = functools.partial(_compressed._in_chunks, _compressed.product, transposed, None)
    product = jax.jit(gathered)(matrix, right, np.zeros(exact.shape[0], bool))
    np.testing.assert_allclose(product, exact @ right, atol=1e-12)


@functools.cache
def outline(loss, shape):
    """A problem and its certificate, as shapes."""
    rows, width, classes = shape
    loss = make_case(loss).loss

    def make(x, y):
        problem = jaxmc.make_problem(x, y, loss=loss, C=1.0, num_classes=classes)
        zeros = (jax.numpy.zeros(s) for s in (problem.params_shape, problem.dual_shape))
        return problem, problem.certify(*zeros)

    given = jax.ShapeDtypeStruct((rows, width), float), jax.ShapeDtypeStruct((rows,), np.int32)
    return jax.eval_shape(make, *given)


def assert_stays_and_fits(function, *arguments):
    """It never calls the host, and its largest array has 32-bit indices and leaves room."""
    found = list(equations(function.plain().trace(*arguments).jaxpr))
    assert not [e for e in found if "callback" in e.primitive.name]
    arrays = [v.aval for e in found for v in e.outvars]
    assert max(a.size for a in arrays) < 2**31
    assert max(a.size * a.dtype.itemsize for a in arrays) <= CARD / 8


@pytest.mark.parametrize(
    ("shape", "memory", "asked", "stage"),
    [
        (BANKING, CARD, 10_003, "quasi_newton"),
        ((10_000, 300, 100), CARD, 10_000, "quasi_newton"),
        (BANKING, CARD, 100, "block_refit"),
        (BANKING, CARD // 2, 10_003, "block_refit"),
        (LARGE, CARD, 50_000, "block_refit"),
    ],
)
def test_the_whole_hessian_is_used_where_it_fits_and_pays(pretend, shape, memory, asked, stage):
    pretend(memory)
    problem, full = outline("max_ent", shape)
    # Whether the regulariser is Euclidean depends on its values.
    problem = dataclasses.replace(problem, regularizer=make_case("max_ent").problem().regularizer)
    options = Options(None, np.array(1e-2), np.array(100), True)
    run = Run(problem, full, options, Questions.leaving_out(np.arange(asked)), None)
    rivals = [s for s in _settling.STAGES if s.name in ("quasi_newton", "block_refit")]
    assert [s.name for s in rivals if s.applies(run)] == [stage]


def test_a_hessian_of_30_000_parameters_is_built_in_large_steps():
    problem, full = outline("max_ent", BANKING)
    assert _dense.cached_rows(problem) > 128
    assert_stays_and_fits(_newton_screen.make_metric, problem, full)


@pytest.mark.parametrize(("shape", "free", "lanes"), [(BANKING, 200, 128), (LARGE, 600, 16)])
def test_a_full_size_hinge_runs_in_many_lanes(pretend, shape, free, lanes):
    problem, full = outline("max_hinge", shape)
    assert _batched_refit.fitting_lanes(problem, shape[0]) == lanes
    first, second = _batched_refit.block_sizes(problem, free)
    assert 2 * free < first < second
    chunk, one = Questions.leaving_out(np.arange(lanes)), np.float64(1)
    arguments = problem, full, one, second, one, np.int32(9), chunk, lanes
    assert_stays_and_fits(_batched_refit.refit_chunk, *arguments)
    pretend(2**27)
    assert _batched_refit.fitting_lanes(problem, shape[0]) == 1
    assert not _batched_refit.block_sizes(problem, free)
