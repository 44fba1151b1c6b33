"""The table of coefficients of a maxent model of candidate lists, and its log-likelihood."""

from typing import Any

import numpy as np
import scipy.special

import jaxmc
from jaxmc.hessians._standard_errors import Errors, standard_errors
from jaxmc.launch.inputs.examples import Lists
from jaxmc.launch.inputs.job import Job
from jaxmc.launch.reports.report import Report
from jaxmc.models import Model

FILE = "coefficients.csv"
# Standard errors take two eigendecompositions of a matrix of this size.
_MAX_FEATURES = 2000
_SHOWN = 30
_NOTABLE_PENALTY = 0.01


def applies(job: Job) -> bool:
    """Rows of unit length are no linear function of the file's, so they have no coefficients."""
    is_logit = isinstance(job.train, Lists) and job.config.model.loss == "max_ent"
    return is_logit and not job.scaling.unit_norm


def with_table(report: Report, job: Job, model: Model) -> Report:
    """Adds the table to a report. `model` is for scaled lines."""
    lists, data = job.train, job.train.data
    assert isinstance(lists, Lists)
    scale, margin = (job.config.model.parameters[key] for key in ("scale", "margin"))
    # The logits are scale·params·(x − shift)/divisor, and the shift cancels within a list.
    beta = scale * np.asarray(model.params, np.float64) / job.scaling.divisor
    penalty = len(lists) * float(job.problem.lam) / scale * job.scaling.divisor**2
    is_rival = np.arange(lists.mask.shape[1]) != lists.y[:, None]
    required = scale * margin * lists.arguments().get("cost", 1.0) * is_rival
    logits = lists.padded(data.x @ beta, -np.inf) + required
    log_shares = scipy.special.log_softmax(logits, axis=1)

    first = 1 if data.index_base is None else data.index_base
    names = data.feature_names or range(first, first + len(beta))
    columns: dict[str, Any] = {"feature": list(names), "coefficient": beta}
    if not job.problem.block_normed:
        reason = "their formulas fail once model.regularizer has chosen features from the data"
        warnings = [f"{FILE} has no standard errors: {reason}."]
    elif len(beta) <= _MAX_FEATURES:
        shares = np.exp(log_shares[lists.mask])
        errors = standard_errors(data.x, data.offsets, lists.y, lists.weights, shares, penalty)
        columns |= _error_columns(beta, errors, is_likelihood=margin == 0)
        warnings = _warnings(list(names), errors)
    else:
        warnings = [
            f"{FILE} has no standard errors, which need at most {_MAX_FEATURES:,} features."
        ]

    likelihood = _log_likelihood(lists, model, log_shares[~is_rival], margin)
    null = float(-lists.weights @ np.log(data.lengths))
    return report.extended(
        results={"log_likelihood": likelihood, "null_log_likelihood": null},
        tables={FILE: columns},
        summary=[("log-likelihood", f"{likelihood:.5f}; {null:.5f} with equal chances")],
        details=[_shown(columns)] if len(beta) <= _SHOWN else [],
        warnings=warnings,
    )


def _log_likelihood(lists: Lists, model: Model, log_shares: np.ndarray, margin: float) -> float:
    """With a margin the shares are not the probabilities, and with costs too none are known."""
    if margin == 0:
        return float(lists.weights @ log_shares)
    if model.cost_sensitive:
        return np.nan
    chances = np.asarray(jaxmc.probabilities(model, lists.arrange(lists.x)), np.float64)
    return float(scipy.special.xlogy(lists.weights, chances[np.arange(len(lists)), lists.y]).sum())


def _error_columns(beta: np.ndarray, errors: Errors, is_likelihood: bool) -> dict[str, Any]:
    def where(known: Any, values: np.ndarray) -> list[float | None]:
        return [
            v if k else None
            for k, v in zip(errors.identified & known, values.tolist(), strict=True)
        ]

    with np.errstate(divide="ignore", invalid="ignore"):
        z = beta / (errors.classical if is_likelihood else errors.robust)
    return {
        "std_error": where(is_likelihood, errors.classical),
        "robust_std_error": where(True, errors.robust),
        "z": where(True, z),
        "p_value": where(True, 2 * scipy.special.ndtr(-abs(z))),
        "penalty_share": where(True, errors.penalty_share),
        "identified": errors.identified,
    }


def _warnings(names: list[Any], errors: Errors) -> list[str]:
    def listed(marked: np.ndarray) -> str:
        quoted = [repr(names[index]) for index in np.flatnonzero(marked)]
        return ", ".join(quoted[:5]) + (f" and {len(quoted) - 5} more" if len(quoted) > 5 else "")

    warnings = []
    if not errors.identified.all():
        warnings.append(
            f"the data do not identify the coefficients of {listed(~errors.identified)}: within "
            "lists, each is constant or a combination of the others."
        )
    if (shrunk := errors.identified & (errors.penalty_share > _NOTABLE_PENALTY)).any():
        warnings.append(
            f"the penalty shrinks the coefficients of {listed(shrunk)}, so their standard errors "
            "are not those of maximum likelihood. Lower model.lam; if that does not help, the "
            "features predict some choices perfectly."
        )
    return warnings


def _shown(columns: dict[str, Any]) -> list[list[str]]:
    specs = {"coefficient": ".6g", "std_error": ".6g", "robust_std_error": ".6g", "z": ".2f"}
    specs = {key: spec for key, spec in specs.items() if key in columns}
    lines = [["feature", *specs]]
    for index, name in enumerate(columns["feature"]):
        values = {key: columns[key][index] for key in specs}
        cells = (
            "-" if value is None else format(value, specs[key]) for key, value in values.items()
        )
        lines.append([str(name), *cells])
    return lines
