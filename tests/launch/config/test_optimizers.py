import jax
import numpy as np
import optax
import pytest

import jaxmc
from jaxmc.launch.config.optimizers import make_optimizer, parameter_hints
from jaxmc.solvers import _optax

TARGET = np.arange(6.0).reshape(3, 2) / 6


def test_each_function_of_optax_is_an_optimiser_or_is_refused_with_a_reason():
    usable, refusals = set(), {}
    for name in {*optax.__all__, *dir(optax.contrib)}:
        try:
            rates = {key: 0.1 for key in parameter_hints(name) if key == "learning_rate"}
            make_optimizer(name, rates, seed=0)
            usable.add(name)
        except ValueError as error:
            refusals[name] = str(error)
    assert {"adam", "lbfgs", "polyak_sgd", "sophia", "prodigy"} <= usable
    assert all(text.startswith("solver.optimizer") for text in refusals.values())
    for name in ("sam", "lookahead", "mechanize", "schedule_free"):
        assert "wraps another optimiser" in refusals[name]
    assert "a gradient for each row" in refusals["dpsgd"]
    assert "no optimiser by itself" in refusals["clip"]


@pytest.mark.parametrize(
    "optimizer",
    [
        make_optimizer("sophia", {"learning_rate": 0.05, "weight_decay": 0.0}, seed=0),
        optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01)),
        optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01), opaque_mode=True),
    ],
)
def test_optimisers_with_needs_of_their_own_find_a_minimum(optimizer):
    def step(_, carry):
        return _optax.step(optimizer, lambda params: ((params - TARGET) ** 2).sum(), *carry)

    minimise = jax.jit(lambda at: jax.lax.fori_loop(0, 5000, step, (at, optimizer.init(at)))[0])
    np.testing.assert_allclose(minimise(0 * TARGET), TARGET, atol=1e-6)


def test_the_library_refuses_an_optimiser_that_cannot_take_a_step():
    problem = jaxmc.make_problem(TARGET, [0, 1, 0], loss=jaxmc.MaxEnt(), C=1.0)
    with pytest.raises(ValueError, match="cannot take a step from one array"):
        jaxmc.solve(problem, jaxmc.solvers.Primal(optax.lookahead(optax.sgd(0.1), 3, 0.5)))


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("adam", {}, "solver.learning_rate is required"),
        ("adadelta", {}, "solver.learning_rate is required"),
        ("polyak_sgd", {"variant": "other"}, "optax.polyak_sgd rejects"),
    ],
)
def test_an_optimiser_is_tried_before_it_is_used(name, parameters, message):
    with pytest.raises(ValueError, match=message):
        make_optimizer(name, parameters, seed=0)
