"""What users stored with the release opens whole, and gives the release's values."""

import json
import lzma
import pickle
import shutil
import tarfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from release import observed
from sklearn.base import clone
from sklearn.datasets import load_iris

import jaxmc
from jaxmc.launch import run
from jaxmc.launch.reports import plots

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")

ARCHIVE = Path(__file__).parent / "fixtures/stored.tar.xz"
with tarfile.open(ARCHIVE) as archive:
    VALUES = json.load(archive.extractfile("values.json"))


def under(*folders):
    return [name for name in VALUES if name.startswith(folders)]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("stored"), filter="data")
    return folder


def assert_holds(seen, released, rtol=1e-10, place=""):
    """Today's may have more keys."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert_holds(seen[key], value, rtol, f"{place}/{key}")
    elif np.asarray(released).dtype.kind == "f":
        np.testing.assert_allclose(seen, released, rtol, rtol * 1e-3, err_msg=place)
    else:
        assert seen == released, place


@pytest.mark.parametrize("name", under("models"))
def test_a_model_opens_and_can_be_saved_again(stored, name, tmp_path):
    model, x = jaxmc.load(stored / name), observed.new_rows(name)
    rtol = 1e-5 if "float32" in name else 1e-10
    assert_holds(observed.of(model, x), VALUES[name], rtol)
    jaxmc.save(model, tmp_path / "again.npz")
    assert_holds(observed.of(jaxmc.load(tmp_path / "again.npz"), x), VALUES[name], rtol)


@pytest.mark.parametrize("name", under("estimators", "results"))
def test_a_pickle_opens_and_can_be_pickled_again(stored, name):
    thing, x = pickle.loads((stored / name).read_bytes()), observed.new_rows(name)
    assert_holds(observed.of(thing, x), VALUES[name])
    assert_holds(observed.of(pickle.loads(pickle.dumps(thing)), x), VALUES[name])
    if name.startswith("estimators"):
        assert_holds(observed.of(clone(thing), x)["parameters"], VALUES[name]["parameters"])
        assert repr(thing).startswith("Classifier(")


@pytest.mark.parametrize("name", ["unfitted_default", "default"])
def test_a_pickled_estimator_fits(stored, name):
    estimator = pickle.loads((stored / f"estimators/{name}.pickle").read_bytes())
    x, y = load_iris(return_X_y=True)
    released = VALUES["estimators/default.pickle"]["solution_"]
    solution = estimator.fit(x[::5], y[::5]).solution_
    assert abs(solution.primal_value - released["primal_value"]) <= solution.gap + released["gap"]


@pytest.fixture
def launch(stored, tmp_path, monkeypatch):
    """Runs a config among a copy of the workdirs, and returns the results."""
    monkeypatch.chdir(shutil.copytree(stored / "workdirs", tmp_path / "workdirs"))
    monkeypatch.setattr(plots, "render", lambda *_: None)

    def launch(config, folder):
        assert run.launch(config, {}, Path(folder), overwrite=False) == 0
        return json.loads(Path(folder, "results.json").read_text())

    return launch


@pytest.mark.parametrize("name", ["rows", "table", "libsvm", "sequences"])
def test_leave_one_out_resumes_after_its_checkpointed_rows(launch, name):
    released, results = VALUES[f"workdirs/{name}"], launch(f"{name}.toml", name)
    assert results["work"]["resumed"] == released["resumed"] == len(released["row"]) // 2
    assert results["loo_error"] == released["loo_error"]
    rows = pd.read_csv(f"{name}/rows.csv")
    assert rows["row"].tolist() == released["row"]
    np.testing.assert_allclose(rows["margin"][::2], released["margin"][::2], rtol=1e-12)
    room = rows["score_error"] + released["score_error"]
    assert (abs(rows["margin"] - released["margin"]) <= room).all()


def test_a_file_that_the_release_did_not_write_is_the_users_until_a_run_does(launch):
    Path("rows/classes.csv").write_text("mine")
    assert run.launch("rows.toml", {}, Path("rows"), overwrite=False) == 2
    Path("rows/classes.csv").unlink()
    for _ in range(2):
        assert launch("rows.toml", "rows")["metrics"]["classes"]


def test_a_sweep_resumes_after_its_finished_points(launch):
    finished = {file: file.read_bytes() for file in Path("sweep").glob("points/*/results.json")}
    assert launch("sweep.toml", "sweep")["points"]["resumed"] == len(finished) == 2
    assert finished == {file: file.read_bytes() for file in finished}
    values = pd.read_csv("sweep/sweep.csv")["primal_value"]
    np.testing.assert_allclose(values, VALUES["workdirs/sweep"]["primal_value"], rtol=1e-6)


def test_a_finished_workdir_predicts_and_takes_its_own_config_again(launch):
    model = jaxmc.load("finished/model.npz")
    assert_holds(observed.of(model, observed.NEW_ROWS), VALUES["workdirs/finished"])
    released = json.loads(Path("finished/results.json").read_text())
    config = 'experiment = "predict"\npredict.model = "finished"\ndata.test = "iris"\n'
    Path("predict.toml").write_text(config)
    assert launch("predict.toml", "predicted")["test_error"] == released["train_error"]
    results = launch("finished/config.toml", "finished")
    assert released.keys() <= results.keys()
    assert results["primal_value"] == pytest.approx(released["primal_value"], rel=1e-6)


@pytest.mark.parametrize("name", ["block_norm", "sparse", "kernel", "candidates", "chain"])
def test_a_pickled_problem_certifies_its_solution(name):
    stored = pickle.loads(lzma.decompress(ARCHIVE.with_name("problems.pickle.xz").read_bytes()))
    x, problem, solution, loo = stored[name]
    value = jax.jit(jaxmc.primal_objective)(problem, solution.params)
    assert value == pytest.approx(float(solution.primal_value), rel=1e-10)
    gap = jax.jit(jaxmc.duality_gap)(problem, solution.params, solution.dual)
    assert gap == pytest.approx(float(solution.gap), rel=1e-3, abs=1e-12)
    if loo is not None:
        assert len(loo.stage) == len(loo.transitions) == len(x.lengths)
