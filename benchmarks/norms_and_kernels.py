"""norm_order 1.5 against 2, and RBF models against scikit-learn's SVC. Prints a Markdown table.

    python benchmarks/norms_and_kernels.py [--data-dir DIR] [--case NAME ...]

docs/benchmarks.md has the method.
"""

import functools
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from common import Data, chosen_cases, load, make_parser
from sklearn.svm import SVC

import jaxmc

_SAMPLE = 40


class Timing(NamedTuple):
    """The first call, the median of the later ones, and the last result."""

    first: float
    later: float
    result: Any


class Row(NamedTuple):
    """A line of the table."""

    ours: Timing
    other: float
    ratio: str
    notes: str


def in_turns(repeats: int, *functions: Callable[[], Any]) -> list[Timing]:
    """Times the functions in turns, so that a noisy machine slows them alike."""
    jax.clear_caches()
    seconds, results = np.zeros((len(functions), repeats + 1)), {}
    for turn in range(repeats + 1):
        for index, function in enumerate(functions):
            results.pop(index, None)
            start = time.perf_counter()
            results[index] = jax.block_until_ready(function())
            seconds[index, turn] = time.perf_counter() - start
    return [Timing(s[0], float(np.median(s[1:])), results[i]) for i, s in enumerate(seconds)]


def make_problem(data: Data, **options: Any) -> jaxmc.Problem:
    return jaxmc.make_problem(data.x, data.y, **{"loss": jaxmc.MaxHinge(), "C": 1.0} | options)


def fit(data: Data, tol: float = 1e-6, **options: Any) -> tuple[jaxmc.Problem, jaxmc.Solution]:
    problem = make_problem(data, **options)
    solution = jaxmc.solve(problem, tol=tol)
    if not solution.converged:
        raise SystemExit(f"a fit did not converge: {jaxmc.Status(int(solution.status)).name}")
    return problem, solution


def block_norm(data: Data, repeats: int, loss: jaxmc.losses.Loss) -> Row:
    ours, plain = in_turns(
        repeats, *(functools.partial(fit, data, loss=loss, norm_order=p) for p in (1.5, 2))
    )
    notes = f"{ours.result[1].steps} steps against {plain.result[1].steps}"
    return Row(ours, plain.later, f"{ours.later / plain.later:.2f} of the time", notes)


def rbf_gamma(data: Data) -> float:
    """scikit-learn's default."""
    return 1 / (data.x.shape[1] * data.x.var())


def rbf_fit(data: Data, repeats: int, tol: float) -> Row:
    gamma = rbf_gamma(data)
    ours, peer = in_turns(
        repeats,
        lambda: fit(data, tol, kernel=jaxmc.kernels.RBF(gamma)),
        lambda: SVC(C=1.0, gamma=gamma).fit(data.x, data.y),
    )
    notes = "no test rows"
    if data.x_test is not None:
        found = jaxmc.predict(jaxmc.make_model(*ours.result), data.x_test)
        errors = [np.mean(p != data.y_test) for p in (found, peer.result.predict(data.x_test))]
        notes = "test error {:.2%} against {:.2%}".format(*errors)
    return Row(ours, peer.later, f"{ours.later / peer.later:.2f} of the time", notes)


def rbf_leave_one_out(data: Data, repeats: int) -> Row:
    gamma, num_rows = rbf_gamma(data), len(data.y)
    kernel = jaxmc.kernels.RBF(gamma)
    rows = np.random.default_rng(0).choice(num_rows, _SAMPLE, replace=False)
    rests = [(np.delete(data.x, row, 0), np.delete(data.y, row)) for row in rows]
    ours, peer = in_turns(
        repeats,
        lambda: jaxmc.leave_one_out(make_problem(data, kernel=kernel), need="predictions"),
        lambda: [SVC(C=1.0, gamma=gamma).fit(*rest) for rest in rests],
    )
    loo, seconds = ours.result, peer.later / _SAMPLE * num_rows
    for row in np.argsort(loo.margin)[:_SAMPLE:4]:
        problem, solution = fit(data, 1e-8, kernel=kernel, weights=np.arange(num_rows) != row)
        scores = jaxmc.scores(jaxmc.make_model(problem, solution), data.x[row])
        slack = 2 * np.sqrt(solution.gap / problem.lam)
        if np.ptp(loo.scores[row] - scores) > loo.score_error[row] + slack:
            raise SystemExit("jaxmc's scores are outside their certified bounds")
    met = loo.converged.mean()
    ratio = f"{seconds / ours.later:.0f}x faster" if met >= 0.999 else "does not count"
    return Row(ours, seconds, ratio, f"{met:.2%} certified, {loo.refitted.sum()} refits")


CASES: dict[str, tuple[str, Callable[[Data, int], Row]]] = {
    f"{name}-{loss.name.replace('_', '-')}-norm": (name, functools.partial(block_norm, loss=loss))
    for loss in (jaxmc.MaxHinge(), jaxmc.MaxEnt())
    for name in ("digits", "usps", "leaves100")
} | {
    "usps-rbf": ("usps", functools.partial(rbf_fit, tol=1e-6)),
    "usps-rbf-1e-4": ("usps", functools.partial(rbf_fit, tol=1e-4)),
    "digits-rbf-leave-one-out": ("digits", rbf_leave_one_out),
}


def main() -> None:
    parser = make_parser(__doc__, CASES)
    options = parser.parse_args()
    names = chosen_cases(parser, options, {name: case[0] for name, case in CASES.items()})
    jax.config.update("jax_enable_x64", True)

    print("| case | first call | later calls | compared with | ratio | notes |")
    print("|---|---|---|---|---|---|")
    for name in names:
        data, run = CASES[name]
        row = run(load(data, options.data_dir), options.repeats)
        print(
            f"| {name} | {row.ours.first:.1f} s | {row.ours.later:.2f} s | {row.other:.2f} s "
            f"| {row.ratio} | {row.notes} |",
            flush=True,
        )
    print(f"\n{jax.devices()[0].device_kind}, JAX {jax.__version__}, {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
