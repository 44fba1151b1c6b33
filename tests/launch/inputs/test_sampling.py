"""Synthetic data, and the keys that draw from a file."""

from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from launch.runs import X, Y, iris_table, write_table
from sklearn.datasets import load_digits

from jaxmc.data import synthetic
from jaxmc.launch.config import plan
from jaxmc.launch.config.digests import config_digest
from jaxmc.launch.inputs import reading

SYNTHETIC = "data.train=synthetic "


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("c.toml").write_text('experiment = "fit"\ndata.train = "digits"\nmodel.C = 1')


def load(overrides):
    return plan.load("c.toml", dict(item.split("=") for item in overrides.split())).config


def read(overrides):
    return reading.read_inputs(load(overrides)).datasets


def test_gaussian_classes_have_the_stated_distribution():
    spec = synthetic.Distribution(num_features=5, noise=0.1, wide_features=2, wide_noise=0.7)
    data = synthetic.gaussian_classes(spec, "train", 7003, 7, seed=3)
    means = synthetic.class_means(spec, 7, seed=3)
    assert sorted(np.bincount(data.labels)) == [1000] * 4 + [1001] * 3
    np.testing.assert_allclose(np.linalg.norm(means, axis=1), 1)
    np.testing.assert_array_equal(means[:3], synthetic.class_means(spec, 3, seed=3))
    residuals = (data.x - means[data.labels]) / [0.7, 0.7, 0.1, 0.1, 0.1]
    assert scipy.stats.kstest(residuals, "norm").pvalue.min() > 1e-3
    np.testing.assert_allclose(np.corrcoef(residuals.T), np.eye(5), atol=0.05)


def test_a_margin_makes_the_means_a_separator():
    def least_lead(spec):
        data = synthetic.gaussian_classes(spec, "test", 500, 6, seed=0)
        cosines = data.x @ synthetic.class_means(spec, 6, 0).T
        cosines /= np.linalg.norm(data.x, axis=1, keepdims=True)
        return min(
            row[y] - np.delete(row, y).max() for row, y in zip(cosines, data.labels, strict=True)
        )

    assert least_lead(synthetic.Distribution(noise=0.4)) < 0
    assert 0.2 <= least_lead(synthetic.Distribution(noise=0.4, margin=0.2)) < 0.21


def test_each_synthetic_set_has_its_own_stream_of_the_seed():
    alone, found = read(SYNTHETIC), read(SYNTHETIC + "data.test_rows=1000 data.validation_rows=0.5")
    assert [len(data.labels) for data in found.values()] == [1000, 1000, 500]
    np.testing.assert_array_equal(alone["train"].x, found["train"].x)
    assert not np.isin(found["test"].x, found["train"].x).any()
    assert not np.isin(read(SYNTHETIC + "seed=1")["train"].x, alone["train"].x).any()
    pinned = read(SYNTHETIC + "seed=1 synthetic.seed=0")
    np.testing.assert_array_equal(pinned["train"].x, alone["train"].x)


def test_probabilities_give_one_input_with_weighted_labels():
    data = read(SYNTHETIC + "synthetic.probabilities=0.25,0.35,0.4")["train"]
    assert (data.x.tolist(), data.labels) == ([[1], [1], [1]], [0, 1, 2])
    assert data.columns["weight"].tolist() == [0.25, 0.35, 0.4]


def test_a_split_is_a_stratified_partition_and_samples_are_nested():
    x, y = load_digits(return_X_y=True)
    split = "data.test_rows=0.25 data.validation_rows=100 "
    found = read(split)
    assert [len(data.rows) for data in found.values()] == [1248, 449, 100]
    assert sorted(np.concatenate([data.rows for data in found.values()])) == list(range(1797))
    for data in found.values():
        np.testing.assert_array_equal(data.x.toarray(), x[data.rows])
        assert data.labels == y[data.rows].tolist()
        assert abs(np.bincount(data.labels) - np.bincount(y) * len(data.rows) / 1797).max() < 2
    few, more = read(split + "data.num_rows=50"), read(split + "data.num_rows=200")
    assert set(few["train"].rows) < set(more["train"].rows) < set(found["train"].rows)
    assert (len(few["train"].rows), set(few["test"].rows)) == (50, set(found["test"].rows))
    assert set(read(split + "seed=1")["test"].rows) != set(found["test"].rows)


def test_kept_classes_are_whole_and_the_test_file_follows():
    y = load_digits().target
    found = read("data.num_classes=3 data.test=digits")
    kept = set(found["train"].labels)
    assert len(kept) == 3
    assert kept < set(read("data.num_classes=5")["train"].labels)
    for data in found.values():
        np.testing.assert_array_equal(data.rows, np.flatnonzero(np.isin(y, list(kept))))


def test_label_noise_moves_an_exact_share_evenly_and_spares_the_test_rows():
    split = "data.test_rows=297 data.validation_rows=500 "
    clean, noisy = read(split), read(split + "data.label_noise=0.4")
    shifts = {key: (np.array(noisy[key].labels) - clean[key].labels) % 10 for key in clean}
    counts = {key: np.count_nonzero(shift) for key, shift in shifts.items()}
    assert counts == {"train": 400, "test": 0, "validation": 200}
    assert scipy.stats.chisquare(np.bincount(shifts["train"])[1:]).pvalue > 1e-3


def test_lists_are_split_whole_and_have_no_classes():
    write_table("l.csv", iris_table(list=np.arange(150) // 3, chosen=1 * (np.arange(150) % 3 == 0)))
    lists = "data.train=l.csv data.group=list data.chosen=chosen "
    found = read(lists + "data.test_rows=10")
    assert [data.lengths.tolist() for data in found.values()] == [[3] * 40, [3] * 10]
    for key in ("num_classes=2", "label_noise=0.1"):
        with pytest.raises(ValueError, match=r"is for rows, and data\.train holds lists"):
            read(f"{lists} data.{key}")


def test_a_precomputed_kernel_is_split_by_rows_and_columns():
    np.savez("gram.npz", X=X @ X.T, y=Y)
    found = read("data.train=gram.npz model.kernel=precomputed data.test_rows=30 data.num_rows=60")
    for data in found.values():
        np.testing.assert_allclose(data.x, X[data.rows] @ X[found["train"].rows].T)


def test_a_file_takes_the_place_of_the_generator():
    assert config_digest(load("synthetic.noise=3")) == config_digest(load(""))
    assert config_digest(load(SYNTHETIC + "synthetic.noise=3")) != config_digest(load(SYNTHETIC))
    write_table("synthetic", iris_table(label=Y))
    assert read(SYNTHETIC)["train"].x.shape == (150, 4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.num_rows=1798", "data.num_rows is 1798, and 1797 are there"),
        ("data.num_classes=11", "data.num_classes is 11, and data.train has 10"),
        ("data.num_classes=1", "data.num_classes must be a whole number from 2"),
        ("data.test_rows=1797", "data.test_rows takes 1797 of 1797 rows"),
        ("data.test_rows=1.5", "data.test_rows must be a whole number"),
        ("data.label_noise=20", "data.label_noise must be a number from 0 to 1"),
        ("data.test_rows=5 data.test=digits", "data.test and data.test_rows are both set"),
        ("experiment=select select.folds=3 data.validation_rows=9", "folds and data.validation_r"),
        (SYNTHETIC + "data.num_rows=5", "data.num_rows is 5, too few for 10 classes"),
        (SYNTHETIC + "data.label=3", "data.label is for tables"),
        (SYNTHETIC + "data.test_folds=1", "data.test_folds is for a file"),
        (SYNTHETIC + "model.kernel=precomputed", "needs a file of kernel values"),
        (SYNTHETIC + "synthetic.wide_features=33", "there are only 32 features"),
        (SYNTHETIC + "synthetic.margin=0.99 data.num_rows=10", "0.99 is out of reach"),
        (SYNTHETIC + "synthetic.probabilities=0.5,0.6", "must add up to 1, not to 1.1"),
        (SYNTHETIC + "synthetic.probabilities=0.5,0.5 data.num_rows=9", "cannot be used with"),
        (SYNTHETIC + "data.num_rows=2e9 synthetic.num_features=2e9", "would need about"),
    ],
)
def test_bad_keys_are_refused(overrides, message):
    with pytest.raises(ValueError, match=message):
        read(overrides)
