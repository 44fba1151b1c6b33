"""The keys of `[data]` that draw rows at random: generated, split off, sampled or mislabelled.

Each key has its own stream of the seed, so that setting one leaves the others' draws alone.
"""

import dataclasses

import numpy as np

from jaxmc.data import synthetic
from jaxmc.data.dataset import Dataset, class_indices, find_classes
from jaxmc.launch.config import Config
from jaxmc.models import Label

_STREAMS = ("classes", "order", "train", "validation", "subjects")


def generate(config: Config) -> dict[str, Dataset]:
    """The sets of `data.train = "synthetic"`."""
    table, spec = config.data, config.synthetic
    if spec.probabilities is not None:
        return {"train": synthetic.one_input(spec.probabilities)}
    num_rows = table.num_rows or synthetic.DEFAULT_ROWS
    num_classes = table.num_classes or synthetic.DEFAULT_CLASSES
    if num_rows < num_classes:
        raise ValueError(f"data.num_rows is {num_rows}, too few for {num_classes} classes.")
    return {
        part: synthetic.gaussian_classes(spec, part, size, num_classes, config.seed)
        for part, size in ({"train": num_rows} | _held_out(config, num_rows)).items()
    }


def draw(config: Config, datasets: dict[str, Dataset]) -> dict[str, Dataset]:
    """Keeps some classes, splits off test and validation rows, and then samples the rest."""
    table = config.data
    if table.num_classes is not None:
        classes = _classes(datasets["train"], "num_classes")
        if table.num_classes > len(classes):
            raise ValueError(
                f"data.num_classes is {table.num_classes}, and data.train has {len(classes)}."
            )
        kept = _generator(config, "classes").permutation(len(classes))[: table.num_classes]
        datasets = {k: of_classes(k, v, [classes[i] for i in kept]) for k, v in datasets.items()}
    train = datasets["train"]
    sizes = _held_out(config, len(train.lengths))
    if not sizes and table.num_rows is None:
        return datasets
    order = even = _even_order(train, _generator(config, "order"))
    subjects, drawn = train.numbered("subject"), {}
    if subjects is not None and sizes:
        turn = _generator(config, "subjects").permutation(subjects.max() + 1)
        order = order[np.argsort(turn[subjects[order]], kind="stable")]
    for part, size in sizes.items():
        if part in datasets:
            raise ValueError(f"data.{part}_rows is set, and the folds give {part} rows already.")
        if size >= len(order):
            raise ValueError(f"data.{part}_rows takes {size} of {len(order)} rows, leaving none.")
        cut = len(order) - size
        if subjects is not None:
            cut = int(np.argmax(subjects[order] == subjects[order[cut]]))
            if not cut:
                raise ValueError(f"data.{part}_rows takes whole subjects, and so leaves none.")
        lines = train.lines_of(np.sort(order[cut:]))
        drawn[part] = dataclasses.replace(train.take(lines), notes=())
        order = order[:cut]
    if (table.num_rows or 0) > len(order):
        raise ValueError(
            f"data.num_rows is {table.num_rows}, and {len(order)} are there to train on."
        )
    order = even[np.isin(even, order)]
    kept_lines = train.lines_of(np.sort(order[: table.num_rows]))
    return datasets | {"train": train.take(kept_lines)} | drawn


def of_classes(key: str, data: Dataset, classes: list[Label] | tuple[Label, ...]) -> Dataset:
    """The rows that have one of these labels."""
    lines = np.flatnonzero(class_indices(data.labels or (), classes) >= 0)
    if not lines.size:
        raise ValueError(f"data.{key} has no row of the classes that data.num_classes keeps.")
    return data.take(lines)


def with_label_noise(config: Config, datasets: dict[str, Dataset]) -> dict[str, Dataset]:
    """Moves a share of the training and validation labels, each to any other class."""
    if not (share := config.data.label_noise):
        return datasets
    classes, noisy = _classes(datasets["train"], "label_noise"), dict(datasets)
    for key in datasets.keys() - {"test"}:
        labels, random = list(datasets[key].labels or ()), _generator(config, key)
        y = class_indices(labels, classes)
        moved = (y + random.integers(1, len(classes), len(y))) % len(classes)
        known = random.permutation(np.flatnonzero(y >= 0))
        for row in known[: round(share * len(known))]:
            labels[row] = classes[moved[row]]
        noisy[key] = dataclasses.replace(datasets[key], labels=labels)
    return noisy


def _generator(config: Config, stream: str) -> np.random.Generator:
    # The last number keeps these apart from the streams of synthetic data.
    return np.random.default_rng([config.seed, _STREAMS.index(stream), 1])


def _classes(data: Dataset, key: str) -> tuple[Label, ...]:
    if data.kind != "rows":
        raise ValueError(f"data.{key} is for rows, and data.train holds {data.kind}.")
    return find_classes(data.labels or ())


def _held_out(config: Config, total: int) -> dict[str, int]:
    """The sizes that are asked for, each as a count or as a share of `total`."""
    asked = {"test": config.data.test_rows, "validation": config.data.validation_rows}
    return {
        part: size if isinstance(size, int) else max(round(size * total), 1)
        for part, size in asked.items()
        if size is not None
    }


def _even_order(data: Dataset, random: np.random.Generator) -> np.ndarray:
    """A random order of the examples, along which each class of rows is spread evenly."""
    shuffle = random.permutation(len(data.lengths))
    if data.kind != "rows":
        return shuffle
    labels = data.labels or []
    y = class_indices(labels, find_classes(labels))
    by_class, counts = shuffle[np.argsort(y[shuffle], kind="stable")], np.bincount(y)
    rank = np.arange(len(y)) - np.repeat(np.cumsum(counts) - counts, counts)
    return by_class[np.argsort((rank + random.random(len(y))) / np.repeat(counts, counts))]
