"""What a GPU or TPU would be given. It is traced and lowered here, and never compiled.

test_solvers.py and test_coordinate_ascent.py lower the remaining solvers.
"""

import sys

import jax
import numpy as np
import pytest
import scipy.sparse
from chain_reference import make_words
from jaxprs import equations, unmeasured
from reference import LBFGS, RBF, make_case, make_sparse_case
from scipy.special import softmax

import jaxmc
from jaxmc._numerics import devices
from jaxmc.hessians import _dense, _lists
from jaxmc.loo import _ball, _lanes, _refit, _settling
from jaxmc.loo._ledger import Ledger
from jaxmc.loo._questions import Questions
from jaxmc.loo._stages._base import Options, Run
from jaxmc.solvers import Alternating, CoordinateAscent, _loop, _sharded

# Enough for every stage of leave-one-out. No other test has this many, so none shares a trace.
ROWS = 1031
GIB = 2**30


def pretend(monkeypatch, memory):
    monkeypatch.setattr(devices, "describe", lambda _=None: devices.Device(True, memory))


@pytest.fixture(autouse=True)
def on_a_gpu(monkeypatch):
    pretend(monkeypatch, 16 * GIB)


def dense(loss, dtype=np.float32, **fields):
    return make_case(loss, shape=(ROWS, 4, 4), **fields).problem(dtype)


def thinned(x):
    """A quarter of the entries. A matrix with a third would be stored as a dense one."""
    return x * (np.random.default_rng(0).random(x.shape).argsort(1) < x.shape[1] // 4)


def large_sparse(loss):
    case = make_case(loss, shape=(ROWS, 128, 4), sparse=True)
    return case.but(x=thinned(case.x)).problem(np.float32)


def lists(loss, dtype=np.float32, sparse=False):
    x = np.random.default_rng(0).normal(size=(ROWS, 4, 4)).astype(dtype)
    x = scipy.sparse.csr_array(thinned(x.reshape(-1, 4))) if sparse else x
    candidates = jaxmc.Candidates(x, np.ones((ROWS, 4), bool))
    return jaxmc.make_problem(candidates, np.arange(ROWS) % 4, loss=make_case(loss).loss, C=1.0)


def chain(loss):
    return make_words(loss, dtype=np.float32).problem()


def sparse_sums(jaxpr):
    """The types in which an accelerator sums sparse products: by scattering, in its own branch."""
    return {
        inner.outvars[0].aval.dtype.name
        for equation in equations(jaxpr)
        if equation.params.get("branches_platforms")
        for inner in equations(equation.params["branches"][-1])
        if inner.primitive.name == "scatter-add"
    }


def assert_precise(jaxpr):
    """Returns the number of dense products."""
    products = [e for e in equations(jaxpr) if e.primitive.name == "dot_general"]
    assert {e.params["precision"] for e in products} <= {(jax.lax.Precision.HIGHEST,) * 2}
    return len(products)


def assert_multiplies(jaxpr, sparse, dtype):
    """Its products are of the storage's kind, and precise. In float32, certificates sum sparse
    ones as integers, and the bounds on those as floats."""
    dense_products = assert_precise(jaxpr)
    if sparse:
        assert sparse_sums(jaxpr) == ({"float32", "int32"} if dtype == np.float32 else {"float64"})
    else:
        assert dense_products > 0
        assert not sparse_sums(jaxpr)


def lower(function, *arguments):
    """The jaxpr, whose products must be precise, and whether there is a serial kernel."""
    function = function.plain() if hasattr(function, "plain") else jax.jit(function)
    exported = jax.export.export(function, platforms=("cuda", "tpu"))(*arguments)
    jaxpr = function.trace(*arguments).jaxpr
    assert_precise(jaxpr)
    return jaxpr, "xla_cpu_small_call" in exported.mlir_module()


def zeros_from(function, *arguments):
    shapes = jax.eval_shape(function, *arguments)
    return jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), shapes)


def test_an_imprecise_product_is_noticed():
    nested = jax.jit(lambda a: jax.lax.cond(a[0, 0] > 0, abs, jax.jit(lambda a: a @ a), a))
    with pytest.raises(AssertionError):
        lower(nested, np.eye(2))


# Each problem and solver, and whether an accelerator would be given a serial kernel.
SOLVERS = {
    "alternating": (lambda: dense("max_hinge", norm_order=1.5), Alternating(), False),
    "hinge-ascent": (lambda: dense("max_hinge", norm_order=1.5), CoordinateAscent(), True),
    "maxent-ascent": (lambda: dense("max_ent"), CoordinateAscent(), False),
    "lbfgs": (lambda: dense("max_ent"), LBFGS, False),
    "large-sparse-default": (lambda: large_sparse("max_hinge"), None, False),
    "large-kernel-default": (lambda: dense("max_hinge", kernel=RBF), None, False),
    "lists-default": (lambda: lists("max_hinge"), None, False),
    "chain-quasi-newton": (lambda: chain("max_ent"), None, False),
    "chain-frank-wolfe": (lambda: chain("max_hinge"), None, True),
}


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.exhaustive_for(name=["maxent-ascent", "lists-default"])
def test_solvers_lower_with_precise_products(name):
    make, solver, serial = SOLVERS[name]
    problem = make()
    jaxpr, has_kernel = lower(lambda: jaxmc.solve(problem, solver).gap)
    assert_multiplies(jaxpr, "sparse" in name, problem.dtype)
    assert has_kernel == serial


def test_a_sharded_fit_lowers_with_precise_products():
    mesh = _sharded._mesh(jax.devices()[:1])
    arguments = jaxmc.solvers.Newton(), np.float32(1e-4), np.int32(9), mesh
    jaxpr, serial = lower(_sharded._solve, _sharded._shard(dense("max_ent"), mesh), *arguments)
    assert_multiplies(jaxpr, False, np.float32)
    assert not serial


CERTIFICATES = {
    "dense": lambda dtype: make_case("lq_hinge", norm_order=1.5).problem(dtype),
    "sparse": lambda dtype: make_sparse_case("max_ent").problem(dtype),
    "sparse-shifted": lambda dtype: make_sparse_case("max_ent").centred().problem(dtype),
    "kernel-in-blocks": lambda dtype: make_case("max_ent", kernel=RBF).problem(
        dtype, gram_budget=0
    ),
    "sparse-lists": lambda dtype: lists("max_hinge", dtype, sparse=True),
    "chain": lambda dtype: make_words("max_hinge", dtype=dtype).problem(),
}


@pytest.mark.parametrize("name", CERTIFICATES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_certificates_have_precise_products(name, dtype):
    problem = CERTIFICATES[name](dtype)
    start = _loop.starting_point(problem, None)
    jaxpr = jax.make_jaxpr(type(problem).certify)(problem, *start)
    assert_multiplies(jaxpr, "sparse" in name, dtype)
    assert not unmeasured(jaxpr)


@pytest.mark.parametrize(
    "kernel", [RBF, jaxmc.kernels.WithIntercept(jaxmc.kernels.Polynomial(2, 0.5, 1.0))]
)
def test_gram_matrices_have_precise_products(kernel):
    def gram(x):
        return make_case("max_ent", kernel=kernel).but(x=x).problem(np.float32).features.matrix

    jaxpr = lower(gram, np.ones((30, 4)))[0]
    assert_multiplies(jaxpr, False, np.float32)
    assert not unmeasured(jaxpr)


LEAVE_ONE_OUT = {
    "maxent": (lambda: dense("max_ent", np.float64), "newton_screen quasi_newton refit"),
    "hinge": (lambda: dense("max_hinge"), "dual_screen batched_refit pivoting refit"),
    "kernel": (lambda: dense("sum_hinge", kernel=RBF), "dual_screen pivoting"),
    "sparse-lists": (lambda: lists("max_hinge", sparse=True), "dual_screen pivoting"),
    "maxent-lists": (lambda: lists("max_ent", np.float64), "newton_screen newton_refit refit"),
    "chain": (lambda: chain("max_ent"), "zero_dual refit"),
}


@pytest.mark.parametrize("name", LEAVE_ONE_OUT)
@pytest.mark.exhaustive_for(name="kernel")
def test_leave_one_out_lowers_with_precise_products(name, monkeypatch):
    """The real stages set up, but each compiled function is only lowered, and gives zeros."""
    make, names = LEAVE_ONE_OUT[name]
    problem, lowered = make(), []

    def only_lowered(function):
        def call(*arguments):
            jaxpr, serial = lower(function, *arguments)
            assert not serial
            assert not unmeasured(jaxpr)
            return zeros_from(function, *arguments)

        return call

    set_ups = {}
    for path, module in list(sys.modules.items()):
        for attribute in ("make_metric", "_make_metric", "removal_lengths") * (
            "jaxmc.loo." in path
        ):
            if function := vars(module).get(attribute):
                stand_in = set_ups.setdefault(function, only_lowered(function))
                monkeypatch.setattr(module, attribute, stand_in)

    full = zeros_from(type(problem).certify, problem, *_loop.starting_point(problem, None))
    if name != "chain":
        only_lowered(_ball.screen)(problem, full)
    method, steps = _refit.resolve(problem, None, None)
    options = Options(method, np.array(np.inf, problem.dtype), steps, True)
    questions = Questions.leaving_out(np.arange(problem.num_rows))
    run = Run(problem, full, options, questions, Ledger(problem, questions.scored, np.inf))
    for stage in _settling.STAGES:
        if stage.name in names.split() and stage.applies(run):
            work = next(stage.passes(run))
            chunk = questions.take(np.resize(work.index, work.size))
            jaxpr, serial = lower(work.kernel, chunk, work.size)
            assert_multiplies(jaxpr, "sparse" in name, problem.dtype)
            assert not serial
            # The last stage holds a whole solver, which may propose by any means.
            assert stage.name == "refit" or not unmeasured(jaxpr)
            lowered.append(stage.name)
    assert lowered == names.split()


@pytest.mark.parametrize(
    ("memory", "dtype", "lanes"),
    [
        (GIB // 64, np.float64, 1),
        (4 * GIB, np.float64, 16),
        (4 * GIB, np.float32, 32),
        (12 * GIB, np.float32, 64),
        (140 * GIB, np.float32, 256),
    ],
)
def test_lanes_follow_the_devices_memory(monkeypatch, memory, dtype, lanes):
    pretend(monkeypatch, memory)
    assert _lanes.count_lanes(dense("max_ent", dtype), 2**20) == lanes


@pytest.mark.parametrize("joint", [False, True])
def test_hessians_in_larger_steps_are_right(joint):
    if joint:
        problem, module = lists("max_ent", np.float64), _lists
        x = np.asarray(problem.features.flat.x).reshape(ROWS, 4, 4)
    else:
        problem, module = dense("max_ent", np.float64, plain=True), _dense
        x = np.einsum("jl,id->ijld", np.eye(4), problem.features.x).reshape(ROWS, 4, 16)
    assert _dense.chunks_at_once(problem, module.chunk_rows(problem), 32) > 1
    rng = np.random.default_rng(1)
    shares, weights = (
        softmax(rng.normal(size=(ROWS, 4)), 1),
        rng.choice(3, ROWS, p=[0.002, 0.5, 0.498]),
    )
    dual = shares * (np.arange(4) != np.asarray(problem.labels)[:, None])

    def hessian():
        return module.data_hessian(
            problem,
            problem.loss.curvature(jax.numpy.asarray(dual), 0 * dual, 1.0),
            jax.numpy.asarray(weights, float),
        )

    centred = x - np.einsum("ij,ijd->id", shares, x)[:, None]
    expected = np.einsum("i,ij,ijd,ije->de", weights, shares, centred, centred)
    np.testing.assert_allclose(jax.jit(hessian)(), expected, atol=1e-10)


@pytest.mark.parametrize("make", [dense, lists, chain])
def test_a_tpu_gets_a_warning(make, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with pytest.warns(RuntimeWarning, match="TPU"):
        make("max_ent")
