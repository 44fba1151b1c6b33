"""The warnings about keys that the user set and that the run does not use."""

import collections
from collections.abc import Iterator, Mapping

from jaxmc.data import files, synthetic
from jaxmc.data.dataset import Dataset
from jaxmc.data.options import ReadOptions
from jaxmc.launch.config import optimizers
from jaxmc.launch.config.plan import Plan
from jaxmc.launch.config.tables import EXPERIMENT_TABLES, TABLES, Config

_THEORY = ("expected_risk", "hinge_limit", "consistency", "complexity")
_FOR_PREDICTION = {"test", "test_labels", "test_folds", *vars(ReadOptions())} - {"cost"}
_RANKING = 'a ranking takes "scores", unless that is "estimates"'
_BY_GROUP = (
    'To hold groups out, name their column in data.subject, or set loo.folds = "data", '
    'select.folds = "data" or data.test_folds'
)

# Keys or whole tables with spaces between, whether they go unused, and why.
_Rules = Iterator[tuple[str, object, str]]


def warnings(plan: Plan, datasets: Mapping[str, Dataset]) -> list[str]:
    """One for each reason. In a sweep, a key is unused if no point uses it.

    Args:
        datasets: those of the first point.
    """
    # An archive's array of folds needs no key.
    holds_out = plan.config.leaves_out or plan.config.experiment == "select"
    has_folds = holds_out and "fold" in datasets["train"].columns
    reasons = dict.fromkeys(plan.given + ["data.fold"] * has_folds, "")
    for _, config in plan.points:
        rules = [*_by_experiment(config), *_by_other_keys(config)]
        if config.paths() == plan.config.paths():
            rules += _by_files(config, datasets)
        # The first rule that applies to a key gives its reason.
        why = {key: why for keys, applies, why in rules[::-1] if applies for key in keys.split()}
        here = {key: why.get(key.partition(".")[0]) or why.get(key) for key in reasons}
        reasons = {key: reasons[key] or reason for key, reason in here.items() if reason}
    by_reason = collections.defaultdict(list)
    for key, reason in (reasons | plan.dropped).items():
        by_reason[reason].append(key)
    return [f"{_subject(*keys)} not used: {reason}" for reason, keys in by_reason.items()]


def _subject(*keys: str) -> str:
    return f"{', '.join(keys[:-1])} and {keys[-1]} are" if keys[1:] else f"{keys[0]} is"


def _by_experiment(config: Config) -> _Rules:
    name, unread = config.experiment, f'experiment = "{config.experiment}" does not read that'
    yield " ".join(TABLES.keys() - {"synthetic", *EXPERIMENT_TABLES[name]}), True, unread
    yield "loo", not config.leaves_out, unread
    yield "data.test data.validation", name in _THEORY, unread
    training = " ".join(f"data.{key}" for key in vars(config.data).keys() - _FOR_PREDICTION)
    yield f"seed {training}", name == "predict", unread
    fitting = ("C", "lam", "loss", "class_cost", *config.model.loss_parameters())
    yield "bounds.risk " + " ".join(f"model.{k}" for k in fitting), name == "complexity", unread
    yield "model.C model.lam", name == "select", "select.C has the values to try"
    yield "loo.need", name == "audit" and config.loo.need == "scores", _RANKING
    yield "loo.max_seconds", config.loo.need == "estimates", "estimates make no refit"
    yield "influence.max_seconds", not config.influence.tol, "only influence.tol makes refits"
    one_by_one = "rows are left out one by one, while the rest of their group stays in"
    by_rows = (config.leaves_out and not config.loo.folds) or config.selects_by_rows
    by_rows = by_rows and not config.has_subjects
    yield "data.fold", by_rows and not config.holds_out_folds, f"{one_by_one}. {_BY_GROUP}"


def _by_other_keys(config: Config) -> _Rules:
    data, model, spec, name = config.data, config.model, config.synthetic, config.experiment
    yield "synthetic", data.train != synthetic.NAME, 'data.train is not "synthetic"'
    gaussian = " ".join(f"synthetic.{key}" for key in vars(spec) if key != "probabilities")
    yield gaussian, spec.probabilities, "synthetic.probabilities gives one constant input"
    yield "synthetic.wide_noise", not spec.wide_features, "synthetic.wide_features is 0"
    yield "synthetic.noise", spec.wide_features == spec.num_features, "every feature is a wide one"
    yield "bounds", model.regularizer != "block_norm", "the risk bounds are for the block norm"
    yield "bounds", data.intercept == "free", "the risk bounds take no free intercept"
    has_bounds = config.bounds.risk or name == "complexity"
    yield "bounds.delta bounds.draws", not has_bounds, "bounds.risk is false"
    is_split = config.holds_out_folds or data.train_folds or data.test_folds
    yield "data.fold", not is_split, f"nothing is split by it. {_BY_GROUP}"
    is_plain = model.loss == "max_ent" and not model.parameters["margin"]
    yield "model.class_cost data.cost", is_plain, "costs scale model.margin, which is 0"
    has_orders = name == "select" and config.select.norm_order
    yield "model.norm_order", has_orders, "select.norm_order has the values to try"
    yield "select.refine", config.selects_by_rows, "it is for select.folds or validation rows"
    yield "select.need", not config.selects_by_rows, "it is for leave-one-out"
    by_scores = config.select.metric == "log_loss" and config.select.need != "estimates"
    yield "select.need", by_scores, 'the log loss takes "scores", unless that is "estimates"'
    yield "seed", not _is_random(config, config.bounds.risk), "nothing is drawn at random"


def _by_files(config: Config, datasets: Mapping[str, Dataset]) -> _Rules:
    data, kind = config.data, next(iter(datasets.values())).kind
    yield "data.intercept", kind == "lists" and data.intercept, "lists have none"
    if kind != "rows" and config.bounds.risk:
        keys = "bounds" if _is_random(config, with_bounds=False) else "bounds seed"
        yield keys, True, f"the risk bounds are for rows, and data.train holds {kind}"
    forms = [dataset.form for dataset in datasets.values()]
    forms += ["CSV"] * any(key.endswith(("_labels", "subject_file")) for key in config.paths())
    has_text = data.weight_file or isinstance(data.feature_names, str)
    for key, needed in files.unused_keys(data, forms).items():
        yield f"data.{key}", not (key == "encoding" and has_text), f"no file is {needed}"


def _is_random(config: Config, with_bounds: bool | None) -> bool:
    name, data, spec = config.experiment, config.data, config.synthetic
    draws_rows = data.num_classes or data.num_rows or data.test_rows or data.validation_rows
    if data.train == synthetic.NAME:
        draws_rows = spec.seed is None and not spec.probabilities
    return bool(
        draws_rows
        or data.label_noise
        or name in ("expected_risk", "complexity")
        or (name == "influence" and isinstance(config.influence.rows, int))
        or (config.leaves_out and isinstance(config.loo.rows, int))
        or (config.leaves_out and config.loo.folds not in (None, "data"))
        or (name == "select" and int in (type(config.select.folds), type(config.select.outer)))
        or (name not in _THEORY and with_bounds)
        or (config.solver.optimizer and optimizers.is_random(config.solver.optimizer))
    )
