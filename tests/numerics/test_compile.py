"""Which form of a program runs, and what is kept."""

import gc
import os
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import make_case

import jaxmc
from jaxmc._numerics import compile as compiling
from jaxmc._numerics import devices
from jaxmc.loo._lanes import in_chunks

X = np.ones(2**12)
CALLS = 16


@pytest.fixture(autouse=True)
def forms(fresh_process, monkeypatch):
    """The forms that have run, as "q" and "o", under a budget of `CALLS` plain calls on `X`."""
    ran, jit = [], jax.jit

    class Form:
        def __init__(self, function, **options):
            self.name, self.jitted = "q" if options else "o", jit(function, **options)
            self.trace = self.jitted.trace

        def __call__(self, *leaves):
            ran.append(self.name)
            return self.jitted(*leaves)

    monkeypatch.setattr(jax, "jit", Form)
    monkeypatch.setattr(compiling, "_dropped", [])
    monkeypatch.setattr(compiling, "_BUDGET", CALLS * 2 * X.size)
    monkeypatch.setattr(compiling, "_INTERPRETER_BUDGET", 0)
    monkeypatch.setattr(compiling, "_HEAVY", 4 * 2 * X.size)
    monkeypatch.setattr(compiling.Iterative, "_loop_reads", 2)
    return ran


@compiling.jit
def double(x):
    return 2 * x


@compiling.jit_with_steps(lambda steps: steps)
def count_to(end, cap):
    return jax.lax.while_loop(lambda steps: (steps < end) & (steps < cap), lambda s: s + 1, 0)


def test_a_program_is_optimised_once_its_calls_add_up_and_is_traced_once(forms):
    traces = []
    function = compiling.jit(lambda x: traces.append(None) or 2 * x)
    for _ in range(CALLS + 2):
        np.testing.assert_array_equal(function(X), 2)
    assert "".join(forms) == CALLS * "q" + "oo"
    assert len(traces) == 1


def test_large_work_is_optimised_at_once_even_from_small_arguments(forms):
    double(np.ones(2 * CALLS * X.size))
    assert compiling.jit(lambda x: jnp.outer(x, x).sum())(X[:1024]) == 2**20
    assert forms == ["o", "o"]


@pytest.mark.parametrize(
    ("chunks", "reads", "expected"), [(CALLS, 2, "qo"), (CALLS, 3, "oo"), (4, 2, "qq")]
)
def test_all_chunks_of_a_job_get_the_same_code(forms, chunks, reads, expected):
    for form in expected:
        forms.clear()
        list(in_chunks(lambda *_: double(X), np.arange(chunks), 1, threads=2, reads=reads))
        assert forms == chunks * [form]


def test_a_long_loop_starts_again_with_optimisation(forms):
    assert [count_to(end, np.int32(1000)) for end in (3, 500, 3)] == [3, 500, 3]
    assert "".join(forms) == "qqoo"


def test_a_loop_that_meets_its_own_cap_is_not_repeated(forms):
    assert count_to(500, np.int32(7)) == 7
    assert forms == ["q"]


def test_short_loops_add_up(forms):
    for _ in range(CALLS + 1):
        count_to(1, np.int32(1000))
    assert "".join(forms) == CALLS * "q" + "o"


def test_a_fit_that_outlasts_its_quick_steps_is_that_of_the_optimised_program(forms, monkeypatch):
    problem = make_case("max_hinge").problem()
    monkeypatch.setattr(compiling, "_BUDGET", 3 * 2**14)
    first = jaxmc.solve(problem)
    assert forms[-2:] == ["q", "o"]
    assert first.converged
    jax.tree.map(np.testing.assert_array_equal, first, jaxmc.solve(problem))


def test_the_mode_and_an_accelerator_override_the_account(forms, monkeypatch):
    monkeypatch.setattr(compiling, "MODE", "optimized")
    double(X)
    monkeypatch.setattr(compiling, "MODE", "quick")
    assert count_to(500, np.int32(1000)) == 500
    monkeypatch.setattr(devices, "accelerated", lambda: True)
    double(X)
    assert "".join(forms) == "oqo"


def test_an_unknown_mode_is_refused():
    command, env = [sys.executable, "-c", "import jaxmc"], os.environ | {"JAXMC_COMPILE": "fast"}
    run = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert "JAXMC_COMPILE must be auto, quick or optimized, but is 'fast'" in run.stderr


def test_a_traced_call_takes_no_options(forms):
    assert jax.vmap(jax.grad(double))(X[:2]).tolist() == [2, 2]
    assert forms == ["o"]


def test_the_idlest_programs_are_dropped_and_freed(monkeypatch):
    monkeypatch.setattr(compiling, "_MAX_OPERATIONS", 3 * compiling._LEAST_OPERATIONS)
    functions = {}
    for size in (1, 2, 3, 1, 4):
        double(X[:size])
        newest = next(reversed(compiling._programs.values()))
        functions[size] = weakref.ref(newest.quick.jitted.__wrapped__)
    gc.collect()
    assert double.count_programs() == 3
    assert [size for size, function in functions.items() if function() is None] == [2]


def test_jaxs_caches_are_emptied_once_the_store_has_been_replaced_twice(monkeypatch):
    monkeypatch.setattr(compiling, "_MAX_OPERATIONS", 2 * compiling._LEAST_OPERATIONS)
    emptied = []
    for size in range(1, 12):
        monkeypatch.setattr(jax, "clear_caches", lambda size=size: emptied.append(size))
        double(X[:size])
    assert emptied == [6, 10]


def test_a_solver_in_a_long_loop_is_optimised_however_small_its_work(forms, monkeypatch):
    monkeypatch.setattr(compiling, "_MANY_FITS", 3)
    for _ in range(5):
        count_to(1, np.int32(1000))
    assert "".join(forms) == "qqqoo"


@pytest.mark.parametrize(("outer", "expected"), [(True, "oo"), (False, "qq")])
def test_the_outermost_task_decides_for_all_its_threads(forms, outer, expected):
    with compiling.optimizing(outer), compiling.optimizing(not outer):
        list(in_chunks(lambda *_: double(X), np.arange(2), 1, threads=2))
    double(X[1:])
    assert "".join(forms) == expected + "q"
