"""The examples that leave-one-out holds out together: a subject's, or a fold's."""

from typing import NamedTuple

import numpy as np

import jaxmc
from jaxmc.data.text import quote
from jaxmc.launch.config import Config
from jaxmc.launch.inputs.examples import Examples
from jaxmc.loo._groups import lone_classes


class Groups(NamedTuple):
    """
    Attributes:
        noun: what one is, "subject" or "fold".
        numbers: each example's, from 0.
        names: each example's, for rows.csv.
        warnings: about these groups.
    """

    noun: str
    numbers: np.ndarray
    names: np.ndarray
    warnings: tuple[str, ...] = ()

    @property
    def total(self) -> int:
        return int(self.numbers.max()) + 1


def make_groups(config: Config, train: Examples, problem: jaxmc.Problem) -> Groups | None:
    """None where rows are left out one by one.

    Raises:
        ValueError: naming the key and the cause.
    """
    folds = config.loo.folds
    if not config.leaves_out or (folds is None and train.subjects is None):
        return None
    if train.subjects is not None:
        key = "data.subject" if config.data.subject_file is None else "data.subject_file"
        _require_two(key, _named("subject", train), problem)
    if folds is None:
        groups = _named("subject", train)
    elif folds == "data":
        groups = _given_folds(train)
    else:
        numbers = _dealt(train, folds, config.seed)
        groups = Groups("fold", numbers, numbers)
    _require_two("loo.folds", groups, problem)
    if (lone := lone_classes(problem, groups.numbers, np.arange(len(train)))).size:
        warning = (
            f"{len(lone):,} class(es), such as {quote(train.classes[lone[0]])}, are in one "
            f"{groups.noun} only. The fit without it has never seen them, so expect errors there"
        )
        return groups._replace(warnings=(*groups.warnings, warning))
    return groups


def _require_two(key: str, groups: Groups, problem: jaxmc.Problem) -> None:
    if len(np.unique(groups.numbers[np.asarray(problem.weights) > 0])) < 2:
        raise ValueError(
            f"{key} gives all training rows that have weight one {groups.noun}, and nothing would "
            "be left to fit without it; two are needed."
        )


def _named(role: str, train: Examples) -> Groups:
    numbers, names = train.data.numbered(role), train.data.per_example(role)
    if numbers is None or names is None:
        raise ValueError(
            'loo.folds = "data" needs data.fold, the column that has each row\'s fold.'
        )
    return Groups(role, numbers, names)


def _given_folds(train: Examples) -> Groups:
    folds = _named("fold", train)
    if train.subjects is None:
        return folds
    subjects = _named("subject", train)
    first = np.unique(subjects.numbers, return_index=True)[1]
    if (split := folds.numbers != folds.numbers[first[subjects.numbers]]).any():
        name = quote(subjects.names[np.argmax(split)])
        warning = f"subject {name} is in several folds, so the error is not that on new subjects"
        return folds._replace(warnings=(warning,))
    return folds


def _dealt(train: Examples, folds: int | str, seed: int) -> np.ndarray:
    kind, subjects = train.data.kind, train.subjects
    if isinstance(folds, int):
        most, noun = (len(train), kind) if subjects is None else (subjects.max() + 1, "subjects")
        if folds > most:
            raise ValueError(f"loo.folds is {folds}, and data.train has only {most} {noun}.")
        return jaxmc.loo.folds(train.y, folds, groups=subjects, stratify=kind == "rows", seed=seed)
    if kind != "rows":
        raise ValueError(f'loo.folds = "{folds}" is for rows, and data.train holds {kind}.')
    if subjects is not None:
        raise ValueError(
            f'loo.folds = "{folds}" would part the rows of a subject. Give a number of folds, '
            "which keeps subjects whole and the classes even, or remove data.subject."
        )
    return jaxmc.loo.one_of_each_class(train.y, seed=seed)
