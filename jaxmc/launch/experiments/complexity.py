"""The `complexity` experiment: the Gaussian complexity of an ℓ2,p ball, and the bounds on it.

All are in units of Λ·√(tr K)/N, in which the bounds depend only on p and the number of classes.
"""

import dataclasses

import jax
import numpy as np

from jaxmc.bounds import _complexity, _sample
from jaxmc.launch.config import Config
from jaxmc.launch.inputs import job as jobs
from jaxmc.launch.inputs.job import Job
from jaxmc.launch.reports import description
from jaxmc.launch.reports.report import Report, numbers
from jaxmc.launch.runtime.site import Site

_FORMULAS = {
    "direct": _complexity.direct,
    "theorem_7": _complexity.strongly_convex,
    "as_proved": _complexity.as_proved,
    "lemma_b3": _complexity.lemma_b3,
}


def prepare(config: Config) -> Job:
    """The job of a fit that is never made, and so needs no C."""
    model = dataclasses.replace(config.model, C=1.0, lam=None)
    job = jobs.prepare_rows(dataclasses.replace(config, model=model))
    if (np.asarray(job.problem.weights) != 1).any():
        raise ValueError("the Gaussian complexity is for rows without weights.")
    return job


def files(job: Job) -> list[str]:
    return []


def run(job: Job, site: Site) -> Report:
    del site
    problem, table = job.problem, job.config.bounds
    params = np.zeros(problem.params_shape, problem.dtype)
    sample = _sample.read(problem, params, jax.random.key(job.config.seed), table.draws)
    terms, unit = _complexity.monte_carlo(sample, table.delta), sample.trace**0.5 / sample.num_rows
    found = {"estimate": terms["estimate"] / unit, "monte_carlo": sum(terms.values()) / unit}
    found |= {name: form(sample.num_classes, sample.dual_order) for name, form in _FORMULAS.items()}
    found["unit"] = unit
    results = description.data_fields(job) | {"converged": True, "complexity": found}
    return Report(None, results, {}, {}, [description.data_line(job)], [], details=[numbers(found)])
