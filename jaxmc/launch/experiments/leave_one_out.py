"""The `leave_one_out` experiment."""

import dataclasses
import functools

import jax
import numpy as np

from jaxmc import bounds
from jaxmc._rates import error_rate
from jaxmc.launch.config import Config
from jaxmc.launch.experiments import held_out
from jaxmc.launch.experiments.assessment import assess
from jaxmc.launch.experiments.task import Task
from jaxmc.launch.inputs.job import Job, make_job
from jaxmc.launch.reports import description, plots
from jaxmc.launch.reports.report import Report, format_interval

_COLUMNS = (
    "margin",
    "loss",
    "certified",
    "converged",
    "refitted",
    "score_error",
    "loss_error",
    "distance",
    "distance_error",
)


def prepare(config: Config) -> Task:
    job = make_job(config)
    return Task.of(job, lambda site: report_on(job, held_out.measure(job, site)), *files(job))


def files(job: Job) -> list[str]:
    return [*description.files(job), *["distances.png"] * job.problem.block_normed, "margins.png"]


def report_on(job: Job, measured: held_out.Measured) -> Report:
    """What was measured of each example that was left out, beside the bounds."""
    loo = measured.loo
    train, total = job.train if job.rows is None else job.train.take(loo.rows), len(loo.rows)
    fitted = description.Fitted.of(job, loo.solution)
    full = assess(job, fitted, with_proof=False)
    report = description.describe(job, fitted, full.prediction, loo)

    train_margin = full.margin[loo.rows]
    columns = train.outcome(loo.prediction)
    columns |= {name: getattr(loo, name) for name in _COLUMNS}
    records, figures = {}, {}
    if job.problem.block_normed:
        lemma = bounds.loo_distance(job.problem, loo.solution, loo)
        largest = jax.tree.map(np.max, lemma)
        largest = dataclasses.replace(largest, quantity=f"largest {lemma.quantity}")
        columns["distance_bound"], records["loo_distance"] = (
            lemma.value,
            description.record(largest),
        )
        figures["distances.png"] = functools.partial(
            plots.distances, loo=loo, bound=lemma.value, norm_order=job.config.model.norm_order
        )
    columns |= {"train_margin": train_margin, "stage": loo.stage}
    figures["margins.png"] = functools.partial(plots.held_out_margins, loo=loo, train=train_margin)

    # Not the library's rates, which count class weights too.
    _, interval = error_rate(train.is_wrong(loo.prediction), loo.certified, train.weights)
    remark = f" (certified: {format_interval(interval, '.2%')})"
    report = description.with_errors(report, "LOO", train.errors(loo.prediction), remark)

    counts = {name: int(columns[name].sum()) for name in ("refitted", "certified", "converged")}
    results = {
        "converged": report.results["converged"] and counts["converged"] == total,
        "bounds": records | report.results["bounds"],
        "loo_error_interval": interval,
        "loo_rows": {"total": total, **counts},
        "loo_stages": {name: work._asdict() for name, work in loo.stage_summary.items()},
        "timed_out": loo.timed_out,
        "work": measured.work,
    }
    if tokens := getattr(loo, "token_error_interval", None):
        results["loo_token_error_interval"] = tokens
    shortfalls = []
    if loo.timed_out:
        shortfalls.append(
            f"loo.max_seconds ran out with {total - counts['converged']:,} of {total:,} rows short "
            "of loo.need. Their bounds hold, and rows.csv marks them. Run the command again to go "
            "on, with any limit or none."
        )
    elif counts["converged"] < total:
        in_single = job.config.dtype == "float32"
        shortfalls.append(
            f"{total - counts['converged']:,} of {total:,} rows did not meet loo.need; rows.csv "
            "marks them. Raise solver.max_steps or loo.score_tol, or scale the data. An exact tie "
            "between two classes is never certified."
            + in_single
            * ' The likeliest remedy is dtype = "float64".'
        )
    tally = (f"{n:,} {name}" for name, n in counts.items())
    stages = (f"{name} {n:,} in {t:.1f} s" for name, (n, t) in loo.stage_summary.items())
    return report.extended(
        results=results,
        tables={"rows.csv": columns},
        plots=figures,
        summary=[("LOO rows", f"{total:,}: {', '.join(tally)}"), ("settled by", ", ".join(stages))],
        shortfalls=shortfalls,
    )
