"""The warnings about keys that the user set and that the run does not use."""

import collections
from collections.abc import Iterator

from jaxmc.data import synthetic
from jaxmc.data.dataset import Dataset
from jaxmc.data.options import ReadOptions
from jaxmc.launch.config import optimizers
from jaxmc.launch.config.plan import Plan
from jaxmc.launch.config.tables import EXPERIMENT_TABLES, TABLES, Config

_THEORY = ("expected_risk", "hinge_limit", "consistency", "complexity")
_FOR_PREDICTION = {"experiment", "dtype", "predict.model"} | {
    f"data.{name}"
    for name in ("test", "test_labels", "test_folds", *vars(ReadOptions()))
    if name != "cost"
}
_BY_GROUP = (
    'To hold groups out, use experiment = "select" with select.folds = "data", or data.test_folds'
)


def warnings(plan: Plan, data: Dataset) -> list[str]:
    """One for each reason. In a sweep, a key is unused if no point uses it.

    Args:
        data: the first point's training set, or the rows to predict.
    """
    # An archive's array of folds needs no key.
    keys = dict.fromkeys(plan.given + ["data.fold"] * ("fold" in data.columns), "")
    for point in plan.points:
        reasons = {key: _reason(key, point.config, data) for key in keys}
        keys = {key: keys[key] or reason for key, reason in reasons.items() if reason}
    by_reason = collections.defaultdict(list)
    for key, reason in (keys | plan.dropped).items():
        by_reason[reason].append(key)
    return [f"{_subject(names)} not used: {reason}" for reason, names in by_reason.items()]


def _subject(names: list[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last} are" if others else f"{last} is"


def _reason(key: str, config: Config, data: Dataset) -> str | None:
    """Why a run does not use the key; None if it does."""
    if config.experiment == "predict":
        is_used = key in _FOR_PREDICTION and (key != "data.fold" or config.data.test_folds)
        return None if is_used else "a prediction takes only the model, and how to read data.test"
    for rules in (_by_experiment, _by_data, _by_other_keys):
        for names, applies, reason in rules(config, data):
            if applies and {key, key.partition(".")[0]} & set(names.split()):
                return reason
    return None


# Keys or whole tables, whether they go unused, and why. The first rule that applies is given.
_Rules = Iterator[tuple[str, object, str]]


def _by_experiment(config: Config, data: Dataset) -> _Rules:
    name, model = config.experiment, config.model
    leaves_out = name in ("leave_one_out", "audit")
    tables = {"synthetic", *EXPERIMENT_TABLES[name]} - ({"loo"} if not leaves_out else set())
    unread = f'experiment = "{name}" does not read that'
    yield "model.C model.lam", name == "select", "select.C has the values to try"
    yield " ".join(TABLES.keys() - tables), True, unread
    held_out = "data.test data.validation data.test_labels data.validation_labels"
    yield held_out, name in _THEORY, unread
    fitting = "model.C model.lam model.loss model.class_cost bounds.risk"
    of_loss = " ".join(f"model.{key}" for key in model.loss_parameters())
    yield f"{fitting} {of_loss}", name == "complexity", unread
    yield "loo.need", name == "audit", 'a ranking always takes "scores"'
    one_by_one = "rows are left out one by one, while the rest of their group stays in"
    yield "data.fold", leaves_out or config.selects_by_rows, f"{one_by_one}. {_BY_GROUP}"


def _by_data(config: Config, data: Dataset) -> _Rules:
    spec, is_synthetic = config.synthetic, config.data.train == synthetic.NAME
    yield "synthetic", not is_synthetic, 'data.train is not "synthetic"'
    names = " ".join(f"synthetic.{name}" for name in vars(spec) if name != "probabilities")
    yield names, spec.probabilities, "synthetic.probabilities gives one constant input"
    yield "synthetic.wide_noise", not spec.wide_features, "synthetic.wide_features is 0"
    yield "synthetic.noise", spec.wide_features == spec.num_features, "every feature is a wide one"
    yield "data.intercept", data.kind == "lists" and config.data.intercept, "lists have none"
    no_bounds = data.kind != "rows" and config.bounds.risk
    yield "bounds", no_bounds, f"the risk bounds are for rows, and data.train holds {data.kind}"


def _by_other_keys(config: Config, data: Dataset) -> _Rules:
    table, model, is_selection = config.data, config.model, config.experiment == "select"
    has_bounds = config.bounds.risk or config.experiment == "complexity"
    yield "bounds.delta bounds.draws", not has_bounds, "bounds.risk is false"
    by_folds = is_selection and config.select.folds == "data"
    is_split = by_folds or table.train_folds or table.test_folds
    yield "data.fold", not is_split, f"nothing is split by it. {_BY_GROUP}"
    is_plain = model.loss == "max_ent" and not model.parameters["margin"]
    yield "model.class_cost data.cost", is_plain, "costs scale model.margin, which is 0"
    has_orders = is_selection and config.select.norm_order
    yield "model.norm_order", has_orders, "select.norm_order has the values to try"
    yield "select.refine", config.selects_by_rows, "it is for select.folds or validation rows"
    yield "seed", not _is_random(config, data), "nothing in this run is drawn at random"


def _is_random(config: Config, data: Dataset) -> bool:
    name, table, spec = config.experiment, config.data, config.synthetic
    draws_rows = table.num_classes or table.num_rows or table.test_rows or table.validation_rows
    if table.train == synthetic.NAME:
        draws_rows = spec.seed is None and not spec.probabilities
    optimizer = config.solver.optimizer
    return bool(
        draws_rows
        or table.label_noise
        or name in ("expected_risk", "complexity")
        or (name in ("leave_one_out", "audit") and isinstance(config.loo.rows, int))
        or (name == "select" and isinstance(config.select.folds, int))
        or (name not in _THEORY and config.bounds.risk and data.kind == "rows")
        or (optimizer and optimizers.is_random(optimizer))
    )
