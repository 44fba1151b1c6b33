"""Compiling ahead of the calls, and tasks that are optimised from the start."""

import jax.monitoring
import numpy as np
import pytest

import jaxmc
from jaxmc._numerics import compile as compiling
from jaxmc.loo import _driver
from jaxmc.loo._stages import _rehearsal


@pytest.mark.parametrize(
    ("loss", "intercept", "kernels"),
    [
        (jaxmc.MaxHinge(), False, ["_refit_chunk"]),
        (jaxmc.MaxEnt(), "free", ["make_metric", "_screen_chunk", "_refit_chunk"]),
    ],
)
def test_the_real_calls_use_what_was_rehearsed(
    fresh_process, monkeypatch, loss, intercept, kernels
):
    rng, lowered, ahead = np.random.default_rng(0), [], []
    y = rng.integers(3, size=60)
    x = rng.normal(size=(60, 3)) + np.eye(3)[y]
    options = {"intercept": intercept} if intercept else {}
    problem = jaxmc.make_problem(x, y, loss=loss, C=1.0, **options)

    def listen(event, duration_secs, fun_name="", **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            lowered.append(fun_name)

    def rehearse_first(*arguments):
        _rehearsal.rehearse(*arguments)
        ahead.extend(lowered)
        assert not any(program.spent for program in compiling._programs.values())
        return compiling.optimizing(False)

    monkeypatch.setattr(_driver, "rehearsing", rehearse_first)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        loo = jaxmc.leave_one_out(problem, score_tol=1e-4)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert loo.converged.all()
    for name in kernels:
        assert ahead.count(f"jit({name})") == lowered.count(f"jit({name})") == 1
    assert all(each.spent for each in compiling._programs.values() if not each.traced)


def test_a_task_is_long_by_its_size_its_loss_and_its_rows():
    x, y = np.ones((1800, 64)), np.arange(1800) % 10
    hinge, smooth = (
        jaxmc.make_problem(x, y, loss=loss, C=1.0) for loss in (jaxmc.MaxHinge(), jaxmc.MaxEnt())
    )
    assert _driver.is_long(hinge, 1800, "scores", False)
    assert not _driver.is_long(hinge, 100, "scores", False)
    assert not _driver.is_long(smooth, 1800, "scores", False)
    assert _driver.is_long(smooth, 10 * 1800, "scores", False)
