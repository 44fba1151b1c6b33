"""Compiling a small problem's likely stages on a second core, while the first compiles too."""

import contextlib

import jax
import numpy as np

from jaxmc._numerics import meanwhile
from jaxmc._numerics.compile import rehearsal, starts_quickly, zeros_like
from jaxmc._numerics.rounding import is_double
from jaxmc.features._dense import Dense
from jaxmc.loo._lanes import count_threads
from jaxmc.loo._ledger import Ledger
from jaxmc.loo._questions import Questions
from jaxmc.loo._stages import STAGES
from jaxmc.loo._stages._base import Options, Run
from jaxmc.problems import Certificate, FlatProblem, Problem

# Above this n·d·c the stages may be optimised at once, and a quick form would go to waste.
_MAX_WORK = 2**18


def rehearsing(
    problem: Problem, options: Options, rows: np.ndarray
) -> contextlib.AbstractContextManager[None]:
    """Rehearses during the block, if that compiles anything. No result depends on it."""
    if not (isinstance(problem, FlatProblem) and isinstance(problem.features, Dense)):
        return contextlib.nullcontext()
    small = problem.features.x.size * problem.num_classes <= _MAX_WORK
    plain = options.share_work and is_double(problem.dtype)
    if not (small and plain and starts_quickly() and count_threads(problem) > 1):
        return contextlib.nullcontext()
    return meanwhile.doing([lambda: rehearse(problem, options, rows)])


def rehearse(problem: FlatProblem, options: Options, rows: np.ndarray) -> None:
    """Screens settle most predictions of a smooth loss, so those get no refits."""
    refits = options.refits and (np.isfinite(options.score_tol) or not problem.loss.smooth)
    # The caller may have switched it on for its own thread alone.
    with jax.enable_x64(True), rehearsal():
        if problem.free:
            params = np.zeros(problem.params_shape)
            problem = zeros_like(jax.eval_shape(type(problem).framed, problem, params)[0])
        full = zeros_like(jax.eval_shape(Certificate.blank, problem))
        ledger = Ledger(problem, rows, options.score_tol)
        run = Run(problem, full, options, Questions.leaving_out(rows), ledger)
        for stage in STAGES:
            if (refits or not stage.refits) and (work := stage.foreseen(run)):
                work.kernel(run.questions.take(np.zeros(work.size, int)), work.size)
